"""Ctrl-C at any line of a save. In a notebook the process lives on, and loads what is there."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from memguard_callbacks import storage
from memguard_callbacks.events import EventLog
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.writer import Writer
from tests.storage.disks import (
    MIB,
    NEW,
    OLD,
    call_it_drive,
    die,
    disk_and_tmpdir,
    exhaustive,
    in_a_fork,
    in_a_new_python,
    writing,
)


def interrupt_at_line(number):
    """Send SIGINT as the package reaches that many distinct lines, counted for each caller."""
    seen, folder = {}, os.path.dirname(storage.__file__)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        place = frame.f_code, frame.f_lineno, frame.f_back.f_lineno
        if event == "line" and place not in seen:
            seen[place] = None
            if len(seen) == number:
                signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    return seen


def write_folder(path):
    shutil.rmtree(path, ignore_errors=True)
    os.mkdir(path)
    for name in ("index", "new shard"):
        Path(path, name).write_bytes(NEW[: MIB // 2])


def contents(path):
    return (
        {p.name: p.read_bytes() for p in path.glob("[!.]*")} if path.is_dir() else path.read_bytes()
    )


VARIANTS = ("roomy", "tight", "folder", "tight folder", "drive", "tight without scratch")


@pytest.mark.parametrize("case", ["own path", *map(exhaustive, VARIANTS)])
@in_a_new_python
def test_an_interrupt_at_any_line_leaves_a_whole_save(case):
    scratch = 4096 if "without scratch" in case else 64 * MIB
    disk, tmpdir = disk_and_tmpdir((1.4 if "tight" in case else 4) * MIB, tmpdir_size=scratch)
    model, half = disk / "model", MIB // 2
    whole = [OLD, NEW]
    if "folder" in case:
        whole = [
            {"index": OLD[:half], "old shard": OLD[:half]},
            {"index": NEW[:half], "new shard": NEW[:half]},
        ]
    if case == "drive":
        call_it_drive(disk)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    write = write_folder if "folder" in case else writing(NEW)
    save = Save(str(model), write, needs_own_path=case == "own path")

    def save_until(line):
        seen = interrupt_at_line(line)
        try:
            Writer(EventLog(verbose=False), None).write(save)
        except KeyboardInterrupt:
            sys.settrace(None)
            where = list(seen)[-1]
            assert model.exists(), where
            assert not model.is_symlink(), where
            assert any(contents(model) == each for each in whole), where
            die()  # Tells the parent that there are more lines.
        assert len(seen) < line, "An interrupt was swallowed."

    for line in itertools.count(1):
        for entry in (*disk.iterdir(), *tmpdir.iterdir()):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if "folder" in case:
            model.mkdir()
            for name, data in whole[0].items():
                (model / name).write_bytes(data)
        else:
            model.write_bytes(OLD)
        if not in_a_fork(lambda line=line: save_until(line)):
            break
    assert contents(model) == whole[1]
    assert line > 100
