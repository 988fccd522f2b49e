"""Decides when steady growth deserves a warning, and gives it.

A cache that is filling looks exactly like a leak until it is full. So the warning waits until
the growth threatens the run, or has outlasted any likely cache.
"""

import math
from typing import NamedTuple

from memguard_callbacks.causes.holders import Holder, Survey, growing_workers, name_holders
from memguard_callbacks.events import log_errors
from memguard_callbacks.journal.history import Record
from memguard_callbacks.journal.trends import Growth, steady_growth
from memguard_callbacks.probes.sampling import HOST, Gauge, gauges_in
from memguard_callbacks.report.wording import GATHERED_OUTPUTS, duration, growth_phrase, leak_remedy
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import MIB
from memguard_callbacks.trainer_view import FitLength
from memguard_callbacks.watch.pressure import Level, Relief

# A healthy forward pass also grows steadily, and may take most of the room.
_LONG_STEP_SECONDS = 20
_SHARE_TO_CONFIRM = 0.25


class _Suspicion(NamedTuple):
    """Growth that deserves a warning, which waits for a second survey to say what grows."""

    survey: Survey | None
    sample: Record
    growth: Growth | None


class LeakWatch:
    """Gives a run's one warning for each resource that leaks."""

    def __init__(self, run: Run, relief: Relief) -> None:
        self._run, self._relief = run, relief
        self._first_epoch: int | None = None
        self._warned: set[Gauge] = set()
        self._suspicions: dict[Gauge, _Suspicion] = {}
        self._unnamed: Growth | None = None
        """Growth that has made host memory run out, and whose holder is still being looked for."""

    def check(self, samples: list[Record]) -> None:
        """Judge each resource's trend, after a new sample."""
        now = samples[-1]
        if self._first_epoch is None and now["step"]:
            self._first_epoch = now["epoch"]  # A resumed run doesn't begin at 0.
        for gauge in gauges_in(now):
            # The driver's figure moves with other processes and with the allocators' caches.
            if gauge.kind == "gpu" or gauge in self._warned:
                continue
            growth, suspicion = steady_growth(samples, gauge), self._suspicions.get(gauge)
            if suspicion and suspicion.growth:
                if _has_gone_on(suspicion.sample, now, gauge, is_steady=growth is not None):
                    self._warn(suspicion.growth, samples)  # Its rate has no relief in it.
            elif growth and not growth.per_step and is_in_usual_step(samples):
                continue
            elif growth and deserves_warning(growth, now, *self._lengths(samples)):
                self._suspect(growth, samples)

    def hurry(self, samples: list[Record], level: Level) -> bool:
        """Warn of a leak before the growth has proved steady, because host memory is short.

        Returns:
            Whether the warning waits for more growth, which will show what holds it.
        """
        now = samples[-1]
        if HOST in self._warned:
            return False
        if self._unnamed:
            since = Growth(HOST, self._suspicions[HOST].sample, now, 1.0)
            if since.amount >= HOST.least_growth(now) * _SHARE_TO_CONFIRM:
                self._warn(since, samples)
        elif level is Level.RUNNING_OUT:
            growth = steady_growth(samples, HOST) or self._growth_so_far(samples)
            if growth.amount >= HOST.least_growth(now):
                self._warn(growth, samples, needs_holder=True)
                if HOST not in self._warned:
                    self._unnamed = growth
                    self._suspicions[HOST] = _Suspicion(self._survey(), now, None)
        elif HOST not in self._suspicions:
            self._suspicions[HOST] = _Suspicion(self._survey(), now, None)
        return self._unnamed is not None and HOST not in self._warned

    def finish(self, samples: list[Record]) -> None:
        """Give the warnings that are still waiting, as the run ends."""
        for gauge, (_, then, growth) in list(self._suspicions.items()):
            if gauge == HOST and self._unnamed:
                self._warn(self._unnamed, samples)
            elif growth and samples[-1][f"{gauge.name}_used"] > then[f"{gauge.name}_used"]:
                self._warn(growth, samples)

    def _growth_so_far(self, samples: list[Record]) -> Growth:
        """Return host memory's growth in the run, or in this validation if that is most of it."""
        between, now = [s for s in samples if s["step"] and not s.get("in_step")], samples[-1]
        growth = Growth(HOST, between[0], now, 1.0)
        if self._run.trainer.is_training() or self._run.task != "fit":
            return growth
        before = next((s for s in reversed(between) if s["step"] < now["step"]), between[0])
        in_validation = Growth(HOST, {**before, "step": now["step"]}, now, 0.0)
        return in_validation if in_validation.amount > growth.amount / 2 else growth

    def _suspect(self, growth: Growth, samples: list[Record]) -> None:
        """Try relief, and then take the first survey. Warn at once where those can't help."""
        gauge, key, now = growth.gauge, f"{growth.gauge.name}_used", samples[-1]
        if gauge.kind == "files" or growth.in_workers or not growth.per_step:
            return self._warn(growth, samples)
        if now.get("in_step"):  # This is the watcher thread.
            return
        if gauge.kind != "shm" and self._run.status == "running" and not self._relief.is_resting:
            freed = self._relief.relieve(on_device=gauge.kind == "device")
            now = {**now, key: now[key] - freed}
            if freed and now[key] - growth.first[key] < gauge.least_growth(now):
                return
        earlier = self._suspicions.get(gauge) or _Suspicion(self._survey(), now, None)
        self._suspicions[gauge] = earlier._replace(growth=growth)

    def _survey(self) -> Survey | None:
        with log_errors("looking for what grows"):
            return self._run.causes.accounts.survey()
        return None

    def _holders(self, growth: Growth, samples: list[Record]) -> list[Holder]:
        gauge, key = growth.gauge, f"{growth.gauge.name}_used"
        suspicion = self._suspicions.get(gauge)
        if gauge.kind == "files" or (survey := self._survey()) is None:
            return []
        if growth.in_workers:
            return growing_workers(survey)
        device = int(gauge.index) if gauge.kind == "device" else None
        if suspicion and suspicion.survey:
            since = max(samples[-1][key] - suspicion.sample[key], MIB // 16)
            if found := name_holders(suspicion.survey, survey, since, device):
                return found
        return self._run.causes.accounts.grown(survey, device)

    def _lengths(self, samples: list[Record]) -> tuple[int, float, float]:
        """Return the epochs done, and the steps in an epoch and in the run; infinite if unknown."""
        run, now = self._run, samples[-1]
        epochs_done = now["epoch"] - (self._first_epoch or 0) if now["step"] else 0
        is_a_fit = run.task == "fit"
        epoch_steps, epochs, steps = (
            run.trainer.planned_length(run.step) if is_a_fit else FitLength()
        )
        if math.isinf(epoch_steps) and epochs_done > 0:
            begun = next(s["step"] for s in samples if s["epoch"] == now["epoch"])
            epoch_steps = max(begun / epochs_done, 1)
        planned = epoch_steps * max(epochs - (self._first_epoch or 0), 1)
        return epochs_done, epoch_steps, min(steps, planned)

    def _warn(self, growth: Growth, samples: list[Record], needs_holder: bool = False) -> None:
        """Give a resource's one warning, unless it `needs_holder` and none is found."""
        gauge, per_step, now = growth.gauge, growth.per_step, samples[-1]
        self._warned.add(gauge)  # Before the search, or the watcher thread might warn too.
        holders: list[Holder] = []
        with log_errors("naming what grows"):
            holders = self._holders(growth, samples)
        if needs_holder and not holders:
            self._warned.discard(gauge)
            return
        self._suspicions.pop(gauge, None)
        _, epoch_steps, steps = self._lengths(samples)
        per_epoch = per_step * epoch_steps if per_step and math.isfinite(epoch_steps) else None
        limit, room = growth.limit_and_room(now)
        seconds_left = None if room is None else room / growth.per_second
        steps_left = None if room is None or not per_step else int(room / per_step)

        message = f"{gauge.label}: {growth_phrase(growth)}"
        message += f" ({gauge.show(per_epoch)} an epoch)." if per_epoch else "."
        if limit and seconds_left is not None:
            message += f" At this rate the limit of {gauge.show(limit)} is reached in about"
            message += f" {duration(seconds_left)}"
            if steps_left is not None:
                message += f", at step {now['step'] + steps_left:,}"
                message += ", after this run's end" if now["step"] + steps_left > steps else ""
            message += "."
        source = "workers" if growth.in_workers else "main"
        sentences = [f"{holder.sentence} {holder.remedy}".strip() for holder in holders]
        remedy = leak_remedy(growth, self._run.task)
        if not holders or growth.in_workers or remedy is GATHERED_OUTPUTS:
            sentences.append(remedy)
        self._run.log.record(
            "leak",
            " ".join([message, *sentences]),
            holders=[{"name": h.name, "entries": h.entries, "bytes": h.size} for h in holders],
            advice=" ".join(sentences),
            resource=gauge.resource,
            source=source if gauge.kind == "host" else None,
            step=now["step"],
            growth_per_step=per_step,
            growth_per_epoch=per_epoch,
            growth_per_second=growth.per_second,
            limit=limit,
            steps_left=steps_left,
            seconds_left=seconds_left,
        )


def _has_gone_on(then: Record, now: Record, gauge: Gauge, is_steady: bool) -> bool:
    """Return whether a resource has grown enough since `then` for a second survey to show where."""
    if now.get("in_step") or now["step"] == then["step"]:
        return False
    rise = now[f"{gauge.name}_used"] - then[f"{gauge.name}_used"]
    has_lasted = is_steady and rise > 0 and now["step"] >= 1.1 * then["step"]
    return has_lasted or rise >= gauge.least_growth(now) * _SHARE_TO_CONFIRM


def is_in_usual_step(samples: list[Record]) -> bool:
    """Return whether the last sample is in a step of usual length, where activations pile up."""
    now = samples[-1]
    began = next(sample["time"] for sample in samples if sample["step"] == now["step"])
    usual = (began - samples[0]["time"]) / (now["step"] - 1) if now["step"] > 1 else math.inf
    return bool(now.get("in_step")) and now["time"] - began < 3 * usual


def deserves_warning(
    growth: Growth, now: Record, epochs_done: int, epoch_steps: float, steps: float
) -> bool:
    """Return whether steady growth threatens the run, or has outlasted any likely cache."""
    _, known_room = growth.limit_and_room(now)
    room = math.inf if known_room is None else known_room
    taken = growth.amount / (growth.amount + room)  # of the room there was when it began
    if not growth.per_step:
        return taken >= 0.5 and growth.amount / growth.per_second >= _LONG_STEP_SECONDS
    if taken >= 0.25 and math.isinf(epoch_steps):
        return True
    full_at = now["step"] + room / growth.per_step
    sizes = growth.amount / growth.gauge.least_growth(now)
    is_large = taken >= 0.1 or sizes >= 16
    is_long = growth.share_of_run > 0.5
    if is_long and now["step"] >= 0.75 * steps:
        return True
    if is_long and growth.in_workers and sizes >= 4:  # Copy-on-write; it starts anew each epoch.
        return True
    # Caches fill during the first epoch, so until the second is over only that much is foreseen.
    if epochs_done < 2:
        horizon = min(steps, epoch_steps * (1 if now["step"] < 1.25 * epoch_steps else 3))
        return is_large and full_at <= horizon < math.inf
    if math.isinf(steps):
        return is_large or (is_long and epochs_done >= 10)
    return full_at <= steps and (is_long or is_large)
