"""Steps of many kinds, split because the user has asked for it."""

import pytest

from tests.support.children import on_stacks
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
    "sum_divided_by_length",
    "ignore_index",
    "ignored_targets_only_in_a_later_batch",
    "class_weights_and_label_smoothing",
    "masked_mean_by_hand",
    "clamped_count_and_selected_rows",
    "piece_without_targets_takes_another_path",
    "several_losses_and_a_regulariser",
    "weights_beside_the_losses",
    "rows_divided_by_a_count",
    "count_floored_in_python",
    "loss_that_changes_after_a_warm_up",
    "lazy_layer_and_labels_masked_in_place",
    "accumulators_on_the_module",
    "root_of_a_mean",
    "loop_over_rows",
    "sparse_embedding_frozen_and_shared_weights",
    "accumulation_failing_in_forward",
    "accumulation_failing_in_backward",
    "clipping_scheduler_and_ema",
    "activation_checkpointing",
    "reentrant_activation_checkpointing",
    "closure_called_several_times",
    "torchmetrics_of_every_kind",
    "nested_batch",
    "failure_in_the_copy_to_the_device",
]
ROUNDED = {"bfloat16": 5e-3, "float16_with_loss_scaling": 1e-3}


def case(name):
    from tests.lightning import cases

    return getattr(cases, name)()


@pytest.mark.parametrize("name", EXACT + list(ROUNDED))
@on_stacks("lightning", gpu_too=True)
def test_pieces_of_a_step_are_weighted_to_the_whole(stack, device, name):
    tolerance = ROUNDED.get(name, 1e-5)
    guard = assert_pieces_add_up(case(name), stack, device, tolerance, split_step="first")
    assert "Averaged" not in message(guard, "split")


@pytest.mark.parametrize("order", ["first", "last"])
@on_stacks("lightning")
def test_splitting_leaves_no_trace_on_the_module_or_its_metrics(stack, order):
    expected, found, _ = run_both(case("torchmetrics_of_every_kind"), stack, split_step=order)
    for wanted, module in zip(expected.subject.modules(), found.subject.modules(), strict=True):
        assert vars(module).keys() == vars(wanted).keys()


@pytest.mark.parametrize("name", ["dice_for_each_class", "contrastive_loss", "mixup_in_the_step"])
@on_stacks("lightning", gpu_too=True)
def test_a_split_step_with_coupled_rows_is_called_approximate_once(stack, device, name):
    expected, found, guard = run_both(case(name), stack, device, split_step="first")
    assert kinds(guard) == ["split", "approximate"]
    assert "code ran once for each microbatch" in message(guard, "approximate")
    assert largest_difference(expected.weights, found.weights) > 1e-5
    assert found.steps == expected.steps


@on_stacks("lightning", gpu_too=True)
def test_a_split_step_mentions_dropout_and_a_logged_maximum(stack, device):
    _, _, guard = run_both(case("dropout_and_noise"), stack, device, split_step="first")
    assert approximations(guard) == {"once_per_piece"}
    assert "Dropout" in message(guard, "split")
    assert "Averaged over the microbatches: largest." in message(guard, "split")


@on_stacks("lightning")
def test_a_step_is_split_only_if_the_user_asks_and_that_is_always_said(stack):
    from tests.support.lightning_jobs import Classifier, job, module_with
    from tests.support.torch_ballast import ballast

    def loss(module, batch):
        return Classifier.loss(module, [ballast(batch[0]), batch[1]])

    run = job(module_with(loss, fails_in=None))
    guard = assert_pieces_add_up(run, stack)
    split, told = guard.events
    assert (split.kind, split.details["scope"], told.kind) == ("split", "step", "approximate")
    assert "the step's code ran once for each microbatch" in told.message
    assert_refuses(run, stack, 'MemGuard(split_step="last") to go on')
