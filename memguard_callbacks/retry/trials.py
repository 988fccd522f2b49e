"""When, and on how many rows, to check that parts add up to the whole."""

from collections.abc import Callable, Iterator

from memguard_callbacks.retry.failures import release

# The gradient's distance that rounding explains.
_TOLERANCES = {"float32": 1e-4, "tensorfloat32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}
_RECHECK_FACTOR = 4


def tolerance(precision: str) -> float:
    return _TOLERANCES.get(precision, _TOLERANCES["float32"])


class Trials:
    """Checks on the 1st, 4th, 16th... split step, since what a step does can change in training."""

    def __init__(self, ran_out: Callable[[BaseException], object]) -> None:
        self._ran_out = ran_out
        self._steps = 0
        self._due_at = 0
        self._too_large: set[tuple[tuple[int, int], bool]] = set()

    @property
    def due(self) -> bool:
        return self._steps >= self._due_at

    def make_due(self) -> None:
        self._due_at = self._steps

    def count_step(self) -> None:
        self._steps += 1

    def run(
        self,
        trial: Callable[[tuple[int, int], bool], None],
        sizes: list[tuple[int, int]],
        rows: int,
        training: bool,
    ) -> bool:
        """Call `trial(rows of the two parts, with gradients)` until one fits; False if none."""
        self._due_at = (self._steps + 1) * _RECHECK_FACTOR - 1
        for parts, gradients in _candidates(sizes, rows, training):
            if (parts, gradients) in self._too_large:
                continue
            try:
                trial(parts, gradients)
            except Exception as error:
                if self._ran_out(error):
                    self._too_large.add((parts, gradients))
                elif gradients or not training:
                    raise
                # Otherwise the step may simply need its gradients.
                release(error)
            else:
                return True
        return False


def _candidates(
    sizes: list[tuple[int, int]], rows: int, training: bool
) -> Iterator[tuple[tuple[int, int], bool]]:
    # The whole batch has just failed. Without gradients, it may still fit.
    yield from ((parts, training) for parts in sizes if sum(parts) < rows)
    if training:
        yield from ((parts, False) for parts in sizes if sum(parts) <= rows)
