"""Runs the model's own step on one microbatch, weighing its terms and holding back its update.

It acts while the step's Python code runs, which for TensorFlow and JAX is once, during tracing.
"""

import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import keras
from keras import ops
from keras.src import backend
from keras.src.losses import loss as loss_module

from memguard_callbacks import patching
from memguard_callbacks.adapters.keras.microbatching.terms import (
    GRADIENT_WEIGHT,
    ROW_SHARE,
    Kind,
    Terms,
)
from memguard_callbacks.aliases import Array, Nest, Output
from memguard_callbacks.patching import Around, Function, patch
from memguard_callbacks.recovery.errors import Obstacle, unsupported
from memguard_callbacks.recovery.microbatching.driver import Caveats

_LIBRARIES = ("keras", "tensorflow", "jax", "torch", "memguard_callbacks")
_DIVISIONS = [(ops, name) for name in ("divide", "true_divide", "divide_no_nan")]


@dataclass
class Facts:
    """What running a step's code has shown about its logs and its update."""

    stateful_logs: set[str] = field(default_factory=set)
    """The keys whose values are a metric's running result."""
    optimizer: keras.optimizers.Optimizer = None
    variables: list[keras.Variable] | None = None
    gradient_count: int = 0


class LossTracer:
    """Follows one run of the step's code. Each backend has a subclass.

    Args:
        model: The one whose step it is.
        terms: Gives each number that reduces over rows its slot in `term_weights`.
        caveats: Hears of each way in which microbatches differ from the whole batch.
        term_weights: This microbatch's row of `Terms.term_weights`, as a tensor.
        probe: Switch off dropout and BatchNorm's coupling, and export values as well as counts.

    Attributes:
        exported: Each term's value and count, by its slot.
        assigned: The `id` of each variable that the step has assigned to.
        may_be_empty: The microbatch may have no rows, as on a replica whose shard is short.
    """

    divisions: Sequence[tuple[object, str]] = ()
    """The owners and names of the backend's own functions that divide."""
    means: Sequence[tuple[object, str]] = ()
    """Those of its means, which may be over only the valid targets."""

    def __init__(
        self, model: keras.Model, terms: Terms, caveats: Caveats, term_weights: Array, probe: bool
    ) -> None:
        self.facts = Facts()
        self.exported: dict[int, tuple[Array, Array]] = {}
        self.assigned: set[int] = set()
        self.may_be_empty = False
        self._model, self._terms, self._caveats = model, terms, caveats
        self._term_weights, self._probe = term_weights, probe
        self._seen: Counter[tuple[Kind, str]] = Counter()
        self._gradients: list[Array] | None = None
        self._weighted = False
        self._in_metric = self._in_batch_norm = 0
        self._results: list[Array] = []
        self._metric_variables: set[int] = set()

    def is_reachable(self) -> bool:
        """Return whether values can leave from here. Those in a nested graph or a loop can't."""
        return True

    def export(self, slot: int, value: Array, count: Array) -> None:
        """Hand a term's two scalars to the host."""
        self.exported[slot] = value, count

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Trace the step that runs within the block."""
        sites: list[tuple[object, str, Around]] = [
            (loss_module, "reduce_weighted_values", self._reduce_loss),
            (keras.layers.Layer, "add_loss", self._add_loss),
            (keras.layers.BatchNormalization, "call", self._normalise),
            (keras.metrics.Mean, "update_state", functools.partial(self._track, Kind.TRACKED)),
            (keras.metrics.Sum, "update_state", functools.partial(self._track, Kind.SUMMED)),
            (keras.Variable, "assign", self._assign),
            (backend.random, "dropout", self._dropout),
            *((*site, self._divide) for site in (*_DIVISIONS, *self.divisions)),
            *((*site, self._average) for site in ((ops, "mean"), *self.means)),
        ]
        with ExitStack() as stack:
            for site in sites:
                stack.enter_context(patch(*site, this_thread=True))
            for metric in {id(metric): metric for metric in self._model.metrics}.values():
                stack.enter_context(patch(metric, "result", self._result))
            stack.enter_context(intercepting_optimizers("apply", self._apply))
            stack.enter_context(intercepting_optimizers("stateless_apply", self._stateless_apply))
            stack.enter_context(intercepting_optimizers("scale_loss", self._scale_loss))
            yield

    def note_logs(self, logs: Output) -> None:
        """Tell the logs that are a metric's running result from those of this microbatch alone."""
        if isinstance(logs, dict):
            results = {id(leaf) for leaf in keras.tree.flatten(self._results)}
            # Keras 3.13 turns eager results into floats.
            has_floats = any(isinstance(value, float) for value in logs.values())
            numbers = _as_floats(self._results) if has_floats else set()
            self.facts.stateful_logs = {
                key
                for key, value in logs.items()
                if (isinstance(value, float) and value in numbers)
                or all(id(leaf) in results for leaf in keras.tree.flatten(value))
            }

    def gradients(self) -> tuple[list[Array], Array]:
        """Return what the step gave its optimizer, and the weight that is still to be applied."""
        if self._gradients is None:
            if self._model.trainable_weights:
                raise Obstacle(unsupported("whose train_step doesn't call a Keras optimizer"))
            return [], 1.0
        return self._gradients, 1.0 if self._weighted else self._term_weights[GRADIENT_WEIGHT]

    # The update

    def _apply(
        self,
        _: object,
        optimizer: keras.optimizers.Optimizer,
        grads: Iterable[Array],
        trainable_variables: Iterable[keras.Variable] | None = None,
    ) -> None:
        if self._gradients is not None:
            raise Obstacle(unsupported("that has several optimizers or updates, as a GAN does"))
        if not self.is_reachable():
            raise Obstacle(unsupported("whose update is inside a condition or a nested function"))
        if any(v.overwrite_with_gradient for v in self._model.trainable_variables):
            raise Obstacle(unsupported("whose gradients overwrite variables, as in float8"))
        self._gradients = list(grads)
        self.facts.gradient_count = len(self._gradients)
        self.facts.optimizer = optimizer
        self.facts.variables = None if trainable_variables is None else list(trainable_variables)

    def _stateless_apply(
        self,
        _: object,
        optimizer: keras.optimizers.Optimizer,
        optimizer_variables: Iterable[Array],
        grads: Iterable[Array],
        trainable_variables: Iterable[Array],
    ) -> tuple[list[Array], list[Array]]:
        self._apply(None, optimizer, grads)
        return list(trainable_variables), list(optimizer_variables)

    def _scale_loss(
        self, original: Function, optimizer: keras.optimizers.Optimizer, loss: Array
    ) -> Array:
        # Weighting before the backward pass keeps float16 gradients in the whole batch's range.
        if not self.is_reachable():
            return original(optimizer, loss)
        self._weighted = True
        return original(optimizer, loss * ops.cast(self._term_weights[GRADIENT_WEIGHT], loss.dtype))

    # Losses

    def _reduce_loss(
        self,
        original: Function,
        values: Array,
        sample_weight: Array = None,
        mask: Array = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: str | None = None,
    ) -> Array:
        with patch(
            loss_module.ops, "divide_no_nan", _divide_with_finite_gradient, this_thread=True
        ):
            loss = original(values, sample_weight, mask, reduction, dtype)
        if reduction in (None, "none") or not self.is_reachable():
            return loss
        if _is_scalar(values):
            return self._weigh(Kind.OPAQUE_LOSS, "loss", loss)
        loss = ops.sum(loss)  # Keras leaves an empty vector unreduced.
        if reduction == "sum":
            return self._weigh(Kind.SUM_LOSS, "loss", loss)
        count = _denominator(values, sample_weight, mask, reduction)
        return self._weigh(Kind.MEAN_LOSS, "loss", loss, count)

    def _add_loss(self, original: Function, layer: keras.layers.Layer, loss: Array) -> None:
        def weigh(x: Array) -> Array:
            if not ops.is_tensor(x) or not keras.backend.is_float_dtype(x.dtype):
                return x
            return self._weigh(Kind.OPAQUE_LOSS, layer.name, ops.sum(x))  # As compute_loss does.

        original(layer, keras.tree.map_structure(weigh, loss) if self.is_reachable() else loss)

    def _divide(self, original: Function, *args: Any, **kwargs: Any) -> Array:
        """Weigh a quotient by its denominator, as for a masked mean written by hand."""
        quotient = original(*args, **kwargs)
        if len(args) != 2 or not (place := self._users_scalar(quotient)):
            return quotient
        numerator, denominator = (ops.cast(x, quotient.dtype) for x in args)
        # An empty microbatch's denominator is often clamped to 1.
        is_empty = ops.logical_and(ops.equal(numerator, 0), ops.less_equal(denominator, 1))
        count = ops.where(is_empty, ops.zeros_like(denominator), denominator)
        factor = ops.cast(self._factor(Kind.QUOTIENT, place, 0.0, count), quotient.dtype)
        safe = ops.where(ops.equal(factor, 0), ops.ones_like(denominator), denominator)
        return original(numerator, safe, **kwargs) * factor

    def _average(self, original: Function, *args: Any, **kwargs: Any) -> Array:
        mean = original(*args, **kwargs)
        if not args or not ops.is_tensor(args[0]) or not (place := self._users_scalar(mean)):
            return mean
        return self._weigh(Kind.QUOTIENT, place, mean, ops.size(args[0]))

    def _users_scalar(self, value: Array) -> str | None:
        """Name the line of the user's code that has just computed this scalar, if it is one."""
        if self._in_metric or not ops.is_tensor(value) or not _is_scalar(value):
            return None
        caller = sys._getframe(3)
        while caller.f_back and _only_passes_on(caller):
            caller = caller.f_back
        in_library = caller.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
        if in_library or not self.is_reachable():
            return None
        return f"{caller.f_code.co_filename}:{caller.f_lineno}"

    # Metrics

    def _track(
        self,
        kind: Kind,
        original: Function,
        metric: keras.metrics.Metric,
        values: Array,
        sample_weight: Array = None,
    ) -> object:
        if _is_scalar(values) and self.is_reachable():
            values = self._weigh(kind, metric.name, ops.cast(values, metric.dtype))
            if sample_weight is None and kind is Kind.TRACKED:
                # Together, the microbatches count once.
                sample_weight = self._term_weights[ROW_SHARE]
        return original(metric, values, sample_weight)

    def _result(self, original: Function) -> Nest:
        self._in_metric += 1
        try:
            self._results.append(result := original())
        finally:
            self._in_metric -= 1
        return result

    # State

    def _normalise(
        self,
        original: Function,
        layer: keras.layers.Layer,
        inputs: Array,
        training: bool | None = None,
        **kw: Any,
    ) -> Array:
        if training and layer.trainable:
            self._caveats.batch_norms.add(layer.name)
        self._in_batch_norm += 1
        try:
            return original(layer, inputs, training=training and not self._probe, **kw)
        finally:
            self._in_batch_norm -= 1

    def _assign(self, original: Function, variable: keras.Variable, value: Array) -> object:
        self.assigned.add(id(variable))
        is_seed = variable.name == "seed_generator_state"
        self._caveats.draws_random_numbers |= is_seed
        if self._in_batch_norm and self.may_be_empty:  # Statistics of no rows are NaN.
            value = ops.where(ops.equal(self._term_weights[ROW_SHARE], 0), variable, value)
        if is_seed or self._in_batch_norm or self._belongs_to_metric(variable):
            return original(variable, value)
        if not self.is_reachable():
            self._caveats.changed_state.add(variable.path)
            return original(variable, value)
        old, new = ops.cast(variable, variable.dtype), ops.cast(value, variable.dtype)
        change = ops.sum(ops.cast(new, "float32") - ops.cast(old, "float32"))
        gate = self._factor(Kind.WRITE, variable.path, change, is_counter=variable.shape == ())
        if self._probe:
            return old
        return original(variable, ops.where(ops.equal(gate, 0), old, new))

    def _belongs_to_metric(self, variable: keras.Variable) -> bool:
        if id(variable) not in self._metric_variables:  # Metrics may be built in mid-step.
            self._metric_variables = set(map(id, self._model.metrics_variables))
        return id(variable) in self._metric_variables

    def _dropout(self, original: Function, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        self._caveats.draws_random_numbers = True
        return inputs if self._probe else original(inputs, *args, **kwargs)

    # Weights

    def _weigh(self, kind: Kind, name: str, value: Array, count: Array = None) -> Array:
        factor = ops.cast(self._factor(kind, name, value, count), value.dtype)
        return ops.where(ops.equal(factor, 0), ops.zeros_like(value), value * factor)

    def _factor(
        self, kind: Kind, name: str, value: Array, count: Array = None, is_counter: bool = False
    ) -> Array:
        term = self._terms.get(kind, name, self._seen[kind, name])
        term.is_counter = is_counter
        self._seen[kind, name] += 1
        if self._probe or count is not None:
            pair = (value if self._probe else 0.0, 0.0 if count is None else count)
            self.export(term.slot, *(_plain(x) for x in pair))
        return self._term_weights[term.slot]


@contextmanager
def intercepting_optimizers(method: str, around: Around) -> Iterator[None]:
    """Call `around(original, optimizer, ...)` for a method of any Keras optimizer.

    A custom step may use optimizers other than `model.optimizer`. Calls that one optimizer
    makes to another, or to its base class, pass straight through.
    """
    depth = 0

    def outermost(original: Function, *args: Any, **kwargs: Any) -> object:
        nonlocal depth
        depth += 1
        try:
            return around(original, *args, **kwargs) if depth == 1 else original(*args, **kwargs)
        finally:
            depth -= 1

    classes = _subclasses(keras.optimizers.Optimizer)
    owners = {base for cls in classes for base in cls.__mro__ if method in vars(base)}
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(patch(owner, method, outermost, this_thread=True))
        yield


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def _only_passes_on(frame: FrameType) -> bool:
    """Tell whether a frame only forwards a call, as patches and torch's function modes do."""
    return frame.f_globals is vars(patching) or frame.f_code.co_name == "__torch_function__"


def _divide_with_finite_gradient(original: Function, x: Array, y: Array) -> Array:
    """Divide safely. Keras 3.13's gradient is NaN at 0, as for a microbatch without weight."""
    is_zero = ops.equal(y, 0)
    quotient = original(x, ops.where(is_zero, ops.ones_like(y), y))
    return ops.where(is_zero, ops.zeros_like(quotient), quotient)


def _plain(number: Array) -> Array:
    return ops.stop_gradient(ops.cast(ops.convert_to_tensor(number), "float32"))


def _as_floats(results: list[Array]) -> set[float]:
    numbers = set()
    for result in keras.tree.flatten(results):
        with suppress(Exception):  # It is symbolic, or no scalar.
            numbers.add(float(ops.stop_gradient(result)))
    return numbers


def _is_scalar(value: object) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "shape", None) == ()


def _denominator(values: Array, sample_weight: Array, mask: Array, reduction: str) -> Array:
    if reduction == "mean_with_sample_weight" and sample_weight is not None:
        weights = ops.cast(sample_weight, "float32")
        return ops.sum(loss_module.apply_mask(weights, mask, "float32", reduction))
    return ops.size(values) if mask is None else ops.sum(ops.cast(mask, "float32"))
