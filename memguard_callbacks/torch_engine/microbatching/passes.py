"""One pass of a torch step over some microbatches, with what they log held back until its end."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Nest, Output
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.torch import compiler_is_loaded
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.torch_engine.arrays import detached
from memguard_callbacks.torch_engine.microbatching.formulas import (
    Formula,
    LossTracer,
    Scalar,
    is_scalar,
)
from memguard_callbacks.torch_engine.step import TorchStep
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo import MetricState, is_metric

if TYPE_CHECKING:
    from torchmetrics import Metric


_HELD = object()
# A weight for a microbatch's loss, or one for each leaf of its formula. None for no backward.
Weight = float | list[float] | None


class Key(NamedTuple):
    """A scalar's place in the step.

    Attributes:
        name: For people.
        kind: "output", "log", or a metric's method.
        occurrence: How many calls with this name and kind the microbatch made before.
        argument: Its position or keyword in that call.
    """

    name: str
    kind: str
    occurrence: int = 0
    argument: int | str | None = None

    def at(self, argument: int | str) -> "Key":
        return self._replace(argument=argument)


@dataclass
class MicrobatchRecord:
    """What one microbatch's step has returned and logged."""

    rows: int
    output: Output = None
    target_counts: list[float] = field(default_factory=list)
    scalars: dict[Key, Formula] = field(default_factory=dict)


def output_key(path: tuple[Any, ...], training: bool) -> Key:
    return Key("loss" if training and not path else ".".join(map(str, path)) or "output", "output")


LOSS: Key = output_key((), training=True)


class DeferredLogs:
    """One pass over the microbatches. `self.log` and scalar metric updates wait for `replay`."""

    def __init__(self, trainer: TorchTrainer) -> None:
        self.records: list[MicrobatchRecord] = []
        self._trainer = trainer
        self._held: dict[Key, tuple[Function, tuple[object, ...], dict[str, object]]] = {}
        # By id: a metric's hash changes with its state.
        self._called: dict[int, Any] = {}
        self._batch_states: dict[int, MetricState] = {}
        self._logged_metric_values: dict[Key, int] = {}
        self._seen: Counter[Any] = Counter()
        self._tracer = LossTracer()
        self._in_metric = False

    @contextmanager
    def microbatch(self, rows: int) -> Iterator[None]:
        self.records.append(MicrobatchRecord(rows))
        self._seen.clear()
        self._tracer = LossTracer()
        with ExitStack() as stack:
            if method := self._trainer.log_method:
                stack.enter_context(patch(self._trainer.module, method, self._log))
            for name, metric in self._trainer.inventory.metrics.items():
                for method in ("forward", "update"):
                    around = functools.partial(self._call_metric, name, method)
                    stack.enter_context(patch(metric, method, around))
            stack.enter_context(self._tracer)
            yield

    def note_output(self, output: Output, training: bool) -> None:
        for path, leaf in nests.leaves(output):
            # Long lists of numbers are rows. A training loss may have the shape (1,).
            is_loss = training and path in ((), ("loss",)) and torch.is_tensor(leaf)
            if is_loss or (is_scalar(leaf) and not any(isinstance(k, int) and k > 8 for k in path)):
                self._note_scalar(output_key(path, training), leaf)

    def settle(self, output: Output) -> None:
        record = self.records[-1]
        record.output = detached(output)
        record.target_counts = [float(count) for count in self._tracer.target_counts]
        for formula in record.scalars.values():
            formula.settle()
        self._tracer = LossTracer()

    def parts_of(self, key: Key) -> list[Formula]:
        """List a scalar's formula in each microbatch that has it."""
        return [record.scalars[key] for record in self.records if key in record.scalars]

    def has_uneven_counts(self) -> bool:
        """Return whether some loss had more targets to a row in one microbatch than in another."""
        per_row = [sum(record.target_counts) / record.rows for record in self.records]
        return max(per_row) - min(per_row) > 1e-6 * max(per_row)

    def replay(self, whole: Callable[[Key, Any], Any], logged: dict[str, int]) -> None:
        """Make the held calls, with `whole(key, reduce_fx)` for each scalar argument.

        `logged` counts the calls of `self.log` that have been made for this batch already.
        """
        values = {}
        for identity, metric in self._called.items():
            with self._batch_state_of(metric):
                values[identity] = metric.compute()
            metric._forward_cache = values[identity]  # It is what a trainer logs for the metric.

        def filled(place: Key, value: object, reduce_fx: object) -> object:
            if place in self._logged_metric_values:
                return values[self._logged_metric_values[place]]
            return whole(place, reduce_fx) if value is _HELD else value

        for key in sorted(self._held, key=lambda key: key.kind == "log"):
            if key.kind != "log" or key.occurrence >= logged.get(key.name, 0):
                function, args, kwargs = self._held[key]
                reduce_fx = kwargs.get("reduce_fx")
                function(
                    *(filled(key.at(at), value, reduce_fx) for at, value in enumerate(args)),
                    **{name: filled(key.at(name), v, reduce_fx) for name, v in kwargs.items()},
                )

    def _note_scalar(self, key: Key, value: Scalar) -> None:
        self.records[-1].scalars[key] = self._tracer.formula(value, self.records[-1].rows)

    def _log(self, log: Callable[..., None], name: str, value: Nest, *args: Any, **kw: Any) -> None:
        if torch.is_tensor(value) and value.numel() == 1 and value.ndim:
            value = value.squeeze()
        key = self._hold(name, "log", functools.partial(log, name), (value, *args), kw)
        for identity, metric in self._called.items():
            if value is metric._forward_cache:  # As in `self.log("f1", self.f1(preds, y))`.
                self._logged_metric_values[key.at(0)] = identity
                self.records[-1].scalars.pop(key.at(0), None)

    def _hold(self, name: str, kind: str, function: Function, args: Nest, kwargs: Nest) -> Key:
        key = Key(name, kind, self._seen[name, kind])
        self._seen[name, kind] += 1

        def held(place: int | str, value: object) -> Any:
            if not is_scalar(value):
                return value
            self._note_scalar(key.at(place), value)
            return _HELD

        args = tuple(held(index, value) for index, value in enumerate(args))
        kwargs = {keyword: held(keyword, value) for keyword, value in kwargs.items()}
        self._held[key] = function, args, kwargs
        return key

    def _call_metric(
        self, name: str, method: str, original: Function, /, *args: Nest, **kwargs: Nest
    ) -> Nest:
        metric = self._trainer.inventory.metrics[name]
        if self._in_metric:
            return original(*args, **kwargs)
        value = args[0] if args else kwargs.get("value")
        is_aggregator = isinstance(metric, loaded("torchmetrics").aggregation.BaseAggregator)
        if is_aggregator and is_scalar(value):  # One number a batch.
            self._hold(name, method, original, args, kwargs)
            return value
        self._in_metric = True
        try:
            result = original(*args, **kwargs)
            if method == "forward":
                self._called[id(metric)] = metric
                with self._batch_state_of(metric):
                    metric.update(*args, **kwargs)
        finally:
            self._in_metric = False
        return result

    @contextmanager
    def _batch_state_of(self, metric: "Metric") -> Iterator[None]:
        """Swap in a state that has seen only this batch, for the metric's value on the step."""
        family = [m for m in metric.modules() if is_metric(m)]
        running = MetricState(family)
        try:
            with torch.no_grad():
                if id(metric) in self._batch_states:
                    self._batch_states[id(metric)].restore()
                else:
                    metric.reset()
                    for member in family:
                        member._to_sync = False  # A step's value doesn't gather all ranks' states.
                yield
                self._batch_states[id(metric)] = MetricState(family)
        finally:
            running.restore()


def run_microbatch(
    step: TorchStep, logs: DeferredLogs, microbatch: Batch, rows: int, weight: Weight = None
) -> None:
    """Run a step on some rows, add a record to `logs`, and add its weighted gradients."""
    alone, around = step.trainer.replica.alone(), step.around_microbatch(microbatch)
    with uncompiled(), step.attempts.limit, alone, around:
        with logs.microbatch(rows):
            output = step.call(microbatch)
        logs.note_output(output, step.training)
        objective = _objective(logs.records[-1].scalars.get(LOSS), weight)
        logs.settle(output)
        del output, microbatch
        if objective is not None and step.training:
            is_later = len(logs.records) > 1
            with step.trainer.gradients.counting_instalments() if is_later else nullcontext():
                step.trainer.backward(objective)


def run_again(step: TorchStep) -> Output:
    """Run a step that has been undone as a single microbatch, whose batch need not be cuttable."""
    if step.is_reentrant and step.trainer.gradients.has_finished_some:
        raise Refusal("reentrant checkpoints hide which gradients were whole when it failed.")
    logs, batch = DeferredLogs(step.trainer), step.batch
    step.note_state()
    with step.collecting():
        run_microbatch(step, logs, batch, 1, 1.0)
    logs.replay(lambda key, _: logs.parts_of(key)[0].result, step.shared_logs)
    return logs.records[0].output


def uncompiled() -> AbstractContextManager[object]:
    """Run `torch.compile`d code as written: the guard must see inside a microbatch's step."""
    return torch.compiler.set_stance("force_eager") if compiler_is_loaded() else nullcontext()


def _objective(loss: Formula | None, weight: Weight) -> torch.Tensor | None:
    if loss is None or not weight:
        return None
    if not isinstance(weight, list):
        return loss.result * weight if loss.result.requires_grad else None
    # Straight from the reductions: the user's own division is 0/0 for a microbatch with no target.
    terms = [leaf.value * w for leaf, w in zip(loss.leaves, weight, strict=False) if w]
    return sum(terms[1:], terms[0]) if terms else None
