"""Runs a Keras step once for each microbatch, on any backend, for those who set `split_step`."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from memguard_callbacks.adapters.keras.engine import KerasStep
from memguard_callbacks.adapters.keras.microbatching.engine import (
    AnyMicrobatchEngine,
    MicrobatchRun,
    Mode,
)
from memguard_callbacks.adapters.keras.microbatching.terms import (
    GRADIENT_WEIGHT,
    TOLERANCE,
    Readings,
)
from memguard_callbacks.adapters.keras.stock import users_layers, users_own
from memguard_callbacks.aliases import Array, Output
from memguard_callbacks.recovery.errors import Obstacle, Refusal, release
from memguard_callbacks.recovery.microbatching.batches import (
    CannotJoin,
    CuttableBatch,
    FailsOnFewRows,
    join,
    the_constant,
)
from memguard_callbacks.recovery.microbatching.driver import Microbatcher, Microbatches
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


class _Probe(NamedTuple):
    """Some microbatches, run in turn and then undone."""

    runs: list[MicrobatchRun]
    gradients: np.ndarray


class KerasMicrobatcher(Microbatcher[KerasStep, object, Array, list[MicrobatchRun]]):
    """Runs a Keras step on microbatches, with each term weighted by its true share."""

    def __init__(self, engine: AnyMicrobatchEngine) -> None:
        super().__init__()
        model, self._training = engine.model, engine.kind == "train"
        own = users_own(model, engine.kind)
        own += users_layers(model)
        self.caveats.users_code = own
        layers = model._flatten_layers()
        self._stateful = next((x.name for x in layers if getattr(x, "stateful", False)), None)
        self.caveats.batch_norms.update(
            layer.name
            for layer in layers
            if isinstance(layer, keras.layers.BatchNormalization)
            and layer.trainable
            and self._training
        )
        self._engine = engine
        self._terms = engine.terms
        self._settings = engine.attempts.run.settings
        self._gradient_rule = Rule.MEAN
        self._log_rules: dict[str, Rule] = {}
        self._probe_is_due = engine.kind != "predict"

    def cuttable(self, step: KerasStep) -> CuttableBatch:
        if self._stateful:
            raise Obstacle(f"{self._stateful} is stateful, and so needs all the rows.")
        return self._engine.cuttable(step.batch)

    def save(self) -> object:
        return self._engine.save()

    def restore(self, saved: object) -> None:
        self._engine.restore(saved)

    def run_microbatches(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: Array
    ) -> list[MicrobatchRun]:
        return self._run_all(
            batch, microbatches, weights, Mode(probe=False, gradients=self._training)
        )

    def count(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: Array, saved: object
    ) -> list[MicrobatchRun]:
        counting = Mode(probe=False, gradients=False)
        return self._run_all(batch, microbatches, self._terms.without_writes(weights), counting)

    def is_weighted(self, done: list[MicrobatchRun], used: Array, right: Array) -> bool:
        return np.allclose(used, right, rtol=1e-6, atol=0)

    def join(
        self, batch: CuttableBatch, microbatches: Microbatches, done: list[MicrobatchRun]
    ) -> Output:
        return self._engine.merged(self._outputs(done, _shard_rows(batch, microbatches)))

    def commit(self, done: list[MicrobatchRun]) -> None:
        # A loss that has been 0 so far, as in a warm-up, has yet to show its reduction.
        self._probe_is_due = self._terms.has_undecided_loss()
        self._terms.report(self.caveats)
        if gradients := done[-1].gradients:
            self._engine.update(gradients, done[-1].facts)

    def _run_all(
        self, batch: CuttableBatch, microbatches: Microbatches, term_weights: np.ndarray, mode: Mode
    ) -> list[MicrobatchRun]:
        runs, total = [], None
        for rows, vectors in zip(microbatches, term_weights.swapaxes(0, 1), strict=True):
            # A microbatch without weight still counts in the metrics, but its gradient may be NaN.
            has_weight = vectors[:, GRADIENT_WEIGHT].any()
            microbatch_mode = mode if has_weight else Mode(mode.probe, gradients=False)
            run = self._engine.run_microbatch(
                batch.take_shards(rows), vectors, microbatch_mode, total
            )
            total, run.gradients = run.gradients or total, None
            runs.append(run)
            self.caveats.batch_norms |= run.facts.batch_norms
            self.caveats.changed_state |= run.facts.changed_state
            self.caveats.draws_random_numbers |= run.facts.draws_random_numbers
        runs[-1].gradients = total
        return runs

    def find_reductions(self, batch: CuttableBatch) -> None:
        if self._probe_is_due:
            self._find_reductions(batch.evened())
            self._probe_is_due = False

    def weights(
        self, batch: CuttableBatch, microbatches: Microbatches, counted: list[MicrobatchRun] | None
    ) -> np.ndarray:
        """Return weights by shard, then by microbatch. Each replica reduces over its own shard."""
        loss_weight = self._settings.loss_weight if self._engine.kind != "predict" else None
        taken = (
            [batch.take_shards(microbatch) for microbatch in microbatches] if loss_weight else []
        )
        return np.stack(
            [
                self._terms.term_weights(
                    rows,
                    self._gradient_rule,
                    _readings(counted, shard) if counted else None,
                    users_shares(loss_weight, (t[shard] for t in taken)) if loss_weight else None,
                )
                for shard, rows in enumerate(_shard_rows(batch, microbatches))
            ]
        )

    def _outputs(self, runs: list[MicrobatchRun], shard_rows: list[list[int]]) -> list[Output]:
        return [self._shards_output(runs, shard, rows) for shard, rows in enumerate(shard_rows)]

    def _shards_output(self, runs: list[MicrobatchRun], shard: int, rows: list[int]) -> Output:
        outputs = [run.outputs[shard] for run in runs]
        if self._engine.kind == "predict":
            return self.join_predictions(outputs, rows)
        if not isinstance(outputs[-1], dict):
            return outputs[-1]
        logs, rows = dict(outputs[-1]), rows if any(rows) else [1] * len(rows)
        for key in _plain_logs(runs[-1]):
            weights = shares(self._log_rules.get(key, Rule.MEAN), rows)
            logs[key] = weighted_sum(
                (self._number(microbatch[key]) for microbatch in outputs), weights
            )
        return logs

    def join_predictions(self, outputs: list[Output], rows: list[int]) -> Output:
        if self._settings.join_outputs:
            return self._settings.join_outputs(outputs)
        if not all(map(_has_rows_first, outputs, rows)):
            raise Obstacle(
                "the rows of the predictions are not on axis 0. Pass MemGuard(join_outputs=...)."
            )
        try:
            return join(outputs, rows, self._engine.arrays, lambda _, values: the_constant(values))
        except CannotJoin as error:
            raise Obstacle(f"{error}. Pass MemGuard(join_outputs=...).") from None

    def _number(self, value: Array) -> np.ndarray:
        return np.asarray(self._engine.to_numpy(value), np.float64)

    def _find_reductions(self, batch: CuttableBatch) -> None:
        """Tell which of the user's own numbers are sums over the rows, and which are means.

        Nothing declares that, so a few rows run together and then in halves.
        """
        attempts = self._engine.attempts
        least = -(-self._settings.min_batch_size // batch.replicas)
        for half in (2, 1) if least < 2 else (least,):
            # The whole batch has just failed. Without gradients, it may still fit.
            for gradients in (True, False) if self._training else (False,):
                if 2 * half + gradients <= batch.rows:
                    _, error = attempts.attempt(self._compare_halves, batch, half, gradients)
                    if error is None:
                        return
                    release(error)
        self.caveats.unchecked = True

    def _compare_halves(self, batch: CuttableBatch, half: int, gradients: bool) -> None:
        rows, mode = batch.spread(2 * half), Mode(True, gradients)
        halves = [rows[:half], rows[half:]]
        whole = self._probe(batch, [rows], self.weights(batch, [rows], None), mode)
        weights = self.weights(batch, halves, None)
        for _ in range(_MOST_ROUNDS):
            parts = self._probe(batch, halves, weights, mode)
            self._learn(whole, parts, (half, half))
            used, weights = weights, self.weights(batch, halves, parts.runs)
            if self.is_weighted(parts.runs, used, weights):
                break
        self._learn_logs(whole, parts, (half, half))

    def _probe(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: Array, mode: Mode
    ) -> _Probe:
        engine, saved = self._engine, self._engine.save()
        try:
            runs = self._run_all(batch, microbatches, weights, mode)
        except Exception as error:
            if isinstance(error, Refusal) or engine.attempts.oom_resource(error):
                raise
            raise FailsOnFewRows(error) from None
        finally:
            engine.restore(saved)
        sketch, runs[-1].gradients = engine.sketch(runs[-1].gradients), None
        return _Probe(runs, sketch)

    def _learn(self, whole: _Probe, parts: _Probe, rows: Sequence[int]) -> None:
        # All replicas run the same code, so the first one's readings give the rules.
        expected = whole.runs[0].readings[0]
        changed = self._terms.learn(expected, _readings(parts.runs, 0), rows)
        if changed or self._settings.loss_weight:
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
            fits = (
                r
                for r in rules
                if gap(expected, weighted_sum(values, shares(r, rows))) <= TOLERANCE
            )
            self._log_rules[key] = rule = next(fits, Rule.MEAN)
            if rule is Rule.MEAN and "loss" not in key:
                self.caveats.averaged_logs.add(key)


def _shard_rows(batch: CuttableBatch, microbatches: Microbatches) -> list[list[int]]:
    """Count, for each shard, its rows in each microbatch."""
    return [list(rows) for rows in zip(*map(batch.shard_rows, microbatches), strict=True)]


def _readings(runs: list[MicrobatchRun], shard: int) -> list[Readings]:
    return [run.readings[shard] for run in runs]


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
