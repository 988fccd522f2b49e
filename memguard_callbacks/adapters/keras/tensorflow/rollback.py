"""Brings back TensorFlow variables that a failed step has wrecked."""

import ctypes
import operator
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from memguard_callbacks.adapters.keras.optimizer_state import variables_of
from memguard_callbacks.adapters.keras.tensorflow.replicas import copies_of
from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.graph_engine.tensorflow.stages import pin
from memguard_callbacks.recovery.errors import TORN_WEIGHTS
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.recovery.rollback import STATE_LOST, Rollback, ToCopy, WeightsLost
from memguard_callbacks.sizes import MIB

if TYPE_CHECKING:
    import keras

_NO_COPY = (
    "the failed step can't be undone, as there was no room for a copy of the model. "
    "Lower the batch size or free memory."
)


class VariableRollback:
    """Backs up the variables that a step writes, while it is at risk.

    Args:
        model: The one whose step it is.
        limit: The run's limit on host memory, under which the step runs.
        on_tpu: A step's error surfaces only when a result is read.
        steps: See `Rollback`.
    """

    def __init__(
        self,
        model: "keras.Model",
        limit: HostLimit,
        on_tpu: bool,
        steps: Callable[[], int] | None = None,
    ) -> None:
        self._model, self._limit, self._on_tpu = model, limit, on_tpu
        self._rollback = Rollback("tensorflow", limit, _covers, steps)
        self._variables: list[tf.Variable] = []
        self._uses_xla = False
        self._device_used: int | None = None

    def is_routine(self, shapes: Hashable, variables: list[tf.Variable], uses_xla: bool) -> bool:
        """Return whether a step needs no backup and may be called directly. `undo` still works."""
        self._variables, self._uses_xla, self._device_used = variables, uses_xla, None
        return self._rollback.is_routine(shapes)

    def run(
        self,
        shapes: Hashable,
        variables: list[tf.Variable],
        uses_xla: bool,
        step: Callable[[], Output],
    ) -> Nest:
        """Run a step whose failure would corrupt `variables`, backing them up if it is at risk.

        `shapes` is None if the caller knows that it is not at risk.
        """
        self._variables, self._uses_xla, self._device_used = variables, uses_xla, None
        at_risk = shapes is not None and self._rollback.protect(shapes, self._to_copy)
        if shapes is None:
            self._rollback.renew_if_due(self._to_copy)
        with self._limit:
            outputs = step()
            if at_risk and self._on_tpu:
                _wait_for(variables, outputs)
        if at_risk:
            self._rollback.note_passed()
        return outputs

    def undo(self) -> None:
        """Restore the variables after a failed step, or raise `Refusal`."""
        if self._uses_xla:
            # Seen only with the launcher for CPUs and GPUs. A TPU has its own.
            exposed = [v for v in self._variables if "device:TPU:" not in v.device]
            _abandon_freed_buffers(exposed, self._device_used)
        if self._rollback.put_back(assign):
            return
        if not self._uses_xla:
            raise WeightsLost(f"{_NO_COPY} {TORN_WEIGHTS}")
        groups = self._equal_groups()
        assign(groups, (_lost(group[0]) for group in groups))
        raise WeightsLost(STATE_LOST)

    def _to_copy(self) -> ToCopy:
        self._device_used = _device_used()
        groups = self._equal_groups()
        firsts = [group[0] for group in groups]
        return ToCopy((variable.numpy() for variable in firsts), size_of(firsts), groups)

    def _equal_groups(self) -> list[list[tf.Variable]]:
        """Group the replicas of each weight and optimizer variable, so that one copy serves."""
        mirrored = [*self._model.trainable_variables, *optimizer_variables(self._model)]
        owners = {id(copy): id(v) for v in mirrored for copy in copies_of(v)}
        groups: dict[int, list[tf.Variable]] = {}
        for variable in self._variables:
            groups.setdefault(owners.get(id(variable), id(variable)), []).append(variable)
        return list(groups.values())


class Snapshot:
    """The values of some variables, by their references.

    It copies nothing: TensorFlow leaves alone a buffer that someone else holds.

    Args:
        model: If given, the snapshot starts with all but its trainable variables.
    """

    def __init__(self, model: "keras.Model | None") -> None:
        self._values: dict[Any, tf.Tensor] = {}
        if model is not None:
            others = (*model.non_trainable_variables, *model.metrics_variables)
            self.add(copy for variable in others for copy in copies_of(variable))

    def add(self, variables: Iterable[tf.Variable]) -> None:
        held = self._values
        held.update({v.ref(): v.read_value() for v in variables if v.ref() not in held})

    def restore(self, eager_metrics: "Iterable[keras.Metric]") -> None:
        """Assign the values, and reset those of the metrics that have been built since."""
        for reference, value in self._values.items():
            reference.deref().assign(value)
        for metric in eager_metrics:
            references = [copies_of(variable)[0].ref() for variable in metric.variables]
            if references and self._values.keys().isdisjoint(references):
                metric.reset_state()


def optimizer_variables(model: "keras.Model") -> "list[keras.Variable]":
    optimizer = getattr(model, "optimizer", None)
    return variables_of(optimizer) if optimizer else []


def assign(groups: list[list[tf.Variable]], values: Iterable[Array]) -> None:
    for group, value in zip(groups, values, strict=True):
        for variable in group:
            variable.assign(value)


class BatchSizes(tuple[int, ...]):
    """All the sizes in a batch. Without XLA, a step fits if one as large in each has fitted."""

    @classmethod
    def of(cls, batch: Batch) -> "BatchSizes":
        with log_errors("measuring a batch"):
            return cls(chain.from_iterable(map(_sizes, tf.nest.flatten(batch))))
        return cls()


def _covers(larger: Hashable, smaller: Hashable) -> bool:
    if isinstance(larger, BatchSizes) and isinstance(smaller, BatchSizes):
        return len(larger) == len(smaller) and all(map(operator.ge, larger, smaller))
    return larger == smaller


def _sizes(leaf: Array) -> list[int]:
    if isinstance(leaf, tf.RaggedTensor):
        return [*leaf.bounding_shape().numpy(), *_sizes(leaf.flat_values)]
    if isinstance(leaf, tf.SparseTensor):
        return [*leaf.dense_shape.numpy(), *_sizes(leaf.values)]
    if not isinstance(leaf, tf.Tensor):
        return []
    if leaf.dtype == tf.string:
        lengths = np.asarray(tf.strings.length(leaf))
        return [*leaf.shape, lengths.max(initial=0), lengths.sum()]
    return list(leaf.shape)


def _wait_for(variables: list[tf.Variable], outputs: Output) -> None:
    """Wait for a TPU's step by reading a result, which raises its error if it failed.

    `sync_devices` waits only for GPUs.
    """
    results = [*variables, *filter(tf.is_tensor, tf.nest.flatten(outputs, expand_composites=True))]
    largest_first = sorted(results, key=lambda result: -size_of([result]))
    for smallest in {result.device: result for result in largest_first}.values():
        smallest.numpy()


def size_of(variables: list[tf.Variable]) -> int:
    return sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables)


def _device_used() -> int | None:
    return sum(device.used for device in device_memory("tensorflow")) or None


def _lost(variable: tf.Variable) -> tf.Tensor:
    """Return a tensor of NaN like `variable`, so that lost weights can't pass for good ones."""
    fill = np.nan if variable.dtype.is_floating else 0
    return tf.fill(variable.shape, tf.constant(fill, variable.dtype))


def _abandon_freed_buffers(variables: list[tf.Variable], device_used_before: int | None) -> None:
    """Keep the variables from freeing again the buffers that XLA freed when it failed.

    Holding their tensors for good prevents that. It would leak buffers that were never lent, as
    when compiling fails, so large ones are held only if the device's figure shows they are gone.
    """
    size, used = size_of(variables), _device_used()
    if size > 64 * MIB and device_used_before and used and device_used_before - used < size / 2:
        return
    for variable in variables:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pin(variable)))
