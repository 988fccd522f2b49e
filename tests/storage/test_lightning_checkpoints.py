import copy
import errno
import importlib
import json
import os
import pickle
import random
import sys
import threading
from pathlib import Path

import pytest

from memguard_callbacks import MemGuard
from tests.storage.disks import (
    MIB,
    die_before_operation,
    disk_and_tmpdir,
    exhaustive,
    fill,
    in_a_fork,
    loopback_only,
    mount,
    names,
    of_kind,
    start_fork,
    unfill,
    was_killed,
)
from tests.support.children import on_stacks

on_lightning = on_stacks("lightning")
sync_and_async = pytest.mark.parametrize("is_async", [False, True])


def build(scores=None, optimizer=None, package="pytorch_lightning"):
    """A module whose weights take 1 MiB."""
    import torch

    class Module(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(512, 512)

        def training_step(self, batch):
            self.log("score", float(scores[self.current_epoch] if scores else 0), on_epoch=True)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return (optimizer or torch.optim.SGD)(self.parameters(), lr=0.01)

    return Module()


def checkpoint(folder, package="pytorch_lightning", **options):
    options = {"filename": "{epoch}", "auto_insert_metric_name": False, **options}
    return pytest.importorskip(package).callbacks.ModelCheckpoint(folder, **options)


def asynchronous(is_async=True, plugin=None):
    from pytorch_lightning.plugins.io import AsyncCheckpointIO

    return {"plugins": [AsyncCheckpointIO(plugin)]} if is_async else {}


def fit(module, *callbacks, epochs, before_saves=None, guard=None, resume=None, **options):
    """`before_saves` maps epochs to functions of the trainer. Returns the guard."""
    import torch

    sys.modules.setdefault("gcsfs", None)  # Lightning would import it, which takes half a second.
    pl = importlib.import_module(options.pop("package", "pytorch_lightning"))

    class Script(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if act := (before_saves or {}).get(trainer.current_epoch):
                if pool := getattr(trainer.strategy.checkpoint_io, "_executor", None):
                    pool.submit(int).result()
                act(trainer)

    guard = MemGuard(**{"disk_reserve": 0, "log_dir": None, **(guard or {})})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        max_epochs=epochs, callbacks=[Script(), guard, *callbacks], **quiet, **options
    )
    data = torch.utils.data.DataLoader(torch.ones(8, 512), batch_size=4)
    trainer.fit(module, data, ckpt_path=resume)
    return guard


def epoch_in(path):
    import torch

    return torch.load(path, weights_only=False)["epoch"]


@pytest.mark.parametrize(
    ("package", "is_async"),
    [("pytorch_lightning", False), ("pytorch_lightning", True), ("lightning.pytorch", False)],
)
@on_lightning
def test_a_skip_rotates_nothing_out_and_keeps_the_records_true(stack, package, is_async):
    disk, tmpdir = disk_and_tmpdir(8 * MIB)
    saver = checkpoint(disk, package, monitor="score", save_top_k=2)
    guard = fit(
        build([5, 6, 1, 2, 4], package=package),
        saver,
        epochs=5,
        before_saves={2: lambda _: fill(disk), 4: lambda _: unfill(disk)},
        package=package,
        # With the room of the file that it rotates out, a queued save would fit.
        **asynchronous(is_async, plugin=growing_in({2, 3}) if is_async else None),
    )
    assert (names(disk), names(tmpdir)) == (["0.ckpt", "4.ckpt"], [])
    assert {Path(p).name: s for p, s in saver.best_k_models.items()} == {"0.ckpt": 5, "4.ckpt": 4}
    assert (epoch_in(saver.best_model_path), saver.best_model_score) == (4, 4)
    assert (epoch_in(saver.kth_best_model_path), saver.kth_value) == (0, 5)
    skips = of_kind(guard, "save_skipped")
    assert [Path(skip.details["path"]).name for skip in skips] == ["2.ckpt", "3.ckpt"]
    (closing,) = of_kind(guard, "not_on_disk")
    assert "best weights (score 1) are not on disk" in closing.message


def growing_in(epochs, go_ahead=None):
    """A plugin that adds 2 MiB to the checkpoints of some epochs."""
    import torch
    from pytorch_lightning.plugins.io import TorchCheckpointIO

    class Growing(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert go_ahead is None or go_ahead.wait(60)
            padding = torch.zeros(MIB // 2 * (checkpoint["epoch"] in epochs))
            super().save_checkpoint({**checkpoint, "padding": padding}, path, storage_options)

    return Growing()


@pytest.mark.parametrize(("too_big", "left"), [({1, 2, 3}, 0), ({1, 3}, 2), ({0, 2}, 3), ((), 3)])
@on_lightning
def test_saves_that_queue_up_behind_training(stack, too_big, left):
    import pytorch_lightning as pl

    disk, _ = disk_and_tmpdir(2.5 * MIB)
    go_ahead, saver = threading.Event(), checkpoint(disk, monitor="score", save_last="link")
    at_the_end = pl.callbacks.LambdaCallback(on_train_end=lambda *_: go_ahead.set())
    plugin = growing_in(too_big, go_ahead)
    fit(build([4, 3, 2, 1]), saver, at_the_end, epochs=4, **asynchronous(plugin=plugin))
    assert names(disk) == [f"{left}.ckpt", "last.ckpt"]
    assert epoch_in(saver.best_model_path) == epoch_in(saver.last_model_path) == left
    assert saver.best_model_score == 4 - left


@on_lightning
def test_a_queued_save_has_the_room_of_the_file_it_rotates_out(stack):
    disk, tmpdir = disk_and_tmpdir(1.5 * MIB)
    guard = fit(build(), checkpoint(disk), epochs=3, **asynchronous())
    assert (names(disk), names(tmpdir), epoch_in(disk / "2.ckpt")) == (["2.ckpt"], [], 2)
    assert [event.kind for event in guard.events] == ["unsafe_overwrite"]


@on_lightning
def test_last_is_overwritten_while_new_files_are_skipped(stack):
    disk, _ = disk_and_tmpdir(2.5 * MIB)
    saver = checkpoint(disk, save_last=True)
    guard = fit(build(), saver, epochs=3)
    assert (epoch_in(saver.best_model_path), epoch_in(saver.last_model_path)) == (0, 2)
    assert names(disk) == ["0.ckpt", "last.ckpt"]
    assert len(of_kind(guard, "save_skipped")) == 2


@on_lightning
def test_a_link_to_the_last_checkpoint_without_an_inode(stack):
    disk, _ = disk_and_tmpdir(8 * MIB, inodes=2)
    saver = checkpoint(disk, save_last="link")
    fit(build(), saver, epochs=2)
    assert (names(disk), saver.last_model_path) == (["0.ckpt"], "")


@on_lightning
def test_a_save_to_last_does_not_go_through_an_earlier_runs_link(stack):
    for save_last, epochs in (("link", 1), (True, 2)):
        options = {"save_top_k": epochs % 2, "enable_version_counter": False}
        fit(build(), checkpoint("run", save_last=save_last, **options), epochs=epochs)
    assert (epoch_in("run/0.ckpt"), epoch_in("run/last.ckpt") > 0) == (0, True)


@sync_and_async
@on_lightning
def test_raise(stack, is_async):
    import pytorch_lightning as pl

    disk, _ = disk_and_tmpdir(1.5 * MIB)
    saver, save = checkpoint(disk, monitor="score", save_top_k=2), pl.Trainer.save_checkpoint
    with pytest.raises(OSError, match=r"\d\.ckpt") as raised:
        fit(
            build([3, 2, 1]),
            saver,
            epochs=3,
            guard={"on_disk_full": "raise"},
            before_saves={2: id},  # Waits for the failed save, or the third could be queued first.
            **asynchronous(is_async),
        )
    assert raised.value.errno == errno.ENOSPC
    assert (epoch_in(saver.best_model_path), names(disk)) == (0, ["0.ckpt"])
    assert pl.Trainer.save_checkpoint is save


@pytest.mark.parametrize(("policy", "error"), [("skip", ZeroDivisionError), ("raise", OSError)])
@on_lightning
def test_the_save_after_an_exception_is_guarded(stack, policy, error):
    import pytorch_lightning as pl

    if not hasattr(checkpoint("run"), "save_on_exception"):
        pytest.skip("this Lightning has no save_on_exception")
    disk, _ = disk_and_tmpdir(1.5 * MIB)
    saver, save = checkpoint(disk, save_on_exception=True), pl.Trainer.save_checkpoint
    with pytest.raises(error):
        fit(
            build(),
            saver,
            epochs=3,
            before_saves={1: lambda _: 1 / 0},
            guard={"on_disk_full": policy},
        )
    assert names(disk) == ["0.ckpt"]
    assert pl.Trainer.save_checkpoint is save


@on_lightning
def test_the_trainers_own_save_and_a_full_tmpdir(stack):
    disk, tmpdir = disk_and_tmpdir(2.5 * MIB, tmpdir_size=MIB / 2)
    (disk / "real.ckpt").touch(0o600)
    Path("link.ckpt").symlink_to(disk / "real.ckpt")

    def save(trainer):
        for path in ("link.ckpt", f"file://{disk}/a.ckpt", disk / "b.ckpt"):
            trainer.save_checkpoint(path)

    guard = fit(build(), epochs=1, before_saves={0: save}, enable_checkpointing=False)
    assert (names(disk), names(tmpdir)) == (["a.ckpt", "real.ckpt"], [])
    assert (epoch_in(disk / "real.ckpt"), (disk / "real.ckpt").stat().st_mode & 0o777) == (0, 0o600)
    assert [event.details["path"] for event in guard.events] == 2 * [str(disk / "b.ckpt")]


@pytest.mark.parametrize("room", [1.5, 8])
@on_lightning
def test_a_plugin_of_the_users_own(stack, room):
    import torch
    from pytorch_lightning.plugins.io import TorchCheckpointIO

    disk, _ = disk_and_tmpdir(room * MIB)
    paths = []

    class Plugin(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            paths.append(path)
            padding = torch.zeros(4 * MIB * (checkpoint["epoch"] == 2))
            torch.save({**checkpoint, "padding": padding}, path)

    guard = fit(build(), checkpoint(disk, filename="best"), epochs=3, plugins=[Plugin()])
    assert paths[:2] == 2 * [str(disk / "best.ckpt")]
    assert (names(disk), epoch_in(disk / "best.ckpt")) == (["best.ckpt"], 1)
    assert len(of_kind(guard, "save_skipped")) == 1


@on_lightning
def test_a_plugin_with_a_thread_of_its_own(stack):
    import torch
    from pytorch_lightning.plugins.io import TorchCheckpointIO

    threads = []

    class Plugin(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            threads.append(threading.Thread(target=torch.save, args=(checkpoint, path)))

        def teardown(self):
            for thread in threads:
                thread.start()
                thread.join()

    fit(build(), checkpoint("run", filename="best"), epochs=2, plugins=[Plugin()])
    assert (names("run"), epoch_in("run/best.ckpt")) == (["best.ckpt"], 1)


@sync_and_async
@on_lightning
def test_spilling_spares_the_last_file_on_the_users_disk(stack, is_async):
    disk, _ = disk_and_tmpdir(8 * MIB)
    spill, saver = mount("spill", 16 * MIB), checkpoint(disk, monitor="score")

    def check_and_make_room(trainer):
        assert names(disk) == ["0.ckpt", "2.ckpt"]
        assert not (disk / "0.ckpt").is_symlink()
        assert [Path(name).name for name in names(spill) if "/" in name] == ["2.ckpt"]
        assert epoch_in(saver.best_model_path) == 2
        unfill(disk)

    guard = fit(
        build([4, 3, 2, 1]),
        saver,
        epochs=4,
        before_saves={1: lambda _: fill(disk, MIB / 2), 3: check_and_make_room},
        guard={"spill_dir": spill},
        **asynchronous(is_async, plugin=growing_in({1, 2})),
    )
    assert (names(disk), names(spill)) == (["3.ckpt"], [])
    assert len(of_kind(guard, "save_spilled")) == 2


@pytest.mark.parametrize(
    ("options", "trainer_options", "epoch"),
    [
        ({"save_top_k": -1}, {}, 4),
        ({"save_top_k": -1, "save_last": True}, {}, 3),
        ({"save_top_k": -1, "every_n_train_steps": 1, "filename": "{epoch}-{step}"}, {}, 2),
        ({"save_top_k": -1, "every_n_epochs": 2}, {}, None),
        ({"save_top_k": -1, "save_weights_only": True}, {}, None),
        ({"save_top_k": -1}, {"max_steps": 8}, None),
        ({"save_top_k": 4, "monitor": "score"}, {}, 4),
        ({"save_top_k": 3, "monitor": "score"}, {}, None),
    ],
)
@on_lightning
def test_the_forecast_names_the_epoch_that_fills_the_disk(stack, options, trainer_options, epoch):
    import torch

    disk, _ = disk_and_tmpdir(14 * MIB)
    module = build([6, 5, 4, 3, 2, 1], torch.optim.Adam)
    guard = fit(module, checkpoint(disk, **options), epochs=6, **trainer_options)
    if epoch is None:
        assert guard.events == []
        return
    (warning,) = of_kind(guard, "disk_low")
    first_skipped = Path(of_kind(guard, "save_skipped")[0].details["path"]).name
    assert warning.details["epoch"] == int(first_skipped[0]) == epoch
    assert warning.details["free_bytes"] == 14 * MIB
    assert "save_top_k" in warning.message


@on_lightning
def test_sizes_are_estimated_within_five_percent(stack):
    import torch

    from memguard_callbacks.adapters.lightning.checkpoints.plans import (
        _SLOTS,
        trained_checkpoint_size,
    )

    stock = torch.optim
    optimizers = [getattr(stock, name) for name in (*_SLOTS, "Adagrad") if name != "SparseAdam"]
    optimizers += [
        lambda parameters, lr: stock.SGD(parameters, lr, momentum=0.9),
        lambda parameters, lr: stock.Adam(parameters, lr, amsgrad=True),
        lambda parameters, lr: stock.RMSprop(parameters, lr, momentum=0.5, centered=True),
    ]
    for optimizer in optimizers:
        module = build(optimizer=optimizer)
        module.tied, module.frozen = module.layer, torch.nn.Linear(99, 999).requires_grad_(False)
        estimate = trained_checkpoint_size(module, [module.configure_optimizers()])
        fit(module, checkpoint("run", enable_version_counter=False), epochs=1)
        assert estimate == pytest.approx(os.path.getsize("run/0.ckpt"), rel=0.05), optimizer


@on_lightning
def test_a_healthy_run_is_unchanged_and_leaves_no_trace(stack):
    import pytorch_lightning as pl

    owners = (pl.Trainer, pl.callbacks.ModelCheckpoint, pl.strategies.Strategy)
    owners += (pl.plugins.io.TorchCheckpointIO,)
    before, runs = [dict(vars(owner)) for owner in owners], []
    for check_disk in (False, True):
        module, saver = (
            build([3, 1, 2]),
            checkpoint(str(check_disk), monitor="score", save_last=True),
        )

        def take_copies(trainer, saver=saver):
            twin = copy.deepcopy(saver)
            del twin.log, twin.log_dict  # Lightning's, and bound to a class that can't be pickled.
            assert pickle.loads(pickle.dumps(twin)).best_model_path == saver.best_model_path

        guard = fit(
            module, saver, epochs=3, guard={"check_disk": check_disk}, before_saves={1: take_copies}
        )
        files = {
            n: (epoch_in(p := f"{check_disk}/{n}"), os.stat(p).st_mode)
            for n in names(saver.dirpath)
        }
        runs.append(
            (module.layer.weight.tolist(), files, set(vars(saver)), set(vars(module.trainer)))
        )
    assert runs[0] == runs[1]
    assert guard.events == []
    for owner, attributes in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is value for name, value in attributes.items())


@on_lightning
def test_remote_paths(stack):
    import fsspec

    guard = fit(build(), checkpoint("memory://run", save_last=True), epochs=2)
    assert sorted(fsspec.filesystem("memory").ls("run", False)) == ["/run/1.ckpt", "/run/last.ckpt"]
    assert (guard.events, names(".")) == ([], [])


@on_lightning
def test_the_private_names_are_there_or_the_guard_stands_down(stack):
    from memguard_callbacks.adapters.lightning.private_names import PRIVATE_NAMES

    needed = PRIVATE_NAMES.features["ModelCheckpoint"]
    assert all(hasattr(checkpoint("run"), name) for name in needed["<callback>"].split())
    needed["<callback>"] += " _moved"
    guard = fit(build(), checkpoint("run"), epochs=1)
    assert ([event.kind for event in guard.events], names("run")) == (["unguarded"], ["0.ckpt"])


@pytest.mark.parametrize("room", [1.5, exhaustive(4)])
@on_lightning
def test_kills_at_random_points(stack, room):
    disk, tmpdir = disk_and_tmpdir(room * MIB)

    def train(epochs, **options):
        saver = checkpoint(disk, filename="a", enable_version_counter=False)
        fit(build(), saver, epochs=epochs, **options)

    def save_until_killed(trainer):
        die_before_operation(operation)
        while True:
            trainer.save_checkpoint(disk / "a.ckpt")

    train(epochs=1)
    interrupted, rng = 0, random.Random(0)
    for _ in range(6):
        operation = rng.randrange(100)
        assert in_a_fork(lambda: train(1, before_saves={0: save_until_killed}))
        interrupted += (names(disk), names(tmpdir)) != (["a.ckpt"], [])
        assert epoch_in(disk / "a.ckpt") == 0
        train(epochs=0)
        assert (names(disk), names(tmpdir)) == (["a.ckpt"], [])
        assert not (disk / "a.ckpt").is_symlink()
    assert interrupted


def be_a_rank(rank, disk, is_async):
    os.environ["LOCAL_RANK"] = str(rank)
    saver = checkpoint(disk, monitor="score", save_top_k=2)
    options = {"strategy": "ddp", "devices": 2, "accelerator": "cpu"}
    if is_async:
        options.update(asynchronous(plugin=growing_in({1, 2, 3})))
    fit(build([4, 3, 2, 1]), saver, epochs=4, **options)
    Path(f"rank{rank}.json").write_text(json.dumps(list(saver.best_k_models)))


@sync_and_async
@on_lightning
def test_the_ranks_agree_on_a_skip(stack, is_async):
    disk, _ = disk_and_tmpdir(1.5 * MIB)
    loopback_only()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", GLOO_SOCKET_IFNAME="lo")
    ranks = [start_fork(lambda rank=rank: be_a_rank(rank, disk, is_async)) for rank in range(2)]
    assert list(map(was_killed, ranks)) == [False, False]
    for rank in range(2):
        assert json.loads(Path(f"rank{rank}.json").read_text()) == [str(disk / "0.ckpt")]
    assert names(disk) == ["0.ckpt"]
