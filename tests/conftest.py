import re

import pytest

from memguard_callbacks.probes.gpu import GpuProbe

# Tracing makes a test ten times slower on TensorFlow and JAX than on torch. These run there only in
# `make test-all`: `make test` runs each on torch, and one of its kind on every stack.
_EXHAUSTIVE_WHERE_TRACED = re.compile(
    "|".join(
        [
            r"test_exact\[.*-(sum_loss|mean_with_sample|several_losses|remat|custom_step_with_a_mean)",
            r"test_coupled_rows_are_called_approximate_once\[.*-(batch_level_dice|mixup)",
            r"test_masks_that_the_trials_rows_miss_are_exact_or_told",
            r"test_halving_goes_down_to_one_row",
            r"test_evaluation_splits_while_training_stays_whole",
            r"test_the_original_error_is_raised_when_the_smallest_piece_fails",
            r"test_host_limit_catches_real_activations_with_default_flags",
            r"test_other_exceptions_pass_untouched_and_leave_no_trace\[.*-RuntimeError",
            r"test_broken_probes_cost_only_their_keys",
            r"test_a_teacher_that_the_step_updates_is_named",
            r"test_a_run_resumes_the_same_with_the_guard_on_either_side",
        ]
    )
)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    has_gpu = bool(GpuProbe().read())
    for item in items:
        stack = item.callspec.params.get("stack") if hasattr(item, "callspec") else None
        if stack in ("tensorflow", "jax") and _EXHAUSTIVE_WHERE_TRACED.match(item.name):
            item.add_marker(pytest.mark.exhaustive)
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
