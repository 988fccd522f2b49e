"""Wrapping a method of one object, which the user may copy or pickle meanwhile."""

import functools
from contextlib import AbstractContextManager

from memguard_callbacks.patching import Around, Function, patch


def patch_for(
    instance: object, name: str, around: Around, *, on: type | None = None
) -> AbstractContextManager[None]:
    """Send one object's calls of a method through `around`, by a patch of its class.

    Args:
        instance: The object. Others of its class get the original.
        name: The method's name.
        around: Called as `around(bound_method, *args, **kwargs)`.
        on: The base class whose method to wrap, if not the one that the object itself would call.
    """

    def route(original: Function, receiver: object, /, *args: object, **kwargs: object) -> object:
        if receiver is not instance:
            return original(receiver, *args, **kwargs)
        return around(functools.partial(original, receiver), *args, **kwargs)

    return patch(on or type(instance), name, route)
