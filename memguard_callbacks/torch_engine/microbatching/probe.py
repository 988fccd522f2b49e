"""Telling a torch step's sums from its means, by running a few rows whole and in two parts.

Code declares neither: `(losses / len(x)).sum()` is a mean. Nothing here judges whether the step
may be split, which is the user's choice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from memguard_callbacks import nests
from memguard_callbacks.aliases import Array, Output
from memguard_callbacks.recovery.errors import Obstacle, Refusal, release
from memguard_callbacks.recovery.microbatching.batches import (
    SUPPLY_THE_SPLIT,
    CuttableBatch,
    FailsOnFewRows,
)
from memguard_callbacks.recovery.microbatching.weights import Rule, distance, shares, weighted_sum
from memguard_callbacks.torch_engine.arrays import TorchArrays
from memguard_callbacks.torch_engine.microbatching.formulas import Combiner
from memguard_callbacks.torch_engine.microbatching.passes import (
    LOSS,
    DeferredLogs,
    Key,
    run_microbatch,
)
from memguard_callbacks.torch_engine.undo.snapshot import RngState
from memguard_callbacks.torch_engine.undo.step import TorchStep

_ARRAYS = TorchArrays(has_row_lists=True)
# Unequal parts tell `/ len(x)` from `/ 2`, and a mean over rows from a mean over microbatches.
_SIZES = [(2, 3), (1, 2), (1, 1)]
_SIZES_FOR_BATCH_NORM = [(2, 3), (2, 2)]
# The relative differences that rounding explains. A card may compute float32 as TensorFloat-32.
_ROUNDING = {"cpu": 1e-4, "card": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}
_NOT_ON_AXIS_0 = "the rows of the predictions are not on axis 0. Pass MemGuard(join_outputs=...)."

Reductions = dict[Key, Combiner]
"""How each scalar that a step returns or logs follows from those of its microbatches."""


class ReductionProbe:
    """Finds the `Reductions` of one phase's steps, and leaves all state as it was.

    Args:
        join: Gives the whole batch's output from a pass over its microbatches.

    Attributes:
        found: The latest result, or None while not even two rows have fitted together.
        draws_random_numbers: The step was seen to draw some.
    """

    def __init__(self, join: Callable[[DeferredLogs, Reductions], Output]) -> None:
        self.found: Reductions | None = None
        self.draws_random_numbers = False
        self._join = join
        self._too_large: set[tuple[tuple[int, int], bool]] = set()

    def run(self, step: TorchStep, batch: CuttableBatch) -> None:
        """Update `found` from the most rows that fit.

        Raises:
            Obstacle: The step can't run on some of its rows, or they are not on axis 0.
        """
        least = step.attempts.run.settings.min_batch_size
        sizes = _SIZES_FOR_BATCH_NORM if batch_norms_in_training(step.trainer.module) else _SIZES
        if least > 2:  # The step may need that many rows.
            sizes = [*sizes, (least, least)]
        # The whole batch has just failed. Without gradients, it may still fit.
        tries = [(pair, step.training) for pair in sizes if sum(pair) < batch.rows]
        tries += [(pair, False) for pair in sizes if step.training and sum(pair) <= batch.rows]
        for pair, gradients in (x for x in tries if x not in self._too_large):
            try:
                found, error = step.attempts.attempt(self._compare, step, batch, pair, gradients)
            except FailsOnFewRows as failure:
                if self.found is not None:  # Not the cut, then. The microbatches will raise it.
                    return
                if gradients == step.training and min(pair) >= least:
                    raise
                release(failure)
                continue
            if error is None:
                self.found = found
                return
            self._too_large.add((pair, gradients))
            release(error)

    def _compare(
        self, step: TorchStep, batch: CuttableBatch, sizes: tuple[int, int], gradients: bool
    ) -> Reductions:
        module, settings = step.trainer.module, step.attempts.run.settings
        rows, tolerance = batch.spread(sum(sizes)), _tolerance(step)
        with nullcontext() if gradients else torch.no_grad():
            if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                self._run_and_undo(step, batch, [rows], draws=True)  # For the initial weights.
            with _time_major_inputs(module) as whole_shapes:
                whole = self._run_and_undo(step, batch, [rows]).records[0]
            with _time_major_inputs(module) as part_shapes:
                parts = self._run_and_undo(step, batch, [rows[: sizes[0]], rows[sizes[0] :]])
        if whole_shapes and part_shapes and not settings.take_rows:
            _refuse_if_time_was_cut(whole_shapes[0], part_shapes[0], sizes)
        found: Reductions = {}
        for key, formula in whole.scalars.items():
            if all(key in record.scalars for record in parts.records):
                formulas = [record.scalars[key] for record in parts.records]
                found[key] = Combiner.learn(key.name, formula, formulas, sizes, tolerance)
        if step.training and LOSS in whole.scalars and not settings.loss_weight:
            rule = _nearest_rule(whole.scalars[LOSS].value, parts)
            found.setdefault(LOSS, Combiner()).rule = rule
        predicts = step.phase == "prediction"
        if predicts and _shapes(whole.output) != _shapes(self._join(parts, found)):
            raise Obstacle(_NOT_ON_AXIS_0)
        return found

    def _run_and_undo(
        self,
        step: TorchStep,
        batch: CuttableBatch,
        microbatches: Sequence[Sequence[int]],
        draws: bool = False,
    ) -> DeferredLogs:
        """Run forward passes in which a row gives the same in any company, unless it `draws`."""
        trainer, fixed = step.trainer, FixedRandomness()
        state, random = trainer.note_state(), RngState(trainer.device)
        logs = DeferredLogs(trainer)
        try:
            with (
                evaluating(batch_norms_in_training(trainer.module).values()),
                trainer.gradients.collecting() if step.training else nullcontext(),
            ):
                for rows in microbatches:
                    random.restore()  # For what the step draws from NumPy or Python.
                    with nullcontext() if draws else fixed:
                        run_microbatch(step, logs, batch, rows, None)
            self.draws_random_numbers |= fixed.drew
            return logs
        except Exception as error:
            if isinstance(error, Refusal) or step.attempts.oom_resource(error):
                raise
            raise FailsOnFewRows(error) from None
        finally:
            if not draws:
                random.restore()
            state.restore()


def _nearest_rule(whole: float, parts: DeferredLogs) -> Rule:
    """Return the weighting of the parts' losses that comes nearest to the whole loss."""
    values = [loss.value if loss else 0.0 for loss in parts.values_of(LOSS)]
    as_mean, as_sum = (weighted_sum(values, shares(r, parts.rows)) for r in (Rule.MEAN, Rule.SUM))
    return Rule.SUM if distance(whole, as_sum) < distance(whole, as_mean) / 2 else Rule.MEAN


def _shapes(output: Output) -> list[tuple[object, ...]]:
    """List the path and the shape of each leaf."""
    return [
        (path, *(_ARRAYS.shape(leaf) if nests.is_array(leaf) else ()))
        for path, leaf in nests.leaves(output)
    ]


def _tolerance(step: TorchStep) -> float:
    trainer = step.trainer
    formats = {"cpu" if trainer.device.type == "cpu" else "card", trainer.autocast_dtype()}
    formats |= {str(p.dtype).removeprefix("torch.") for p in trainer.module.parameters()}
    return max(rounding for name, rounding in _ROUNDING.items() if name in formats)


def _refuse_if_time_was_cut(whole: torch.Size, part: torch.Size, sizes: tuple[int, int]) -> None:
    if (whole[0], part[0]) == (sum(sizes), sizes[0]) and whole[1] == part[1]:
        raise Obstacle(
            f"axis 0 of this batch is time for a layer with batch_first=False. {SUPPLY_THE_SPLIT}"
        )


@contextmanager
def _time_major_inputs(module: torch.nn.Module) -> Iterator[list[torch.Size]]:
    """Collect the input shapes of the layers that take time on axis 0."""
    shapes: list[torch.Size] = []

    def note(_: torch.nn.Module, args: tuple[Array, ...]) -> None:
        if args and torch.is_tensor(args[0]) and args[0].ndim == 3:
            shapes.append(args[0].shape)

    with ExitStack() as stack:
        for layer in module.modules():
            if getattr(layer, "batch_first", None) is False:
                stack.enter_context(layer.register_forward_pre_hook(note))
        yield shapes


def batch_norms_in_training(root: Any) -> dict[str, Any]:
    """Return, by name, the BatchNorm modules that would use the batch's own statistics."""
    return {
        name: module
        for name, module in root.named_modules()
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
    }


@contextmanager
def evaluating(modules: Iterable[Any]) -> Iterator[None]:
    switched = [module for module in modules if module.training]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True


class FixedRandomness(TorchDispatchMode):
    """Turns dropout off, and every other draw into a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.drew = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        name = func.overloadpacket.__name__
        if name == "_cudnn_init_dropout_state":  # It drops nothing, and rejects a rate of 0.
            return func(*args, **kwargs)
        names = [argument.name for argument in func._schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        rates = {"dropout_p", "dropout", *(["p"] if "dropout" in name else [])} & set(names)
        for rate in rates:
            if given.get(rate) and given.get("train") is not False:
                self.drew = True
                if rate in kwargs:
                    kwargs[rate] = 0.0
                else:
                    args[names.index(rate)] = 0.0
        result = func(*args, **kwargs)
        if rates or torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        if not torch.is_tensor(result) or name.startswith("rrelu"):
            return result
        self.drew = True
        return result.copy_(_constant_draw(name, given, result))


def _constant_draw(name: str, given: dict[str, Any], result: Any) -> Any:
    if name == "randperm":  # No row stays in place, so mixing rows shows.
        return torch.arange(len(result)).roll(1)
    if name == "multinomial":
        return given["self"].topk(1).indices
    if name.startswith("bernoulli"):
        return torch.tensor(1)
    low = given.get("low") or given.get("from") or 0
    if name.startswith(("randint", "random")) or not result.is_floating_point():
        return torch.tensor(low)
    return torch.tensor(low + 0.75 * ((given.get("to") or 1) - low))
