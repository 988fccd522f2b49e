"""A whole step on TensorFlow is Keras's own graph, with its variables protected from outside."""

import numpy as np
import pytest

from tests.contract.test_harmless import assert_identical
from tests.support.children import on_stacks
from tests.support.limits import MIB, limited
from tests.support.outcomes import (
    assert_pieces_add_up,
    assert_same,
    full_text,
    kinds,
    new_guard,
)


def large_model(**options):
    """Its state is too large to hold during every step."""
    from keras import layers

    from tests.support.keras_jobs import mlp

    return mlp(layers.Dense(1024, "tanh"), layers.Dense(1024, "tanh"), **options)


def count_copies():
    from memguard_callbacks.recovery import rollback
    from memguard_callbacks.recovery.rollback import RollbackCopy

    copies, take = [], RollbackCopy.take
    rollback.Rollback.renew_if_due = lambda *_: None
    RollbackCopy.take = lambda *arguments: copies.append(1) or take(*arguments)
    return copies


@on_stacks("tensorflow")
def test_arithmetic_that_is_rearranged_across_the_update_stays_bit_for_bit(stack):
    import keras
    import tensorflow as tf

    from tests.support.keras_jobs import job, mlp, table

    class Clipping(keras.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                errors = self(x, training=True) - tf.cast(y[:, None], "float32")
                loss = tf.reduce_sum(errors**2) / tf.cast(tf.shape(x)[0] + 1, "float32")
            weights = self.trainable_variables
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, weights), 0.3)
            self.optimizer.apply_gradients(zip(gradients, weights, strict=True))
            return {"loss": loss}

    def build():
        return mlp(keras.layers.Dense(512), cls=Clipping, fails_in=None)

    run = job(build, lambda: table(75), optimizer=lambda: keras.optimizers.SGD(0.02))
    guard = new_guard()
    assert_identical(run([]), run([guard]))
    assert kinds(guard) == []


@on_stacks("tensorflow")
def test_a_large_model_that_backward_has_torn_is_put_back(stack):
    import keras

    from tests.support.keras_jobs import job

    def optimizer():
        return keras.optimizers.SGD(0.01, 0.9, weight_decay=0.1)

    run = job(lambda: large_model(fails_in="backward"), fit={"epochs": 1}, optimizer=optimizer)
    assert_pieces_add_up(run, stack, split_step="first")


@pytest.mark.parametrize("is_large", [False, True])
@on_stacks("tensorflow")
def test_a_failure_that_nothing_foretold_is_undone_or_refused(stack, is_large):
    import keras
    import tensorflow as tf

    from memguard_callbacks.recovery.host_limit import HostLimit
    from tests.support.keras_jobs import job, mlp, table

    class CostlyOutliers(keras.Model):
        def train_step(self, data):
            outliers = tf.reduce_sum(tf.cast(data[0][:, 0] > 99, "int32"))
            ballast = tf.raw_ops.Empty(shape=[outliers, 16 * MIB], dtype=tf.float32)
            with tf.control_dependencies([ballast]):
                data = tf.identity_n(data)
            return super().train_step(tuple(data))

    def data():
        x, y = table()
        x[32:, 0] = 100
        return x, y

    HostLimit.headroom = lambda self: 1 << 40
    build = large_model if is_large else mlp
    run = job(lambda: build(cls=CostlyOutliers, fails_in=None), data)
    if not is_large:
        assert_pieces_add_up(run, stack, split_step="first")
        return
    with limited(stack), pytest.raises(tf.errors.ResourceExhaustedError) as caught:
        run([new_guard()])
    assert "has put back its last copy" in full_text(caught.value)


@pytest.mark.parametrize(
    "kind", ["padded", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("ragged", "text"))]
)
@on_stacks("tensorflow")
def test_a_large_model_is_copied_only_for_a_batch_larger_than_any_before(stack, kind):
    import keras
    import tensorflow as tf

    class Lengths(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight((2 * MIB,), "zeros")

        def train_step(self, data):
            self.table.assign_add(tf.ones_like(self.table))
            return {}

    def batch(length):
        if kind == "text":
            return tf.constant(["a", "a" * length])
        rows = tf.ragged.constant([[1], [1] * length])
        return rows if kind == "ragged" else rows.to_tensor()

    spec = tf.RaggedTensorSpec([2, None], tf.int32)
    specs = {"padded": tf.TensorSpec([2, None], tf.int32), "text": tf.TensorSpec([2], tf.string)}
    dataset = tf.data.Dataset.from_generator(
        lambda: map(batch, [5, 3, 4, 9, 2, 8]), output_signature=specs.get(kind, spec)
    )
    model, copies = Lengths(), count_copies()
    model.built = True
    model.compile()
    model.fit(dataset, steps_per_epoch=6, shuffle=False, verbose=0, callbacks=[new_guard()])
    assert (len(copies), np.unique(model.table)) == (2, [6])


def sequences(*lengths):
    import tensorflow as tf

    def batch(length):
        return np.ones((32, length, 6), "float32"), np.arange(32, dtype="int32") % 3

    spec = tf.TensorSpec([32, None, 6]), tf.TensorSpec([32], tf.int32)
    dataset = tf.data.Dataset.from_generator(lambda: map(batch, lengths), output_signature=spec)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(lengths)))


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_a_short_batch_that_passed_with_less_headroom_does_not_vouch_for_a_long_one(stack):
    import contextlib

    import keras

    from tests.support.keras_jobs import Ballast, job

    def build():
        tokens = keras.Input((None, 6))
        ballast = Ballast(per_row=4 * MIB)(keras.ops.reshape(tokens, (-1, 6)))
        pooled = keras.ops.mean(tokens, 1) + 0 * keras.ops.sum(ballast)
        return keras.Model(tokens, large_model(fails_in=None)(pooled))

    run, guard = (
        job(build, lambda: sequences(8, 1, 1, 1, 1, 8), {"epochs": 1}),
        new_guard(split_step="last"),
    )
    expected = run([])
    with contextlib.ExitStack() as limit:
        shrink = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda step, logs: step or limit.enter_context(limited(stack))
        )
        assert_same(expected, run([guard, shrink]))
    assert kinds(guard) == ["split", "approximate"]


@on_stacks("tensorflow")
def test_a_long_batch_within_a_fused_execution_is_recovered_and_none_is_skipped(stack):
    import keras

    from memguard_callbacks.adapters.keras.tensorflow.steps import TensorFlowRunner
    from tests.support.keras_jobs import Ballast, job

    def build():
        tokens = keras.Input((None, 6))
        ballast = Ballast(per_row=4 * MIB)(keras.ops.reshape(tokens, (-1, 6)))
        pooled = keras.ops.sum(tokens, 1) / 9 + 0 * keras.ops.sum(ballast)
        return keras.Model(tokens, keras.layers.Dense(3)(pooled))

    alone, step = [], TensorFlowRunner.step
    TensorFlowRunner.step = lambda *args: alone.append(args[-1][0].shape[1]) or step(*args)
    lengths = 2, 1, 2, 1, 1, 8, 2, 1, 3, 3
    run = job(build, lambda: sequences(*lengths), {"epochs": 1}, steps_per_execution=4)
    assert assert_pieces_add_up(run, stack, split_step="first").events[0].details["rows"] == 32
    assert alone[0] == 2
    assert {8, 3} <= set(alone)
    assert len(alone) <= 5, "Batches that are known to fit should stay fused."


@on_stacks("tensorflow")
def test_healthy_fused_steps_stay_bit_for_bit(stack):
    from tests.support.keras_jobs import job, mlp, table

    run = job(lambda: mlp(fails_in=None), lambda: table(160), {"epochs": 1}, steps_per_execution=3)
    assert_identical(run([]), run([guard := new_guard()]))
    assert guard.events == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("jit", [False, True])
@on_stacks("tensorflow")
def test_healthy_fused_steps_with_state_stay_bit_for_bit_in_all_phases(stack, jit):
    import keras

    from tests.support.keras_jobs import job, mlp, table

    def build():
        return mlp(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), fails_in=None)

    options = {"steps_per_execution": 3, "jit_compile": jit, "metrics": ["accuracy"]}
    run = job(build, lambda: table(250), evaluates=True, optimizer=keras.optimizers.Adam, **options)
    assert_identical(run([]), run([guard := new_guard()]))
    assert guard.events == []


@on_stacks("tensorflow")
def test_a_step_that_would_fill_the_limit_bit_by_bit_is_not_started(stack):
    import keras
    import tensorflow as tf

    from tests.support.keras_jobs import job, table

    class Noting(keras.layers.Layer):
        def call(self, x):
            tf.numpy_function(lambda: starts.append(1) or 0, [], tf.int64)
            return x

    def build():
        deep = [keras.layers.Activation("tanh") for _ in range(40)]
        ends = keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3)
        first = Noting(), keras.layers.Dense(64), keras.layers.RepeatVector(2048)
        return keras.Sequential([keras.Input((6,)), *first, *deep, *ends])

    starts, guard = [], new_guard()
    with limited(stack, headroom=300 * MIB):
        job(build, lambda: table(32), {"epochs": 1})([guard])
    assert (starts, kinds(guard)) == ([1], ["split"])


@on_stacks("tensorflow")
def test_a_graph_is_read_once_though_batches_alternate_between_two(stack):
    import keras

    from memguard_callbacks.adapters.keras.tensorflow import graph_step
    from tests.support.keras_jobs import job

    read, writes_of = [], graph_step.writes_of
    graph_step.writes_of = lambda concrete: read.append(concrete) or writes_of(concrete)
    layers = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((None, 6)), *layers])
    job(lambda: model, lambda: sequences(2, 3, 2, 3, 2))([new_guard()])
    assert 0 < len(read) == len(set(map(id, read)))


@on_stacks("tensorflow")
def test_a_step_at_risk_on_a_tpu_has_not_passed_until_a_result_is_read(stack):
    """The stand-in is a variable that, like a TPU's, raises the step's error when it is read."""
    import keras
    import tensorflow as tf

    from memguard_callbacks.adapters.keras.tensorflow.rollback import VariableRollback
    from memguard_callbacks.recovery.host_limit import HostLimit

    variable = tf.Variable([1.0, 2.0])

    def read_failed_result():
        del variable.numpy
        raise tf.errors.ResourceExhaustedError(None, None, "Attempting to reserve 9G")

    def step():
        variable.assign([7.0, 7.0])
        variable.numpy = read_failed_result

    rollback = VariableRollback(keras.Sequential(), HostLimit(None), on_tpu=True)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        rollback.run("shapes", [variable], True, step)
    rollback.undo()
    assert variable.numpy().tolist() == [1, 2]


@on_stacks("tensorflow")
def test_arrays_that_do_not_fit_twice_are_fed_in_the_same_batches(stack):
    import keras

    def train(*callbacks):
        keras.utils.set_random_seed(0)
        rows = {"a": keras.Input((1024,)), "b": keras.Input((1,))}
        model = keras.Model(rows, keras.layers.Dense(1)(rows["a"]) + rows["b"])
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        options = {"steps_per_epoch": 3, "epochs": 2, "verbose": 0, "callbacks": list(callbacks)}
        model.fit({"a": x, "b": y[::-1]}, y, 48, **options)
        return model.get_weights()

    y = np.linspace(0, 1, 80_000)[:, None]  # Keras casts it to float32.
    x = np.repeat(np.float32(y), 1024, 1)
    expected, guard = train(), new_guard()
    with limited(stack, headroom=280 * MIB):
        found = train(guard)
        with pytest.raises((MemoryError, tf_errors().OpError)):
            train()
    np.testing.assert_equal(found, expected)
    assert kinds(guard) == ["offload"]


def tf_errors():
    return pytest.importorskip("tensorflow").errors


def cudnn_stand_in(copy_of, op, inputs):
    """Runs cuDNN's two operations with NumPy. The reserve space is flat, as theirs is."""
    import tensorflow as tf

    def forward(x, h, c, params, lengths):
        alive = np.arange(x.shape[1]) < lengths[:, None]
        output = np.float32(np.tanh(x.sum(-1) * alive).cumsum(1)[..., None] * params[: h.shape[-1]])
        return output, output[:, -1:], c, output.ravel(), np.zeros(1, "int8")

    def backward(x, h, c, params, lengths, output, _, __, gradient, last, ___, reserve, ____):
        each = ((gradient + last) * reserve.reshape(output.shape)).sum(-1, keepdims=True)
        return each * x, h, c, np.resize((each * x).sum((0, 1)), params.shape)

    if not op.type.startswith("Cudnn"):
        return copy_of(op, inputs)
    function = forward if op.type == "CudnnRNNV3" else backward
    return tf.numpy_function(function, inputs, [x.dtype for x in op.outputs])[0].op


@pytest.mark.parametrize("cell", ["LSTM", pytest.param("GRU", marks=pytest.mark.exhaustive)])
@on_stacks("tensorflow")
def test_a_workspace_that_cudnn_is_refused_is_made_in_chunks(stack, cell):
    import keras
    from keras.src.backend.tensorflow import rnn
    from tensorflow.python.eager.context import Context

    from memguard_callbacks.graph_engine.tensorflow import program
    from memguard_callbacks.patching import patch
    from tests.keras.backbones import tokens
    from tests.keras.plans import recomputing, run_with
    from tests.support.keras_jobs import job

    def build():
        both = keras.layers.Bidirectional(getattr(keras.layers, cell)(32, return_sequences=True))
        embedding, pooling = (
            keras.layers.Embedding(100, 4, mask_zero=True),
            keras.layers.GlobalAveragePooling1D(),
        )
        return keras.Sequential(
            [keras.Input((64,)), embedding, both, pooling, keras.layers.Dense(3)]
        )

    def refuse(call, context, name, *args, **kwargs):
        if "one_step_on_data" in str(name) or "multi_step" in str(name):
            raise tf_errors().InternalError(
                None, None, "Failed to call DoRnnForward with model config"
            )
        return call(context, name, *args, **kwargs)

    def whole(planner):
        return planner.follow(recomputing(planner).recipe._replace(may_recompute=False), [1], 0)

    rnn._is_gpu_available = lambda: True
    data, guard = tokens(64, 64), new_guard()
    run = job(build, lambda: data, {"epochs": 1})
    with patch(program, "copy_of", cudnn_stand_in):
        expected = run_with(run, whole)[0]
        expected.logs = {"loss": expected.logs["loss"]}
        with patch(Context, "call_function", refuse):
            assert_same(expected, run([guard]))
    assert "split" in kinds(guard)
