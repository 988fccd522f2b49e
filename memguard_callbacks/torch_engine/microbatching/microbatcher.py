"""Runs a torch step in microbatches."""

import functools
import numbers
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from memguard_callbacks.aliases import Output
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle
from memguard_callbacks.recovery.microbatching.batches import (
    CannotJoin,
    CuttableBatch,
    Path,
    join,
    the_constant,
)
from memguard_callbacks.recovery.microbatching.driver import Microbatcher, Microbatches
from memguard_callbacks.recovery.microbatching.weights import (
    Rule,
    shares,
    users_shares,
    weighted_sum,
)
from memguard_callbacks.torch_engine.arrays import TorchArrays
from memguard_callbacks.torch_engine.microbatching.formulas import Combiner
from memguard_callbacks.torch_engine.microbatching.passes import (
    LOSS,
    DeferredLogs,
    Key,
    Weight,
    already_weighted,
    output_key,
    run_microbatch,
)
from memguard_callbacks.torch_engine.microbatching.probe import (
    ReductionProbe,
    Reductions,
    batch_norms_in_training,
)
from memguard_callbacks.torch_engine.undo.snapshot import RngState
from memguard_callbacks.torch_engine.undo.state import StepState
from memguard_callbacks.torch_engine.undo.step import TorchStep

_HIDDEN_COUNT = (
    "its loss is a mean over a count that the guard can't follow, so microbatches are weighted by "
    "their rows; see loss_weight"
)
_TWO_PATHS = (
    "its loss takes different paths for different microbatches, so they are weighted by their "
    "rows; see loss_weight"
)
_TWO_DRAWS = (
    "it failed in backward after some gradients were final, so those come from another draw of "
    "its dropout than the rest"
)
_EXTREMES = {"max": max, torch.max: max, "min": min, torch.min: min}


class _Saved(NamedTuple):
    state: StepState
    random: RngState


class TorchMicrobatcher(Microbatcher[TorchStep, _Saved, Sequence[Weight], DeferredLogs]):
    """Runs a torch step on microbatches, each weighted by its loss's true denominators."""

    def __init__(self, attempts: Attempts) -> None:
        super().__init__()
        self._settings = attempts.run.settings
        self._arrays = TorchArrays(has_row_lists=True)
        self._probe = ReductionProbe(self._joined_output)
        self._steps = self._next_probe = 0
        self._users_shares: list[float] | None = None

    @property
    def _step(self) -> TorchStep:
        assert self.step
        return self.step

    def cuttable(self, step: TorchStep) -> CuttableBatch:
        return CuttableBatch(step.batch, self._arrays, self._settings, step.trainer.batch_sizes())

    def find_reductions(self, batch: CuttableBatch) -> None:
        self._steps += 1
        if self._steps < self._next_probe:
            return
        self.caveats.batch_norms = set(batch_norms_in_training(self._step.trainer.module))
        self._users_shares = None
        self._probe.run(self._step, batch)
        # A term that was 0 at first, as in a warm-up, shows its reduction only later.
        self._next_probe = 4 * self._steps
        self.caveats.unchecked |= self._probe.found is None
        self.caveats.draws_random_numbers = self._probe.draws_random_numbers

    def save(self) -> _Saved:
        trainer = self._step.trainer
        return _Saved(trainer.note_state(), RngState(trainer.device))

    def restore(self, saved: _Saved) -> None:
        saved.state.restore()
        saved.random.restore()

    def weights(
        self, batch: CuttableBatch, microbatches: Microbatches, counted: DeferredLogs | None
    ) -> Sequence[Weight]:
        step, loss_weight = self._step, self._settings.loss_weight
        if counted is None:
            self._users_shares = None
            if loss_weight and step.phase != "prediction":
                self._users_shares = users_shares(loss_weight, map(batch.take, microbatches))
        if self._users_shares or not step.training:
            return self._users_shares or [None] * len(microbatches)
        rows = [len(microbatch) for microbatch in microbatches]
        by_formula = self._coefficients(counted) if counted else None
        return by_formula or shares((self._probe.found or {}).get(LOSS, Combiner()).rule, rows)

    def is_weighted(
        self, done: DeferredLogs, used: Sequence[Weight], right: Sequence[Weight]
    ) -> bool:
        return used == right or already_weighted(done.values_of(LOSS), used, right)

    def run_microbatches(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: Sequence[Weight]
    ) -> DeferredLogs:
        step = self._step
        logs = DeferredLogs(step.trainer)
        with step.trainer.gradients.collecting() if step.training else nullcontext():
            for rows, weight in zip(microbatches, weights, strict=True):
                run_microbatch(step, logs, batch, rows, weight)
        return logs

    def count(
        self,
        batch: CuttableBatch,
        microbatches: Microbatches,
        weights: Sequence[Weight],
        saved: _Saved,
    ) -> DeferredLogs:
        logs = DeferredLogs(self._step.trainer)
        for rows in microbatches:
            run_microbatch(self._step, logs, batch, rows, None)
            saved.state.restore()  # A list of losses would keep every microbatch's graph.
        return logs

    def join(self, batch: CuttableBatch, microbatches: Microbatches, done: DeferredLogs) -> Output:
        step, reductions = self._step, self._probe.found or {}
        if step.training:
            gradients = step.trainer.gradients
            gradients.check_finished_are_whole()
            if gradients.has_finished_some and self.caveats.draws_random_numbers:
                self.caveats.other_causes.add(_TWO_DRAWS)
        output = self._joined_output(done, reductions)
        done.replay(functools.partial(self._whole, done, reductions), step.shared_logs())
        return output

    def _coefficients(self, logs: DeferredLogs) -> Sequence[Weight] | None:
        """Return the weights that give the whole gradient, or None if the loss has no formula."""
        losses, rows, found = logs.values_of(LOSS), logs.rows, self._probe.found
        if found is not None and found.get(LOSS, Combiner()).structure is None:
            if logs.has_uneven_counts():
                self.caveats.other_causes.add(_HIDDEN_COUNT)
            return None
        combiner = self._combiner(logs, found or {}, LOSS)
        if combiner.applies_to(losses, rows):
            if combiner.has_unsteady_constant(losses, rows):
                self.caveats.other_causes.add(_HIDDEN_COUNT)
            return combiner.coefficients(losses, rows)
        if any(losses):
            self.caveats.other_causes.add(_TWO_PATHS)
        return None

    def _combiner(self, logs: DeferredLogs, reductions: Reductions, key: Key) -> Combiner:
        present = [record for record in logs.records if key in record.scalars]
        if learned := reductions.get(key):
            structures = {record.scalars[key].structure for record in present}
            if learned.structure in (None, *structures) or len(structures) > 1:
                return learned
            self._next_probe = 0  # The formula has changed, as after a warm-up.
        if not present:
            return Combiner()
        return Combiner.guess([r.scalars[key] for r in present], [r.rows for r in present])

    def _whole(
        self, logs: DeferredLogs, reductions: Reductions, key: Key, reduce_fx: object
    ) -> Any:
        """Return the whole batch's value of a scalar, in the type that the microbatches gave."""
        parts, rows = logs.values_of(key), logs.rows
        present = [part for part in parts if part]
        combiner, name = self._combiner(logs, reductions, key), key.name
        is_size = key.argument in ("batch_size", "weight")
        is_traced = combiner.applies_to(parts, rows)
        if self._users_shares and "loss" in name and not is_size and len(present) == len(parts):
            value = weighted_sum((part.value for part in present), self._users_shares)
        elif reduce_fx in _EXTREMES and not is_traced and not is_size:
            value = _EXTREMES[reduce_fx](part.value for part in present)
        elif reduce_fx in ("sum", torch.sum) and not combiner.is_exact and not is_size:
            value = Combiner(rule=Rule.SUM).value(parts, rows)
        else:
            value = combiner.value(parts, rows)
            varies = len({part.value for part in present}) > 1
            is_plain = combiner.structure is None and not logs.has_uneven_counts()
            if varies and not (combiner.is_exact and (is_traced or is_plain)):
                self.caveats.averaged_logs.add(name)
        return _like(present[0].result, value)

    def _joined_output(self, logs: DeferredLogs, reductions: Reductions) -> Any:
        step = self._step
        records = [record for record in logs.records if record.output is not None]
        if not records:
            return None
        outputs = [record.output for record in records]
        if self._settings.join_outputs and step.phase == "prediction":
            return self._settings.join_outputs(outputs)

        def join_scalars(path: Path, values: list[Output]) -> Any:
            key = output_key(path, step.training)
            formulas = [record.scalars[key] for record in records if key in record.scalars]
            if not formulas:
                return the_constant(values) if step.phase == "prediction" else values[-1]
            varies = len({formula.value for formula in formulas}) > 1
            if varies and step.phase == "prediction" and min(r.rows for r in records) == 1:
                raise CannotJoin("a microbatch of one row gave a scalar, as squeeze() does")
            return self._whole(logs, reductions, key, None)

        if step.training:  # The loss may have the shape (1,), and is no row.
            outputs = [_with_scalar_loss(output) for output in outputs]
        try:
            return join(outputs, [r.rows for r in records], self._arrays, join_scalars)
        except CannotJoin as error:
            if step.phase == "prediction":
                raise Obstacle(f"{error}. Pass MemGuard(join_outputs=...).") from None
            self.caveats.other_causes.add(f"{error}, so callbacks get the last microbatch's")
        last = outputs[-1]
        return {**last, "loss": join_scalars(("loss",), [])} if step.training else last


def _with_scalar_loss(output: Output) -> Any:
    if torch.is_tensor(output):
        return output.reshape(())
    return {**output, "loss": output["loss"].reshape(())} if "loss" in output else output


def _like(example: Output, value: float) -> Any:
    if torch.is_tensor(example):
        fits = example.is_floating_point() or value % 1 == 0
        dtype = example.dtype if fits else torch.get_default_dtype()
        return torch.full(example.shape, value, dtype=dtype, device=example.device)
    return int(value) if isinstance(example, numbers.Integral) and value % 1 == 0 else value
