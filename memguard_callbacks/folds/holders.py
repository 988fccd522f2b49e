"""What is left of earlier folds after a reset, and which variable holds it."""

from collections.abc import Iterable
from dataclasses import dataclass

from memguard_callbacks.folds.census import Census, buffers_of, model_in, take_census
from memguard_callbacks.frameworks import Buffer
from memguard_callbacks.probes.variables import Reached, Variable
from memguard_callbacks.sizes import MIB, format_size

_LARGE = 8 * MIB
_MOST_NAMED = 5


@dataclass(frozen=True)
class Holder:
    variable: str | None
    """None stands for whatever keeps a model that no variable in sight leads to."""
    path: str
    """To the first model, or the largest tensor, such as `results[0]['model']`."""
    models: int
    buffers: frozenset[Buffer]
    is_output: bool = False

    @property
    def size(self) -> int:
        return _size(self.buffers)

    def __str__(self) -> str:
        who = f"`{self.variable}`" if self.variable else "something the guard can't name"
        what = f"{self.models} model{'s' * (self.models > 1)}" if self.models else "tensors"
        where = f", as in {self.path}" if self.variable and self.path != self.variable else ""
        return f"{who} ({what}, {format_size(self.size)}{where})"

    def remedy(self) -> str:
        if self.is_output:
            # `%reset -f out` would leave IPython's hidden references to the last three results.
            alias = "_" + str(self.variable).removeprefix("Out[").removesuffix("]")
            return f"`%xdel {alias}` deletes it under all its names. End such cells with `;`."
        if self.variable is None:
            return "Look for a cache, a compiled function or a thread that was given the model."
        if self.models:
            return "If that isn't meant, delete it, or keep only predictions or saved weights."
        return "If that isn't meant, delete it."


class Survivors:
    """Compares one reset's census with the last. Remembers numbers only, never objects."""

    def __init__(self) -> None:
        self._before_loop: set[Buffer] = set()
        self._models_before_loop: set[int] = set()
        self._at_last_reset: set[Buffer] = set()
        self._first_reset: set[Buffer] | None = None

    def note_start_of_loop(self) -> None:
        """Note what exists now, such as the data set or a backbone, as belonging to no fold."""
        things = take_census().things()
        self._before_loop = {buffer for thing in things for buffer in buffers_of(thing)}
        self._models_before_loop = _model_ids(things)
        self._first_reset = set()

    def find(self, census: Census, trained: list[object]) -> tuple[list[Holder], list[Holder]]:
        """Return all holders, largest first, and those whose hold has outlasted a whole fold."""
        things = census.things()
        measured = {id(thing): buffers_of(thing) for thing in things}
        # The address of what has gone may be used again.
        self._before_loop &= set().union(*measured.values())
        self._models_before_loop &= _model_ids(things)
        trained_ids = set(map(id, trained))
        holders = [self._holder(v, found, measured, trained_ids) for v, found in census.found]
        holders = [holder for holder in holders if holder.models or holder.size >= _LARGE]
        held = _union(holders)
        if hidden := [b for b in map(buffers_of, trained) if b - held]:
            holders.append(Holder(None, "", len(hidden), frozenset(set().union(*hidden))))
        holders.sort(key=lambda holder: (-holder.size, len(holder.path)))

        if self._first_reset is None:
            # With `new_fold` no start was seen, so tensors found now may be the data set.
            self._first_reset = _union(holder for holder in holders if not holder.models)
        # A model that all folds share is meant to last.
        shared = (measured[id(t)] for t in things if id(model_in(t)) in self._models_before_loop)
        old = self._at_last_reset.difference(self._first_reset, *shared)
        self._at_last_reset = _union(holders)
        return holders, [holder for holder in holders if holder.is_output or holder.buffers & old]

    def _holder(
        self,
        variable: Variable,
        found: list[Reached],
        measured: dict[int, set[Buffer]],
        trained_ids: set[int],
    ) -> Holder:
        held: set[Buffer] = set()
        models: set[int] = set()
        example, rank = found[0], (False, 0)
        for reached in found:
            model, buffers = model_in(reached.value), measured[id(reached.value)]
            if not variable.is_output and id(model) not in trained_ids:
                buffers = buffers - self._before_loop
            held |= buffers
            # A loss or a metric is a torch module too.
            is_model = model is not None and bool(buffers)
            if is_model:
                models.add(id(model))
            if (is_model, _size(buffers)) > rank:
                example, rank = reached, (is_model, _size(buffers))
        path = variable.name + example.path()
        return Holder(variable.name, path, len(models), frozenset(held), variable.is_output)


def held_bytes(holders: list[Holder]) -> int:
    return _size(_union(holders))


def describe(holders: list[Holder]) -> str:
    names = [str(holder) for holder in holders[:_MOST_NAMED]]
    if len(holders) > _MOST_NAMED:
        names.append(f"and {len(holders) - _MOST_NAMED} more")
    return f"Still alive: {format_size(held_bytes(holders))}, held by {'; '.join(names)}."


def _model_ids(things: list[object]) -> set[int]:
    return {id(model) for model in map(model_in, things) if model is not None}


def _union(holders: Iterable[Holder]) -> set[Buffer]:
    return {buffer for holder in holders for buffer in holder.buffers}


def _size(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size for buffer in buffers)
