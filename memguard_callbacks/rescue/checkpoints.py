"""Finds, reads and writes the rescue checkpoint of one fit."""

import os
import secrets
from collections import Counter
from dataclasses import replace

from memguard_callbacks.events import in_brief, log_errors
from memguard_callbacks.probes.host import available
from memguard_callbacks.probes.mounts import Mounts
from memguard_callbacks.rescue import format_1
from memguard_callbacks.rescue.fit import CannotResume, ResumableFit, Resumption, SaveCost
from memguard_callbacks.rescue.identity import Identity
from memguard_callbacks.rescue.records import Record, Shelf, has_record
from memguard_callbacks.rescue.state import State
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import MIB, format_size
from memguard_callbacks.storage.crash_recovery import CrashRecovery
from memguard_callbacks.storage.files import remove
from memguard_callbacks.storage.space import room_at

_ROOM_TO_SAVE = 8 * MIB
_fits_begun: Counter[tuple[int, str]] = Counter()


class Checkpoints:
    """One fit's rescue checkpoint. Rank 0 keeps its record, and the others get a copy."""

    def __init__(self, run: Run, fit: ResumableFit) -> None:
        self._run, self._fit = run, fit
        self._shelf = Shelf(run, fit)
        identity = self._identify()
        self._identity = replace(identity, number=_count_fit(self._shelf.folder + identity.key))
        self._record: Record | None = None
        self._cost: SaveCost | None = None
        run.fit_key = self._identity.key

    @property
    def path(self) -> str | None:
        """Return the path of this fit's latest checkpoint, or None."""
        return self._record.checkpoint if self._record else None

    def look(self, is_late: bool) -> None:
        """Find this fit's record and adopt it to resume, or tell the user of a waiting checkpoint.

        Args:
            is_late: There is no time to train, so accept only a record that is certainly this
                fit's.
        """
        shelf, settings, log = self._shelf, self._run.settings, self._run.log
        record = shelf.find(self._identity, is_strict=is_late)
        if record and settings.resume:
            # A kill may have come between the renames of a save.
            paths = (record.stem + suffix for suffix in record.suffixes)
            CrashRecovery(log, settings.spill_dir).recover(shelf.folder, *paths)
            shelf.adopt(record)
            self._record, self._run.fit_key = record, record.identity.key
        elif record and record.checkpoint and not record.is_finished:
            message = f"pass MemGuard(resume=True) to go on from {record.checkpoint}, which has "
            message += f"{record.steps:,} steps of this fit. This run starts afresh, and leaves it."
            log.record("checkpoint_waiting", message, path=record.checkpoint)
        elif settings.resume and not is_late:
            for other in reversed(shelf.waiting()):
                parts = shelf.differences(other, self._identity) or ["first weights"]
                if other.checkpoint and not other.is_finished and "fold" not in parts:
                    message = f"this fit starts afresh: {other.checkpoint} is of a fit that differs"
                    message += f" in its {' and '.join(parts)}, and stays as it is."
                    log.record("checkpoint_waiting", message, path=other.checkpoint)
                    break

    def read(self) -> Resumption | None:
        """Return the checkpoint that `look` has found, with the fit's own files put back."""
        run = self._run
        self._record = record = self._fit.from_rank_zero(self._record)
        if not record or not (path := record.checkpoint):
            return None if record else self._read_without_record()
        notes = self._notes_in(path)
        if "state" not in notes:
            return Resumption(path, notes, None)
        try:
            state = record.read_state(notes["state"], run.rank or 0)
            if state is None:  # Rank 0 saved alone.
                first = record.read_state(notes["state"], 0) or {}
                state = {**first, "rng": {}, "loaders": {}, "point": first["point"]}
            if run.is_main_process:
                run.overwritten_files = record.put_files_back(notes["state"])
        except Exception as error:
            reason = f"its state in {record.folder} can't be read ({in_brief(error)})"
            raise CannotResume(path, reason) from error
        self._fit.any_rank(False)  # The others wait for those files.
        return Resumption(path, notes, state)

    def cost(self) -> SaveCost:
        """Return what a save takes, as last estimated."""
        if self._cost is None:
            self._cost = SaveCost(0, 0)
            with log_errors("estimating the rescue checkpoint"):
                file, memory = self._fit.save_cost(self._shelf.stem + self._shelf.suffixes[0])
                is_in_memory = Mounts().is_in_memory(self._shelf.folder)
                self._cost = SaveCost(file, memory + file * is_in_memory)
        return self._cost

    def obstacle(self, is_precaution: bool, together: bool) -> str | None:
        """Return why a save should not begin, such as too little memory, or None if it can.

        Args:
            is_precaution: The fit is in no danger, so the script's own saves come first.
            together: All ranks are saving.
        """
        self._cost = None
        (file, memory), obstacle = self.cost(), None
        with log_errors("reading the room left"):
            if memory > _ROOM_TO_SAVE and memory + _ROOM_TO_SAVE > available():
                obstacle = f"that would take {format_size(memory)} of memory"
            elif is_precaution and room_at(self._shelf.folder).free < 3 * file:
                obstacle = f"its {format_size(file)} would leave the disk too full"
        if together and self._fit.any_rank(bool(obstacle)):
            return obstacle or "another rank is short of room"
        return obstacle

    def write(self, state: State, together: bool) -> str:
        """Save the fit as of `state`, and return the checkpoint's path."""
        run, name = self._run, secrets.token_hex(4)
        with log_errors("making a record"):  # The other ranks must hear of a failure.
            self._make_record()
        record = self._record
        if together:
            shared, name = self._fit.from_rank_zero((record, name))
            record = record if run.is_main_process else shared
        if record is None:
            raise OSError(f"nothing can be written in {self._shelf.folder}")
        steps, is_finished = state["steps"], state["point"] == "end"
        notes = {"key": self._identity.key, "state": name, "is_exact": run.settings.resume}
        notes.update(epoch=state["epoch"], steps=steps, is_finished=is_finished)
        try:
            self._write_state(record, name, state, together)
            path = self._write_weights(record, notes, state, together)
        except Exception:
            remove(os.path.join(record.folder, name))
            raise
        if run.is_main_process:
            record.steps, record.is_finished = steps, is_finished
            record.store()
            record.drop_states(but=name)
        return path

    def earlier_files(self) -> list[str]:
        """Return the paths that earlier runs of this fit have given to `note_file`."""
        return list(self._record.written) if self._record else []

    def note_file(self, path: str) -> None:
        """Record that one of the trainer's own checkpoints belongs to this fit."""
        with log_errors("noting a checkpoint"):
            self._make_record()
            if self._run.is_main_process and (record := self._record):
                others = (each for each in record.written if each != path and os.path.exists(each))
                record.written = [*others, path]
                record.store()

    def close(self, is_done: bool) -> None:
        """Delete what a finished fit doesn't need, or leave an unfinished one for its next run."""
        record = self._record
        if is_done and record and not (record.is_finished and self._run.settings.resume):
            record.delete()
        elif not is_done:
            if record:
                record.is_used = False
                with log_errors("describing the fit"):
                    record.last_identity = self._identify()
                record.store()
            self._shelf.release_finished(self._identity)

    def _identify(self) -> Identity:
        identity = self._fit.identity()
        identity.parts["fold"] = str(self._run.fold)
        return identity

    def _make_record(self) -> None:
        if self._record is None and self._run.is_main_process:
            self._record = self._shelf.new_record(self._identity)

    def _read_without_record(self) -> Resumption | None:
        """Look for a checkpoint of format 1, and refuse a later one that has lost its record."""
        shelf = self._shelf
        number = _count_fit(shelf.stem) + 1
        stems = [stem for stem in (f"{shelf.stem}-fit{number}", shelf.stem) if not has_record(stem)]
        for stem, path in ((stem, stem + suffix) for stem in stems for suffix in shelf.suffixes):
            notes = self._notes_in(path) if os.path.exists(path) else {}
            if notes.get("key") == self._identity.key:
                raise CannotResume(path, f"the folder {stem}.fit must be copied with it")
            if (
                notes.get("fit") == number
                and format_1.has_layout(notes, self._fit.layout())
                and format_1.is_within(notes, self._run.trainer.planned_length(0))
            ):
                self._fit.any_rank(False)  # All ranks have looked before it gets a record.
                if self._run.is_main_process:
                    self._record = shelf.record_for(stem, self._identity)
                return Resumption(path, notes, None)
        return None

    def _notes_in(self, path: str) -> State:
        try:
            notes = self._fit.read_notes(path)
        except Exception as error:
            raise CannotResume(path, f"it can't be read ({in_brief(error)})") from error
        if not notes:
            raise CannotResume(path, "it doesn't say which model and step it is of")
        return notes

    def _write_state(self, record: Record, name: str, state: State, together: bool) -> None:
        run, failure = self._run, None
        try:
            record.write_state(name, run.rank or 0, state, with_torch=run.backend == "torch")
            if run.is_main_process:
                own = map(os.path.abspath, self._fit.own_checkpoints(state))
                guarded = dict.fromkeys(own, run.settings.check_disk)
                record.keep_files(name, guarded | dict.fromkeys(run.overwritten_files, False))
        except Exception as error:
            failure = error
        if (together and self._fit.any_rank(failure is not None)) or failure:
            raise failure or OSError("another rank could not save its state")

    def _write_weights(self, record: Record, notes: State, state: State, together: bool) -> str:
        """Write the checkpoint in the first format that the model can be saved in."""
        *preferred, last = (record.stem + suffix for suffix in record.suffixes)
        for path in preferred:
            with log_errors("saving the whole model"):
                self._fit.save(path, notes, state, alone=not together)
                remove(last)
                return path
        self._fit.save(last, notes, state, alone=not together)
        for path in preferred:
            remove(path)
        return last


def _count_fit(kind: str) -> int:
    """Count a fit, and return how many of its kind this process has begun before."""
    _fits_begun[os.getpid(), kind] += 1
    return _fits_begun[os.getpid(), kind] - 1
