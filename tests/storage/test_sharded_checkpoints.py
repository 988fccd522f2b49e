"""FSDP2's checkpoints, a folder that two real ranks write, on a small disk."""

import inspect
import os
import shutil
from pathlib import Path

from memguard_callbacks import MemGuard
from tests.storage.disks import MIB, fill, mount, of_kind, unfill
from tests.support.children import on_stacks


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@on_stacks("lightning", timeout=120)
def test_all_ranks_skip_a_sharded_save_and_keep_the_last_good_one(stack):
    import pytorch_lightning as pl
    import torch
    from torch.distributed.fsdp import fully_shard

    from tests.support.lightning_jobs import Classifier, loader, new_trainer
    from tests.support.ranks import on_ranks

    assert "self._state_dict_type =" in inspect.getsource(pl.strategies.FSDPStrategy)
    disk = mount("disk", 8 * MIB)

    class Sharded(Classifier):
        def __init__(self):
            super().__init__(torch.nn.Linear(8, 4096), torch.nn.Linear(4096, 8), fails_in=None)

        def configure_model(self):
            for layer in (self.first, self.middle, self.last):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

        def on_train_epoch_start(self):
            if self.global_rank == 0 and self.current_epoch == 1:
                shutil.copytree(disk / "last.ckpt", "first")
                fill(disk, leaving=100_000)
            if self.global_rank == 0 and self.current_epoch == 2:
                assert sorted(os.listdir(disk)) == ["0.ckpt", "filler", "last.ckpt"]
                assert contents(disk / "last.ckpt") == contents("first")
                unfill(disk)

    def fit(epochs, **resume):
        guard = MemGuard(log_dir=None)
        saver = pl.callbacks.ModelCheckpoint(
            disk, "{epoch}", save_last=True, auto_insert_metric_name=False
        )
        strategy = pl.strategies.ModelParallelStrategy(2, 1)
        options = {"strategy": strategy, "devices": 2, "enable_checkpointing": True}
        trainer = new_trainer([guard, saver], max_epochs=epochs, **options)
        trainer.fit(Sharded(), loader(), **resume)
        return trainer.global_step, saver.best_model_path, len(of_kind(guard, "save_skipped"))

    best = str(disk / "2.ckpt")
    assert on_ranks(lambda rank: fit(3)) == [(3, best, 2), (3, best, 0)]
    assert sorted(os.listdir(disk)) == ["2.ckpt", "last.ckpt"]
    assert [steps for steps, *_ in on_ranks(lambda _: fit(4, ckpt_path=disk / "last.ckpt"))] == [
        4,
        4,
    ]
