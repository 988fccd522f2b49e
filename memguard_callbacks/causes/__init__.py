"""Why a run's memory ran out, from what only the guard knows: what was running, and what held it.

`explain` sees an error's words alone, so it must guess that a step's activations didn't fit.
"""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from memguard_callbacks import nests
from memguard_callbacks.causes import advice
from memguard_callbacks.causes.accounts import Account, Accounts, Device, Failure
from memguard_callbacks.causes.activities import Cause, Scene
from memguard_callbacks.causes.advice import LeftBehind, Step
from memguard_callbacks.causes.breakdown import (
    ACTIVATIONS,
    OPTIMIZER,
    OUTPUTS,
    VARIABLES,
    Breakdown,
)
from memguard_callbacks.causes.stack import Call, callers, calls_of
from memguard_callbacks.diagnosis import Explanation, explain
from memguard_callbacks.diagnosis.explanation import ADVICE, SPILL_TRAINERS_SAVES
from memguard_callbacks.events import log_errors
from memguard_callbacks.probes.heap import trim_heap
from memguard_callbacks.probes.objects import locals_of
from memguard_callbacks.probes.sampling import Sampler
from memguard_callbacks.reasons import MARK, add_reason
from memguard_callbacks.trainer_view import Task, TrainerView

__all__ = ["Cause", "Causes", "Scene"]

_MEMORIES = ("device_memory", "host_memory")
# The error's own words show these, so they hold whatever was running.
_PROVEN = ("fragmentation", "other_process", "data_set", "gpu_library", "pinned", "mappings")
_VERDICT = "_memguard_verdict"


@dataclass
class Verdict:
    """What the guard says of an error.

    Attributes:
        remedies: Best first.
        causes: The names of those that the guard has seen for itself.
        figures: The breakdown's lines, or else a sentence on the machine.
    """

    resource: str | None
    summary: str
    remedies: list[str]
    causes: list[str] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        remedies = (f"{number}. {remedy}" for number, remedy in enumerate(self.remedies, 1))
        return "\n  ".join([self.summary, *self.figures, *remedies])

    def to_record(self) -> dict[str, Any]:
        seen = {"summary": self.summary, "remedies": self.remedies, "causes": self.causes}
        return {"resource": self.resource, **(seen if self.resource else {})}


class Causes:
    """Works out why one run's memory ran out, from what adapters and engines tell it.

    Attributes:
        scene: The adapter's knowledge of its framework.
        oom_resource: The retry's verdict on which memory an error is about, where it knows better.
        left_behind: For a fit, what earlier fits of this process have left in memory.
        relative_size: The latest batch's size beside the largest that has fitted; 0 if unknown.
        on_breakdown: Given each breakdown that is to replace the run's last.
        due_step: When `follow` is to be called next, counted over all steps.
    """

    def __init__(
        self, trainer: TrainerView, task: Task, sampler: Sampler, spill_dir: str | None
    ) -> None:
        self.scene = Scene()
        self.oom_resource: Callable[[BaseException], str | None] = lambda error: None
        self.left_behind: LeftBehind | None = None
        self.relative_size = 0.0
        self.on_breakdown: Callable[[Breakdown], None] = lambda breakdown: None
        self.due_step = 0
        self.accounts = Accounts(trainer, sampler)
        self.accounts.outputs = lambda: self.scene.outputs()
        self._trainer, self._task, self._spill_dir = trainer, task, spill_dir
        self._remeasure: Callable[[], Account | None] | None = None

    def follow(self, all_steps: int, counted_steps: int) -> None:
        """Note memory use between two steps, at ever longer intervals."""
        self.due_step = all_steps + 1
        if self.accounts.has_settled:
            self.due_step = 2 * all_steps  # Also after a fault.
            self.accounts.note_use()
            if self.accounts.is_growing:  # A failure must then find a recent reading.
                self.due_step = all_steps + 1 + all_steps // 8
        elif counted_steps or not all_steps:
            # A first step loads libraries and fills caches, so growth counts from its end.
            self.accounts.has_settled = counted_steps > 0
            self.accounts.note_start(with_model=self._task == "fit")
            if self.accounts.has_settled and self._task == "fit":
                self._measure_training_step()

    def account_for_recovery(
        self, phase: str, error: BaseException, was_seen_whole: bool = True
    ) -> Account | None:
        """Break down the memory of a step that has fitted only with remedies.

        Args:
            was_seen_whole: False if the unsplit step's activations were never measured.
        """
        found = self._classify(error)
        failure = None if was_seen_whole else Failure(ACTIVATIONS, found.requested_bytes or 0)
        arguments = f"a whole {phase} step", self._device_of(error, found), phase == "training"
        self._remeasure = functools.partial(self.accounts.measure, *arguments, failure)
        return self._publish(self._remeasure())

    def blame_growth(self, account: Account) -> Cause | None:
        """Return growth since the first step as a cause, if it has taken much of the room."""
        if account.growth > 2 * (outputs := account.breakdown.size_of(OUTPUTS)):
            return advice.cause_of_growth(account.growth, account.grown)
        if account.growth:
            return advice.cause_of_outputs(outputs, self.scene.output_remedies)
        return None

    def is_outside_step(self, error: BaseException) -> bool:
        """Return whether an error was raised in a hook, a metric, a loader, a save or a load."""
        return self._activity(calls_of(error)) is not None

    def has_other_causes(self, error: BaseException) -> bool:
        """Return whether this error can also come from a fault that is not an OOM."""
        with log_errors("classifying an error"):
            return self._classify(error).cause == "gpu_library"
        return False

    def tell(
        self, error: BaseException, could_split: bool = False, in_update: bool = False
    ) -> Verdict:
        """Diagnose an error, once, and append the verdict to it if a resource ran out.

        Args:
            error: The exception that ends a step or the run.
            could_split: It comes from a step that `split_step` might have recovered.
            in_update: It was raised in the optimizer's update.
        """
        # A refusal, or a run within this one which the error has escaped from, knew best.
        if record := vars(error).get(_VERDICT):
            return Verdict(**record)
        found = self._classify(error)
        if found.resource is None:
            found = self._hidden_by_a_save(error) or found
        figures = [f"Now: {found.figures}"] if found.figures else []
        verdict = Verdict(found.resource, found.summary, list(found.remedies), [], figures)
        if found.resource in _MEMORIES and found.cause != "killed":
            with log_errors("finding the cause of an error"):
                trains = self._task == "fit" and self._trainer.is_training()
                step = Step(trains, _rows_in(error), self.relative_size, could_split, in_update)
                verdict = self._judge(error, found, step) or verdict
        elif self._spill_dir or not self._is_trainers_save(error):
            verdict.remedies = [r.replace(f" {SPILL_TRAINERS_SAVES}", "") for r in verdict.remedies]
        if found.resource and isinstance(error, Exception):
            add_reason(error, str(verdict))
            vars(error)[_VERDICT] = dict(vars(verdict))  # It may be unpickled without this package.
        return verdict

    def close(self) -> None:
        """Drop the references to the user's model."""
        self.scene, self.oom_resource, self.due_step = Scene(), lambda error: None, sys.maxsize
        del self.accounts, self._trainer, self.on_breakdown, self._remeasure

    def _measure_training_step(self) -> None:
        """Give the report the first step's breakdown, now that the optimizer has made its state."""
        if self._remeasure:
            self._publish(self._remeasure())
        else:
            device = self.accounts.fullest_device()
            self._publish(self.accounts.measure("a training step", device, True, with_survey=False))

    def _judge(self, error: BaseException, found: Explanation, failed: Step) -> Verdict | None:
        """Blame what was running and what holds the memory. Return None if neither is known."""
        calls, device = calls_of(error), self._device_of(error, found)
        activity = self._activity(calls, found.resource == "device_memory")
        step, account = None if activity else failed, None
        if device is not None or found.resource == "host_memory":
            trim_heap()  # What the failed step has freed would still count as resident.
            kind = step and (OPTIMIZER if step.is_update else ACTIVATIONS)
            is_released = not (calls and calls[-1].frame.f_locals)
            failure = Failure(kind, found.requested_bytes or 0, found.idle_bytes, is_released)
            title = "the step that failed" if step else "use when it ran out"
            with log_errors("measuring a failure"):  # That takes memory, which may be gone.
                account = self.accounts.measure(title, device, bool(step and step.trains), failure)
        seen = [activity] if activity else []
        if found.cause in _PROVEN:
            known = ADVICE[found.cause]
            remedies = [r for r in known.remedies if "smaller batch" not in r]
            seen.append(Cause(found.cause, f"{known.cause} {found.evidence}".strip(), remedies))
        if account and not (activity and activity.names_the_holder):
            seen += self._blame_holders(account, found, step)
        if not seen:
            return None
        self._publish(account)
        return Verdict(
            found.resource,
            " ".join([found.headline, *filter(None, (cause.sentence for cause in seen))]),
            list(dict.fromkeys(remedy for cause in seen for remedy in cause.remedies)),
            [cause.name for cause in seen],
            list(account.breakdown.lines()) if account else [],
        )

    def _blame_holders(
        self, account: Account, found: Explanation, step: Step | None
    ) -> Sequence[Cause]:
        """Blame growth, and the largest parts unless growth has filled the memory."""
        causes, left = list(filter(None, [self.blame_growth(account)])), self.left_behind
        is_enough = left and left.size >= (found.requested_bytes or 0)
        if left and not causes and left.resource == found.resource and is_enough:
            causes.append(left.cause())
        if not account.is_filled or (step and step.is_larger):
            # What has grown is among the variables, and has had its advice.
            told = (VARIABLES, OUTPUTS) if account.growth else ()
            causes += advice.causes_in(account.breakdown, step, self.scene.output_remedies, told)
        return causes

    def _publish(self, account: Account | None) -> Account | None:
        if account:
            self.on_breakdown(account.breakdown)
        return account

    def _classify(self, error: BaseException) -> Explanation:
        """Explain an error by its words, unless the retry knows that it is about host memory."""
        found = explain(error)
        if self.oom_resource(error) != "host_memory" or found.resource == "host_memory":
            return found
        certain = found.certain and found.resource is not None
        return Explanation(
            "host_memory", found.requested_bytes, "host_allocation", certain, live=True
        )

    def _device_of(self, error: BaseException, found: Explanation) -> Device:
        if found.resource == "host_memory":
            return None
        fullest = self.accounts.fullest_device()
        named = re.search(r"\bGPU (\d+)", str(error).partition(MARK)[0])
        return int(named[1]) if named and fullest is not None else fullest

    def _activity(self, calls: list[Call], on_device: bool = False) -> Cause | None:
        with log_errors("reading what was running"):
            return self.scene.cause_in(calls, on_device) if calls else None
        return None

    def _hidden_by_a_save(self, error: BaseException) -> Explanation | None:
        """Find the OOM behind the error of a save that then also failed to close its file."""
        first = error.__context__
        if first is None or not (found := explain(first)).allocation_failed:
            return None
        activity = self._activity(calls_of(error))
        return found if activity and activity.name == "save" else None

    def _is_trainers_save(self, error: BaseException) -> bool:
        """Return whether a save that has failed would have used the guard's `spill_dir`."""
        modules = {call.module for call in calls_of(error) if call.is_ours}
        return any(re.search(r"adapters\..*(checkpoints|saves)", module) for module in modules)


def _rows_in(error: BaseException) -> int | None:
    """Count the rows of the batch that the trainer's frames hold, as far as its arrays show."""
    calls = calls_of(error)
    outer = map(Call, callers(calls[0].frame.f_back if calls else None))
    for call in (*calls, *outer):
        if call.is_ours or call.is_a_trainers:
            variables = locals_of(call.frame)
            if rows := nests.rows_in(variables.get("batch", variables.get("inputs"))):
                return rows
    return None
