"""Each private name of Keras or a backend that the retry and the logs rely on."""

import inspect

from tests.support.children import KERAS_STACKS, on_stacks


@on_stacks(*KERAS_STACKS)
def test_private_names_mean_what_the_adapter_expects(stack):
    import keras
    from keras.src import backend
    from keras.src.losses import loss

    from memguard_callbacks.patching import patch
    from tests.support.keras_jobs import mlp

    def parameters(function):
        return list(inspect.signature(function).parameters)

    reduces = ["values", "sample_weight", "mask", "reduction", "dtype"]
    assert parameters(loss.reduce_weighted_values) == reduces
    assert parameters(loss.apply_mask) == ["sample_weight", "mask", "dtype", "reduction"]
    with patch(loss, "reduce_weighted_values", lambda *_, **__: "reached", this_thread=True):
        assert keras.losses.Huber()([[1.0]], [[2.0]]) == "reached"
    with patch(backend.random, "dropout", lambda *_, **__: "reached", this_thread=True):
        assert keras.layers.Dropout(0.5).call(keras.ops.ones(2), training=True) == "reached"
    assert keras.random.SeedGenerator(1).state.name == "seed_generator_state"
    model = mlp(fails_in=None)
    assert set(model._flatten_layers()) == {model, *model.layers}
    model.compile("sgd", "mse")
    globals()[f"_check_{stack}"](model)


def _check_tensorflow(model):
    import keras
    import tensorflow as tf
    from keras.src.backend.tensorflow.trainer import reduce_per_replica

    from memguard_callbacks.adapters.keras.tensorflow.graph_step import (
        _joint_read,
        writes_of,
    )
    from memguard_callbacks.adapters.keras.tensorflow.steps import _fetches_inside_graph
    from memguard_callbacks.adapters.keras.tensorflow.traces import compiled_step
    from memguard_callbacks.graph_engine.tensorflow.program import is_xla_call
    from memguard_callbacks.graph_engine.tensorflow.stages import _cancelled_calls_do_nothing

    assert list(inspect.signature(reduce_per_replica).parameters)[1:] == ["strategy", "reduction"]
    error = tf.errors.ResourceExhaustedError(None, None, "first")
    error._message += " second"
    assert str(error) == "first second"
    read, written = tf.Variable(1.0), tf.Variable(1.0)
    nested = tf.function(lambda: written.assign(read), jit_compile=True)
    concrete = tf.function(lambda: nested()).get_concrete_function()
    assert [variable.ref() for variable in writes_of(concrete)] == [written.ref()]
    assert any(map(is_xla_call, concrete.graph.get_operations()))
    assert _cancelled_calls_do_nothing()
    held = _joint_read([written, tf.Variable([2, 3])])()
    written.assign_add(5.0)
    assert [value.numpy().tolist() for value in held] == [1, [2, 3]]
    traced, dataset = [], tf.data.Dataset.from_tensor_slices(tf.ones((3, 6))).batch(2)
    model.test_step = lambda batch: traced.append(batch.shape.as_list()) or {"loss": batch[0, 0]}
    model.make_test_function()
    model.test_function(iter(dataset))
    argument = (
        dataset.element_spec if _fetches_inside_graph(model.test_function) else next(iter(dataset))
    )
    concrete = compiled_step(model.test_function).get_concrete_function(argument)
    (spec,), _ = concrete.structured_input_signature
    assert traced == [spec.shape.as_list()], "It is the graph that Keras has traced."
    board = keras.callbacks.TensorBoard("board")
    board.set_model(model)
    assert isinstance(board._train_writer, tf.summary.SummaryWriter)


def _check_jax(model):
    import sys

    import jax

    from memguard_callbacks.adapters.keras.jax.attempts import compiled_cells
    from memguard_callbacks.adapters.keras.jax.microbatches import _NESTED_TRACES

    model.make_predict_function()
    assert compiled_cells(model.predict_function)
    model._jax_state = {"trainable_variables": [v.value * 0 + 7 for v in model.trainable_variables]}
    model._jax_state_synced = False
    model.jax_state_sync()
    assert (model.get_weights()[0] == 7).all()
    callers = set()

    def note_callers(x):
        frame = sys._getframe()
        while frame := frame.f_back:
            callers.add(frame.f_code.co_name)
        return x

    for transform, is_nested in ((jax.grad, False), (jax.jit, True), (jax.vmap, True)):
        callers.clear()
        transform(lambda x: note_callers(x).sum())(jax.numpy.ones(2))
        assert bool(callers & _NESTED_TRACES) == is_nested


def _check_torch(model):
    variable = model.trainable_variables[0]
    before = variable._value._version
    variable.assign(variable.value + 1)
    assert variable._value._version > before
