"""Code that saves, and then deletes its save before, is never left with nothing."""

import atexit
import os
import shutil

import pytest

from memguard_callbacks import MemGuard, guarded_save
from tests.rescue.programs import train
from tests.storage.disks import MIB, NEW, OLD, disk_and_tmpdir, fill, names, of_kind, writing
from tests.support.children import on_stacks


def after_each_epoch(stack, action):
    """Call `action(epoch, save)`, in which `save(stem)` returns the path that it saved to."""
    if stack == "lightning":
        import pytorch_lightning as pl

        def on_end(trainer, module):
            action(trainer.current_epoch, lambda stem: trainer.save_checkpoint(f"{stem}.ckpt"))

        return pl.callbacks.LambdaCallback(on_train_epoch_end=on_end)
    import keras

    class Saver(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            action(epoch, lambda stem: self.model.save(f"{stem}.keras"))

    return Saver()


@pytest.mark.parametrize("in_folders", [False, True])
@on_stacks("torch", "lightning")
def test_the_last_checkpoint_that_a_callback_deletes_is_put_back(stack, in_folders):
    disk, _ = disk_and_tmpdir(4 * MIB)
    first = {}

    def keep_latest(epoch, save):
        folder = disk / f"epoch{epoch}" if in_folders else disk
        folder.mkdir(exist_ok=True)
        save(folder / ("model" if in_folders else f"loss{1 / (epoch + 2):.3}"))
        if epoch == 0:
            first.update({path: path.read_bytes() for path in disk.rglob("*.*")})
            fill(disk)
        for path in first if epoch else ():
            shutil.rmtree(path.parent) if in_folders else path.unlink()

    guard = MemGuard()
    assert train(stack, guard, more=lambda: [after_each_epoch(stack, keep_latest)]).steps == 18
    assert {path: path.read_bytes() for path in first} == first != {}
    assert len(of_kind(guard, "save_skipped")) == len(of_kind(guard, "checkpoint_kept")) == 2
    assert not list(disk.rglob(".memguard*"))


@on_stacks("lightning")
def test_a_deletion_stands_if_another_checkpoint_is_left(stack):
    disk, _ = disk_and_tmpdir(4 * MIB)

    def keep_the_best(epoch, save):
        if epoch == 2:
            fill(disk)
        save(disk / str(epoch))
        if epoch == 2:
            os.unlink(disk / "1.ckpt")

    train(stack, {}, more=lambda: [after_each_epoch(stack, keep_the_best)])
    assert names(disk) == ["0.ckpt"]


@on_stacks("lightning")
def test_without_hard_links_the_save_raises_as_it_would_unguarded(stack):
    disk, _ = disk_and_tmpdir(4 * MIB)

    def refuse(*_):
        raise PermissionError

    def keep_latest(epoch, save):
        save(disk / str(epoch))
        os.unlink(disk / f"{epoch - 1}.ckpt") if epoch else fill(disk)

    os.link = refuse
    with pytest.raises(OSError, match="No space left"):
        train(stack, {}, more=lambda: [after_each_epoch(stack, keep_latest)])
    assert names(disk) == ["0.ckpt"]


@on_stacks("loop")
def test_guarded_save_puts_it_back_unless_the_room_was_made_on_purpose(stack):
    disk, _ = disk_and_tmpdir(1.5 * MIB)
    guarded_save(disk / "0.pt", writing(OLD))
    assert not guarded_save(disk / "1.pt", writing(NEW), on_disk_full="skip")
    os.unlink(disk / "0.pt")
    atexit._run_exitfuncs()
    assert (names(disk), (disk / "0.pt").read_bytes()) == (["0.pt"], OLD)

    assert not guarded_save(disk / "1.pt", writing(NEW), on_disk_full="skip")
    os.unlink(disk / "0.pt")
    assert guarded_save(disk / "1.pt", writing(NEW), on_disk_full="skip")
    assert names(disk) == ["1.pt"]
