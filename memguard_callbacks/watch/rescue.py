"""Saves a fit before host memory runs out, the time limit ends it, or SIGTERM does."""

import os
import re
import signal
import textwrap
import time
from typing import Literal, TypeAlias

from memguard_callbacks.events import contained, tell
from memguard_callbacks.probes.host import available
from memguard_callbacks.probes.mounts import Mounts
from memguard_callbacks.report.wording import duration
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import MIB, format_size
from memguard_callbacks.trainer_view import Notes, SaveCost
from memguard_callbacks.watch import random_state
from memguard_callbacks.watch.clock import Clock, Deadline
from memguard_callbacks.watch.pressure import Level, Pressure
from memguard_callbacks.watch.rescue_file import RescueFile, stamp
from memguard_callbacks.watch.resume import resume
from memguard_callbacks.watch.sigterm import HeldSigterm

Reason: TypeAlias = Literal["sigterm", "time_limit", "host_memory"]
_REASONS: tuple[Reason, ...] = ("sigterm", "time_limit", "host_memory")

# Ranks must stop together, and agreeing on it makes them wait for each other.
_STEPS_BETWEEN_VOTES = 4
_SAVE_AGAIN_SECONDS = 600
_LEAST_HOLD_SECONDS, _STEPS_HELD = 20, 3
_ROOM_TO_SAVE = 8 * MIB
_LONGEST_FAULT = 300
# Such callbacks put averaged weights in the model for the length of a validation.
_SWAPS_WEIGHTS = re.compile("EMA|Ema(?![a-z])|Averag")


def attach(run: Run, pressure: Pressure, deadline: Deadline | None, is_spawned: bool) -> None:
    if obstacle := run.trainer.obstacle_to_stopping():
        for name in ("rescue_path", "time_limit", "resume"):
            if getattr(run.settings, name):
                tell(f"{name} is ignored: {obstacle}.")
    else:
        Rescue(run, pressure, deadline, is_spawned)


class Rescue:
    """One for each fit."""

    feature = "the rescue (time_limit, resume and SIGTERM)"

    def __init__(
        self, run: Run, pressure: Pressure, deadline: Deadline | None, is_spawned: bool
    ) -> None:
        settings = run.settings
        self._run, self._pressure = run, pressure
        place = settings.rescue_path or settings.log_dir
        self._file = None if place is None else RescueFile(run, place, is_spawned)
        self._clock = Clock(run, deadline) if deadline else None
        self._sigterm = HeldSigterm()
        # Without a vote, which a healthy job would pay for, rank 0 saves alone and nobody stops.
        self._votes = (run.world_size or 1) > 1 and bool(settings.rescue_path or deadline)
        self._cost: SaveCost | None = None
        self._earlier_steps = 0
        self._began = self._next_memory_save = time.monotonic()
        self._is_saving = self._had_sigterm = False
        run.on_step.append(self._at_first_step)
        run.on_tick.append(self._limit_the_hold)
        run.on_epoch_end.append(self._at_epoch_end)
        run.cleanup.callback(self._close)
        pressure.save_bytes = lambda: self._save_cost().memory
        if self._votes:
            pressure.steps_between_chances = _STEPS_BETWEEN_VOTES
        if settings.resume:
            run.resume = self._resume

    def _resume(self) -> None:
        assert self._file
        self._earlier_steps = resume(self._run, self._file)

    def _at_first_step(self) -> None:
        """Not before: by now the trainer has set its own handler, which must come second."""
        run = self._run
        if not run.trainer.is_training():
            return
        run.on_step.remove(self._at_first_step)
        run.on_step.append(self._before_step)
        self._began = time.monotonic()
        if self._file:
            self._sigterm.install()
        if not self._votes and self._clock and self._clock.deadline.has_stopped_a_fit:
            self._stop("time_limit")
            self._record("time_limit", None, "There is nothing to save yet.")

    def _before_step(self) -> None:
        run = self._run
        if self._clock:
            self._clock.note_step()
        elif not self._votes and self._sigterm.since is None and not self._pressure.level:
            return
        if not self._votes:
            reason = self._reason()
        elif run.trainer.is_training() and run.step % _STEPS_BETWEEN_VOTES == 0:
            reason = self._reason_of_any_rank()
        else:
            return
        if reason and (run.trainer.is_training() or not self._validates_other_weights()):
            self._act(reason)

    def _validates_other_weights(self) -> bool:
        kinds = (kind for part in self._run.trainer.parts() for kind in type(part).__mro__)
        return any(_SWAPS_WEIGHTS.search(kind.__name__) for kind in kinds)

    def _at_epoch_end(self) -> None:
        """After the last step, the script would be ended before it has saved the model itself."""
        if self._sigterm.since and not self._votes and not self._run.steps_left():
            self._act("sigterm")

    def _reason(self) -> Reason | None:
        if self._sigterm.since is not None:
            return "sigterm"
        if self._run.stopped_for:
            return None
        with contained("reading the clock"):
            if self._clock and self._clock.must_stop(self._save_cost().file):
                return "time_limit"
        is_due = time.monotonic() >= self._next_memory_save
        return "host_memory" if is_due and self._pressure.level is Level.RUNNING_OUT else None

    def _reason_of_any_rank(self) -> Reason | None:
        own, any_rank = self._reason(), self._run.trainer.any_rank
        if not any_rank(own is not None):
            return None
        return next(reason for reason in _REASONS if any_rank(reason == own))

    def _act(self, reason: Reason) -> None:
        run = self._run
        if reason == "sigterm":
            self._had_sigterm, run.interruption = True, self._pass_sigterm_on
        elif reason == "time_limit" or run.settings.rescue_path:
            self._stop(reason)
        self._next_memory_save = time.monotonic() + _SAVE_AGAIN_SECONDS
        if self._votes or run.is_main_process:
            self._is_saving = True
            try:
                self._record(reason, *self._save())
            finally:
                self._is_saving = False

    def _stop(self, reason: Reason) -> None:
        self._run.stopped_for = reason
        self._run.trainer.stop(self._run.cleanup)
        if reason == "time_limit" and self._clock:
            self._clock.deadline.has_stopped_a_fit = True

    def _pass_sigterm_on(self) -> None:
        if self._sigterm.will_end_the_process:
            self._run.stopped_for = "sigterm"
            self._sigterm.since = None
            self._run.close()
        self._sigterm.pass_on()

    def _limit_the_hold(self) -> None:
        if not (held := self._sigterm.seconds_held()) or self._is_saving:
            return
        step_seconds = (time.monotonic() - held - self._began) / max(self._run.step, 1)
        steps = _STEPS_HELD + _STEPS_BETWEEN_VOTES * self._votes
        if held > max(_LEAST_HOLD_SECONDS, steps * step_seconds * (self._run.step > 1)):
            self._record("sigterm", None, f"The step hasn't ended in {duration(held)}: no save.")
            self._sigterm.give_up()

    def _close(self) -> None:
        run = self._run
        self._sigterm.uninstall()
        if self._sigterm.since is not None:  # It came too late to save.
            run.interruption = lambda: os.kill(os.getpid(), signal.SIGTERM)
        elif self._had_sigterm and (run.status == "interrupted" or run.trainer.is_stopping()):
            run.stopped_for = "sigterm"
        is_by_signal = run.stopped_for == "sigterm" and run.status == "interrupted"
        if is_by_signal or (run.stopped_for and run.status == "finished"):
            run.status = "stopped"
        if self._file and run.status == "finished" and not run.interruption:
            self._file.note_finished(may_delete=run.is_main_process)

    # The save

    def _save_cost(self) -> SaveCost:
        if self._cost is None:
            self._cost = SaveCost(0, 0)
            if self._file:
                with contained("estimating the rescue checkpoint"):
                    file, memory = self._run.trainer.save_cost(self._file.path)
                    is_in_memory = Mounts().is_in_memory(os.path.dirname(self._file.path))
                    self._cost = SaveCost(file, memory + file * is_in_memory)
        return self._cost

    def _save(self) -> tuple[str | None, str]:
        """The file, and the truth about how it went."""
        if (file := self._file) is None:
            return None, "Nothing is saved: give rescue_path or log_dir a place."
        self._cost = None
        if not self._has_room_to_save():
            needed = format_size(self._save_cost().memory)
            return None, f"No checkpoint was written, since that would take {needed} of memory."
        failure = ""
        for path in file.choices():
            if (fault := self._write(path, self._notes(file))) is None:
                file.claim(path)
                return path, f"{failure} Saved a checkpoint to {path}.".lstrip()
            failure = failure or f"No checkpoint was written to {path} ({fault})."
        return None, failure

    def _write(self, path: str, notes: Notes) -> str | None:
        """What went wrong, if anything."""
        run, before = self._run, stamp(path)
        try:
            run.trainer.save(path, notes, run.settings.spill_dir, alone=not self._votes)
        except Exception as error:
            return f"{type(error).__name__}: {textwrap.shorten(str(error), _LONGEST_FAULT)}"
        is_written = stamp(path) != before or not run.is_main_process
        return None if is_written else "the save was skipped or went elsewhere"

    def _has_room_to_save(self) -> bool:
        is_short = False
        with contained("reading the room left"):
            needed = self._save_cost().memory
            is_short = needed > _ROOM_TO_SAVE and needed + _ROOM_TO_SAVE > available()
        return not (self._run.trainer.any_rank(is_short) if self._votes else is_short)

    def _notes(self, file: RescueFile) -> Notes:
        notes: Notes = {"fit": file.number, "steps": self._earlier_steps + self._run.step}
        with contained("reading the random generators"):
            notes["random"] = random_state.capture()
        return notes

    def _record(self, reason: Reason, path: str | None, outcome: str) -> None:
        run, room = self._run, self._pressure.room
        stops, step = run.stopped_for == reason, f"step {run.step:,}"
        if reason == "sigterm":
            opening = f"SIGTERM came in {step}."
        elif reason == "time_limit":
            opening = f"Stopping after {step}, to end within the time limit"
            opening += f" of {duration(run.settings.time_limit or 0)}."
        elif stops:
            opening = f"Stopping after {step}, before host memory runs out:"
            opening += f" {format_size(room)} is left here."
        else:
            opening = f"Host memory is running out after {step}: {format_size(room)} is left."
        sentences = [opening, outcome]
        if reason == "host_memory" and not stops:
            sentences.append(
                "Training goes on" + ", and deletes it if it finishes" * bool(path) + "."
            )
        if path:
            how = "again" if run.settings.resume else "with MemGuard(resume=True)"
            sentences.append(f"To go on from it, run the script {how}.")
        run.log.record(
            "rescue",
            " ".join(sentences),
            path=path,
            step=run.step,
            host_available=room,
            reason=reason,
            stops=stops,
        )
