"""Steps that really don't fit on torch_xla, beside the same runs without a limit."""

import contextlib
import functools
import time

import pytest

from tests.support.children import on_stacks
from tests.support.limits import limited
from tests.support.outcomes import (
    Outcome,
    assert_same,
    kinds,
    message,
    new_guard,
    piece_rows,
    run_both,
)

in_both_trainers = pytest.mark.parametrize("trainer", ["lightning", "loop"])


def recovered(job, **settings):
    from tests.xla.jobs import HEADROOM, start_xla

    def until_freed(guards):
        """Or the last program's scratch memory would count as room under the next limit."""
        outcome = job(guards)
        time.sleep(1)
        return outcome

    start_xla()
    expected, found, guard = run_both(until_freed, "lightning", headroom=HEADROOM, **settings)
    assert_same(expected, found)
    return found, guard


@in_both_trainers
@on_stacks("lightning", timeout=400)
def test_stages_are_exact_with_batch_norm_and_dropout(stack, trainer):
    from tests.xla.jobs import JOBS, Deep

    found, guard = recovered(JOBS[trainer](Deep, rows=[32] * 3), split_step="never")
    assert [event.kind for event in guard.events] == ["recompute"]
    assert guard.events[0].details["stages"] > 1
    assert trainer == "loop" or found.subject.calls == 3


@on_stacks("lightning", timeout=400)
def test_stages_serve_a_step_that_updates_by_itself_after_two_passes(stack):
    from tests.xla.jobs import Deep, Module, lightning_job

    class Manual(Module):
        def __init__(self, net):
            super().__init__(net)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            for sign in (1, -1):
                self.manual_backward(super().training_step([sign * batch[0], batch[1]], batch_idx))
            self.optimizers().step()

    found, guard = recovered(lightning_job(Deep, rows=[32] * 2, module=Manual))
    assert (kinds(guard), found.subject.calls) == (["recompute"], 4)


@in_both_trainers
@pytest.mark.parametrize(("fails_in", "accumulates"), [("forward", 1), ("backward", 2)])
@on_stacks("lightning")
def test_a_step_with_one_huge_operation_is_split(stack, trainer, fails_in, accumulates):
    from tests.xla.jobs import JOBS, Wide

    job = JOBS[trainer](functools.partial(Wide, fails_in), accumulates)
    _, guard = recovered(job, split_step="last")
    assert kinds(guard) == ["split", "approximate"]
    assert 8 <= piece_rows(guard) <= 16  # What is room depends on the number of threads.


@in_both_trainers
@on_stacks("lightning")
def test_a_large_batch_after_many_that_fitted(stack, trainer):
    from tests.xla.jobs import JOBS

    recovered(JOBS[trainer](rows=[4] * 6 + [31, 4, 4]), split_step="first")


@on_stacks("lightning")
def test_a_loop_as_the_guides_write_it(stack):
    """The loader syncs, Adam makes its state, and the step reads its own loss."""
    import torch
    from torch.nn import functional as F

    from tests.support.lightning_jobs import loader, table
    from tests.xla.jobs import Wide

    def job(guards):
        from torch_xla.core import xla_model
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        def step(batch):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            assert loss.item() > 0
            return loss

        torch.manual_seed(0)
        model = Wide().to("xla")
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        with guards[0].loop(model) if guards else contextlib.nullcontext() as loop:
            for batch in MpDeviceLoader(loader(*table(100)), xla_model.xla_device()):
                optimizer.zero_grad()
                loop.backward(step, batch) if loop else step(batch).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                xla_model.optimizer_step(optimizer)
        return Outcome([weight.detach().cpu().numpy() for weight in model.parameters()])

    recovered(job, split_step="last")


@on_stacks("lightning")
def test_a_healthy_step_under_compile_and_autocast(stack):
    import torch

    from tests.xla.jobs import Deep, new_optimizer, start_xla

    xla = start_xla()

    def weights(guard):
        def loss(batch):
            with torch.autocast("xla", torch.bfloat16):
                return model(batch).square().mean()

        @functools.partial(xla.compile, full_graph=True)
        def step(batch):
            loop.backward(loss, batch) if loop else loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        torch.manual_seed(0)
        xla.manual_seed(0)
        optimizer = new_optimizer(model := Deep(2, 16).to("xla"))
        with guard.loop(model) if guard else contextlib.nullcontext() as loop:
            for batch in torch.randn(5, 8, 6):
                step(batch.to("xla"))
        return [weight.cpu().tolist() for weight in model.state_dict().values()]

    assert weights(None) == weights(guard := new_guard())
    assert guard.events == []


@on_stacks("lightning")
def test_validation_testing_and_prediction(stack):
    from tests.xla.jobs import lightning_job

    found, guard = recovered(lightning_job(rows=[32] * 2, evaluates=True), split_step="last")
    phases = {event.details["phase"] for event in guard.events if event.kind == "split"}
    assert phases == {"training", "validation", "test", "prediction"}
    assert max(found.logs["memguard/recovered_steps"]) >= 2
    assert found.logs["memguard/host_used_gib"][0] > 0


@on_stacks("lightning")
def test_microbatches_say_that_batch_norm_differs(stack):
    from torch import nn

    from tests.xla.jobs import HEADROOM, WIDTH, Wide, loop_job, start_xla

    start_xla()
    guard = new_guard(split_step="last")
    with limited(stack, headroom=HEADROOM):
        loop_job(lambda: Wide("forward", nn.BatchNorm1d(WIDTH)), rows=[32])([guard])
    assert "BatchNorm" in message(guard, "approximate")


def at_each_sync(read):
    """Starts torch_xla. The list gets what `read` returns after each sync."""
    from tests.xla.jobs import start_xla

    xla, readings = start_xla(), []
    sync = xla._XLAC._xla_step_marker

    def watched(*args, **kwargs):
        sync(*args, **kwargs)
        xla._XLAC._xla_wait_device_ops([])
        readings.append(read())

    xla._XLAC._xla_step_marker = watched
    return readings


@in_both_trainers
@on_stacks("lightning")
def test_later_split_steps_compile_nothing(stack, trainer):
    from tests.xla.jobs import HEADROOM, JOBS, compilations

    counts = at_each_sync(compilations)
    with limited(stack, headroom=HEADROOM):
        JOBS[trainer](rows=[32] * 20)([guard := new_guard(split_step="last")])
    assert kinds(guard) == ["split", "approximate"], guard.events
    # After 8 steps, larger microbatches are tried again.
    assert 0 < counts[4] == counts[7] <= counts[11] == counts[18] <= counts[4] + 4, counts


@in_both_trainers
@pytest.mark.parametrize("accumulates", [1, 3])
@on_stacks("lightning")
def test_a_healthy_run_is_the_same_bit_for_bit(stack, trainer, accumulates):
    from tests.xla.jobs import JOBS, Deep, start_xla

    start_xla()
    job, guard = JOBS[trainer](lambda: Deep(3, 64), accumulates, [16, 32, 32] * 2), new_guard()
    assert_same(job([]), job([guard]), tolerance=0)
    assert guard.events == []


@in_both_trainers
@on_stacks("lightning")
def test_routine_steps_run_no_more_programs_than_unguarded(stack, trainer):
    from tests.xla.jobs import JOBS, Deep, executions

    counts, added = at_each_sync(executions), []
    for guards in ([], [new_guard()]):
        counts.clear()
        JOBS[trainer](lambda: Deep(3, 64), rows=[32] * 12)(guards)
        added.append(counts[10] - counts[4])
    assert added[0] == added[1] >= 6
