"""What is left on the checkpoint's own disk after a kill, a power cut or a notebook's end."""

import errno
import itertools
import logging
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from memguard_callbacks import guarded_save
from tests.storage.disks import (
    MIB,
    NEW,
    OLD,
    call_it_drive,
    die,
    die_before_operation,
    disk_and_tmpdir,
    in_a_fork,
    in_a_new_python,
    names,
    recover,
    writing,
)


def end_the_session(tmpdir):
    for entry in tmpdir.iterdir():
        shutil.rmtree(entry)


def test_a_kill_in_the_writer_leaves_the_old_file_on_a_tight_disk():
    def check():
        disk, tmpdir = disk_and_tmpdir(1.5 * MIB)
        (disk / "model").write_bytes(OLD)
        assert in_a_fork(lambda: guarded_save(disk / "model", lambda p: (writing(NEW)(p), die())))
        end_the_session(tmpdir)
        assert recover(disk) == []
        assert (names(disk), (disk / "model").read_bytes()) == (["model"], OLD)

    in_a_fork(check)


@pytest.mark.parametrize("room", [1.5, 4])
@in_a_new_python
def test_the_disk_alone_has_a_checkpoint_or_the_user_was_told_before_and_after(room):
    disk, tmpdir = disk_and_tmpdir(room * MIB)
    model, outcomes = disk / "model", set()

    def save_until(last):
        logging.getLogger("memguard_callbacks").addHandler(logging.FileHandler("log", "w"))
        die_before_operation(last)
        guarded_save(model, writing(NEW))

    for last in itertools.count():
        model.write_bytes(OLD)
        was_killed = in_a_fork(lambda last=last: save_until(last))
        end_the_session(tmpdir)
        loads = model.exists() and model.read_bytes() in (OLD, NEW)
        was_told = "no whole checkpoint on that disk" in Path("log").read_text()
        assert loads or (room < 2 and was_told), last
        assert [event.kind for event in recover(disk)] == ["checkpoint_lost"] * (not loads)
        assert not model.is_symlink()
        outcomes.add((loads, model.exists() and model.read_bytes()[:1]))
        if not was_killed:
            break
    assert was_told == (room < 2)
    assert ((False, b"n") in outcomes) == (room < 2)  # A copy that had got to its end is kept.


def test_a_reader_does_not_keep_the_old_files_room():
    def check():
        disk, _ = disk_and_tmpdir(1.5 * MIB)
        (disk / "model").write_bytes(OLD)
        with open(disk / "model", "rb"):
            assert guarded_save(disk / "model", writing(NEW))
        assert ((disk / "model").is_symlink(), (disk / "model").read_bytes()) == (False, NEW)

    in_a_fork(check)


def test_a_quota_that_shows_only_to_a_write_does_not_cost_the_old_file():
    def check():
        disk, _ = disk_and_tmpdir(1.5 * MIB)
        roomy = os.statvfs(".")
        os.statvfs = lambda path: roomy
        (disk / "model").write_bytes(OLD)
        assert not guarded_save(disk / "model", writing(2 * NEW), on_disk_full="skip")
        assert (names(disk), (disk / "model").read_bytes()) == (["model"], OLD)
        assert not (disk / "model").is_symlink()

    in_a_fork(check)


def test_an_old_file_that_a_killed_run_set_aside_is_restored():
    def check():
        disk, tmpdir = disk_and_tmpdir(1.5 * MIB)
        aside = tmpdir / ".memguard-000000000000-1-1-00000000"
        (aside / "old").mkdir(parents=True)
        (aside / "old/model").write_bytes(OLD)
        (aside / "origin").write_bytes(bytes(disk) + b"\0")
        (disk / "model").symlink_to(aside / "old/model")
        for path in (aside, *aside.rglob("*")):
            os.utime(path, (0, 0))
        assert [event.kind for event in recover(disk)] == ["restored"]
        assert (names(tmpdir), (disk / "model").read_bytes()) == ([], OLD)

    in_a_fork(check)


def test_the_new_file_and_its_folder_are_flushed_before_the_old_one_goes():
    def check():
        Path("model").write_bytes(OLD)
        steps, fsync = [], os.fsync
        os.fsync = lambda fd: (steps.append(os.fstat(fd).st_ino), fsync(fd))
        sys.addaudithook(
            lambda event, args: (
                event == "os.rename" and args[1] == os.path.abspath("model") and steps.append(None)
            )
        )
        guarded_save("model", writing(NEW))
        renamed = steps.index(None)
        assert {os.stat("model").st_ino, os.stat(".").st_ino} <= set(steps[:renamed])
        assert os.stat(".").st_ino in steps[renamed:]

    in_a_fork(check)


@pytest.mark.parametrize(
    ("code", "left"), [(errno.EINVAL, NEW), (errno.EIO, OLD)], ids=["unsupported", "failed"]
)
def test_a_flush_that_fails_keeps_the_old_file(code, left, monkeypatch):
    def fsync(descriptor):
        raise OSError(code, os.strerror(code))

    Path("model").write_bytes(OLD)
    monkeypatch.setattr(os, "fsync", fsync)
    try:
        assert guarded_save("model", writing(NEW)) == (left is NEW)
    except OSError as error:
        assert error.errno == errno.EIO  # noqa: PT017
    assert (names("."), Path("model").read_bytes()) == (["model"], left)


@pytest.mark.parametrize("scratch", [64 * MIB, 4096])
def test_a_writer_that_adds_an_ending_does_not_tear_its_old_file(scratch):
    def check():
        disk, _ = disk_and_tmpdir(MIB + 4096, tmpdir_size=scratch)
        file = disk / "weights.npy"
        file.write_bytes(OLD)

        def save(data):
            def write(path):
                Path(path + ".npy").write_bytes(data)

            return guarded_save(disk / "weights", write, on_disk_full="skip")

        assert not save(2 * NEW)
        assert (names(disk), file.read_bytes() == OLD) == (["weights.npy"], True)
        assert save(NEW)
        assert (names(disk), file.read_bytes() == NEW) == (["weights.npy"], True)

    in_a_fork(check)


@pytest.mark.parametrize("left", [b"n", b"u"], ids=["torn", "user's"])
def test_a_copy_that_is_killed_after_an_hour_is_finished(left):
    def check():
        disk, _ = disk_and_tmpdir(4 * MIB)
        call_it_drive(disk)
        model = disk / "model"
        model.write_bytes(OLD)

        def save():
            shutil.copyfile = lambda *_: die()
            guarded_save(model, writing(NEW))

        assert in_a_fork(save)
        model.write_bytes(left * 100)
        os.utime(model, (0, time.time() + 3600))
        recover(disk)
        assert model.read_bytes() == (NEW if left == b"n" else b"u" * 100)

    in_a_fork(check)
