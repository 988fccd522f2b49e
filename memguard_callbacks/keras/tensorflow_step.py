"""A TensorFlow step whose failure can be undone.

Keras's own graph starts updating some weights while the backward pass is still running. This one
does the same arithmetic, but copies the small state first and holds the update back until every
gradient exists on every replica. Counters show how far a failed step got.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from memguard_callbacks.keras.tensorflow_replicas import Replicas, copies_of, plain_variable
from memguard_callbacks.keras.updates import intercepting_optimizers

_MOST_ELEMENTS_COPIED = 1 << 20
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


class TracedStep:
    """Attributes:
    written: Every variable that the step may change.
    is_undoable: Whether `undo` works. If not, only a copy of `written` protects the step.
    uses_xla: Whether a failure frees the buffers of `written`.
    """

    def __init__(self, model: Any, phase: str) -> None:
        self.written: list[Any] = []
        self.written_outside_update: list[Any] = []
        self.is_undoable = self.uses_xla = False
        self._model = model
        self._phase = phase
        self._training = phase == "train"
        self._replicas = Replicas(model)
        self._step = getattr(model, f"{phase}_step")
        if self._replicas.count > 1:  # Replicas can't meet inside a nested `tf.function`.
            self._step = getattr(self._step, "python_function", self._step)
        self._jit = bool(model.jit_compile)
        self._function = tf.function(
            self._trace, reduce_retracing=True, jit_compile=self._jit, autograph=False
        )
        self._snapshot: Callable[[], Any] | None = None
        self._graph: Any = None
        # Weak, as a first trace that creates variables is thrown away, and is large.
        self._updates: WeakKeyDictionary[Any, list[range]] = WeakKeyDictionary()
        self._shadows: dict[Any, Any] = {}
        self._started, self._updating = (plain_variable(np.int64(0)) for _ in range(2))
        self._finished = 0
        self._failure = False, False

    def prepare(self, batch: Any) -> None:
        """Trace the step, which also builds the optimizer's and the metrics' variables."""
        concrete = self._function.get_concrete_function(batch)
        graph = concrete.graph
        if graph is self._graph:
            return
        self._graph, updates = graph, self._updates.get(graph, [])
        if self._replicas.on_tpu:
            self.written, self.uses_xla = state_of(self._model, self._training), True
            return
        self.written, self.written_outside_update, can_copy_all = [], [], True
        for variable, positions in writes_of(concrete):
            if variable is self._updating:
                continue
            self.written.append(variable)
            if outside := [at for at in positions if not any(at in span for span in updates)]:
                self.written_outside_update.append(variable)
                follows_update = updates and min(outside) > updates[0].start
                can_copy_all &= bool(follows_update) or not _is_large(variable)
        self.uses_xla = self._jit or any(map(_is_xla_call, graph.get_operations()))
        holds_update_back = bool(updates) and not self.uses_xla
        self.is_undoable = can_copy_all and (holds_update_back or not self._training)
        if self.is_undoable:
            self._prepare_snapshot()

    def __call__(self, batch: Any) -> Any:
        try:
            if self.is_undoable and self._snapshot:
                self._snapshot()
            outputs = self._function(batch)
        except BaseException:
            self._failure = self._read_counters()
            raise
        self._finished += self.is_undoable
        return outputs

    def undo(self) -> bool:
        """Restore the state from before the failed call. False if the update had begun."""
        started, updating = self._failure
        if started and not updating:
            for variable, shadow in self._shadows.values():
                variable.assign(shadow)
        return not updating

    def _read_counters(self) -> tuple[bool, bool]:
        started, updating = (
            int(c.numpy()) > self._finished for c in (self._started, self._updating)
        )
        self._finished = 0
        self._started.assign(0)
        self._updating.assign(0)
        return started, updating

    def _prepare_snapshot(self) -> None:
        """A function of its own: TensorFlow would optimise, and keep, a nested step twice."""
        small = [v for v in self.written_outside_update if not _is_large(v)]
        if self._snapshot and all(v.ref() in self._shadows for v in small):
            return
        for variable in small:
            if variable.ref() not in self._shadows:
                self._shadows[variable.ref()] = variable, plain_variable(variable, variable.device)

        def snapshot() -> None:
            copies = [s.assign(v, read_value=False) for v, s in self._shadows.values()]
            with tf.control_dependencies(copies):
                self._started.assign_add(1, read_value=False)

        self._snapshot = tf.function(snapshot, autograph=False).get_concrete_function()

    def _trace(self, batch: Any) -> Any:
        graph, replicas = tf.compat.v1.get_default_graph(), self._replicas
        updates = self._updates[graph] = []

        def hold_back(
            apply: Callable[..., Any], optimizer: Any, grads: Any, *rest: Any, **kw: Any
        ) -> Any:
            if self._jit or replicas.on_tpu or tf.compat.v1.get_default_graph() is not graph:
                return apply(optimizer, grads, *rest, **kw)
            start = replicas.together(lambda _: len(graph.get_operations()))
            _build(optimizer, *rest, **kw)
            tensors = tf.nest.flatten(list(grads), expand_composites=True)
            begun = replicas.together(begin, [t for t in tensors if tf.is_tensor(t)])
            with tf.control_dependencies([begun]):
                result = apply(optimizer, grads, *rest, **kw)
            replicas.together(lambda _: updates.append(range(start, len(graph.get_operations()))))
            return result

        def begin(gradients: list[list[Any]]) -> Any:
            with tf.control_dependencies(tf.nest.flatten(gradients)):
                return self._updating.assign(self._started, read_value=False)

        def step(patches: Any, own: Any) -> Any:
            patches.enter_context(intercepting_optimizers("apply", hold_back))
            return self._step(own)

        return replicas.reduced(replicas.run(step, batch), self._phase)


def state_of(model: Any, training: bool) -> list[Any]:
    """What a step may change. A TPU's graph doesn't show it: one handle serves all replicas."""
    variables = [*model.variables, *model.metrics_variables]
    if training:
        variables += getattr(model.optimizer, "variables", [])
    else:
        weights = set(map(id, model.weights))
        variables = [variable for variable in variables if id(variable) not in weights]
    return [copy for v in {id(v): v for v in variables}.values() for copy in copies_of(v.value)]


def _build(optimizer: Any, trainable_variables: Any = None) -> None:
    """As `apply` would, but Keras 3.13 can't create variables under a control dependency."""
    if not optimizer.built and trainable_variables is not None:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(list(trainable_variables))
        optimizer.built = True


def writes_of(concrete: Any) -> list[tuple[Any, list[int]]]:
    """The variables that a traced function may change, with the positions of the operations."""
    position = {op: index for index, op in enumerate(concrete.graph.get_operations())}
    handles = {id(outer): inner for outer, inner in concrete.graph.captures}
    variables = {id(c): c for variable in concrete.variables for c in copies_of(variable)}
    return [
        (variable, [position[op] for op in writers])
        for variable in variables.values()
        if id(variable.handle) in handles and (writers := _writers(handles[id(variable.handle)]))
    ]


def _writers(handle: Any) -> list[Any]:
    return [
        op for op in handle.consumers() if op.type not in _READS and not _only_reads(op, handle)
    ]


def _only_reads(call: Any, handle: Any) -> bool:
    """Loops, conditions and nested functions list the variables that they leave alone."""
    read_only = call.node_def.attr.get("_read_only_resource_inputs")
    positions = {index for index, tensor in enumerate(call.inputs) if tensor is handle}
    return read_only is not None and positions <= set(read_only.list.i)


def _is_xla_call(operation: Any) -> bool:
    if not operation.type.endswith("PartitionedCall"):
        return False
    must_compile = operation.node_def.attr.get("_XlaMustCompile")
    return must_compile is not None and must_compile.b


def _is_large(variable: Any) -> bool:
    return (variable.shape.num_elements() or 0) > _MOST_ELEMENTS_COPIED
