"""Follows the room left in host memory, frees what nothing needs, and says when it runs out."""

import enum
import math
import sys
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from memguard_callbacks.events import contained
from memguard_callbacks.frameworks import jax, loaded, torch
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.probes.heap import collect_garbage, trim_heap
from memguard_callbacks.probes.host import own_memory
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import GIB, MIB, format_size

_LEAST_WORTH_FREEING = 16 * MIB
_REST_SECONDS = 600
_EVENTS = 10
_MANY_PROGRAMS = 16
if sys.platform == "linux":
    import resource

# No faster than this can memory be filled, so until then there is no need to look again.
_FASTEST_GROWTH = 4 * GIB
_LEAST_SECONDS, _MOST_SECONDS = 0.005, 1.0
_LEAST_GROWTH = 32 * MIB
_RISE, _LEAST_RISES = 2 * MIB, 4
_LAST_ROOM = 64 * MIB
_STEPS_AHEAD = 3


class Relief:
    """Frees garbage and caches.

    Call it only between steps on the training thread: finalisers run.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._recorded = 0
        self._rest_until = 0.0
        self._programs: int | None = None

    def note_warmed_up(self) -> None:
        if self._run.backend == "jax":
            self._programs = jax.compiled_programs()

    @property
    def is_resting(self) -> bool:
        """Return whether relief is paused, because a recent try near the limit freed too little."""
        return self._run.clock.monotonic() < self._rest_until

    def relieve(self, room: int | None = None, on_device: bool = False) -> int:
        """Collect garbage and drop caches, and return the bytes freed.

        Given the `room` that is left, record an event even if little was freed.
        """
        parts = {"garbage": self._freed_by(_collect, on_device)}
        parts["caches"] = self._freed_by(self._drop_caches, on_device)
        freed = sum(parts.values())
        has_helped = freed >= _LEAST_WORTH_FREEING
        if has_helped or room is not None:
            self._record(parts, has_helped, room, on_device)
            self._rest_until = 0 if has_helped else self._run.clock.monotonic() + _REST_SECONDS
        return freed

    def _freed_by(self, action: Callable[[], None], on_device: bool) -> int:
        before = self._in_use(on_device)
        with contained("freeing memory"):
            action()
        return max(before - self._in_use(on_device), 0)

    def _in_use(self, on_device: bool) -> int:
        if on_device:
            return sum(device.used for device in device_memory(self._run.backend))
        return own_memory().held

    def _drop_caches(self) -> None:
        torch.empty_host_cache()
        if pyarrow := loaded("pyarrow"):
            pyarrow.default_memory_pool().release_unused()
        # Compiling the step again takes memory too, so only where it keeps being compiled anyway.
        if self._programs is not None and jax.compiled_programs() > self._programs + _MANY_PROGRAMS:
            jax.clear_caches()
            _collect()

    def _record(
        self, parts: dict[str, int], has_helped: bool, room: int | None, on_device: bool
    ) -> None:
        self._recorded += 1
        if self._recorded > _EVENTS:
            return
        freed, memory = sum(parts.values()), "device" if on_device else "host"
        why = "kept growing" if room is None else f"was down to {format_size(room)}"
        message = (
            f"{memory.capitalize()} memory {why}. Collecting garbage, trimming the heap and"
            f" dropping caches gave back {'' if has_helped else 'only '}{format_size(freed)}."
        )
        self._run.log.record(
            "relief",
            message + (" This is repeated as needed." if has_helped else ""),
            quiet=not (has_helped and self._run.is_first("relief")),
            resource=f"{memory}_memory",
            freed_bytes=freed,
            cache_bytes=parts["caches"],
            host_available=room,
            step=self._run.step,
        )


def _collect() -> None:
    collect_garbage()
    trim_heap()


class Level(enum.IntEnum):
    FINE = 0
    NEAR = 1
    """The run is growing and close to the limit, and relief has not changed that."""
    RUNNING_OUT = 2
    """The limit will be reached, and soon."""


class _Reading(NamedTuple):
    step: int
    all_steps: int
    used: int
    held: int
    """By this process, without its workers."""
    room: int


class _PerStep:
    """How much memory the latest steps have each added."""

    def __init__(self) -> None:
        self._rates: deque[float] = deque([0, 0], maxlen=8)

    def add(self, before: _Reading, now: _Reading) -> None:
        self._rates.append(
            max(now.used - before.used, 0) / max(now.all_steps - before.all_steps, 1)
        )

    def usual(self) -> float:
        """Return the second highest recent rate, since one jump says nothing of the next step."""
        return sorted(self._rates)[-2]


class Pressure:
    """Follows how close one run is to the limit of host memory.

    Attributes:
        due: The time from which it is worth checking again.
        level, room: As of the last check.
        save_bytes: Gives the memory that a save takes, which is to be kept free.
        steps_between_chances: How often the fit can be saved.
    """

    def __init__(self, run: Run, relief: Relief, on_rise: Callable[[], None]) -> None:
        """Follow a run. `on_rise` is called when the level has risen."""
        self._on_rise = on_rise
        self.due, self.level, self.room = 0.0, Level.FINE, 0
        self.save_bytes: Callable[[], int] = lambda: 0
        self.steps_between_chances = 1
        self._run, self._relief = run, relief
        self._first = self._last = _Reading(0, 0, 0, 0, 0)
        self._highest = self._rises = self._relieved_at = 0
        self._activations = self._peak = self._high_water = 0
        self._takings, self._growths = _PerStep(), _PerStep()
        """Before relief and after it."""
        self._has_run_out = False

    def note_peak(self) -> None:
        """Record the memory held now as a possible peak. Safe on any thread, in mid-step."""
        self._peak = max(self._peak, own_memory().held)

    def is_running_out(self) -> bool:
        """Return whether the limit will soon be reached, after a new check if one is due."""
        if self._run.clock.monotonic() >= self.due:
            with contained("watching host memory"):
                before = self.level
                if self._check() > before:
                    self._on_rise()
        return self.level is Level.RUNNING_OUT

    def _check(self) -> Level:
        run = self._run
        if not run.step:  # The first step loads libraries and builds the optimizer's state.
            return self.level
        self.due = run.clock.monotonic() + _MOST_SECONDS  # Also after a fault.
        host = run.sampler.host.read(quickly=True)
        figures = host.figures()
        used, room, limit = (figures[f"host_{key}"] for key in ("used", "available", "limit"))
        now = _Reading(run.step, run.all_steps, used, host.own.held, room)
        if not self._first.step:
            self._begin(now)
        peak = self._peak_since(now, mapped_files=host.own.resident - host.own.held)
        reserve = min(max(limit / 20, 256 * MIB), limit / 5, 2 * GIB)
        # A run that is to stop must still validate and end. One that goes on can be saved later.
        reserve /= 1 if run.settings.rescue_path else 2
        self._takings.add(self._last, now)
        near = self._needed(self._takings, room < limit / 2) + 1.5 * reserve
        has_grown = used - self._relieved_at >= _LEAST_GROWTH
        if room < near and has_grown and not self._relief.is_resting:
            now = self._relieved(now)
        self._follow(now, peak)
        self.level = self._level(reserve, near)
        if self.level is Level.RUNNING_OUT and not self._has_run_out:
            self._has_run_out = True
            if now.used - self._relieved_at >= _LEAST_GROWTH:  # One last try.
                self._follow(self._relieved(now), 0)
                self.level = self._level(reserve, near)
        wait = (self.room - near) / _FASTEST_GROWTH
        self.due = run.clock.monotonic() + min(max(wait, _LEAST_SECONDS), _MOST_SECONDS)
        return self.level

    def _level(self, reserve: float, near: float) -> Level:
        if self.room >= near:
            return Level.FINE
        needed, growth = self._needed(self._growths), self._last.used - self._first.used
        # A run that sits close to the limit, and takes a little more now and then, is left alone.
        least_rises = _LEAST_RISES // 2 if self.room < needed else _LEAST_RISES
        is_growing = growth >= _LEAST_GROWTH and self._rises >= least_rises
        if is_growing and self.room < needed + reserve and not self._ends_first(growth):
            return Level.RUNNING_OUT
        # Other processes take the memory, or workers that have not been measured yet.
        has_fallen = self._first.room - self.room >= _LEAST_GROWTH
        if has_fallen and self.room < min(reserve / 2, _LAST_ROOM) and self._steps_left() > 1:
            return Level.RUNNING_OUT
        return Level.NEAR if is_growing else Level.FINE

    def _needed(self, rate: _PerStep, with_save: bool = True) -> float:
        ahead = _STEPS_AHEAD * self.steps_between_chances * rate.usual()
        # Steps that the retry has cut down take whatever room there is.
        activations = 0 if self._run.recovered_steps else self._activations
        return activations + ahead + (self.save_bytes() if with_save else 0)

    def _ends_first(self, growth: int) -> bool:
        steps = max(self._last.all_steps - self._first.all_steps, 1)
        still_taken = 1.25 * max(self._growths.usual(), growth / steps) * (self._steps_left() + 1)
        return self._activations + still_taken + _LEAST_GROWTH < self.room

    def _steps_left(self) -> float:
        """Estimate the steps left, including validation steps at the ratio seen so far."""
        run = self._run
        return (
            run.steps_left() * run.all_steps / run.step if run.trainer.is_training() else math.inf
        )

    def _begin(self, now: _Reading) -> None:
        self._first = self._last = now
        self._highest = self._relieved_at = now.used
        self._peak, self._high_water = 0, _high_water()
        self._relief.note_warmed_up()

    def _peak_since(self, now: _Reading, mapped_files: int) -> int:
        """Return the peak of held memory since the last check, as far as it is known."""
        peak, self._peak = max(self._peak, now.held), 0
        if (high_water := _high_water()) > self._high_water:
            peak, self._high_water = max(peak, high_water - mapped_files), high_water
        return peak

    def _follow(self, now: _Reading, peak: int) -> None:
        last = self._last
        self._growths.add(last, now)
        if now.used >= self._highest + _RISE:
            self._highest, self._rises = now.used, self._rises + 1
        # Over several steps, a peak that is gone may have been garbage.
        if now.all_steps - last.all_steps == 1 or abs(now.held - last.held) < _LEAST_GROWTH:
            self._activations = max(self._activations, peak - max(now.held, last.held))
        self._last, self.room = now, now.room
        self._relieved_at = min(self._relieved_at, now.used)

    def _relieved(self, now: _Reading) -> _Reading:
        freed = self._relief.relieve(now.room)
        now = now._replace(used=now.used - freed, held=now.held - freed, room=now.room + freed)
        self._relieved_at, self._peak = now.used, 0
        self._highest = min(self._highest, now.used)
        self._first = self._first._replace(used=min(self._first.used, now.used))
        return now


def _high_water() -> int:
    """Return the process's peak resident size, which is the last step's while memory grows."""
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
