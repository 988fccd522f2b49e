"""Runs a Keras step once for each microbatch, on any backend, for those who set `split_step`."""

import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import keras
import numpy as np

from memguard_callbacks.adapters.keras.engine import Engine, KerasStep
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts
from memguard_callbacks.adapters.keras.microbatching.terms import (
    GRADIENT_WEIGHT,
    TOLERANCE,
    Readings,
    Terms,
)
from memguard_callbacks.adapters.keras.microbatching.users_code import users_layers, users_own
from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import sketch_stride
from memguard_callbacks.recovery.errors import UPDATE_DOES_NOT_FIT, Obstacle, Refusal
from memguard_callbacks.recovery.microbatching.batches import (
    CannotJoin,
    CuttableBatch,
    join,
    the_constant,
)
from memguard_callbacks.recovery.microbatching.driver import (
    Microbatcher,
    Microbatches,
    Parts,
    Saved,
)
from memguard_callbacks.recovery.microbatching.weights import (
    Rule,
    distance,
    gap,
    rules_for,
    shares,
    users_shares,
    weighted_sum,
)

# A term's factor changes the terms computed from it: quotient, then loss, then metric.
_MOST_ROUNDS = 5

T = TypeVar("T")
EngineT = TypeVar("EngineT", bound=Engine)


@dataclass(frozen=True)
class Mode:
    """How a microbatch runs.

    Attributes:
        probe: Only to tell sums from means, so without dropout or BatchNorm's statistics.
        gradients: Its gradients are wanted.
    """

    probe: bool
    gradients: bool


@dataclass
class MicrobatchRun:
    """What one microbatch has given. `outputs` and `readings` have an item for each shard."""

    outputs: list[Output]
    gradients: list[Nest] | None
    """The weighted sum over the microbatches so far."""
    readings: list[Readings]
    facts: Facts


class _Probe(NamedTuple):
    """Some microbatches, run in turn and then undone."""

    runs: list[MicrobatchRun]
    gradients: np.ndarray


class KerasMicrobatcher(
    Microbatcher[KerasStep, Saved, np.ndarray, list[MicrobatchRun]], Generic[EngineT, Saved]
):
    """Runs a Keras step on microbatches, with each term weighted by its true share.

    Each backend has a subclass, which also provides `save` and `restore`.

    Args:
        engine: The one that runs the phase's whole steps.
    """

    def __init__(self, engine: EngineT) -> None:
        super().__init__(engine.attempts)
        self.engine, self.model, self.kind = engine, engine.model, engine.kind
        self.terms = Terms()
        self._gradient_rule = Rule.MEAN
        self._log_rules: dict[str, Rule] = {}
        self._probe_is_due = self.kind != "predict"
        self._function: Function | None = None
        self._cache: dict[Hashable, Any] = {}
        layers = self.model._flatten_layers()
        self._stateful = next((x.name for x in layers if getattr(x, "stateful", False)), None)
        self.caveats.users_code = users_own(self.model, self.kind) + users_layers(self.model)
        if self.kind == "train":
            norms = (x for x in layers if isinstance(x, keras.layers.BatchNormalization))
            self.caveats.batch_norms.update(norm.name for norm in norms if norm.trainable)

    # What each backend provides or uses

    @abc.abstractmethod
    def run_microbatch(
        self, shards: list[Batch], term_weights: np.ndarray, mode: Mode, total: list[Nest] | None
    ) -> MicrobatchRun:
        """Run the step on one microbatch, under a `LossTracer`.

        Args:
            shards: One for each of TensorFlow's replicas. Other backends have a single one.
            term_weights: A row for each shard.
            mode: Whether it is a probe, and whether gradients are wanted.
            total: The gradients so far, to which its own are added.
        """

    @abc.abstractmethod
    def update(self, gradients: list[Nest], facts: Facts) -> None:
        """Apply the gradients. After an OOM, the engine must be able to undo that or refuse.

        Args:
            gradients: The weighted sum over all microbatches.
            facts: They have the optimizer and the variables that the step has named.
        """

    def rows_of(self, batch: Batch) -> CuttableBatch:
        """Find a batch's rows, or raise `Obstacle`."""
        return CuttableBatch(batch, self.engine.arrays, self.settings)

    def merge_shards(self, outputs: list[Output]) -> Output:
        """Combine the shards' outputs as Keras does."""
        return outputs[0]

    def to_numpy(self, tensor: Array) -> np.ndarray:
        return keras.ops.convert_to_numpy(tensor)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` has given for this key since the model was last compiled."""
        if self.step and self.step.function is not self._function:
            self._function, self._cache = self.step.function, {}
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def skips_backward(self, mode: Mode) -> bool:
        """Return whether backward can be left out. The user's own step may need its gradients."""
        if mode.gradients or self.kind != "train":
            return False
        return all(
            getattr(getattr(self.model, name), "__func__", None) is getattr(keras.Model, name)
            for name in ("train_step", "compute_loss")
        )

    # What `SplitStep` calls

    def cuttable(self, step: KerasStep) -> CuttableBatch:
        if self._stateful:
            raise Obstacle(f"{self._stateful} is stateful, and so needs all the rows.")
        return self.rows_of(step.batch)

    def run_microbatches(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: np.ndarray
    ) -> list[MicrobatchRun]:
        mode = Mode(probe=False, gradients=self.kind == "train")
        return self._run_all(batch, microbatches, weights, mode)

    def count(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: np.ndarray, saved: Saved
    ) -> list[MicrobatchRun]:
        mode = Mode(probe=False, gradients=False)
        return self._run_all(batch, microbatches, self.terms.without_writes(weights), mode)

    def is_weighted(self, done: list[MicrobatchRun], used: np.ndarray, right: np.ndarray) -> bool:
        return np.allclose(used, right, rtol=1e-6, atol=0)

    def join(
        self, batch: CuttableBatch, microbatches: Microbatches, done: list[MicrobatchRun]
    ) -> Output:
        shards = enumerate(_shard_rows(batch, microbatches))
        return self.merge_shards([self._shards_output(done, *shard) for shard in shards])

    def commit(self, done: list[MicrobatchRun]) -> None:
        # A loss that has been 0 so far, as in a warm-up, has yet to show its reduction.
        self._probe_is_due = self.terms.has_undecided_loss()
        self.terms.report(self.caveats)
        if not (gradients := done[-1].gradients):
            return
        try:
            self.update(gradients, done[-1].facts)
        except Exception as error:
            if isinstance(error, Refusal) or not self.attempts.oom_resource(error):
                raise
            self.engine.undo_attempt()
            raise Refusal(UPDATE_DOES_NOT_FIT) from None

    def weights(
        self, batch: CuttableBatch, microbatches: Microbatches, counted: list[MicrobatchRun] | None
    ) -> np.ndarray:
        """Return weights by shard, then by microbatch. Each replica reduces over its own shard."""
        loss_weight = self.settings.loss_weight if self.kind != "predict" else None
        taken = list(map(batch.take_shards, microbatches)) if loss_weight else []
        weights = []
        for shard, rows in enumerate(_shard_rows(batch, microbatches)):
            readings = [run.readings[shard] for run in counted or ()]
            given = users_shares(loss_weight, (t[shard] for t in taken)) if loss_weight else None
            weights.append(self.terms.term_weights(rows, self._gradient_rule, readings, given))
        return np.stack(weights)

    def _run_all(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: np.ndarray, mode: Mode
    ) -> list[MicrobatchRun]:
        runs, total = [], None
        for rows, term_weights in zip(microbatches, weights.swapaxes(0, 1), strict=True):
            # A microbatch without weight still counts in the metrics, but its gradient may be NaN.
            has_weight = term_weights[:, GRADIENT_WEIGHT].any()
            own_mode = mode if has_weight else Mode(mode.probe, gradients=False)
            run = self.run_microbatch(batch.take_shards(rows), term_weights, own_mode, total)
            total, run.gradients = run.gradients or total, None
            runs.append(run)
        runs[-1].gradients = total
        return runs

    def _shards_output(self, runs: list[MicrobatchRun], shard: int, rows: list[int]) -> Output:
        outputs = [run.outputs[shard] for run in runs]
        if self.kind == "predict":
            return self._join_predictions(outputs, rows)
        if not isinstance(outputs[-1], dict):
            return outputs[-1]
        logs, rows = dict(outputs[-1]), rows if any(rows) else [1] * len(rows)
        for key in _plain_logs(runs[-1]):
            weights = shares(self._log_rules.get(key, Rule.MEAN), rows)
            logs[key] = weighted_sum((self._number(output[key]) for output in outputs), weights)
        return logs

    def _join_predictions(self, outputs: list[Output], rows: list[int]) -> Output:
        if self.settings.join_outputs:
            return self.settings.join_outputs(outputs)
        if not all(map(_has_rows_first, outputs, rows)):
            raise CannotJoin
        return join(outputs, rows, self.engine.arrays, lambda _, values: the_constant(values))

    def _number(self, value: Array) -> np.ndarray:
        return np.asarray(self.to_numpy(value), np.float64)

    # Telling sums from means

    def find_reductions(self, batch: CuttableBatch) -> None:
        if self._probe_is_due:
            least = self.least_rows(batch)
            self.probe(batch.evened(), [(2, 2), (1, 1)] if least < 2 else [(least, least)])
            self._probe_is_due = False

    def compare(self, batch: CuttableBatch, sizes: Parts, gradients: bool) -> None:
        rows, mode = batch.spread(sum(sizes)), Mode(True, gradients)
        halves = [rows[: sizes[0]], rows[sizes[0] :]]
        whole = self._probe(batch, [rows], self.weights(batch, [rows], None), mode)
        weights = self.weights(batch, halves, None)
        for _ in range(_MOST_ROUNDS):
            parts = self._probe(batch, halves, weights, mode)
            self._learn(whole, parts, sizes)
            used, weights = weights, self.weights(batch, halves, parts.runs)
            if self.is_weighted(parts.runs, used, weights):
                break
        self._learn_logs(whole, parts, sizes)

    def _probe(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: np.ndarray, mode: Mode
    ) -> _Probe:
        with self.probing():
            runs = self._run_all(batch, microbatches, weights, mode)
        sketch, runs[-1].gradients = self._sketch(runs[-1].gradients), None
        return _Probe(runs, sketch)

    def _sketch(self, tensors: Nest) -> np.ndarray:
        """Sample a few hundred elements of each tensor, as one vector."""
        picked = [np.zeros(0)]
        for tensor in keras.tree.flatten(tensors):
            if tensor is not None and (flat := np.ravel(self.to_numpy(tensor))).dtype != object:
                picked.append(flat[:: sketch_stride(flat.size)].real.astype(np.float64))
        return np.concatenate(picked)

    def _learn(self, whole: _Probe, parts: _Probe, rows: Sequence[int]) -> None:
        # All replicas run the same code, so the first one's readings give the rules.
        expected = whole.runs[0].readings[0]
        changed = self.terms.learn(expected, [run.readings[0] for run in parts.runs], rows)
        if changed or self.settings.loss_weight:
            return
        # A loss the tracer can't see may be a sum. With equal parts, that is twice their mean.
        is_mean = self._gradient_rule is Rule.MEAN
        other = parts.gradients * (2 if is_mean else 0.5)
        if distance(whole.gradients, other) < distance(whole.gradients, parts.gradients) / 2:
            self._gradient_rule = Rule.SUM if is_mean else Rule.MEAN

    def _learn_logs(self, whole: _Probe, parts: _Probe, rows: Sequence[int]) -> None:
        """Find how the logs that are no metric's combine."""
        for key in _plain_logs(whole.runs[0]):
            values = [self._number(run.outputs[0][key]) for run in parts.runs]
            expected = self._number(whole.runs[0].outputs[0][key])
            rules = rules_for(key, float(np.max(expected, initial=0)))
            found = {rule: weighted_sum(values, shares(rule, rows)) for rule in rules}
            fits = (rule for rule in rules if gap(expected, found[rule]) <= TOLERANCE)
            self._log_rules[key] = rule = next(fits, Rule.MEAN)
            if rule is Rule.MEAN and "loss" not in key:
                self.caveats.averaged_logs.add(key)


def _shard_rows(batch: CuttableBatch, microbatches: Microbatches) -> list[list[int]]:
    """Count, for each shard, its rows in each microbatch."""
    return [list(rows) for rows in zip(*map(batch.shard_rows, microbatches), strict=True)]


def _has_rows_first(output: Output, rows: int) -> bool:
    shapes = (tuple(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(output))
    return not rows or all(
        shape[0] == rows or (shape[0] % rows == 0 and rows not in shape)
        for shape in filter(None, shapes)
    )


def _plain_logs(run: MicrobatchRun) -> list[str]:
    logs = run.outputs[0] if isinstance(run.outputs[0], dict) else {}
    return [
        key
        for key, value in logs.items()
        if key not in run.facts.stateful_logs
        and (keras.ops.is_tensor(value) or isinstance(value, (int, float)))
    ]
