"""What can't be recovered on torch_xla ends the run with the reason, and never goes on dead."""

import os

import pytest

from tests.support.children import on_stacks
from tests.support.limits import limited
from tests.support.outcomes import assert_refuses, full_text, message, new_guard
from tests.xla.test_recovery import in_both_trainers

LOST = "all that it was to compute is lost"


def refuses(job, reason, **settings):
    from tests.xla.jobs import HEADROOM, start_xla

    start_xla()
    return assert_refuses(job, "lightning", reason, headroom=HEADROOM, **settings)


def failing_at(call):
    """A network whose need grows without a sign of it in the batch."""
    from tests.xla.jobs import Wide

    class Late(Wide):
        calls = 0

        def forward(self, x):
            Late.calls += 1
            self.fails_in = "forward" if Late.calls == call else None
            return super().forward(x)

    return Late


@in_both_trainers
@pytest.mark.parametrize("call", [6, 20], ids=["midway", "last"])
@on_stacks("lightning")
def test_an_unforeseen_failure_is_not_trained_on(stack, trainer, call):
    from tests.xla.jobs import JOBS

    network = failing_at(call)
    refuses(JOBS[trainer](network, rows=[32] * 20), LOST)
    assert network.calls <= call + 2


@on_stacks("lightning")
def test_dead_weights_do_not_replace_the_last_checkpoint(stack):
    import pytorch_lightning as pl
    import torch

    from tests.xla.jobs import lightning_job

    saver = pl.callbacks.ModelCheckpoint(".", "last", every_n_train_steps=1)
    job = lightning_job(failing_at(6), rows=[32] * 9, enable_checkpointing=True)
    refuses(lambda guards: job([*guards, saver]), LOST)
    assert torch.load(saver.best_model_path)["global_step"] == 5


@in_both_trainers
@on_stacks("lightning")
def test_a_step_is_not_split_unless_the_user_asks(stack, trainer):
    from tests.xla.jobs import JOBS

    refuses(JOBS[trainer](), 'MemGuard(split_step="last")')


@on_stacks("lightning")
def test_the_weights_outlive_a_refusal(stack):
    import torch

    from tests.xla.jobs import Wide, loop_job

    torch.manual_seed(0)
    model = Wide()
    before = model.first.weight.clone()
    refuses(loop_job(lambda: model), "min_batch_size=16", min_batch_size=16, split_step="last")
    assert torch.equal(model.first.weight.cpu(), before)


@on_stacks("lightning")
def test_a_result_of_the_whole_batch_that_is_still_held(stack):
    from tests.xla.jobs import Wide, loop_job

    kept = []

    def build():
        model = Wide()
        model.register_forward_hook(lambda *call: kept.append(call[-1].detach()))
        return model

    refuses(loop_job(build), "is still held", split_step="last")


@pytest.mark.parametrize("mode", ["SPMD", "eager"])
@on_stacks("lightning")
def test_other_modes_train_and_are_told(stack, mode):
    from tests.xla.jobs import Deep, loop_job, start_xla

    if mode == "SPMD":
        os.environ["XLA_USE_SPMD"] = "1"
    start_xla().experimental.eager_mode(mode == "eager")
    loop_job(lambda: Deep(1, 4), rows=[4])([guard := new_guard()])
    assert f"torch_xla's {mode} mode" in message(guard, "no_retry")


@on_stacks("lightning")
def test_the_users_own_error_is_left_alone(stack):
    from tests.xla.jobs import HEADROOM, Wide, loop_job, start_xla

    class Broken(Wide):
        def forward(self, x):
            raise KeyError("mine")

    xla = start_xla()
    sync = xla._XLAC._xla_step_marker
    with limited(stack, headroom=HEADROOM), pytest.raises(KeyError) as caught:
        loop_job(Broken)([new_guard()])
    assert full_text(caught.value) == "'mine'"
    assert xla._XLAC._xla_step_marker is sync
