"""Whose rescue checkpoint is whose.

Beside each checkpoint, such as `rescue.ckpt`, stands a folder `rescue.fit`. Its `fit.json` says
which fit and which process it belongs to. The checkpoint names a folder in there with the rest of
the fit's state, so that replacing the checkpoint replaces both at once.
"""

import functools
import glob
import itertools
import json
import os
import pickle
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from memguard_callbacks.frameworks import loaded
from memguard_callbacks.probes.identity import process_table, start_time
from memguard_callbacks.rescue.deadline import deadline_of
from memguard_callbacks.rescue.fit import ResumableFit
from memguard_callbacks.rescue.identity import Identity
from memguard_callbacks.rescue.state import State
from memguard_callbacks.run import Run
from memguard_callbacks.settings import Settings
from memguard_callbacks.storage import files

_FOLDER, _RECORD, _KEPT = ".fit", "fit.json", "kept.json"


@dataclass
class Record:
    """What `fit.json` holds.

    Attributes:
        stem: The checkpoint's path without its suffix. It follows the folder if that is moved.
        identity, last_identity: As the fit began, and as it left its objects. A notebook's cell
            that is run again may start from either.
        owner: The process of the job that it belongs to.
        is_used: The owner is running this fit, or has finished it and gone on.
        written: The trainer's own checkpoints that this fit has begun to write.
    """

    stem: str
    suffixes: list[str]
    identity: Identity
    owner: str
    last_identity: Identity | None = None
    is_used: bool = True
    is_finished: bool = False
    steps: int = 0
    created: float = field(default_factory=time.time)
    written: list[str] = field(default_factory=list)

    @property
    def folder(self) -> str:
        return self.stem + _FOLDER

    @property
    def checkpoint(self) -> str | None:
        return next(filter(os.path.exists, (self.stem + s for s in self.suffixes)), None)

    def to_json(self) -> str:
        return json.dumps({name: value for name, value in asdict(self).items() if name != "stem"})

    def store(self) -> None:
        """Write `fit.json`, so that a kill leaves either the old one or the new."""
        draft = Path(self.folder, _RECORD + ".new")
        draft.write_text(self.to_json())
        files.flush(str(draft))
        draft.replace(Path(self.folder, _RECORD))

    def delete(self) -> None:
        for path in (self.stem + suffix for suffix in self.suffixes):
            files.remove(files.spilled_file(path) or path)
            files.remove(path)
        files.remove(self.folder)

    def write_state(self, name: str, rank: int, state: State, with_torch: bool) -> None:
        """Write a rank's state. `with_torch` lets a machine without the same GPU load it."""
        path = Path(self.folder, name, f"state-{rank}.pickle")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            if with_torch:
                loaded("torch").save(state, file)
            else:
                pickle.dump(state, file, protocol=5)
        files.flush(str(path))

    def read_state(self, name: str, rank: int) -> State | None:
        path = Path(self.folder, name, f"state-{rank}.pickle")
        if not path.exists():
            return None
        with path.open("rb") as file:
            is_torchs = file.read(2) == b"PK"
            file.seek(0)
            if not is_torchs:
                return pickle.load(file)
            with suppress(RuntimeError):  # This machine lacks a device that the state was on.
                return loaded("torch").load(file, weights_only=False)
            file.seek(0)
            return loaded("torch").load(file, map_location="cpu", weights_only=False)

    def drop_states(self, but: str | None) -> None:
        for entry in Path(self.folder).iterdir():
            if entry.is_dir() and entry.name != but:
                files.remove(str(entry))

    def keep_files(self, name: str, paths: dict[str, bool]) -> None:
        """Keep the fit's best checkpoints, which its next steps or the next fold may replace.

        Args:
            name: The state that they belong to.
            paths: For each, whether saves replace it by a rename, so that a hard link will do.
        """
        kept: dict[str, tuple[str, int, bool]] = {}
        for top, may_link in paths.items():
            for path in filter(os.path.isfile, files.tree(top) or [top]):
                file = f"kept-{len(kept)}"
                _duplicate(path, os.path.join(self.folder, name, file), may_link)
                kept[file] = os.path.abspath(path), os.stat(path).st_mtime_ns, may_link
        Path(self.folder, name, _KEPT).write_text(json.dumps(kept))

    def put_files_back(self, name: str) -> list[str]:
        """Restore the kept files that have changed since, and return those kept as copies."""
        kept = json.loads(Path(self.folder, name, _KEPT).read_text())
        for file, (path, modified, may_link) in kept.items():
            copy = os.path.join(self.folder, name, file)
            if not files.has_one_name(copy) and os.stat(copy).st_mtime_ns != modified:
                raise OSError(f"{path} has been overwritten, and its copy with it")
            if not os.path.exists(path) or os.stat(path).st_mtime_ns != modified:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                _duplicate(copy, path + ".memguard", may_link)
                os.replace(path + ".memguard", path)
                files.remove(path + ".memguard")  # A rename onto the same file leaves it.
        return [path for path, _, may_link in kept.values() if not may_link]


class Shelf:
    """The rescue checkpoints in one place, as one process sees them.

    Attributes:
        stem: The path, without its suffix, that this fit's checkpoint gets unless it is taken.
        suffixes: Those to save with, in the order in which to try them.
    """

    def __init__(self, run: Run, fit: ResumableFit) -> None:
        stem = _stem_of(run.settings, fit.suffixes)
        usual = (not run.settings.rescue_path and fit.weights_suffix) or fit.suffixes[0]
        suffix = next(filter(stem.endswith, fit.suffixes), usual)
        self.suffixes = list(dict.fromkeys([suffix, fit.weights_suffix or suffix]))
        self.stem = stem.removesuffix(suffix) + ("" if run.fold is None else f"-fold{run.fold}")
        self.folder = os.path.dirname(stem)
        self._owner = _name_of_process(run.job_pid)

    def new_record(self, identity: Identity) -> Record:
        """Reserve the first name that no other fit has."""
        os.makedirs(self.folder, exist_ok=True)
        for record in _records_in(self.folder):
            if not (record.checkpoint or record.written or _is_running(record)):
                record.delete()
        stem, numbers = self.stem, itertools.count(2)
        while True:
            with suppress(FileExistsError):
                if not any(os.path.lexists(stem + suffix) for suffix in self.suffixes):
                    return self.record_for(stem, identity)
            stem = f"{self.stem}-{next(numbers)}"

    def record_for(self, stem: str, identity: Identity) -> Record:
        """Make a record for a checkpoint that has none."""
        record = Record(stem, self.suffixes, identity, self._owner)
        os.mkdir(record.folder)
        Path(record.folder, _RECORD).write_text(record.to_json())
        return record

    def waiting(self) -> list[Record]:
        """Return the records that no process is using, oldest first."""
        free = (r for r in _records_in(self.folder) if not _is_running(r))
        return sorted(free, key=lambda record: record.created)

    def find(self, identity: Identity, is_strict: bool) -> Record | None:
        """Return the record of this fit.

        Unless `is_strict`, fits that differ only in their random weights are taken in turn.
        """
        same = [record for record in self.waiting() if not self.differences(record, identity)]
        exact = [r for r in same if identity.start in (i.start for i in self._identities(r))]
        if exact or is_strict:
            return max(exact, key=lambda record: (record.is_finished, record.steps), default=None)
        # A seeded script has drawn other numbers by now if it skips the fits that it has done.
        # With the same numbers, it has loaded other weights.
        loose = (
            r
            for r in same
            if not identity.rng
            or r.owner == self._owner
            or (r.identity.rng != identity.rng and r.identity.number == identity.number)
        )
        return next(loose, None)

    def differences(self, record: Record, identity: Identity) -> list[str]:
        """Return the names of the parts in which this fit is not the record's."""
        known = self._identities(record)
        parts = identity.parts.items()
        return [name for name, part in parts if all(i.parts.get(name) != part for i in known)]

    def adopt(self, record: Record) -> None:
        """Take over a record for this process, with the other records of the same job."""
        for other in self.waiting():
            if other.owner == record.owner and other.stem != record.stem:
                other.is_used = other.is_finished and other.created < record.created  # Passed.
                other.owner = self._owner
                other.store()
        record.owner, record.is_used = self._owner, True
        record.store()

    def release_finished(self, unfinished: Identity) -> None:
        """Mark this process's finished fits as restorable, since its job will be run again.

        An earlier run of the `unfinished` fit itself is left out: the user has asked for another.
        """
        for record in _records_in(self.folder):
            known = record.identity
            is_same = known.key == unfinished.key and known.start == unfinished.start
            if record.owner == self._owner and record.is_finished and not is_same:
                record.is_used = False
                record.store()

    def _identities(self, record: Record) -> list[Identity]:
        last = record.last_identity if record.owner == self._owner else None
        return [record.identity, last] if last else [record.identity]


def clear_when_the_job_ends(settings: Settings) -> None:
    """Delete finished fits' checkpoints when this process exits, unless work is left undone."""
    folder = os.path.dirname(_stem_of(settings, (".ckpt",)))
    _clear_at_exit(folder, settings.time_limit, os.getpid())


@functools.cache
def _clear_at_exit(folder: str, time_limit: float | None, pid: int) -> None:
    from multiprocessing.util import Finalize  # Unlike `atexit`, it also serves a child process.

    def clear() -> None:
        own = [r for r in _records_in(folder) if r.owner == _name_of_process(pid)]
        is_late = time_limit and deadline_of(time_limit, pid).has_stopped_work
        is_undone = any(record.checkpoint and not record.is_finished for record in own)
        if not (is_late or is_undone or _is_exiting_by_an_error()):
            for record in filter(lambda record: record.is_finished and record.is_used, own):
                record.delete()

    Finalize(None, clear, exitpriority=0)


def _is_exiting_by_an_error() -> bool:
    if shell := loaded("IPython") and loaded("IPython").get_ipython():
        return not shell.last_execution_succeeded
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def has_record(stem: str) -> bool:
    return os.path.isdir(stem + _FOLDER)


def _stem_of(settings: Settings, suffixes: Sequence[str]) -> str:
    """Return the path that the user has given for a checkpoint, or else one in their folder."""
    place = settings.rescue_path or os.path.join(settings.log_dir or "", "")
    # A checkpoint may itself be a folder.
    is_folder = os.path.isdir(place) and not place.endswith(tuple(suffixes))
    is_folder = is_folder or place.endswith(("/", os.sep))
    return os.path.abspath(os.path.join(place, "rescue") if is_folder else place)


def _records_in(folder: str) -> Iterator[Record]:
    for path in glob.glob(os.path.join(glob.escape(folder), "*" + _FOLDER, _RECORD)):
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads(Path(path).read_text())
            for name in ("identity", "last_identity"):
                stored[name] = stored[name] and Identity(**stored[name])
            yield Record(os.path.dirname(path).removesuffix(_FOLDER), **stored)


def _name_of_process(pid: int) -> str:
    return f"{pid} {start_time(pid)} {process_table()}"


def _is_running(record: Record) -> bool:
    """Return whether a living process is using the record."""
    return record.is_used and record.owner == _name_of_process(int(record.owner.split()[0]))


def _duplicate(path: str, copy: str, may_link: bool) -> None:
    files.remove(copy)
    with suppress(OSError):
        if may_link:
            return os.link(os.path.realpath(path), copy)
    shutil.copy2(path, copy)
