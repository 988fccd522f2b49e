"""What is left of earlier folds after a reset, and which variable holds it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import Buffer
from memguard_callbacks.probes import tensors
from memguard_callbacks.probes.holdings import Place, walk
from memguard_callbacks.probes.objects import user_variables
from memguard_callbacks.probes.tensors import size_of
from memguard_callbacks.sizes import MIB, format_size

# Less is too small to matter. Most variables hold a few tensors, and few hold a model.
_LEAST_TENSORS, _LEAST_MODELS = 8 * MIB, MIB
_MOST_NAMED = 5


class Leftover(NamedTuple):
    """Models and tensors that a variable keeps alive.

    Attributes:
        variable: None stands for whatever keeps a model that no variable in sight leads to.
        path: To the largest model or else tensor, such as `results[0]['model']`.
        models: Their ids.
    """

    variable: str | None
    path: str
    models: set[int]
    buffers: set[Buffer]

    @property
    def size(self) -> int:
        return size_of(self.buffers)

    @property
    def matters(self) -> bool:
        return self.size >= (_LEAST_MODELS if self.models else _LEAST_TENSORS)

    def __str__(self) -> str:
        who = f"`{self.variable}`" if self.variable else "something the guard can't name"
        what = {0: "tensors", 1: "1 model"}.get(len(self.models), f"{len(self.models)} models")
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


class Leftovers:
    """Compares what is alive at one reset with the last. Remembers numbers only, never objects.

    It compares buffers and not sizes, since a variable that each fold fills anew has the same size
    as one that keeps the first fold's tensors.
    """

    def __init__(self) -> None:
        self._before_loop: set[Buffer] = set()
        self._shared_models: set[int] = set()
        self._at_last_reset: set[Buffer] = set()
        self._at_first_reset: set[Buffer] | None = None

    def note_start_of_loop(self) -> None:
        """Note what exists now, such as the data set or a backbone, as belonging to no fold."""
        alive = [each for held in _models_and_tensors() for each in held]
        self._before_loop, self._shared_models = _buffers(alive), _models(alive)
        self._at_first_reset = set()

    def find(self, trained: list[object]) -> tuple[list[Leftover], list[Leftover]]:
        """List each variable's leftovers, the largest first, and those that outlasted a whole fold.

        Args:
            trained: The models that the guard has seen trained, and that are still alive.
        """
        by_variable = list(_models_and_tensors())
        alive = [each for held in by_variable for each in held]
        # The address of what has gone may be used again.
        self._before_loop &= _buffers(alive)
        self._shared_models &= _models(alive)
        unnamed = [Leftover(None, "", {id(m)}, tensors.memory_of(m).buffers) for m in trained]
        older = self._before_loop - _buffers(unnamed)
        found = [_joined(held, older) for held in by_variable]
        found = [each for each in found if each.models or each.matters]
        if hidden := [model for model in unnamed if model.buffers - _buffers(found)]:
            found.append(_joined(hidden, set()))
        found.sort(key=lambda each: (-each.size, len(each.path)))

        if self._at_first_reset is None:
            # With `new_fold` no start was seen, so tensors found now may be the data set.
            self._at_first_reset = _buffers(each for each in found if not each.models)
        # A model that all folds share is meant to last.
        shared = _buffers(each for each in alive if each.models & self._shared_models)
        old = self._at_last_reset - self._at_first_reset - shared
        self._at_last_reset = _buffers(found)
        lasting = [x for x in found if _is_a_cells_result(x.variable) or x.buffers & old]
        return found, [each for each in lasting if each.matters]


def places_by_variable() -> Iterator[tuple[str, list[Place]]]:
    """Yield each user variable's name and the objects that it reaches, not entering models."""
    for name, value in user_variables():
        yield name, list(walk([(name, value)], thorough=True))


def held_bytes(leftovers: list[Leftover]) -> int:
    """Add up the leftovers' memory, counting once what they share."""
    return size_of(_buffers(leftovers))


def describe(leftovers: list[Leftover]) -> str:
    """Name the leftovers that matter, in a sentence. Return "" if none does."""
    names = [str(each) for each in leftovers if each.matters]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"]
    size = format_size(held_bytes(leftovers))
    return f"Still alive: {size}, held by {'; '.join(names)}." if names else ""


def _models_and_tensors() -> Iterator[list[Leftover]]:
    """Yield a list for each variable that holds any, with an entry for each model and tensor."""
    is_model: Callable[[type], bool] = functools.cache(tensors.is_model)
    is_tensor: Callable[[type], bool] = functools.cache(tensors.is_tensor)
    for variable, places in places_by_variable():
        held = []
        for path, value, *_ in places:
            if is_tensor(type(value)):
                held.append(Leftover(variable, path, set(), tensors.buffers_of([value])))
            elif is_model(type(value)):
                with log_errors("measuring a model"):
                    buffers = tensors.memory_of(model := tensors.model_in(value)).buffers
                    held.append(Leftover(variable, path, {id(model)}, buffers))
        if held:
            yield held


def _joined(held: list[Leftover], older: set[Buffer]) -> Leftover:
    """Join one variable's entries, without the `older` memory, which belongs to no fold."""
    if not _is_a_cells_result(held[0].variable):
        held = [each._replace(buffers=each.buffers - older) for each in held]
    models = _models(each for each in held if each.buffers)  # A loss is a torch module too.
    largest = max(held, key=lambda each: (bool(each.models & models), each.size))
    return largest._replace(models=models, buffers=_buffers(held))


def _is_a_cells_result(variable: str | None) -> bool:
    return str(variable).startswith("Out[")


def _buffers(leftovers: Iterable[Leftover]) -> set[Buffer]:
    return {buffer for each in leftovers for buffer in each.buffers}


def _models(leftovers: Iterable[Leftover]) -> set[int]:
    return {model for each in leftovers for model in each.models}
