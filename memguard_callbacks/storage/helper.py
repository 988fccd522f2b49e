"""`guarded_save`, the disk guard for a save outside a run."""

import glob
import os
from collections.abc import Callable
from typing import Literal

from memguard_callbacks.events import EventLog
from memguard_callbacks.settings import checked
from memguard_callbacks.sizes import parse_size
from memguard_callbacks.storage.hdf5 import surviving_a_full_disk
from memguard_callbacks.storage.run_saves import report_skip, report_spill, write_once
from memguard_callbacks.storage.save import Save
from memguard_callbacks.storage.space import DiskFull
from memguard_callbacks.storage.writer import Writer


def guarded_save(
    path: str | os.PathLike[str],
    write: Callable[[str], object],
    *,
    size: int | str | None = None,
    on_disk_full: Literal["skip", "raise"] = "raise",
    spill_dir: str | os.PathLike[str] | None = None,
) -> bool:
    """Save with `write` so that a full disk or a kill leaves the old file at `path` whole.

        guarded_save("model.pt", lambda path: torch.save(model.state_dict(), path))
        guarded_save("ckpt/model", tf.train.Checkpoint(model=model).write)

    Args:
        path: The file, or the prefix of the files, to save. Missing folders are made.
        write: Called with a temporary path of the same name, perhaps more than once. All that it
            writes in that folder is moved to the folder of `path`.
        size: The bytes it will write, if known. A save that can't fit is then not begun.
        on_disk_full: "raise" an OSError with ENOSPC, or "skip" with a warning.
        spill_dir: A folder on another filesystem for a save that doesn't fit.

    Returns:
        True, or False if the save was skipped.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a file's path. Received: {path!r}")
    path = os.fsdecode(path)
    if not os.path.basename(path) or "\0" in path:
        raise ValueError(f"path must end in a file's name. Received: {path!r}")
    if not callable(write):
        raise TypeError(f"write must be a function that takes a path. Received: {write!r}")
    checked("on_disk_full", on_disk_full)
    log = EventLog(verbose=True)
    writer = Writer(log, checked("spill_dir", spill_dir))
    name = glob.escape(os.path.basename(path))
    save = Save(
        path,
        surviving_a_full_disk(write),
        None if size is None else parse_size(size, "size"),
        # A TensorFlow checkpoint's files.
        companions=(f"{name}.index", f"{name}.data-*-of-*", f"{name}_temp"),
    )
    writer.trust_size(save)
    try:
        saved = write_once(writer, save)
    except DiskFull as full:
        if on_disk_full == "raise":
            raise
        report_skip(log, full, "Free some space, or pass spill_dir.")
        return False
    if saved.spilled_to:
        report_spill(log, path, saved.spilled_to)
    return True
