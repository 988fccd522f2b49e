"""Lightning's saves need no room in RAM or TMPDIR, and `last.ckpt` always loads."""

import errno
import itertools
import os
import sys
from pathlib import Path

import pytest

from tests.storage.disks import MIB, disk_and_tmpdir, exhaustive, fill, names
from tests.storage.test_lightning_checkpoints import (
    asynchronous,
    build,
    checkpoint,
    epoch_in,
    fit,
    on_lightning,
    sync_and_async,
)
from tests.support.limits import limited


@on_lightning
def test_a_save_larger_than_the_free_memory(stack):
    import torch

    def fit_a_large_module(**guard):
        module = build()
        for number in range(12):
            module.register_buffer(f"frozen{number}", torch.zeros(5 * MIB))
        with limited(stack, "cpu", 200 * MIB):
            fit(module, checkpoint("run"), epochs=1, guard=guard)

    with pytest.raises((MemoryError, RuntimeError)):
        fit_a_large_module(check_disk=False)
    fit_a_large_module()
    assert epoch_in("run/0.ckpt") == 0


@pytest.mark.parametrize("package", ["pytorch_lightning", exhaustive("lightning.pytorch")])
@on_lightning
def test_a_save_after_the_fit(stack, package):
    disk, tmpdir = disk_and_tmpdir(8 * MIB, tmpdir_size=MIB / 2)
    saver = checkpoint(disk, package, save_last="link")
    module = build(package=package)
    fit(module, saver, epochs=1, package=package)
    module.trainer.save_checkpoint(disk / "final.ckpt")
    assert (epoch_in(disk / "final.ckpt"), names(tmpdir)) == (1, [])

    before = (disk / "final.ckpt").read_bytes()
    fill(disk)
    module.register_buffer("more", module.layer.weight.detach().clone())
    with pytest.raises(OSError, match=r"final\.ckpt") as caught:
        module.trainer.save_checkpoint(disk / "final.ckpt")
    assert caught.value.errno == errno.ENOSPC
    assert (disk / "final.ckpt").read_bytes() == before


@on_lightning
def test_a_save_after_the_fit_is_the_file_that_lightning_writes(stack):
    from pytorch_lightning.plugins.io import TorchCheckpointIO

    module = build()
    fit(module, checkpoint("run", save_last="link"), epochs=1)
    kept, state = Path("run/0.ckpt").read_bytes(), module.state_dict()
    served = module.trainer.strategy.checkpoint_io
    for plugin, path in ((served, "a/x"), (TorchCheckpointIO(), "b/x"), (served, "run/last.ckpt")):
        plugin.save_checkpoint(state, path)
    assert Path("a/x").read_bytes() == Path("b/x").read_bytes()
    assert os.stat("a/x").st_mode == os.stat("b/x").st_mode
    assert Path("run/0.ckpt").read_bytes() == kept


@sync_and_async
@pytest.mark.parametrize("options", [{}, {"monitor": "score", "save_top_k": 2}])
@on_lightning
def test_the_last_link_loads_before_every_file_operation(stack, is_async, options):
    folder, seen = Path("run").absolute(), []
    changes = ("os.rename", "os.remove", "os.symlink")
    sys.addaudithook(
        lambda event, _: event in changes and seen.append((folder / "last.ckpt").exists())
    )
    saver = checkpoint(folder, save_last="link", **options)
    fit(build([4, 3, 2, 1]), saver, epochs=4, **asynchronous(is_async))
    since_the_first = list(itertools.dropwhile(lambda loads: not loads, seen))
    assert since_the_first
    assert all(since_the_first)
    assert os.readlink(folder / "last.ckpt") == "3.ckpt"
    assert [name for name in names(folder) if not name.endswith(".ckpt")] == []


def refuse_links():
    def refuse(event, _):
        if event == "os.symlink":
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    sys.addaudithook(refuse)


@sync_and_async
@pytest.mark.parametrize("filename", ["{epoch}", "fixed"])
@on_lightning
def test_without_links_the_last_checkpoint_is_a_copy(stack, is_async, filename):
    refuse_links()
    saver = checkpoint("run", save_last="link", filename=filename)
    guard = fit(build(), saver, epochs=3, **asynchronous(is_async))
    assert Path("run/last.ckpt").read_bytes() == Path(saver.best_model_path).read_bytes()
    assert (epoch_in("run/last.ckpt"), len(names("run")), guard.events) == (2, 2, [])


@on_lightning
def test_the_copy_is_of_the_last_of_several_queued_saves(stack):
    import threading

    import pytorch_lightning as pl

    class Late(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            assert all_are_queued.wait(60)
            super().save_checkpoint(*args, **kwargs)

    refuse_links()
    all_are_queued = threading.Event()
    release = pl.callbacks.LambdaCallback(on_train_end=lambda *_: all_are_queued.set())
    saver = checkpoint("run", save_last="link", filename="fixed", enable_version_counter=False)
    fit(build(), saver, release, epochs=3, plugins=[pl.plugins.AsyncCheckpointIO(Late())])
    assert epoch_in("run/last.ckpt") == 2


@on_lightning
def test_a_copy_that_does_not_fit_leaves_the_last_checkpoint(stack):
    disk, _ = disk_and_tmpdir(3.5 * MIB)
    refuse_links()

    def grow(trainer):
        trainer.lightning_module.on_save_checkpoint = lambda state: state.update(more=bytes(MIB))

    saver = checkpoint(disk, save_last="link", filename="fixed")
    guard = fit(build(), saver, epochs=2, before_saves={1: grow})
    assert (epoch_in(disk / "fixed.ckpt"), epoch_in(disk / "last.ckpt")) == (1, 0)
    assert {e.details["path"] for e in guard.events if e.kind == "save_skipped"} == {
        str(disk / "last.ckpt")
    }


@on_lightning
def test_the_users_save_to_the_last_link_spares_its_checkpoint(stack):
    saver = checkpoint("run", save_last="link", save_top_k=-1)
    fit(build(), saver, epochs=2, before_saves={1: lambda t: t.save_checkpoint("run/last.ckpt")})
    assert [epoch_in(f"run/{name}.ckpt") for name in (0, 1, "last")] == [0, 1, 1]
