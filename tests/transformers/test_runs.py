"""Around a `Trainer`'s steps: its checkpoints, its logs and folds."""

import json
import os
from pathlib import Path

import pytest

from memguard_callbacks import MemGuard
from tests.storage.disks import disk_and_tmpdir, fill, of_kind, unfill
from tests.support.children import on_stacks
from tests.support.clock import Clock, guard_with
from tests.support.limits import MIB
from tests.support.outcomes import Outcome, assert_same, new_guard


def small_trainer(callbacks, **options):
    """Six steps in two epochs, with dropout and Adam."""
    import torch

    from tests.transformers.models import gpt2, new_trainer, texts

    torch.manual_seed(0)
    options = {"num_train_epochs": 2, "optim": "adamw_torch", "learning_rate": 0.01, **options}
    return new_trainer(gpt2(), texts(6, length=8), callbacks, 2, **options)


def after_step(number, act):
    from transformers import TrainerCallback

    class After(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == number:
                act()

    return After()


def weights(trainer):
    from tests.support.torch_jobs import weights_of

    return Outcome(weights_of(trainer.model), steps=trainer.state.global_step)


KEEPING_THE_BEST = {
    "save_strategy": "steps",
    "eval_strategy": "steps",
    "save_steps": 1,
    "eval_steps": 1,
    "save_total_limit": 1,
    "load_best_model_at_end": True,
}


@pytest.mark.parametrize("greater_is_better", [False, True])
@on_stacks("transformers")
def test_healthy_checkpoints_are_those_of_a_run_without_the_guard(stack, greater_is_better):
    def files(callbacks):
        options = {**KEEPING_THE_BEST, "save_total_limit": 2, "metric_for_best_model": "loss"}
        small_trainer(callbacks, **options, greater_is_better=greater_is_better).train()
        found = {str(p): p.is_file() and p.read_bytes() for p in Path("out").rglob("*")}
        for path in found:
            if path.endswith("trainer_state.json"):
                found[path] = {**json.loads(found[path]), "log_history": None}
        os.rename("out", f"out{len(callbacks)}")
        return found

    expected = files([])
    assert len([path for path in expected if path.endswith("optimizer.pt")]) == 2
    assert files([new_guard()]) == expected


@on_stacks("transformers")
def test_a_full_disk_skips_checkpoints_and_keeps_the_last_good_one(stack):
    from transformers import TrainerCallback

    disk, _ = disk_and_tmpdir(8 * MIB)

    class WritesBeside(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            (disk / f"checkpoint-{state.global_step}" / "extra").mkdir(parents=True)

    guard, filling = new_guard(), after_step(3, lambda: fill(disk, leaving=MIB // 2))
    small_trainer([guard, filling, WritesBeside()], output_dir=disk, **KEEPING_THE_BEST).train()
    assert sorted(path.name for path in disk.iterdir()) == ["checkpoint-2", "filler"]
    assert len(of_kind(guard, "save_skipped")) == 4
    assert "best weights (loss" in of_kind(guard, "not_on_disk")[0].message

    with pytest.raises(OSError, match="No space left"):
        small_trainer(
            [new_guard(on_disk_full="raise")], output_dir=disk, **KEEPING_THE_BEST
        ).train()
    unfill(disk)
    evaluating = {"eval_strategy": "steps", "eval_steps": 1}  # That draws random numbers too.
    (resumed := small_trainer([], output_dir=disk, **evaluating)).train(resume_from_checkpoint=True)
    (whole := small_trainer([], **evaluating)).train()
    assert_same(weights(whole), weights(resumed), tolerance=0)


@on_stacks("transformers")
def test_a_disk_that_will_fill_is_foreseen_and_checkpoints_spill(stack):
    disk, _ = disk_and_tmpdir(3 * MIB)
    guard = new_guard(spill_dir="spill", disk_reserve=None)
    small_trainer([guard], output_dir=disk, save_strategy="steps", save_steps=1).train()
    assert guard.events[0].kind == "disk_low"
    assert "save_total_limit" in guard.events[0].message
    assert of_kind(guard, "save_spilled")
    small_trainer([], output_dir="out").train(str(disk / "checkpoint-5"))


@on_stacks("transformers", timeout=60)
def test_two_processes_save_and_skip_together(stack):
    from tests.support.ranks import on_ranks

    disk, _ = disk_and_tmpdir(8 * MIB)

    def rank(number):
        os.environ.update(RANK=str(number), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1")
        guard, filling = new_guard(), after_step(3, lambda: number or fill(disk, MIB // 2))
        options = {**KEEPING_THE_BEST, "output_dir": disk, "ddp_backend": "gloo"}
        small_trainer([guard, filling], **options).train()
        return len(of_kind(guard, "save_skipped"))

    assert on_ranks(rank) == [2, 0]
    assert sorted(path.name for path in disk.iterdir()) == ["checkpoint-2", "filler"]
    assert len(list(disk.glob("*/rng_state_*"))) == 2


@on_stacks("transformers")
def test_memory_reaches_the_logs_and_folds_free_each_trainer(stack):
    import weakref

    from transformers import TrainerCallback

    guard, models = MemGuard(), []
    for fold in guard.folds(range(2)):
        assert [model() for model in models] == [None] * fold
        trainer = small_trainer([])
        trainer.add_callback(guard)
        before = set(vars(trainer))
        assert not any("memguard" in key for key in trainer.train().metrics)
        trainer.predict(trainer.eval_dataset)
        assert not {"log", "training_step", "_save_checkpoint"} & (set(vars(trainer)) - before)
        assert trainer.state.log_history[0]["memguard/host_used_gib"] > 0
        assert trainer.state.log_history[-1]["memguard/fold_number"] == fold + 1
        models.append(weakref.ref(trainer.model))
        del trainer
    starts = [run.history.start for run in guard.report().runs]
    assert [(start["task"], start["fold"]) for start in starts] == [
        (task, fold) for fold in (1, 2) for task in ("fit", "predict")
    ]
    assert isinstance(guard, TrainerCallback)


@on_stacks("transformers")
def test_the_private_names_are_there(stack):
    import torch

    from memguard_callbacks.adapters.transformers.private_names import PRIVATE_NAMES

    (trainer := small_trainer([])).train()
    for feature in PRIVATE_NAMES.features:
        PRIVATE_NAMES.check(feature, module=torch.nn.Linear(1, 1), trainer=trainer)


@pytest.mark.exhaustive
@on_stacks("transformers")
def test_a_list_that_a_subclass_grows_is_named_as_a_leak(stack):

    import psutil
    import torch
    from transformers import Trainer

    limit = psutil.Process().memory_info().rss + 900 * MIB
    guard = guard_with(clock := Clock(), sample_seconds=1, host_limit=limit)

    class Hoarding(Trainer):
        def compute_loss(self, *args, **kwargs):
            self.kept.append(torch.ones(MIB // 2))
            self.control.should_training_stop = bool(of_kind(guard, "leak")) or len(self.kept) > 250
            clock.advance(1)
            return super().compute_loss(*args, **kwargs)

    trainer = small_trainer([guard], kind=Hoarding, max_steps=10_000, logging_steps=500)
    trainer.kept = []
    trainer.train()
    assert "trainer.kept" in of_kind(guard, "leak")[0].message
    assert "optimizer" not in of_kind(guard, "leak")[0].message
