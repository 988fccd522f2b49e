"""`guarded_save`, the disk guard for a save outside a run."""

import atexit
import glob
import os
from collections.abc import Callable
from typing import Literal

from memguard_callbacks.argument_warnings import check_folder
from memguard_callbacks.events import EventLog, tell
from memguard_callbacks.paths import is_remote, local_path
from memguard_callbacks.settings import checked
from memguard_callbacks.sizes import parse_size
from memguard_callbacks.storage.hdf5 import surviving_a_full_disk
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.predecessor import Predecessors
from memguard_callbacks.storage.run_saves import report_skip, report_spill
from memguard_callbacks.storage.space import DiskFull
from memguard_callbacks.storage.writer import Writer

# So that a save in a loop says each thing once.
_warned_folders: set[str] = set()
_tried_spill_dirs: set[str] = set()
_predecessors = Predecessors(EventLog(verbose=True))
atexit.register(_predecessors.settle)


def guarded_save(
    path: str | os.PathLike[str],
    write: Callable[[str], object],
    *,
    size: int | str | None = None,
    on_disk_full: Literal["skip", "raise"] = "raise",
    spill_dir: str | os.PathLike[str] | None = None,
) -> bool:
    """Save with `write`, and keep the old save at `path` whole if the disk fills.

    What a kill leaves depends on the disk:

    - With room for both saves, the new files are written aside and then renamed, so each file is
      whole, old or new. A save of several files can be left part old and part new, until the next
      guarded save in that folder completes it.
    - Without that room, or where files can't be renamed, the old save is overwritten, after one
      warning for the folder. A kill can then leave no whole save on that disk. The next guarded
      save there restores one only if another disk had room for a copy, and still has the copy.
    - A URL is passed to `write` as it is, with no protection.

    For example:

        guarded_save("model.pt", lambda path: torch.save(model.state_dict(), path))
        guarded_save("ckpt/model", tf.train.Checkpoint(model=model).write)
        guarded_save("best", model.save_pretrained)

    Args:
        path: The file, the folder or the prefix of the files to save. Missing folders are made.
        write: Called with a temporary path of the same name, perhaps more than once. All that it
            writes in that folder is moved to the folder of `path`.
        size: The bytes it will write, if known. A save that can't fit is then not begun.
        on_disk_full: "raise" an OSError with ENOSPC, or "skip" with a warning. If the caller
            then deletes the save before this one, it is put back at the next call or at exit.
        spill_dir: A folder on another filesystem for a save that doesn't fit.

    Returns:
        True, or False if the save was skipped or `write` made no file.
    """
    path, is_folder = _checked_path(path)
    if not callable(write):
        raise TypeError(f"write must be a function that takes a path. Received: {write!r}")
    checked("on_disk_full", on_disk_full)
    log = EventLog(verbose=True)
    spill = checked("spill_dir", spill_dir)
    if spill and spill not in _tried_spill_dirs:
        _tried_spill_dirs.add(spill)
        check_folder(log, "spill_dir", spill)
    write = _into_a_folder(write) if is_folder else write
    known_size = None if size is None else parse_size(size, "size")
    return save_alone(path, write, known_size, on_disk_full, spill, log)


def save_alone(
    path: str,
    write: Callable[[str], object],
    size: int | None,
    on_disk_full: str,
    spill_dir: str | None,
    log: EventLog,
) -> bool:
    """Do the work of `guarded_save` on checked arguments, and record its events in `log`."""
    writer = Writer(log, spill_dir, _warned_folders)
    name = glob.escape(os.path.basename(path))
    save = Save(
        path,
        surviving_a_full_disk(write),
        size,
        # A TensorFlow checkpoint's files.
        companions=(f"{name}.index", f"{name}.data-*-of-*", f"{name}_temp"),
    )
    writer.trust_size(save)
    # A second try at the same path shows that the caller has made room on purpose.
    _predecessors.release(path)
    _predecessors.settle(waits=True)
    try:
        saved = writer.write(save)
    except DiskFull as full:
        if on_disk_full == "raise":
            raise
        _predecessors.keep(full)
        report_skip(log, full, "Free some space, or pass spill_dir.")
        return False
    _predecessors.settle()
    if saved.spilled_to:
        report_spill(log, path, saved.spilled_to)
    if saved.is_empty:
        tell(f"nothing was saved at {path}: `write` made no file at the path that it was given.")
    return not saved.is_empty


def _checked_path(given: object) -> tuple[str, bool]:
    """Return the path to save, and whether a slash at its end says that it is a folder."""
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"path must be the path of a file or folder. Received: {given!r}")
    path = os.fsdecode(given)
    if is_remote(path.removeprefix("file://")):  # `write` gets it as it is.
        return path, False
    path = local_path(given, "path")
    name = path.rstrip("/" + os.sep)
    if not name or "\0" in name:
        raise ValueError(f"path must end in a folder's or a file's name. Received: {given!r}")
    is_dots = os.path.basename(name) in (os.curdir, os.pardir)
    return os.path.realpath(name) if is_dots else name, name != path


def _into_a_folder(write: Callable[[str], object]) -> Callable[[str], object]:
    def write_into(folder: str) -> object:
        os.makedirs(folder, exist_ok=True)
        return write(os.path.join(folder, ""))

    return write_into
