"""Whatever a step does, it runs once on the whole batch, and memory is found underneath it."""

import pytest

from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.outcomes import assert_same, kinds, run_both

slow = pytest.mark.exhaustive


def assert_recovers(name, stack):
    from tests.keras import notebook_cases

    job = getattr(notebook_cases, name)()
    aborts_unguarded = (name, stack) == ("stateful_lstm", "tensorflow")
    expected, found, guard = run_both(
        job, stack, headroom=notebook_cases.HEADROOM, runs_unguarded=not aborts_unguarded
    )
    assert_same(expected, found)
    assert found.logs["memguard/recovered_steps"][0] >= 2
    assert "approximate" not in kinds(guard)


@pytest.mark.parametrize(
    "name",
    [
        "loss_and_metric_of_the_whole_batch",
        "deep_batch_norm",
        pytest.param("batch_norm_and_dropout_after_the_large_layer", marks=slow),
        pytest.param("stock_step", marks=slow),
        pytest.param("term_that_warms_up_from_zero", marks=slow),
        pytest.param("masked_outputs_and_nested_dropout", marks=slow),
        pytest.param("stateful_lstm", marks=slow),
        pytest.param("functional_with_skips_and_dropout", marks=slow),
        pytest.param("one_long_row", marks=slow),
    ],
)
@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_a_notebooks_model_ends_as_without_a_limit(stack, name):
    assert_recovers(name, stack)


@slow
@pytest.mark.parametrize("name", ["gan", "perturbed_weights_with_clipping_and_a_counter"])
@on_stacks("tensorflow", "torch")
def test_a_step_with_several_passes_applies_each_update_once(stack, name):
    assert_recovers(name, stack)
