"""The retry on systems that aren't here, each imitated at the call where it differs."""

import resource

import pytest

from memguard_callbacks.frameworks import torch as torch_devices
from memguard_callbacks.recovery import host_limit
from tests.support.children import on_stacks
from tests.support.jobs import contract_job
from tests.support.limits import BALLAST_PER_ROW
from tests.support.outcomes import assert_same, kinds, message, new_guard


@on_stacks("torch", "lightning")
def test_torchs_cache_is_emptied_for_a_library_that_allocates_outside_it(stack):
    import torch

    cache, empty = [], torch.empty

    def like_cublas(*size, **options):
        if options.get("dtype") is not torch.uint8:  # Not the ballast.
            return empty(*size, **options)
        if size[0] > 8 * BALLAST_PER_ROW:
            cache.append("the whole card")
        if cache:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")
        return None

    expected, guard = (
        contract_job(stack, ballast=True, fails_in=None)([]),
        new_guard(split_step="first"),
    )
    torch.empty, torch_devices.empty_cache = like_cublas, cache.clear
    assert_same(expected, contract_job(stack, ballast=True)([guard]))
    assert "microbatches of 8" in message(guard, "split")


@on_stacks("lightning")
def test_a_cudnn_rnn_may_set_up_its_dropout_in_a_probe(stack):
    """It does after every `set_rng_state`. The real operation gets a CPU kernel with its check."""
    import torch

    from tests.support.lightning_jobs import Classifier, job
    from tests.support.outcomes import assert_pieces_add_up

    def set_up(rate, train, seed, **options):
        assert rate > 0
        return torch.zeros(8, dtype=torch.uint8)

    class Recurrent(Classifier):
        def training_step(self, batch, batch_idx):
            torch._cudnn_init_dropout_state(0.2, True, 1, dtype=torch.uint8, device="cpu")
            return super().training_step(batch, batch_idx)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_cudnn_init_dropout_state", set_up, "CPU")
    assert_pieces_add_up(job(Recurrent), stack)


@pytest.mark.parametrize("is_enforced", [True, False])
@on_stacks("torch", "lightning")
def test_a_host_limit_that_the_system_does_not_enforce_is_told(stack, is_enforced):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if not is_enforced:
        # gVisor accepts it, and maps whatever is asked.
        resource.setrlimit = host_limit.setrlimit = lambda *_: None
    guard = new_guard(host_limit="64GiB")
    contract_job(stack, fails_in=None)([guard])
    assert ("host_limit is ignored" in message(guard, "no_retry")) != is_enforced
    assert kinds(guard) == []
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
