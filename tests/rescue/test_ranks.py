"""Lightning's ranks, and tf-keras."""

import os
import random
import signal

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from tests.rescue.programs import assert_same, train, warm_up
from tests.rescue.test_resume import checkpoints, sigterm_in
from tests.support.children import on_stacks
from tests.support.clock import Clock, guard_with
from tests.support.machine import end_script, last_run, run_program


@on_stacks("lightning")
def test_ranks_stop_together_in_time_and_go_on_together(stack):
    from tests.support.ranks import cluster, on_ranks

    warm_up(stack)

    def fit(rank, guard, each_step=None):
        options = {"seed": rank, "accumulate_grad_batches": 2, **cluster()}
        trained = train(stack, guard, each_step, epochs=8, steps=12, **options)
        end_script()
        return trained

    def until_one_is_late(rank):
        guard = guard_with(clock := Clock(), time_limit="8h", resume=True)
        return fit(rank, guard, lambda step: clock.advance(9 * 3600 * (rank and step == 13))).steps

    first, second = on_ranks(until_one_is_late)
    assert 13 < first == second <= 18
    resumed = on_ranks(lambda rank: fit(rank, {"resume": True}))
    assert [trained.steps for trained in resumed] == [48 - first] * 2
    assert_same(resumed[1], on_ranks(lambda rank: fit(rank, None))[1])
    assert checkpoints() == []


@on_stacks("transformers")
def test_a_trainers_ranks_stop_and_go_on_together(stack):
    import torch

    from tests.support.ranks import on_ranks

    # On CPU ranks, transformers 5.0 loads any checkpoint to "cpu:0", which torch 2.10 doesn't know.
    torch.serialization.register_package(
        15, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    warm_up(stack)

    def fit(rank, guard, each_step=None):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        return train(stack, guard, each_step, steps=12, ddp_backend="gloo")

    def until_one_is_late(rank):
        guard = guard_with(clock := Clock(), time_limit="8h", resume=True)
        return fit(rank, guard, lambda step: clock.advance(9 * 3600 * (rank and step == 6))).steps

    assert on_ranks(until_one_is_late) == [8, 8]
    resumed = on_ranks(lambda rank: fit(rank, {"resume": True}))
    assert [trained.steps for trained in resumed] == [10, 10]
    assert_same(resumed[1], on_ranks(lambda rank: fit(rank, None))[1])


@on_stacks("lightning")
def test_rank_0_saves_alone_on_sigterm(stack):
    from tests.support.ranks import cluster, on_ranks

    warm_up(stack)

    def fit(rank):
        return train(stack, {}, sigterm_in(4), steps=12, **cluster())

    assert all(on_ranks(fit))
    assert checkpoints() == ["rescue.ckpt"]
    resumed = on_ranks(lambda rank: train(stack, {"resume": True}, steps=12, **cluster()))
    assert [trained[1:] for trained in resumed] == [(18, 13)] * 2


@pytest.mark.exhaustive
@on_stacks("lightning")
def test_forked_ranks_tell_their_parents_fits_apart(stack):
    from tests.support.ranks import enter_private_network

    def script(late_fit):
        enter_private_network()
        guard = guard_with(clock := Clock(), resume=True, time_limit="8h")
        for fit in range(2):
            each_step = (lambda step: clock.advance(9 * 3600)) if fit == late_fit else None
            train(stack, guard, each_step, steps=12, first_row=fit, strategy="ddp_fork", devices=2)
        end_script()
        events = [event for event in guard.events if not event.details.get("rank")]
        return [(event.kind, event.details["step"]) for event in events], guard.stopped

    assert run_program(lambda: script(1)).result == ([("rescue", 4)], True)
    assert run_program(lambda: script(None)).result == ([("resume", 18), ("resume", 4)], False)
    assert checkpoints() == []


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_tf_keras_goes_on_from_its_step(stack):
    def fit(each_step):
        from tests.tf_keras.models import build, fit, tf_keras

        model, steps = build("adam"), []

        def hook(*_):
            each_step(len(steps))
            steps.append(None)

        hooks = tf_keras.callbacks.LambdaCallback(on_train_batch_begin=hook)
        fit(model, MemGuard(resume=True), hooks, epochs=3, batch_size=2)
        end_script()
        return len(steps), int(model.optimizer.iterations)

    assert run_program(lambda: fit(sigterm_in(5))).status == -signal.SIGTERM
    checkpoint = last_run()["checkpoint"]
    assert run_program(lambda: fit(sigterm_in(-1))).result == (6, 12)
    assert not os.path.exists(checkpoint)


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
@on_stacks("lightning")
def test_a_sharded_model_goes_on_to_the_same_shards(stack, version):
    import pytorch_lightning as pl
    import torch
    from torch.distributed.fsdp import fully_shard

    from tests.lightning.fsdp_cases import _OnTheCpu
    from tests.rescue.scripts import fold_rows, torch_loader
    from tests.support.ranks import on_ranks

    warm_up(stack)

    class Net(pl.LightningModule):
        def __init__(self, each_step):
            super().__init__()
            self.each_step = each_step
            self.net = torch.nn.Sequential(
                torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2)
            )

        def configure_model(self):
            if version == 2:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            self.each_step(self.global_step)
            return (self.net(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.trainer.model.parameters(), 0.1)

    def fit(late_in):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        guard = guard_with(clock := Clock(), time_limit="8h", resume=True)
        net = Net(lambda step: clock.advance(9 * 3600 * (step == late_in)))
        environment = pl.plugins.environments.LightningEnvironment()
        strategy = pl.strategies.ModelParallelStrategy(2, 1)
        if version == 1:  # On a CPU, torch crashes when it gathers a full state.
            strategy = _OnTheCpu(cluster_environment=environment, state_dict_type="sharded")
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(strategy=strategy, devices=2, max_epochs=4, callbacks=[guard], **quiet)
        trainer.fit(net, torch_loader(fold_rows(0)[0], "plain"))
        end_script()
        shards = [getattr(weight, "_local_tensor", weight).tolist() for weight in net.parameters()]
        return [event.kind for event in guard.events if event.kind != "no_retry"], shards

    expected = on_ranks(lambda rank: fit(None))
    assert [kinds for kinds, _ in on_ranks(lambda rank: fit(3))] == [["rescue"]] * 2
    assert on_ranks(lambda rank: fit(None)) == [(["resume"], shards) for _, shards in expected]
