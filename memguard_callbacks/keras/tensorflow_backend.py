"""Retrying Keras steps on TensorFlow."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from memguard_callbacks import reasons
from memguard_callbacks.accelerators.memory import device_memory
from memguard_callbacks.keras.engine import Engine, Mode, PieceRun, signature
from memguard_callbacks.keras.ledger import Facts, Ledger
from memguard_callbacks.keras.runner import INPUT_PIPELINE, Runner
from memguard_callbacks.keras.tensorflow_step import TracedStep, run_as_keras_does, writes_of
from memguard_callbacks.keras.updates import intercepting_optimizers
from memguard_callbacks.patching import intercepted
from memguard_callbacks.retry.batches import Arrays
from memguard_callbacks.retry.halving import Retry
from memguard_callbacks.retry.refusal import TORN_WEIGHTS, UPDATE_DOES_NOT_FIT, Refusal, unsupported
from memguard_callbacks.retry.rollback import STATE_LOST, Risk, RollbackCopy
from memguard_callbacks.retry.shares import Reading
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import MIB

_FUSED = (
    "with steps_per_execution above 1, TensorFlow consumes the batches inside its graph, so they "
    f"can't be run again. Compile with steps_per_execution=1. {TORN_WEIGHTS}"
)


def _append_to_op_error(error: Any, text: str) -> None:
    if isinstance(error, tf.errors.OpError):
        error._message += text


reasons.message_appenders.append(_append_to_op_error)


class TensorFlowArrays(Arrays):
    def take(self, array: Any, rows: Sequence[int]) -> Any:
        if isinstance(array, tf.SparseTensor):
            spans = [rows] if isinstance(rows, range) else [range(row, row + 1) for row in rows]
            return self.join([_sparse_rows(array, span) for span in spans])
        with tf.device(getattr(array, "device", None)):  # The whole may not fit on the GPU.
            return tf.gather(array, list(rows))

    def join(self, arrays: list[Any]) -> Any:
        if isinstance(arrays[0], tf.SparseTensor):
            return tf.sparse.concat(0, arrays)
        return tf.concat(arrays, 0)

    def elements(self, array: Any) -> int:
        if isinstance(array, tf.RaggedTensor):
            array = array.flat_values
        return super().elements(array)


def _sparse_rows(array: Any, rows: range) -> Any:
    rest = list(array.dense_shape[1:])
    return tf.sparse.slice(array, [rows.start] + [0] * len(rest), [len(rows), *rest])


class TensorFlowRunner(Runner):
    def __init__(self, run: Run, model: Any) -> None:
        super().__init__(run, model, TensorFlowArrays())

    def new_engine(self, phase: str) -> Engine:
        return TensorFlowEngine(self.model, phase, self.retry)

    def unsupported_reason(self) -> str | None:
        if self.model._distribute_strategy or tf.distribute.has_strategy():
            name = type(self.model.distribute_strategy).__name__
            return f"{unsupported(f'under {name}')} {TORN_WEIGHTS}"
        return None

    def ran_out(self, error: BaseException) -> str | None:
        resource = super().ran_out(error)
        if resource and all(d.device_type == "CPU" for d in tf.config.list_logical_devices()):
            return "host_memory"  # XLA calls the CPU a device.
        return resource

    def ends_epoch(self, error: BaseException) -> bool:
        return isinstance(error, tf.errors.OutOfRangeError)

    def call(self, phase: str, function: Any, *args: Any) -> Any:
        (source,) = args
        if phase == "predict":
            return self._predict(function, source)
        if self.model.steps_per_execution > 1:
            return self.call_without_retry(_FUSED, function, source)
        return self.step(phase, function, _without_optionals(self._fetch(source)))

    def _fetch(self, iterator: Any) -> Any:
        return self.retry.refusing(INPUT_PIPELINE, next, iterator)

    def _predict(self, function: Any, batches: list[Any]) -> Any:
        if len(batches) > 1 and not self.retry.run.split_steps:
            try:
                with self.retry.limit:
                    return function(batches)
            except Exception as error:
                if not self.ran_out(error):
                    raise
                failure = error
            self.retry.undo(failure, lambda: None)
        return self.steps("predict", function, [_without_optionals(b) for b in batches])


def _without_optionals(batch: Any) -> Any:
    """Keras passes an input of None through `tf.data` as an empty optional."""
    if not any(isinstance(x, tf.experimental.Optional) for x in tf.nest.flatten(batch)):
        return batch
    return tf.nest.map_structure(
        lambda x: None if isinstance(x, tf.experimental.Optional) else x, batch
    )


class TensorFlowEngine(Engine):
    def __init__(self, model: Any, phase: str, retry: Retry) -> None:
        super().__init__(model, phase, retry)
        self._risk = Risk("tensorflow", retry.limit)
        self._function: Any = None
        self._traced: TracedStep | None = None
        self._shapes: Any = None
        self._is_traceable = True
        self._pieces: dict[Mode, _PieceFunction] = {}
        self._update: Any = None
        self._undo: Callable[[], None] = lambda: None

    def attempt(self, function: Any, batch: Any) -> Any:
        if function is not self._function:  # A callback may compile the model again.
            self._function, self._pieces, self._update, self._shapes = function, {}, None, None
            self._traced = (
                None if self._is_eager else _traced_step(self.model, self.phase, function)
            )
        if (traced := self._traced) is None:
            return self._attempt_eagerly(batch)
        if (shapes := signature(batch)) != self._shapes:
            self._undo = _refuse_building
            self._is_traceable = self._is_traceable and self._try_to_trace(traced, batch)
            self._shapes = shapes
        if not self._is_traceable:
            self._undo = _refuse_untraced
            with self._limit:
                return function([batch] if self.phase == "predict" else iter([batch]))
        if not traced.is_undoable:
            return self._protected(shapes, traced.written, traced.uses_xla, lambda: traced(batch))
        self._undo = self._undo_traced
        with self._limit:
            return traced(batch)

    def _try_to_trace(self, traced: TracedStep, batch: Any) -> bool:
        """If this fails, Keras's own function takes over, and raises the error if it is real."""
        try:
            traced.prepare(batch)
        except Exception as error:
            if self._retry.ran_out(error):
                raise
            return False
        return True

    @property
    def _is_eager(self) -> bool:
        return self.model.run_eagerly or tf.config.functions_run_eagerly()

    def undo_attempt(self) -> None:
        undo, self._undo = self._undo, lambda: None
        undo()

    def _undo_traced(self) -> None:
        if self._traced and not self._traced.undo():
            raise Refusal(f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS}")

    def _attempt_eagerly(self, batch: Any) -> Any:
        saved, updating = self.save(), False

        def note(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal updating
            updating = True
            return apply(*args, **kwargs)

        def undo() -> None:
            if updating:
                raise Refusal(f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS}")
            self.restore(saved)

        self._undo = undo
        with intercepting_optimizers("apply", note), self._limit:
            return getattr(self.model, f"{self.phase}_step")(batch)

    def _protected(
        self, shapes: Any, variables: list[Any], uses_xla: bool, step: Callable[[], Any]
    ) -> Any:
        """Run something that wrecks `variables` if it fails, with a copy if it is at risk."""
        copy, device_used = None, None
        if at_risk := self._risk.threatens(shapes):
            self._risk.note_failed(shapes)
            size = _size(variables)
            copy = RollbackCopy.take((v.numpy() for v in variables), size, self._limit)
            device_used = _device_used()

        def undo() -> None:
            self._risk.note_failed(shapes)
            if uses_xla:
                _abandon_freed_buffers(variables, device_used)
            if copy is None and not uses_xla:
                raise Refusal(f"{STATE_LOST} {TORN_WEIGHTS}")
            for variable, value in zip(variables, copy or map(_lost, variables), strict=True):
                variable.assign(value)
            if copy is None:
                raise Refusal(STATE_LOST)

        self._undo = undo
        with self._limit:
            outputs = step()
        self._undo = lambda: None
        if at_risk:
            self._risk.note_passed(shapes)
        return outputs

    def save(self) -> Any:
        # Reading copies nothing: TensorFlow leaves alone a buffer that someone else holds.
        model = self.model
        if self._traced and self._traced.is_undoable:
            variables = self._traced.written_outside_update
        else:
            variables = [
                v.value for v in (*model.non_trainable_variables, *model.metrics_variables)
            ]
        return {variable.ref(): variable.read_value() for variable in variables}

    def restore(self, saved: Any) -> None:
        for reference, value in saved.items():
            reference.deref().assign(value)
        for metric in self.model.metrics if self._traced is None else ():
            # Run eagerly, a metric may have been built in the attempt that is being undone.
            if metric.variables and not any(v.value.ref() in saved for v in metric.variables):
                metric.reset_state()

    def run_piece(self, piece: Any, knobs: Any, mode: Mode, total: list[Any] | None) -> PieceRun:
        if mode not in self._pieces:
            self._pieces[mode] = _PieceFunction(self, mode, self._is_eager)
        function, knobs = self._pieces[mode], tf.constant(knobs)
        run = function.prepared(piece, knobs)
        with self._limit:
            outputs, gradients, exported = run(piece, knobs)
            total = _added(total, gradients) if mode.gradients else None
        readings = {slot: Reading(*map(float, pair)) for slot, pair in exported.items()}
        return PieceRun(outputs, total, readings, function.facts)

    def update(self, gradients: list[Any], facts: Facts) -> None:
        def apply(gradients: list[Any]) -> None:
            facts.optimizer.apply(gradients, facts.variables)

        jit = bool(self.model.jit_compile)
        try:
            if self._is_eager:
                self._undo = _refuse_torn
                return apply(gradients)
            if self._update is None:
                self._update = tf.function(
                    apply, reduce_retracing=True, jit_compile=jit, autograph=False
                )
            variables = [v for v, _ in writes_of(self._update.get_concrete_function(gradients))]
            self._protected("update", variables, jit, lambda: self._update(gradients))
        except Exception as error:
            if not self._retry.ran_out(error):
                raise
            self.undo_attempt()
            raise Refusal(UPDATE_DOES_NOT_FIT) from None

    def to_numpy(self, tensor: Any) -> Any:
        if isinstance(tensor, tf.IndexedSlices):
            tensor = tf.convert_to_tensor(tensor)
        return super().to_numpy(tensor)

    def arithmetic(self) -> str:
        return "tensorfloat32" if tf.config.list_logical_devices("GPU") else "float32"


class _PieceFunction:
    divisions: list[tuple[Any, str]] = [  # noqa: RUF012
        (tf.Tensor, "__truediv__"),
        *((tf, name) for name in ("divide", "truediv")),
        *((tf.math, name) for name in ("divide", "truediv", "divide_no_nan")),
    ]
    means: list[tuple[Any, str]] = [(tf, "reduce_mean"), (tf.math, "reduce_mean")]  # noqa: RUF012

    def __init__(self, engine: TensorFlowEngine, mode: Mode, is_eager: bool) -> None:
        self.facts = Facts()
        self._engine = engine
        self._mode = mode
        self._exported: dict[int, tuple[Any, Any]] = {}
        self._graph: Any = None
        self._inlines = True
        self._written: dict[Any, list[Any]] = {}
        self._function = None
        if not is_eager:
            jit = bool(engine.model.jit_compile)
            self._function = tf.function(
                self._step, reduce_retracing=True, jit_compile=jit, autograph=False
            )

    def prepared(self, piece: Any, knobs: Any) -> Callable[..., Any]:
        """Traces outside `host_limit`."""
        if self._function is None:
            return self._step
        try:
            concrete = self._function.get_concrete_function(piece, knobs)
        except tf.errors.OperatorNotAllowedInGraphError:  # A nested function needs AutoGraph.
            self._inlines = False
            concrete = self._function.get_concrete_function(piece, knobs)
        if not self._engine.model.jit_compile:
            return concrete
        if concrete not in self._written:
            self._written[concrete] = [variable for variable, _ in writes_of(concrete)]

        def pinned(*args: Any) -> Any:
            # XLA isn't lent a buffer that someone holds, so a failure can't free it.
            pins = [_pin(variable) for variable in self._written[concrete]]  # noqa: F841
            return concrete(*args)

        return pinned

    def reachable(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

    def export(self, slot: int, value: Any, count: Any) -> None:
        self._exported[slot] = value, count

    def _step(self, piece: Any, knobs: Any) -> tuple[Any, Any, Any]:
        engine, model = self._engine, self._engine.model
        self._graph, self._exported = tf.compat.v1.get_default_graph(), {}
        ledger = Ledger(model, engine.terms, self, knobs, self._mode.trial)
        with ledger.watching(), ExitStack() as stack:
            if self._inlines:
                stack.enter_context(_nested_functions_inlined())
            if engine.skips_backward(self._mode):
                stack.enter_context(intercepted(tf.GradientTape, "gradient", _no_gradients))
            outputs = run_as_keras_does(model, getattr(model, f"{engine.phase}_step"), piece)
        ledger.note_logs(outputs)
        self.facts = ledger.facts
        gradients, weight = ledger.gradients() if engine.phase == "train" else ([], 1.0)
        weighted = [_times(gradient, weight) for gradient in gradients if self._mode.gradients]
        return outputs, weighted, self._exported


def _no_gradients(_: Any, tape: Any, target: Any, sources: list[Any]) -> list[None]:
    return [None] * len(sources)


@contextmanager
def _nested_functions_inlined() -> Iterator[None]:
    """A `train_step` under `@tf.function` would replay its old trace, update and all."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _traced_step(model: Any, phase: str, function: Any) -> TracedStep:
    # Kept on Keras's function, so that it is traced as seldom and dropped by `compile`.
    if not hasattr(function, "_memguard_step"):
        function._memguard_step = TracedStep(model, phase)
    return function._memguard_step


def _refuse_building() -> None:
    raise Refusal(
        "the model's or the optimizer's variables do not fit, so no batch size will. "
        "Try an optimizer with less state (SGD, Adafactor) or a smaller model."
    )


def _refuse_untraced() -> None:
    raise Refusal(f"{unsupported('that it could not trace')} {TORN_WEIGHTS}")


def _refuse_torn() -> None:
    raise Refusal(f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS}")


def _times(gradient: Any, weight: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _times(gradient.values, weight)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient * tf.cast(weight, gradient.dtype)


def _added(total: list[Any] | None, gradients: list[Any]) -> list[Any]:
    for index, old in enumerate(total or ()):
        new = gradients[index]
        if isinstance(new, tf.IndexedSlices):
            # Optimizers treat repeated rows differently from their sum, so they stay apart.
            values, indices = tf.concat([old.values, new.values], 0), [old.indices, new.indices]
            gradients[index] = tf.IndexedSlices(values, tf.concat(indices, 0), new.dense_shape)
        elif new is not None:
            gradients[index] = new if old is None else old + new
        else:
            gradients[index] = old
        total[index] = None  # type: ignore[index]
    return gradients


def _size(variables: list[Any]) -> int:
    return sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables)


def _device_used() -> int | None:
    return sum(device.used for device in device_memory("tensorflow")) or None


def _lost(variable: Any) -> Any:
    """Weights that are lost must not pass for good ones."""
    fill = np.nan if variable.dtype.is_floating else 0
    return tf.fill(variable.shape, tf.constant(fill, variable.dtype))


def _abandon_freed_buffers(variables: list[Any], device_used_before: int | None) -> None:
    """XLA frees the buffers it was lent when it fails, and the variables would free them again.

    Holding their tensors for good prevents that. It would leak buffers that were never lent, as
    when compiling fails, so large ones are held only if the device's figure shows they are gone.
    """
    size, used = _size(variables), _device_used()
    if size > 64 * MIB and device_used_before and used and device_used_before - used < size / 2:
        return
    for variable in variables:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pin(variable)))


def _pin(variable: Any) -> Any:
    """A tensor that shares the variable's buffer."""
    # A variable that has been gathered from is otherwise copied when it is read.
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


RUNNER = TensorFlowRunner
