"""The ways of writing, through the public helper."""

import errno
import itertools
import os
import pickle
import stat
import sys
import time
from pathlib import Path

import pytest

from memguard_callbacks import explain
from memguard_callbacks.storage import methods, space, workspace
from memguard_callbacks.storage.guarded_save import guarded_save
from tests.storage import disks
from tests.storage.disks import (
    MIB,
    NEW,
    OLD,
    die,
    die_before_operation,
    disk_and_tmpdir,
    fill,
    in_a_fork,
    in_a_new_python,
    mount,
    names,
    recover,
    writing,
)
from tests.support.children import on_stacks

in_a_child = on_stacks("lightning")


@in_a_child
def test_a_save_that_does_not_fit_leaves_the_old_file(stack):
    disk, tmpdir = disk_and_tmpdir(1.5 * MIB)
    (disk / "model").write_bytes(OLD)
    before = (disk / "model").stat().st_mtime_ns
    with pytest.raises(OSError, match="No space left") as raised:
        guarded_save(disk / "model", writing(2 * NEW))
    assert raised.value.errno == pickle.loads(pickle.dumps(raised.value)).errno == errno.ENOSPC
    assert explain(raised.value).resource == "disk"
    assert not guarded_save(disk / "model", writing(2 * NEW), on_disk_full="skip")
    assert (disk / "model").read_bytes() == OLD
    assert (disk / "model").stat().st_mtime_ns == before
    assert (names(disk), names(tmpdir)) == (["model"], [])


@in_a_child
def test_a_declared_size_is_checked_before_writing(stack):
    disk, _ = disk_and_tmpdir(MIB)
    calls = []
    with pytest.raises(OSError, match=r"needs 2\.0 MiB, 1\.0 MiB free"):
        guarded_save(disk / "model", calls.append, size="2MiB")
    assert calls == []


@pytest.mark.parametrize("keep", ["tmpdir", "memory", "nowhere"])
@in_a_child
def test_an_overwrite_needs_room_for_one_copy(stack, keep):
    disk, tmpdir = disk_and_tmpdir(MIB, tmpdir_size=8 * MIB if keep == "tmpdir" else 4096)
    if keep == "nowhere":
        methods.memory_can_spare = lambda size: False
    (disk / "model").write_bytes(OLD)
    (disk / "model").chmod(0o640)
    assert guarded_save(disk / "model", writing(NEW))
    assert not guarded_save(
        disk / "model", writing(2 * OLD), on_disk_full="skip", size=2 * MIB * (keep == "nowhere")
    )
    assert (disk / "model").read_bytes() == NEW
    assert (disk / "model").lstat().st_mode == stat.S_IFREG | 0o640
    assert (names(disk), names(tmpdir)) == (["model"], [])


@in_a_child
def test_inodes(stack):
    disk, tmpdir = disk_and_tmpdir(8 * MIB, inodes=2)  # The root takes one.
    assert guarded_save(disk / "model", writing(OLD))
    assert guarded_save(disk / "model", writing(NEW))
    with pytest.raises(OSError, match="out of inodes"):
        guarded_save(disk / "other", writing(NEW))
    assert (disk / "model").read_bytes() == NEW
    assert (names(disk), names(tmpdir)) == (["model"], [])


@in_a_child
def test_a_quota(stack):
    """A quota takes privileges to set, so the writer counts the folder's bytes as one would."""
    disk, tmpdir = disk_and_tmpdir(8 * MIB)

    def write(path):
        Path(path).write_bytes(NEW)
        if sum(p.lstat().st_size for p in disk.rglob("*")) > 1.5 * MIB:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    (disk / "model").write_bytes(OLD)
    assert guarded_save(disk / "model", write, size=MIB)
    with pytest.raises(OSError, match="quota") as raised:
        guarded_save(disk / "other", write, size=MIB)
    assert raised.value.errno == errno.ENOSPC
    assert (disk / "model").read_bytes() == NEW
    assert (names(disk), names(tmpdir)) == (["model"], [])


@pytest.mark.parametrize("room", [1.5, 4])
@in_a_child
def test_symlinks_and_permissions_survive(stack, room):
    disk, _ = disk_and_tmpdir(room * MIB)
    (disk / "blob").write_bytes(OLD)
    (disk / "blob").chmod(0o604)
    Path("model.pt").symlink_to(disk / "blob")
    seen = []
    guarded_save("model.pt", lambda path: (seen.append(Path(path).name), writing(NEW)(path)))
    assert set(seen) == {"model.pt"}
    assert Path("model.pt").readlink() == disk / "blob"
    assert (disk / "blob").read_bytes() == NEW
    assert (disk / "blob").lstat().st_mode == stat.S_IFREG | 0o604
    assert names(disk) == ["blob"]


@in_a_child
def test_files_that_no_rename_can_replace(stack):
    disk, tmpdir = disk_and_tmpdir(8 * MIB)
    (disk / "locked").mkdir()
    for path in (Path("outside"), disk / "mounted", disk / "locked/model", disk / "read-only"):
        path.write_bytes(OLD)
    disks.bind("outside", disk / "mounted")
    (disk / "locked").chmod(0o555)
    (disk / "read-only").chmod(0o444)
    disks.drop_privileges()
    assert guarded_save(disk / "mounted", writing(NEW))
    assert guarded_save(disk / "locked/model", writing(NEW))
    with pytest.raises(PermissionError):
        guarded_save(disk / "read-only", writing(NEW))
    assert Path("outside").read_bytes() == (disk / "locked/model").read_bytes() == NEW
    assert (names(disk), names(tmpdir)) == (["locked", "locked/model", "mounted", "read-only"], [])


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
def test_other_errors_pass_through_and_leave_nothing(error):
    def write(path):
        Path(path).write_bytes(b"half")
        raise error

    Path("model").write_bytes(OLD)
    with pytest.raises(type(error)) as raised:
        guarded_save("model", write, on_disk_full="skip")
    assert raised.value is error
    assert (names("."), Path("model").read_bytes()) == (["model"], OLD)


def test_a_broken_probe_stops_no_save(monkeypatch):
    monkeypatch.setattr(space.os, "statvfs", lambda path: 1 / 0)
    assert guarded_save("new/folder/model", writing(NEW), size=MIB)
    assert Path("new/folder/model").read_bytes() == NEW


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"path": 3}, TypeError, "path must be"),
        ({"path": "/"}, ValueError, "file's name"),
        ({"path": Path("gs://bucket/model")}, ValueError, "not a URL"),
        ({"spill_dir": "gs://bucket"}, ValueError, "not a URL"),
        ({"write": None}, TypeError, "write must be"),
        ({"size": "big"}, ValueError, "size must be"),
        ({"on_disk_full": "ignore"}, ValueError, '"skip" or "raise"'),
        ({"spill_dir": 3}, TypeError, "spill_dir must be"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        guarded_save(**{"path": "model", "write": writing(NEW), **arguments})
    assert names(".") == []


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    assert guarded_save("~/run/model", writing(NEW))
    assert names(".") == ["home", "home/run", "home/run/model"]


def test_a_url_reaches_the_writer_as_it_is():
    seen = []
    assert guarded_save("gs://bucket/model", seen.append)
    assert (seen, names(".")) == (["gs://bucket/model"], [])


@pytest.mark.parametrize("name", ["new", "model", "folder", "new/"])
def test_a_writer_that_makes_no_file_has_not_saved(name, caplog):
    Path("folder").mkdir()
    for path in ("model", "folder/config"):
        Path(path).write_text("old")
    assert guarded_save(name, lambda path: None) is False
    assert "nothing was saved" in caplog.text
    assert names(".") == ["folder", "folder/config", "model"]


def test_a_spill_dir_that_takes_no_files_is_reported_once(caplog):
    Path("file").touch()
    for _ in range(2):
        assert guarded_save("model", writing(NEW), spill_dir=Path("file").absolute())
    assert caplog.text.count("give spill_dir another place") == 1


@in_a_child
def test_a_spilled_save_comes_home_when_there_is_room(stack):
    disk, _ = disk_and_tmpdir(2 * MIB)
    spill = mount("spill", 1.5 * MIB)
    fill(disk, leaving=MIB / 2)
    for data in (OLD, NEW):
        assert guarded_save(disk / "model", writing(data), spill_dir=spill / "new")
        assert (disk / "model").resolve().is_relative_to(spill)
        assert (disk / "model").read_bytes() == data
    with pytest.raises(OSError, match="spill_dir is full too"):
        guarded_save(disk / "other", writing(OLD), spill_dir=spill / "new")
    disks.unfill(disk)
    assert guarded_save(disk / "model", writing(OLD), spill_dir=spill / "new")
    assert not (disk / "model").is_symlink()
    assert (names(disk), names(spill)) == (["model"], ["new"])


@in_a_child
def test_a_link_never_takes_the_place_of_a_real_file(stack):
    disk, _ = disk_and_tmpdir(1.5 * MIB)
    (disk / "model").write_bytes(OLD)
    with pytest.raises(OSError, match="would displace"):
        guarded_save(disk / "model", writing(2 * NEW), spill_dir="spill")
    assert not (disk / "model").is_symlink()
    assert (disk / "model").read_bytes() == OLD


@in_a_child
def test_a_save_whose_room_is_taken_in_mid_copy_stays_within_reach(stack):
    disk, tmpdir = disk_and_tmpdir(1.5 * MIB)
    (disk / "model").write_bytes(OLD)

    def take_the_room(event, arguments):
        if event == "shutil.copyfile" and not (disk / "filler").exists():
            fill(disk)

    def save():
        sys.addaudithook(take_the_room)
        assert guarded_save(disk / "model", writing(NEW))

    in_a_fork(save)
    assert (disk / "model").read_bytes() == NEW
    assert [event.kind for event in recover(disk)] == ["disk_low"]
    disks.unfill(disk)
    assert [event.kind for event in recover(disk)] == ["restored"]
    assert not (disk / "model").is_symlink()
    assert ((disk / "model").read_bytes(), names(disk), names(tmpdir)) == (NEW, ["model"], [])


@pytest.mark.parametrize("way", ["beside", "aside", "in place"])
@in_a_new_python
def test_a_kill_before_any_operation_leaves_a_matching_set(way):
    disk, tmpdir = disk_and_tmpdir(
        (8 if way == "beside" else 2.5) * MIB, inodes=3 if way == "in place" else 100
    )
    files = [disk / "model", disk / "model.index"]

    def write(path):
        for suffix in ("", ".index"):
            Path(path + suffix).write_bytes(NEW[:100])
            with open(path + suffix, "ab") as file:
                file.write(NEW[100:])

    def save_until(last):
        die_before_operation(last)
        guarded_save(files[0], write, size=2 * MIB)

    outcomes, restorations = set(), 0
    for last in itertools.count():
        for file in files:
            file.write_bytes(OLD)
        was_killed = in_a_fork(lambda last=last: save_until(last))
        if way != "in place":
            assert all(file.read_bytes() in (OLD, NEW) for file in files), last
        restorations += len(recover(disk))
        assert files[0].read_bytes() == files[1].read_bytes() in (OLD, NEW), last
        assert not any(file.is_symlink() for file in files), last
        assert (names(disk), names(tmpdir)) == (["model", "model.index"], []), last
        outcomes.add((was_killed, files[0].read_bytes()[:1]))
        if not was_killed:
            break
    assert outcomes == {(True, b"o"), (True, b"n"), (False, b"n")}
    assert bool(restorations) == (way != "beside")


@in_a_child
def test_recovery_keeps_a_file_saved_since_the_kill(stack):
    disk, tmpdir = disk_and_tmpdir(1.5 * MIB)
    (disk / "model").write_bytes(OLD)

    def save():
        sys.addaudithook(lambda event, _: event == "shutil.copyfile" and die())
        guarded_save(disk / "model", writing(b"k" * MIB))

    assert in_a_fork(save)
    (disk / "model").unlink()
    (disk / "model").write_bytes(NEW)
    os.utime(disk / "model", (0, time.time() + 1))  # The clock that dates files is coarse.
    assert recover(disk) == []
    assert ((disk / "model").read_bytes(), names(disk), names(tmpdir)) == (NEW, ["model"], [])


@pytest.mark.parametrize("has_same_pids", [True, False])
@in_a_child
def test_recovery_leaves_a_live_save_alone(stack, has_same_pids):
    disk, _ = disk_and_tmpdir(4 * MIB)
    (disk / ".memguard-notes").write_text("the user's")

    def recover_from_another_process():
        workspace._in_use.clear()
        if not has_same_pids:  # As from another container, where only the lock can tell.
            workspace._host = lambda: "000000"
        recover(disk)

    def write(path):
        Path(path).write_bytes(NEW)
        in_a_fork(recover_from_another_process)
        recover(disk)
        assert Path(path).exists()

    guarded_save(disk / "model", write)
    assert names(disk) == [".memguard-notes", "model"]


def test_another_machines_workspace_is_cleared_only_when_idle():
    foreign = Path(".memguard-000000000000-1-1-00000000")
    foreign.mkdir()
    recover(".")
    assert foreign.exists()
    os.utime(foreign, (0, time.time() - 3600))
    recover(".")
    assert not foreign.exists()


@in_a_child
def test_torch_save(stack):
    import torch

    disk, _ = disk_and_tmpdir(1.5 * MIB)
    for value in (1.0, 2.0):
        tensor = torch.full((MIB // 4,), value)
        assert guarded_save(disk / "a.pt", lambda path, tensor=tensor: torch.save(tensor, path))
    with pytest.raises(OSError, match="No space left"):
        guarded_save(disk / "b.pt", lambda path: torch.save(tensor, path))
    assert (torch.load(disk / "a.pt")[0], names(disk)) == (2, ["a.pt"])


@in_a_new_python  # HDF5 would crash the process as it exits.
def test_a_disk_that_fills_inside_hdf5_does_not_crash_the_process():
    disk, _ = disk_and_tmpdir(4 * MIB)
    import h5py

    def write(path):
        with h5py.File(path, "w") as file:
            for layer in range(40):
                if layer == 20:
                    fill(disk)
                file.create_group(f"layers/{layer}/vars")["0"] = [1.0] * 512

    assert not guarded_save(disk / "a.h5", write, on_disk_full="skip")
    assert names(disk) == []


@on_stacks("tensorflow")
def test_tensorflow_checkpoint(stack):
    disk, _ = disk_and_tmpdir(1.5 * MIB)
    import tensorflow as tf

    variable = tf.Variable(tf.zeros(MIB // 4))
    checkpoint = tf.train.Checkpoint(variable=variable)
    for _ in range(2):
        variable.assign_add(tf.ones(MIB // 4))
        assert guarded_save(disk / "a", checkpoint.write)
    variable.assign_add(tf.ones(MIB // 4))
    assert not guarded_save(disk / "b", checkpoint.write, on_disk_full="skip")
    assert names(disk) == ["a.data-00000-of-00001", "a.index"]
    checkpoint.read(str(disk / "a"))
    assert variable[0] == 2
    guarded_save("numbered/model", checkpoint.save)
    assert tf.train.latest_checkpoint("numbered") == "numbered/model-1"
