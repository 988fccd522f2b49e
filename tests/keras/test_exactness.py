"""With `split_step`, each microbatch of a Keras step is weighted as in the whole batch."""

import pytest

from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.outcomes import (
    approximations,
    assert_pieces_add_up,
    assert_refuses,
    kinds,
    largest_difference,
    message,
    run_both,
)

EXACT = [
    "sum_loss",
    "mean_with_sample_weight",
    "class_weight_with_clipping_ema_and_schedule",
    "masks_and_sparse_embedding_gradients",
    "masked_mean_by_hand",
    "several_losses_regularisers_frozen_and_shared_layers",
    "gradient_accumulation_steps",
    "rematerialised_layer",
    "custom_step_with_a_mean",
    "custom_step_with_a_sum",
]
TENSORFLOW_ONLY = ["run_eagerly", "train_step_under_tf_function", "ragged_and_sparse_inputs"]


def case(name):
    from tests.keras import cases

    return getattr(cases, name)()


@pytest.mark.exhaustive_where_traced
@pytest.mark.parametrize("name", EXACT)
@on_stacks(*KERAS_STACKS, gpu_too=True)
def test_exact(stack, device, name):
    assert_pieces_add_up(case(name), stack, device, split_step="first")


@on_stacks("tensorflow", "jax")
def test_a_traced_step_of_the_users_own_with_a_masked_mean_is_exact(stack):
    if stack == "jax":
        hide_the_cpu_platform()
    assert_pieces_add_up(case("custom_step_with_a_masked_mean"), stack, split_step="first")


def hide_the_cpu_platform():
    """With JAX_PLATFORMS=cuda or tpu, asking for the CPU by name fails."""
    import jax
    from jax._src import xla_bridge

    def without_cpu(*args, backend=None, listed=xla_bridge.local_devices, **kwargs):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return listed(*args, backend=backend, **kwargs)

    xla_bridge.local_devices = jax.local_devices = without_cpu


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TENSORFLOW_ONLY)
@on_stacks("tensorflow", gpu_too=True)
def test_exact_on_tensorflow(stack, device, name):
    assert_pieces_add_up(case(name), stack, device)


@pytest.mark.exhaustive_where_traced
@on_stacks("tensorflow", "torch")
def test_a_rare_mask_is_weighted_or_named(stack):
    assert_pieces_add_up(case("mean_of_selected_rows"), stack, split_step="first")
    guard = run_both(case("mask_hidden_in_a_product"), stack, split_step="first")[2]
    assert any("the loss loss" in event.message for event in guard.events)


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS, gpu_too=True)
def test_steps_per_execution_recovers(stack, device):
    import keras

    if stack == "torch" and keras.__version__.startswith("3.13."):
        pytest.skip("this Keras has no steps_per_execution on torch")
    assert_pieces_add_up(case("steps_per_execution"), stack, device, split_step="first")


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS, gpu_too=True)
def test_mixed_precision_is_exact_to_its_rounding(stack, device):
    job = case("mixed_float16_with_loss_scaling")
    assert_pieces_add_up(job, stack, device, tolerance=1e-3, split_step="first")


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_a_step_that_differs_in_microbatches_is_called_approximate(stack):
    expected, found, guard = run_both(case("contrastive_loss"), stack, split_step="first")
    assert kinds(guard) == ["split", "approximate"]
    assert approximations(guard) == {"once_per_piece"}
    assert "the loss contrastive" in message(guard, "approximate")
    assert "Dropout" in message(guard, "split")
    assert largest_difference(expected.weights, found.weights) > 1e-5
    assert found.steps == expected.steps


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_a_summed_term_that_starts_at_zero_is_found_later(stack):
    assert_pieces_add_up(case("summed_term_that_warms_up"), stack, split_step="first")


@on_stacks("jax")
def test_predictions_whose_rows_are_not_first_are_not_joined(stack):
    import keras

    from tests.support.keras_jobs import mlp, table

    def predict(callbacks):
        model = keras.Sequential([mlp(), keras.layers.Lambda(keras.ops.transpose)])
        model.predict(table(32)[0], verbose=0, callbacks=callbacks)

    assert_refuses(predict, stack, "not on axis 0", split_step="first")
