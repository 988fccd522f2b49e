"""What hooks tune on objects that we can't judge, such as a dropout's rate or an image size."""

import numbers
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from memguard_callbacks.probes.objects import container_kind
from memguard_callbacks.rescue.identity import SCALARS, digest
from memguard_callbacks.rescue.plain_data import is_a_time, is_array
from memguard_callbacks.rescue.state import State

_MOST_IN_A_TUPLE = 32


class Hyperparameters:
    """The public numbers, flags and text that some objects have as the fit begins.

    If anything else of an object changes, they may describe a cache or an open file of this
    process, and are left out.

    Args:
        owners: The objects, by names that are the same in every run.
        skipped: The names of attributes that a framework keeps.
    """

    def __init__(self, owners: Mapping[str, object], skipped: Container[str] = ()) -> None:
        self._owners, self._skipped = owners, skipped
        self._at_first = {key: self._values_of(owner) for key, owner in owners.items()}
        self._rest = {key: self._rest_of(key) for key, values in self._at_first.items() if values}

    def capture(self) -> State:
        """Return those that have changed."""
        state = {}
        for key, rest in self._rest.items():
            first, own = self._at_first[key], vars(self._owners[key])
            now = {name: _unwrapped(own.get(name)) for name in first}
            changed = {n: v for n, v in now.items() if _is_hyperparameter(v) and v != first[n]}
            if changed and self._rest_of(key) == rest:
                state[key] = changed
        return state

    def restore(self, state: State) -> None:
        for key in self._owners.keys() & state.keys():
            values = state[key].items()
            vars(self._owners[key]).update(pair for pair in values if not is_a_time(*pair))

    @contextmanager
    def set_to(self, state: State) -> Iterator[None]:
        """Run a block with the values that they had when `capture` returned `state`."""
        now = self.capture()
        with ExitStack() as stack:
            for key, first in self._at_first.items():
                own, then = getattr(self._owners[key], "__dict__", {}), state.get(key, {})
                for name in first.keys() & own.keys() & {*then, *now.get(key, ())}:
                    stack.callback(own.update, {name: own[name]})
                    own[name] = then.get(name, first[name])
            yield

    def _values_of(self, owner: object) -> State:
        return {
            name: value
            for name, value in getattr(owner, "__dict__", {}).items()
            if _is_hyperparameter(value) and not (name.startswith("_") or name in self._skipped)
        }

    def _rest_of(self, key: str) -> State:
        """Return what shows a change in an owner's other attributes."""
        return {
            name: _mark_of(value)
            for name, value in vars(self._owners[key]).items()
            if name not in self._skipped and name not in self._at_first[key]
        }


def _is_hyperparameter(value: object) -> bool:
    if type(value) is tuple:
        return len(value) <= _MOST_IN_A_TUPLE and all(map(_is_hyperparameter, value))
    return isinstance(value, (numbers.Real, str))


def _unwrapped(value: Any) -> object:
    """Return the number in a tensor of one, which a step may have put in a number's place."""
    return value.item() if is_array(value) and value.shape == () else value


def _mark_of(value: Any) -> object:
    if isinstance(value, SCALARS) or is_array(value):
        return digest(value)
    # A reader that has loaded something has another attribute in use.
    in_use = [name for name, held in getattr(value, "__dict__", {}).items() if held is not None]
    return id(value), container_kind(value) and len(value), in_use
