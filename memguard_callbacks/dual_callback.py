"""One object that Keras and Lightning both accept as a callback, without importing either."""

import functools
import sys
from typing import TYPE_CHECKING, Any

_CALLBACK_MODULES = (
    "keras.callbacks",
    "tf_keras.callbacks",
    "lightning.pytorch.callbacks",
    "pytorch_lightning.callbacks",
)
_set_class = vars(object)["__class__"].__set__


class DualCallback:
    """Becomes a subclass of each framework's `Callback` as that framework is imported.

    A guard may be older than its framework's import. A framework's first contact is then an
    `isinstance` check, which reads `__class__`, or a hook that is still missing.
    """

    # Keras dispatches batch-end hooks in the background only if every callback allows it.
    async_safe = True

    def _join_frameworks(self) -> None:
        _set_class(self, self.__class__)

    def _own_class(self) -> type:
        return vars(type(self)).get("_joined_from", type(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        bases = (getattr(sys.modules.get(name), "Callback", None) for name in _CALLBACK_MODULES)
        return _joined_class(self._own_class(), tuple(b for b in bases if isinstance(b, type)))

    if not TYPE_CHECKING:  # A checker that saw this would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            self._join_frameworks()
            return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._own_class(),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    # The frameworks share these names and disagree on their arguments.
    on_train_batch_end = on_test_batch_end = on_predict_batch_end = _ignore
    on_train_end = on_test_end = on_predict_end = _ignore


@functools.cache
def _joined_class(own: type, bases: tuple[type, ...]) -> type:
    missing = tuple(base for base in bases if not issubclass(own, base))
    if not missing:
        return own
    namespace = {"_joined_from": own, "__module__": own.__module__, "__doc__": own.__doc__}
    return type(own.__name__, (own, *missing), namespace)


def _blank(own: type) -> Any:
    return object.__new__(own)
