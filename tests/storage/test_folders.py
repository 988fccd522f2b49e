"""Saves that are folders, as `save_pretrained` and SavedModel write them."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from memguard_callbacks import guarded_save
from tests.storage import disks
from tests.storage.disks import (
    MIB,
    disk_and_tmpdir,
    in_a_fork,
    in_a_new_python,
    mount,
    names,
    recover,
)
from tests.support.children import on_stacks


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if ".memguard" not in str(path))
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def pretrained(tag, shards=1, shard_bytes=MIB):
    """Like `save_pretrained`, it deletes stale shards and leaves other files alone."""

    def write(folder):
        os.makedirs(f"{folder}/weights", exist_ok=True)
        for stale in Path(folder, "weights").glob("shard-*"):
            stale.unlink()
        Path(folder, "config.json").write_text(tag)
        for shard in range(shards):
            path = Path(folder, f"weights/shard-{shard}-of-{shards}")
            path.write_bytes(tag.encode() * (shard_bytes // shards))

    return write


def start_afresh(folder):
    shutil.rmtree(folder)
    os.makedirs(f"{folder}/assets")
    Path(folder, "weights").write_text("a file, where a folder was")
    os.makedirs(f"{folder}/config.json")
    Path(folder, "config.json/part").write_text("and the reverse")


def keep_the_previous(folder):
    os.rename(f"{folder}/weights", f"{folder}/previous")
    shutil.copy(f"{folder}/data.bin", f"{folder}/data.copy")
    pretrained("b")(folder)


def add_to_what_is_there(folder):
    Path(folder, "README.md").write_text(Path(folder, "README.md").read_text() + " and more")
    with open(f"{folder}/data.bin", "ab") as file:
        file.write(b"tail")


def link_the_latest(folder):
    Path(folder, "weights/step-2").write_text("b")
    Path(folder, "latest").unlink()
    Path(folder, "latest").symlink_to("weights/step-2")


def old_save(folder):
    pretrained("a")(folder)
    Path(folder, "README.md").write_text("notes")
    Path(folder, "data.bin").write_bytes(b"d" * (MIB // 2))
    Path(folder, "latest").symlink_to("config.json")


@pytest.mark.parametrize(
    "write",
    [
        pretrained("a"),
        pretrained("b", shards=2),
        start_afresh,
        keep_the_previous,
        add_to_what_is_there,
        link_the_latest,
    ],
)
@pytest.mark.parametrize("can_rename", [True, False])
def test_the_folder_ends_as_after_a_plain_save(write, can_rename):
    def compare():
        disk, tmpdir = disk_and_tmpdir(8 * MIB)
        for folder in ("plain", disk / "model"):
            old_save(folder)
        write("plain")
        if not can_rename:
            disks.call_it_drive(disk)
        assert guarded_save(disk / "model", write)
        assert contents(disk / "model") == contents("plain")
        assert (disk / "model/latest").is_symlink() == Path("plain/latest").is_symlink()
        assert (names(disk / "model"), names(tmpdir)) == (names("plain"), [])

    in_a_fork(compare)


def test_files_that_the_writer_leaves_alone_are_not_touched():
    old_save("model")
    before = [os.stat(f"model/{name}") for name in ("README.md", "data.bin")]
    assert guarded_save("model/", pretrained("b"))
    for old, name in zip(before, ("README.md", "data.bin"), strict=True):
        new = os.stat(f"model/{name}")
        assert (old.st_ino, old.st_mtime_ns) == (new.st_ino, new.st_mtime_ns)


@pytest.mark.parametrize("path", [".", "new/"])
def test_a_folder_by_its_slash_or_dot(path):
    assert guarded_save(path, lambda folder: Path(folder, "config.json").write_text("a"))
    assert contents(path) == {"config.json": b"a"}


@pytest.mark.parametrize("tmpdir_size", [64 * MIB, 4096])
@pytest.mark.parametrize("name", ["model", ""])
def test_on_a_tight_disk_the_old_folder_is_replaced_or_whole(name, tmpdir_size):
    def save():
        disk, tmpdir = disk_and_tmpdir(2 * MIB, tmpdir_size=tmpdir_size)
        old_save(folder := disk / name)
        before = contents(folder)
        assert not guarded_save(folder, pretrained("b", 2, 3 * MIB), on_disk_full="skip")
        assert contents(folder) == before
        assert guarded_save(folder, pretrained("c", 2))
        old_save("plain")
        pretrained("c", 2)("plain")
        assert (contents(folder), names(folder)) == (contents("plain"), names("plain"))
        assert names(tmpdir) == []

    in_a_fork(save)


def test_a_folder_is_spilled_behind_one_link():
    def save():
        disk, _ = disk_and_tmpdir(MIB / 2)
        spill = mount("spill", 8 * MIB)
        for tag in "ab":
            assert guarded_save(disk / "model", pretrained(tag), spill_dir=spill)
        pretrained("b")("plain")
        assert (os.listdir(disk), (disk / "model").is_symlink()) == (["model"], True)
        assert contents((disk / "model").resolve()) == contents("plain")

    in_a_fork(save)


@pytest.mark.parametrize("room", [8, 1.5])
@in_a_new_python
def test_a_kill_before_any_operation_leaves_one_save_or_the_other(room):
    disk, tmpdir = disk_and_tmpdir(room * MIB)
    pretrained("a")("a")
    pretrained("b", shards=2)("b")
    seen = set()

    def save_until(last):
        disks.die_before_operation(last)
        guarded_save(disk / "model", pretrained("b", shards=2))

    for last in itertools.count():
        shutil.rmtree(disk / "model", ignore_errors=True)
        pretrained("a")(disk / "model")
        was_killed = in_a_fork(lambda last=last: save_until(last))
        recover(disk, disk / "model")
        seen.add(tag := (disk / "model/config.json").read_text())
        assert contents(disk / "model") == contents(tag), last
        assert (names(disk / "model"), names(tmpdir)) == (names(tag), []), last
        assert not any(path.is_symlink() for path in disk.rglob("*")), last
        if not was_killed:
            break
    assert seen == {"a", "b"}


@on_stacks("tensorflow")
def test_a_saved_model(stack):
    disk, _ = disk_and_tmpdir(1.5 * MIB)
    import tensorflow as tf

    def save(floats, value):
        module = tf.Module()
        module.weights = tf.Variable(tf.fill([floats], value))
        return guarded_save(
            disk / "model", lambda path: tf.saved_model.save(module, path), on_disk_full="skip"
        )

    assert [save(MIB // 4, 1.0), save(MIB // 4, 2.0), save(MIB, 3.0)] == [True, True, False]
    assert tf.saved_model.load(str(disk / "model")).weights[0] == 2
    assert (disk / "model/assets").is_dir()
