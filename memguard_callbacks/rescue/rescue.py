"""Decides when a fit is saved and stopped.

A fit is saved only at a point that its adapter can come back to: before a step fetches its batch,
before a pause (a validation, or the end of an epoch), and at its end. What happens in a pause is
saved as of the pause's start, and the pause is then run again.
"""

import logging
import math
import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import in_brief, tell
from memguard_callbacks.reasons import add_reason
from memguard_callbacks.report.wording import duration
from memguard_callbacks.rescue import format_1
from memguard_callbacks.rescue.checkpoints import Checkpoints
from memguard_callbacks.rescue.deadline import Stopwatch, deadline_of
from memguard_callbacks.rescue.fit import Backup, Point, ResumableFit, Resumption, SaveCost
from memguard_callbacks.rescue.records import clear_when_the_job_ends
from memguard_callbacks.rescue.signals import HeldSignals
from memguard_callbacks.rescue.state import Generators, State
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import MIB, format_size
from memguard_callbacks.watch.pressure import Level, Pressure

_REASONS = ("sigterm", "interrupt", "time_limit", "host_memory", "large_step", "save_every")
_SIGNALS: dict[int | None, str] = {signal.SIGTERM: "sigterm", signal.SIGINT: "interrupt"}
# Ranks must stop together, and agreeing on it makes them wait for each other.
_STEPS_BETWEEN_VOTES = 4
_SAVE_EVERY_SECONDS, _SAVE_AGAIN_SECONDS, _SHARE_FOR_SAVES = 900, 600, 0.01
_SLOWEST_DISK, _USUAL_DISK = 40 * MIB, 200 * MIB  # a second


@dataclass
class _Pause:
    """The state as a pause began, and a digest of the weights, which are the trained ones then."""

    state: State
    weights: str
    is_saved: bool = False
    has_other_weights: bool = False


class Rescue:
    """Saves, stops and resumes one fit.

    Its adapter calls `begin`, then `begin_epoch` before each epoch's hooks and `at` at each point.
    If `begin` finds a checkpoint, the adapter puts its state in place and calls `note_restored`.

    Attributes:
        generators: The fit's random generators.
        has_place: Whether there is a folder to save in.
        checkpoints: None until `begin`, and if there is no place or that has failed.
        resumption: The checkpoint to go on from, between `begin` and `note_restored`.
        saves_whole_epochs: For the adapter to set where an epoch can't be resumed in its middle.
        signal_passed: The reason's name, once a held signal has been passed on.
    """

    feature = "the rescue (time_limit, resume, and saving on SIGTERM)"

    def __init__(self, run: Run, fit: ResumableFit) -> None:
        settings, limit = run.settings, run.settings.time_limit
        self.generators = Generators()
        self._hook_owners: list[object] = []
        self.has_place = bool(settings.rescue_path or settings.log_dir)
        self.checkpoints: Checkpoints | None = None
        self.resumption: Resumption | None = None
        self.saves_whole_epochs = False
        self.signal_passed: str | None = None
        self._run, self._fit, self._settings = run, fit, settings
        self._deadline = deadline_of(limit, run.job_pid) if limit else None
        self._stopwatch = Stopwatch(run, self._deadline) if self._deadline else None
        self._signals = HeldSignals(run.clock)
        self._awaits_signals = fit.holds_signals and self.has_place
        self._saves_by_clock = bool(settings.resume or settings.save_every)
        # Without a vote, which a healthy job would pay for, rank 0 saves alone and nobody stops.
        is_asked_for = bool(limit or settings.rescue_path or self._saves_by_clock)
        self._votes = is_asked_for and (run.world_size or 1) > 1
        self._next_save = dict.fromkeys(_REASONS, -math.inf)
        self._point: Point | None = None
        self._points = self._updates = self._earlier_steps = 0
        self._epoch_rng: State = {}
        self._backups: list[Backup] | None = None
        self._before_update: State = {"steps": 0}
        """The steps done and, with `resume`, the RNG state, for if a step of this update fails."""
        self._rewound: State = {}
        self._pause: _Pause | None = None
        self._is_saving = self._had_finished = False
        run.on_step.append(self._within_pause)
        run.on_tick.append(self._limit_the_hold)
        run.on_error.append(self._save_before_error)
        run.cleanup.callback(self._let_go)
        run.cleanup.callback(self._close)
        if run.pressure:
            run.pressure.save_bytes = lambda: self._cost().memory
            run.pressure.steps_between_chances = _STEPS_BETWEEN_VOTES if self._votes else 1
        if settings.resume and run.job_pid == os.getpid():
            clear_when_the_job_ends(settings)

    @property
    def saved(self) -> State | None:
        """Return the state that is still to be restored. A checkpoint of format 1 has none."""
        return self.resumption.state if self.resumption else None

    def begin(self, *owners: object) -> Resumption | None:
        """Return the checkpoint to go on from, if there is one and the user wants that.

        Args:
            owners: The model, data and callbacks, which may keep random generators.

        Raises:
            CannotResume: This fit's checkpoint is damaged.
        """
        if self.has_place:
            with self._run.feature(self.feature):
                self.generators = Generators(*owners)
                # What the data makes as it is read, it makes again as it is skipped.
                self._hook_owners = [each for each in owners if not _is_data(each)]
                self.checkpoints = Checkpoints(self._run, self._fit)
                if self._run.is_main_process:
                    self.checkpoints.look(self._is_late(0))
                self._plan_next_save(self._cost().file / _USUAL_DISK if self._saves_by_clock else 0)
        if not (self._settings.resume and self.checkpoints):
            return None
        if (resumption := self.checkpoints.read()) is None:
            tell("no checkpoint of this fit is waiting, so it starts afresh.", logging.INFO)
            return None
        path, notes = resumption.path, resumption.notes
        # The trainer's own checkpoints lack what an exact resume needs.
        if not notes.get("is_exact") and self._fit.has_later_checkpoint(path, notes):
            tell(f"{path} is not used, since the trainer's own checkpoint is later.")
            return None
        self.resumption, self._earlier_steps = resumption, notes["steps"]
        self._had_finished = bool(notes.get("is_finished"))
        return resumption

    def begin_epoch(self) -> None:
        """Keep the RNG state that an epoch's first hooks see, or restore it for a resumed epoch."""
        self._backups = None
        if saved := self.saved:
            self._epoch_rng = saved["epoch_rng"]
            self.generators.restore(self._epoch_rng)
        elif self.has_place:
            with self._run.feature(self.feature):
                self._epoch_rng = self.generators.capture()

    def note_restored(self, *caveats: str) -> None:
        """Restore the RNG state once all else is as it was, and tell the user. Acts only once."""
        run, resumption, self.resumption = self._run, self.resumption, None
        if resumption is None:
            return
        path, notes, state = resumption.path, resumption.notes, resumption.state
        if state is not None:
            self.generators.add_those_of(self._hook_owners)
            self.generators.restore(state["rng"])
            self.report_unmade(self.generators.missing(state["rng"]))
            caveats += tuple(state.get("caveats", ()))
        elif (run.world_size or 1) == 1 and "random" in notes:
            self.generators.restore(format_1.rng_state(notes["random"]))
            caveats += ("It doesn't have the order of shuffled data, which is shuffled anew.",)
        epoch, steps = notes["epoch"], notes["steps"]
        message = f"Resumed from {path}, in epoch {epoch + run.trainer.first_epoch_number}"
        message += f" after {steps:,} steps." if self._fit.counts_steps else "."
        if self._had_finished:
            message = f"This fit had finished, so its final state is restored from {path}."
        run.log.record(
            "resume",
            " ".join([message, *caveats]),
            quiet=not run.is_main_process,
            path=path,
            epoch=epoch,
            step=steps,
            finished=self._had_finished,
        )

    def report_unmade(self, paths: list[str]) -> None:
        """Tell of saved state whose objects this process lacks, by paths like "Name 0.ema"."""
        if paths:
            names = ", ".join(re.sub(r" \d+", "", path, count=1) for path in paths)
            self._run.log.record(
                "inexact_resume",
                f"The saved state of {names} is not restored, since this process has not made"
                " that yet. Make it before the fit's first step.",
            )

    def at(self, point: Point, starts_update: bool = True, has_batch: bool = True) -> bool:
        """Save the fit if there is a reason to, and return whether it must stop here.

        A signal that has been held acts now, and may raise or end the process.

        Args:
            point: Where the fit stands.
            starts_update: False in the middle of gradient accumulation.
            has_batch: False if this step will find the data used up, so that a pause follows.
        """
        run = self._run
        if run.stopped_for or run.status != "running":
            return run.stopped_for is not None
        earlier, self._pause, self._point = self._pause, None, point
        self._points += 1
        try:
            if self._awaits_signals:  # Not before: the trainer's own handler must come second.
                self._awaits_signals = False
                self._signals.install(with_interrupt=self._settings.resume)
            if point == "step" and starts_update:
                self._begin_update()
            if (point == "pause" or not has_batch) and self.checkpoints:
                weights = self._fit.weights_digest()
                self._pause = _Pause(self._snapshot(), weights, has_other_weights=not weights)
            reason = self._reason(point)
            if point == "end":
                self._finish(reason)
            elif self._votes:
                is_due = point == "pause" or self._updates % _STEPS_BETWEEN_VOTES == 1
                if starts_update and is_due and (reason := self._vote(reason)):
                    self._act(reason)
            # Averaged weights may stay in the model until the next step begins.
            elif reason and not (earlier and point == "step" and self._has_other_weights(earlier)):
                self._act(reason)
        except Exception as error:
            run.turn_off(self.feature, error)
        if self._signals.is_due:
            self._pass_signal_on()
        return run.stopped_for is not None

    def rewind(self) -> None:
        """Undo what a failed update's steps have done, so that the save lets them run again."""
        for backup in self._backups or ():
            backup.put_back()
        self._rewound = self._before_update

    def _begin_update(self) -> None:
        self._updates += 1
        self._before_update = {"steps": self._earlier_steps + self._run.step}
        if self._settings.resume:
            if self._backups is None:  # The epoch's first hooks have run.
                self._backups = self._fit.backups()
                self.generators.add_those_of(self._hook_owners)
            self._before_update["rng"] = self.generators.capture()
            for backup in self._backups:
                backup.take()

    # The reasons

    def _reason(self, point: Point) -> str | None:
        if self._signals.held:
            return _SIGNALS[self._signals.held]
        if self._stopwatch:
            needed = self._stopwatch.lap("step" if point == "step" else "pause")
            if self._is_late(needed * (_STEPS_BETWEEN_VOTES if self._votes else 1)):
                return "time_limit"
        if reason := self._memory_reason():
            return reason
        if not (self._saves_by_clock and self._run.step):
            return None
        is_due = point == "pause" if self.saves_whole_epochs else self._is_due("save_every")
        return "save_every" if is_due else None

    def _vote(self, own: str | None) -> str | None:
        """Return the most pressing reason that any rank has."""
        if not self._fit.any_rank(own is not None):
            return None
        return next(reason for reason in _REASONS if self._fit.any_rank(reason == own))

    def _memory_reason(self) -> str | None:
        if not isinstance(pressure := self._run.pressure, Pressure):
            return None
        reason = "host_memory" if pressure.is_running_out() else "large_step"
        return reason if pressure.level >= Level.AT_RISK and self._is_due(reason) else None

    def _is_due(self, reason: str) -> bool:
        return self._run.clock.time() >= self._next_save[reason]

    def _is_late(self, seconds: float) -> bool:
        """Return whether there is no time for `seconds` more of work and then a save."""
        deadline, clock = self._deadline, self._run.clock
        return bool(
            deadline and deadline.is_within(seconds + self._cost().file / _SLOWEST_DISK, clock)
        )

    def _has_other_weights(self, pause: _Pause) -> bool:
        return pause.weights != self._fit.weights_digest()

    def _within_pause(self) -> None:
        """Save during a validation if a signal has come, or memory or time is running out."""
        run, pause = self._run, self._pause
        if pause is None or pause.has_other_weights or self._votes:
            return
        reason = _SIGNALS.get(self._signals.held)
        if not reason and not pause.is_saved:
            reason = self._memory_reason() or ("time_limit" if self._is_late(0) else None)
        if reason:
            pause.has_other_weights = self._has_other_weights(pause)
        if reason and not pause.has_other_weights:
            pause.is_saved = reason != "large_step"  # A graver reason must still be told.
            self._act(reason, may_stop=False)
            if self._signals.is_due:
                run.interruption = self._pass_signal_on

    def _finish(self, reason: str | None) -> None:
        """Save a finished fit's final state, in case the job is interrupted after it."""
        if self._had_finished or not self.checkpoints:
            return
        if reason and reason in _SIGNALS.values() and not self._votes:
            self._act(reason)
        elif self._settings.resume:
            path, outcome = self._save("finished", self._snapshot)
            if path is None:
                self._run.turn_off("skipping this fit if the job is run again", outcome.rstrip("."))

    def _save_before_error(self, error: BaseException) -> None:
        """Save a fit that has run out of a resource, if its weights are whole."""
        run = self._run
        is_explained = isinstance(error, Exception) and explain(error).resource
        # A signal to the whole job also ends the loader's workers, and that raises.
        if not (is_explained or self._signals.held) or self.signal_passed or not self.checkpoints:
            return
        if self._point in (None, "end") or run.has_torn_weights or not run.is_main_process:
            return
        state: State | None
        if pause := self._pause:
            if not pause.weights:
                return None
            if self._has_other_weights(pause):
                return add_reason(error, "Nothing is saved: these may not be the trained weights.")
            state = pause.state
        elif state := self._fit.snapshot_after(error):
            state = {**self._completed(state), **self._rewound}
        if state and state["steps"] > self._earlier_steps:
            self._votes = False  # The other ranks are elsewhere.
            add_reason(error, self._tell("error", *self._save("error", lambda: state)))
        return None

    # What is done about them

    def _act(self, reason: str, may_stop: bool = True) -> None:
        """Save the fit, and mark it as stopped if the reason calls for that."""
        run = self._run
        if reason in _SIGNALS.values():
            self._signals.release(signal.SIGINT if reason == "interrupt" else signal.SIGTERM)
        elif may_stop and reason == "time_limit" and self._deadline:
            run.stopped_for, self._deadline.has_stopped_work = reason, True
        elif may_stop and reason == "host_memory" and self._settings.rescue_path:
            run.stopped_for = reason
        elif reason == "large_step" or (reason == "host_memory" and not self._settings.rescue_path):
            self._next_save[reason] = run.clock.time() + _SAVE_AGAIN_SECONDS
        if self._votes or run.is_main_process:
            self._tell(reason, *self._save(reason, self._snapshot))

    def _snapshot(self) -> State:
        if self._pause:
            return self._pause.state
        assert self._point
        return self._completed(self._fit.snapshot(self._point))

    def _completed(self, state: State) -> State:
        """Return an adapter's snapshot with what all fits have."""
        self.generators.add_those_of(self._hook_owners)
        steps, rng = self._earlier_steps + self._run.step, self.generators.capture()
        return {**state, "steps": steps, "rng": rng, "epoch_rng": self._epoch_rng}

    def _cost(self) -> SaveCost:
        return self.checkpoints.cost() if self.checkpoints else SaveCost(0, 0)

    def _plan_next_save(self, save_seconds: float) -> None:
        usual = max(_SAVE_EVERY_SECONDS, save_seconds / _SHARE_FOR_SAVES)
        self._next_save["save_every"] = self._run.clock.time() + (
            self._settings.save_every or usual
        )

    def _save(self, reason: str, snapshot: Callable[[], State]) -> tuple[str | None, str]:
        """Write a checkpoint. Return its path or None, and a sentence on how it went."""
        checkpoints, clock = self.checkpoints, self._run.clock
        if checkpoints is None:
            return None, "Nothing is saved" + ": give log_dir a place" * (not self.has_place) + "."
        if self._points == 1 and self._point != "end" and reason != "error":
            return checkpoints.path, "It has not trained in this process, so nothing new is saved."
        if self.saves_whole_epochs and self._point == "step":
            return checkpoints.path, (
                "It will go back to this epoch's start, since its data is shuffled without a seed."
            )
        self._is_saving, began = True, clock.time()
        try:
            if obstacle := checkpoints.obstacle(reason in ("save_every", "finished"), self._votes):
                return None, f"No checkpoint was written, since {obstacle}."
            path = checkpoints.write(snapshot(), self._votes)
            return path, f"Saved a checkpoint to {path}."
        except Exception as error:
            return None, f"No checkpoint was written ({in_brief(error)})."
        finally:
            self._is_saving = False
            self._plan_next_save(clock.time() - began)

    def _tell(self, reason: str, path: str | None, outcome: str) -> str:
        """Record the rescue event, and return `outcome` with how to resume added."""
        run, room = self._run, self._run.pressure.room if self._run.pressure else None
        stops, step = run.stopped_for == reason, f"step {self._earlier_steps + run.step:,}"
        step = step if self._fit.counts_steps else f"epoch {run.epoch}"
        limit, left = duration(self._settings.time_limit or 0), format_size(room or 0)
        opening = {
            "sigterm": f"SIGTERM came in {step}.",
            "interrupt": f"Interrupted in {step}.",
            "time_limit": f"The time limit of {limit} is near, after {step}.",
            "host_memory": f"Host memory is running out after {step}: {left} is left.",
            "large_step": f"After {step}, {left} of host memory may not hold another large step.",
            "save_every": f"After {step}:",
            "error": f"The fit has failed in {step}.",
        }[reason]
        if stops:
            opening += " The fit stops unfinished."
        elif reason == "host_memory":
            opening += " Training goes on."
        if path:
            how = "again" if self._settings.resume else "with MemGuard(resume=True)"
            outcome += f" To go on from it, run the script {how}."
        is_precaution = reason in ("save_every", "large_step")
        is_routine = is_precaution and (bool(path) or not run.is_first("unsaved"))
        if not (is_routine and self.saves_whole_epochs) or run.is_first("saved an epoch"):
            run.log.record(
                "rescue",
                f"{opening} {outcome}",
                quiet=is_routine or reason == "error",  # The error itself says it.
                path=path,
                step=run.step,
                host_available=room,
                reason="host_memory" if reason == "large_step" else reason,
                stops=stops,
            )
        return outcome

    def _pass_signal_on(self) -> None:
        run, number = self._run, self._signals.held or signal.SIGTERM
        self.signal_passed = _SIGNALS[number]
        if self._signals.will_end_the_process:
            self._signals.held = None
            run.close(status="interrupted")
        try:
            self._signals.pass_on(number)
        except BaseException as error:
            run.close(error)
            raise

    def _limit_the_hold(self) -> None:
        """Stop holding SIGTERM back if the fit hangs. Runs on the watcher thread."""
        if held := self._signals.seconds_stuck(self._run.all_steps, self._is_saving):
            self._tell("sigterm", None, f"The step hasn't ended in {duration(held)}: no save.")
            self._signals.give_up()

    def _close(self) -> None:
        run = self._run
        self._signals.uninstall()
        if late := self._signals.held:  # It came too late to act at a point.
            run.interruption = lambda: signal.raise_signal(late)
        elif self.signal_passed and (run.status == "interrupted" or self._point != "end"):
            run.stopped_for = self.signal_passed
        if run.stopped_for and run.status in ("finished", "interrupted"):
            run.status = "stopped"
        self._pause = self.resumption = None
        if self.checkpoints and run.is_main_process:
            is_done = run.status == "finished" or type(run.error).__name__ == "TrialPruned"
            self.checkpoints.close(is_done and not run.interruption)

    def _let_go(self) -> None:
        """Break the reference cycle with the fit, which would keep the model and workers alive."""
        self.checkpoints = self._backups = None
        self._hook_owners = []
        del self._fit


def _is_data(owner: object) -> bool:
    return hasattr(type(owner), "__iter__") or hasattr(type(owner), "__getitem__")
