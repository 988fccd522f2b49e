"""Runs a torch step in microbatches."""

import functools
import numbers
from collections.abc import Sequence

import numpy as np
import torch

from memguard_callbacks import nests
from memguard_callbacks.aliases import Nest, Output
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle
from memguard_callbacks.recovery.microbatching.batches import (
    SUPPLY_THE_SPLIT,
    CannotJoin,
    CuttableBatch,
    Path,
    join,
    the_constant,
)
from memguard_callbacks.recovery.microbatching.driver import Microbatcher, Microbatches, Parts
from memguard_callbacks.recovery.microbatching.weights import (
    Rule,
    distance,
    shares,
    users_shares,
    weighted_sum,
)
from memguard_callbacks.torch_engine.arrays import ARRAYS
from memguard_callbacks.torch_engine.microbatching import probe
from memguard_callbacks.torch_engine.microbatching.formulas import Combiner, Formula, Scalar
from memguard_callbacks.torch_engine.microbatching.passes import (
    LOSS,
    DeferredLogs,
    Key,
    Weight,
    output_key,
    run_microbatch,
)
from memguard_callbacks.torch_engine.step import TorchStep
from memguard_callbacks.torch_engine.undo import RngState, StepState

_HIDDEN_COUNT = (
    "its loss is a mean over a count that the guard can't follow, so microbatches are weighted by "
    "their rows; see loss_weight"
)
_TWO_PATHS = (
    "its loss takes different paths for different microbatches, so they are weighted by their "
    "rows; see loss_weight"
)
_TIME_WAS_CUT = "axis 0 of this batch is time for a layer with batch_first=False."
_TWO_DRAWS = (
    "it failed in backward after some gradients were final, so those come from another draw of "
    "its dropout than the rest"
)
# Unequal parts tell `/ len(x)` from `/ 2`, and a mean over rows from a mean over microbatches.
_SIZES, _SIZES_FOR_BATCH_NORM = [(2, 3), (1, 2), (1, 1)], [(2, 3), (2, 2)]
_EXTREMES = {"max": max, torch.max: max, "min": min, torch.min: min}


class TorchMicrobatcher(Microbatcher[TorchStep, StepState, Sequence[Weight], DeferredLogs]):
    """Runs a torch step on microbatches, each weighted by its loss's true denominators."""

    step: TorchStep

    def __init__(self, attempts: Attempts) -> None:
        super().__init__(attempts)
        self._steps = self._next_probe = 0
        self._reductions: dict[Key, Combiner] = {}
        self._users_shares: list[float] | None = None

    def cuttable(self, step: TorchStep) -> CuttableBatch:
        return CuttableBatch(step.batch, ARRAYS, self.settings, step.trainer.batch_sizes())

    def save(self) -> StepState:
        return self.step.trainer.note_state()

    def restore(self, saved: StepState) -> None:
        saved.restore()

    def weights(
        self, batch: CuttableBatch, microbatches: Microbatches, counted: DeferredLogs | None
    ) -> Sequence[Weight]:
        step, loss_weight = self.step, self.settings.loss_weight
        if counted is None and loss_weight and step.phase != "prediction":
            self._users_shares = users_shares(loss_weight, map(batch.take, microbatches))
        if self._users_shares or not step.training:
            return self._users_shares or [None] * len(microbatches)
        rule, rows = self._reductions.get(LOSS, Combiner()).rule, list(map(len, microbatches))
        return (counted and self._coefficients(counted)) or shares(rule, rows)

    def is_weighted(
        self, done: DeferredLogs, used: Sequence[Weight], right: Sequence[Weight]
    ) -> bool:
        for record, weight, wanted in zip(done.records, used, right, strict=True):
            if wanted is not None and weight != wanted and (loss := record.scalars.get(LOSS)):
                given = np.multiply(loss.slopes(loss.values), weight or 0.0)
                if not np.allclose(given, wanted, rtol=1e-6, atol=0):
                    return False
        return True

    def run_microbatches(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: Sequence[Weight]
    ) -> DeferredLogs:
        logs = DeferredLogs(self.step.trainer)
        with self.step.collecting():
            for rows, weight in zip(microbatches, weights, strict=True):
                run_microbatch(self.step, logs, batch.take(rows), len(rows), weight)
        return logs

    def count(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: Nest, saved: StepState
    ) -> DeferredLogs:
        logs = DeferredLogs(self.step.trainer)
        for rows in microbatches:
            run_microbatch(self.step, logs, batch.take(rows), len(rows))
            saved.restore(with_rng=False)  # A list of losses would keep every microbatch's graph.
        return logs

    def join(self, batch: CuttableBatch, microbatches: Microbatches, done: DeferredLogs) -> Output:
        if self.step.training:
            gradients = self.step.trainer.gradients
            gradients.check_finished_are_whole()
            if gradients.has_finished_some and self.caveats.draws_random_numbers:
                self.caveats.other_causes.add(_TWO_DRAWS)
        output = self._joined_output(done)
        done.replay(functools.partial(self._whole, done), self.step.shared_logs)
        return output

    # Telling sums from means

    def find_reductions(self, batch: CuttableBatch) -> None:
        self._steps, least = self._steps + 1, self.least_rows(batch)
        if self._steps >= self._next_probe:
            self.caveats.batch_norms = set(probe.batch_norms_in_training(self.step.trainer.module))
            sizes = _SIZES_FOR_BATCH_NORM if self.caveats.batch_norms else _SIZES
            if least > 2:  # The step may need as many.
                sizes = [*sizes, (least, least)]
            self.probe(batch, sizes)
            # A term that was 0 at first, as in a warm-up, shows its reduction only later.
            self._next_probe = 4 * self._steps

    def compare(self, batch: CuttableBatch, sizes: Parts, gradients: bool) -> None:
        step, rows, trainer = self.step, batch.spread(sum(sizes)), self.step.trainer
        with torch.set_grad_enabled(torch.is_grad_enabled() and gradients):
            if any(map(torch.nn.parameter.is_lazy, trainer.module.parameters())):
                with self.probing() as saved, step.collecting():  # For the initial weights.
                    run_microbatch(step, DeferredLogs(trainer), batch.take(rows), len(rows))
                    saved.rng = RngState(trainer.device)
            with probe.time_major_inputs(trainer.module) as shapes:
                (whole,), of_whole = self._probed(batch, [rows]).records, len(shapes)
                parts = self._probed(batch, [rows[: sizes[0]], rows[sizes[0] :]])
        if 0 < of_whole < len(shapes) and not self.settings.take_rows:
            (time, width, _), part = shapes[0], shapes[of_whole]
            if time == sum(sizes) and part[:2] == (sizes[0], width):
                raise Obstacle(f"{_TIME_WAS_CUT} {SUPPLY_THE_SPLIT}")
        found, tolerance = {}, probe.tolerance(trainer)
        for key, formula in whole.scalars.items():
            if len(formulas := parts.parts_of(key)) == len(sizes):
                found[key] = Combiner.learn(key.name, formula, formulas, tolerance)
        if step.training and LOSS in whole.scalars and not self.settings.loss_weight:
            rule = _nearest_rule(whole.scalars[LOSS].value, parts)
            found.setdefault(LOSS, Combiner()).rule = rule
        self._reductions, predicts = found, step.phase == "prediction"
        if predicts and _shapes(whole.output) != _shapes(self._joined_output(parts)):
            raise CannotJoin

    def _probed(self, batch: CuttableBatch, microbatches: Microbatches) -> DeferredLogs:
        """Run forward passes in which a row gives the same in any company, and undo them."""
        step, logs = self.step, DeferredLogs(self.step.trainer)
        with self.probing() as saved, step.collecting():
            for rows in microbatches:
                saved.rng.restore()  # For what the step draws from NumPy or Python.
                with probe.independent_rows(step.trainer.module, self.caveats):
                    run_microbatch(step, logs, batch.take(rows), len(rows))
        return logs

    # The whole batch's values

    def _coefficients(self, logs: DeferredLogs) -> Sequence[Weight] | None:
        """Return the weights that give the whole gradient, or None if the loss has no formula."""
        losses, causes = logs.parts_of(LOSS), self.caveats.other_causes
        if self.has_probed and self._reductions.get(LOSS, Combiner()).structure is None:
            if logs.has_uneven_counts():
                causes.add(_HIDDEN_COUNT)
            return None
        combiner = self._combiner(LOSS, losses)
        if not (alike := combiner.alike(losses)):
            if losses:
                causes.add(_TWO_PATHS)
            return None
        if combiner.has_unsteady_constant(alike):
            causes.add(_HIDDEN_COUNT)
        coefficients = combiner.coefficients(alike)
        return [coefficients.get(record.scalars.get(LOSS)) for record in logs.records]

    def _combiner(self, key: Key, parts: list[Formula]) -> Combiner:
        if learned := self._reductions.get(key):
            structures = [part.structure for part in parts]
            if learned.structure in (None, *structures) or structures[1:] != structures[:-1]:
                return learned
            self._next_probe = 0  # The formula has changed, as after a warm-up.
        return Combiner.guess(parts)

    def _whole(self, logs: DeferredLogs, key: Key, reduce_fx: object = None) -> Scalar:
        """Return the whole batch's value of a scalar, in the type that the microbatches gave."""
        combiner = self._combiner(key, parts := logs.parts_of(key))
        values, is_traced = [part.value for part in parts], bool(combiner.alike(parts))
        is_size = key.argument in ("batch_size", "weight")
        is_in_all = len(parts) == len(logs.records)
        if self._users_shares and "loss" in key.name and not is_size and is_in_all:
            value = weighted_sum(values, self._users_shares)
        elif reduce_fx in _EXTREMES and not is_traced and not is_size:
            value = _EXTREMES[reduce_fx](values)
        elif reduce_fx in ("sum", torch.sum) and not combiner.is_exact and not is_size:
            value = sum(values)
        else:
            value = combiner.value(parts)
            is_plain = combiner.structure is None and not logs.has_uneven_counts()
            if len(set(values)) > 1 and not (combiner.is_exact and (is_traced or is_plain)):
                self.caveats.averaged_logs.add(key.name)
        return _like(parts[0].result, value)

    def _joined_output(self, logs: DeferredLogs) -> Output:
        training, predicts = self.step.training, self.step.phase == "prediction"
        if not (records := [record for record in logs.records if record.output is not None]):
            return None
        outputs, rows = [record.output for record in records], [record.rows for record in records]
        if self.settings.join_outputs and predicts:
            return self.settings.join_outputs(outputs)

        def join_scalars(path: Path, values: list[Output]) -> Output:
            if not (parts := logs.parts_of(key := output_key(path, training))):
                return the_constant(values) if predicts else values[-1]
            if predicts and min(rows) == 1 and len({part.value for part in parts}) > 1:
                raise CannotJoin("a microbatch of one row gave a scalar, as squeeze() does")
            return self._whole(logs, key)

        if training:  # The loss may have the shape (1,), and is no row.
            outputs = [_with_scalar_loss(output) for output in outputs]
        try:
            return join(outputs, rows, ARRAYS, join_scalars)
        except CannotJoin as error:
            if predicts:
                raise
            self.caveats.other_causes.add(f"{error.reason}, so callbacks get the last microbatch's")
        return {**outputs[-1], "loss": join_scalars(("loss",), [])} if training else outputs[-1]


def _nearest_rule(whole: float, parts: DeferredLogs) -> Rule:
    """Return the weighting of the parts' losses that comes nearest to the whole loss."""
    losses, rows = parts.parts_of(LOSS), sum(record.rows for record in parts.records)
    as_mean, as_sum = sum(x.value * x.rows for x in losses) / rows, sum(x.value for x in losses)
    return Rule.SUM if distance(whole, as_sum) < distance(whole, as_mean) / 2 else Rule.MEAN


def _shapes(output: Output) -> list[tuple[object, ...]]:
    """List the path and the shape of each leaf."""
    leaves = nests.leaves(output)
    return [(path, *(ARRAYS.shape(leaf) if nests.is_array(leaf) else ())) for path, leaf in leaves]


def _with_scalar_loss(output: Output) -> Output:
    if torch.is_tensor(output):
        return output.reshape(())
    return {**output, "loss": output["loss"].reshape(())} if "loss" in output else output


def _like(example: Output, value: float) -> Scalar:
    if torch.is_tensor(example):
        fits = example.is_floating_point() or value % 1 == 0
        dtype = example.dtype if fits else torch.get_default_dtype()
        return torch.full(example.shape, value, dtype=dtype, device=example.device)
    return int(value) if isinstance(example, numbers.Integral) and value % 1 == 0 else value
