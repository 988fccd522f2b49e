"""What is left of earlier folds after a reset, and which variable holds it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from memguard_callbacks.events import contained
from memguard_callbacks.frameworks import Buffer
from memguard_callbacks.probes import tensors
from memguard_callbacks.probes.holdings import Place, walk
from memguard_callbacks.probes.objects import user_variables
from memguard_callbacks.probes.tensors import size_of
from memguard_callbacks.sizes import MIB, format_size

# Less is too small to matter. Most variables hold a few tensors, and few hold a model.
_LEAST_TENSORS, _LEAST_MODELS = 8 * MIB, MIB
_MOST_NAMED = 5


class _Thing(NamedTuple):
    """A model or a tensor in a variable.

    Attributes:
        model: The model's `id`, or None for a tensor.
    """

    path: str
    model: int | None
    buffers: set[Buffer]


@dataclass(frozen=True)
class Holder:
    """A variable that holds memory of earlier folds.

    Attributes:
        variable: None stands for whatever keeps a model that no variable in sight leads to.
        path: To the largest model or else tensor, such as `results[0]['model']`.
    """

    variable: str | None
    path: str
    models: int
    buffers: frozenset[Buffer]

    @property
    def size(self) -> int:
        return size_of(self.buffers)

    @property
    def matters(self) -> bool:
        return self.size >= (_LEAST_MODELS if self.models else _LEAST_TENSORS)

    def __str__(self) -> str:
        who = f"`{self.variable}`" if self.variable else "something the guard can't name"
        what = f"{self.models} model{'s' * (self.models > 1)}" if self.models else "tensors"
        where = f", as in {self.path}" if self.variable and self.path != self.variable else ""
        return f"{who} ({what}, {format_size(self.size)}{where})"

    def remedy(self) -> str:
        if self.variable is None:
            return "Look for a cache, a compiled function or a thread that was given the model."
        if _is_a_cells_result(self.variable):
            # `%reset -f out` would leave IPython's hidden references to the last three results.
            alias = "_" + self.variable.removeprefix("Out[").removesuffix("]")
            return f"`%xdel {alias}` deletes it under all its names. End such cells with `;`."
        if self.models:
            return "If that isn't meant, delete it, or keep only predictions or saved weights."
        return "If that isn't meant, delete it."


class Survivors:
    """Compares what is alive at one reset with the last. Remembers numbers only, never objects."""

    def __init__(self) -> None:
        self._before_loop: set[Buffer] = set()
        self._shared_models: set[int | None] = set()
        self._at_last_reset: set[Buffer] = set()
        self._at_first_reset: set[Buffer] | None = None

    def note_start_of_loop(self) -> None:
        """Note what exists now, such as the data set or a backbone, as belonging to no fold."""
        things = [thing for _, held in _things_by_variable() for thing in held]
        self._before_loop, self._at_first_reset = _union(things), set()
        self._shared_models = {thing.model for thing in things} - {None}

    def find(self, trained: list[object]) -> tuple[list[Holder], list[Holder]]:
        """List all holders, the largest first, and those whose hold has outlasted a whole fold.

        Args:
            trained: The models that the guard has seen trained, and that are still alive.
        """
        variables = list(_things_by_variable())
        things = [thing for _, held in variables for thing in held]
        # The address of what has gone may be used again.
        self._before_loop &= _union(things)
        self._shared_models &= {thing.model for thing in things}
        of_trained = [tensors.memory_of(model).buffers for model in trained]
        older = self._before_loop.difference(*of_trained)
        holders = [
            _holder(name, held, set() if _is_a_cells_result(name) else older)
            for name, held in variables
        ]
        holders = [holder for holder in holders if holder.models or holder.matters]
        if hidden := [buffers for buffers in of_trained if buffers - _union(holders)]:
            holders.append(Holder(None, "", len(hidden), frozenset(set().union(*hidden))))
        holders.sort(key=lambda holder: (-holder.size, len(holder.path)))

        if self._at_first_reset is None:
            # With `new_fold` no start was seen, so tensors found now may be the data set.
            self._at_first_reset = _union(holder for holder in holders if not holder.models)
        # A model that all folds share is meant to last.
        shared = _union(thing for thing in things if thing.model in self._shared_models)
        old, self._at_last_reset = (
            self._at_last_reset - self._at_first_reset - shared,
            _union(holders),
        )
        lasting = [h for h in holders if _is_a_cells_result(h.variable) or h.buffers & old]
        return holders, [holder for holder in lasting if holder.matters]


def places_by_variable() -> Iterator[tuple[str, list[Place]]]:
    """Yield each user variable's name and the objects that it reaches, not entering models."""
    for name, value in user_variables():
        yield name, list(walk([(name, value)], thorough=True))


def held_bytes(holders: list[Holder]) -> int:
    return size_of(_union(holders))


def describe(holders: list[Holder]) -> str:
    """Name the holders that matter, in a sentence. Return "" if none does."""
    names = [str(holder) for holder in holders if holder.matters]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"]
    size = format_size(held_bytes(holders))
    return f"Still alive: {size}, held by {'; '.join(names)}." if names else ""


def _things_by_variable() -> Iterator[tuple[str, list[_Thing]]]:
    is_model: Callable[[type], bool] = functools.cache(tensors.is_model)
    is_tensor: Callable[[type], bool] = functools.cache(tensors.is_tensor)
    for variable, places in places_by_variable():
        things = []
        for name, value, *_ in places:
            if is_tensor(type(value)):
                things.append(_Thing(name, None, tensors.buffers_of([value])))
            elif is_model(type(value)):
                with contained("measuring a model"):
                    model = tensors.model_in(value)
                    things.append(_Thing(name, id(model), tensors.memory_of(model).buffers))
        if things:
            yield variable, things


def _holder(variable: str, things: list[_Thing], older: set[Buffer]) -> Holder:
    things = [thing._replace(buffers=thing.buffers - older) for thing in things]
    # A loss or a metric is a torch module too.
    models = {thing.model for thing in things if thing.buffers} - {None}
    largest = max(things, key=lambda thing: (thing.model in models, size_of(thing.buffers)))
    return Holder(variable, largest.path, len(models), frozenset(_union(things)))


def _is_a_cells_result(variable: str | None) -> bool:
    return str(variable).startswith("Out[")


def _union(holders: Iterable[Holder | _Thing]) -> set[Buffer]:
    return {buffer for holder in holders for buffer in holder.buffers}
