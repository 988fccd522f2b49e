"""Follows the room left in host memory, frees what nothing needs, and says when it runs out."""

import enum
import heapq
import math
import sys
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import jax, loaded, torch
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.probes.heap import collect_garbage, trim_heap
from memguard_callbacks.probes.host import own_memory
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import GIB, MIB, format_size

if sys.platform == "linux":
    import resource

_LEAST_WORTH_FREEING = 16 * MIB
_REST_SECONDS = 600
_EVENTS = 10
_MANY_PROGRAMS = 16
# No faster than this can memory be filled, so until then there is no need to look again.
_FASTEST_GROWTH = 4 * GIB
_LEAST_SECONDS, _MOST_SECONDS = 0.005, 1.0
_LEAST_GROWTH = 32 * MIB
_RISE, _LEAST_RISES = 2 * MIB, 4
_LAST_ROOM = 64 * MIB
_STEPS_AHEAD = 3


class Relief:
    """Frees garbage and caches. Finalisers run, so call it between steps on the training thread.

    Attributes:
        most_freed: The most host memory that one call has freed, since this was last set to 0.
    """

    def __init__(self, run: Run) -> None:
        self.most_freed = 0
        self._run = run
        self._recorded = 0
        self._rest_until = 0.0
        self._programs: int | None = None

    def note_warmed_up(self) -> None:
        """Count the programs that JAX has compiled so far, which the run needs."""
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
        garbage, caches = (self._freed_by(way, on_device) for way in (_collect, self._drop_caches))
        run, freed = self._run, garbage + caches
        self.most_freed = max(self.most_freed, 0 if on_device else freed)
        has_helped = freed >= _LEAST_WORTH_FREEING
        if not has_helped and room is None:
            return freed
        self._rest_until = 0 if has_helped else run.clock.monotonic() + _REST_SECONDS
        self._recorded += 1
        if self._recorded <= _EVENTS:
            memory = "device" if on_device else "host"
            why = "kept growing" if room is None else f"was down to {format_size(room)}"
            size = format_size(freed)
            outcome = f"{size}. This is repeated as needed" if has_helped else f"only {size}"
            run.log.record(
                "relief",
                f"{memory.capitalize()} memory {why}. Collecting garbage, trimming the heap and"
                f" dropping caches gave back {outcome}.",
                quiet=not (has_helped and run.is_first("relief")),
                resource=f"{memory}_memory",
                freed_bytes=freed,
                cache_bytes=caches,
                host_available=room,
                step=run.step,
            )
        return freed

    def _freed_by(self, action: Callable[[], None], on_device: bool) -> int:
        before = self._in_use(on_device)
        with log_errors("freeing memory"):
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


def _collect() -> None:
    collect_garbage()
    trim_heap()


class Level(enum.IntEnum):
    FINE = 0
    NEAR = 1
    """The run is growing and close to the limit, and relief has not changed that."""
    AT_RISK = 2
    """The limit would be reached if a large step that has come only once came again."""
    RUNNING_OUT = 3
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

    Args:
        on_rise: Called when the level has risen. If it returns True, it is also called once
            memory has grown further.

    Attributes:
        due: The time from which it is worth checking again.
        level, room: As of the last check.
        save_bytes: Gives the memory that a save takes, which is to be kept free.
        steps_between_chances: How often the fit can be saved.
    """

    def __init__(self, run: Run, relief: Relief, on_rise: Callable[[], bool]) -> None:
        self.due, self.level, self.room = 0.0, Level.FINE, 0
        self.save_bytes: Callable[[], int] = lambda: 0
        self.steps_between_chances = 1
        self._run, self._relief, self._on_rise = run, relief, on_rise
        self._first = self._last = _Reading(0, 0, 0, 0, 0)
        self._highest = self._rises = self._relieved_at = 0
        self._peak = self._high_water = 0
        self._activations, self._jumps = [0, 0], [0, 0]
        """The two most that steps have taken and given back, and the two most that they kept."""
        self._takings, self._growths = _PerStep(), _PerStep()
        """Before relief and after it."""
        self._has_run_out = self._awaits_growth = False

    def note_peak(self) -> None:
        """Record the memory held now as a possible peak. Safe on any thread, in mid-step."""
        self._peak = max(self._peak, own_memory().held)

    def is_running_out(self) -> bool:
        """Return whether the limit will soon be reached, after a new check if one is due."""
        if self._run.clock.monotonic() >= self.due:
            with log_errors("watching host memory"):
                level, rises = self.level, self._rises
                if self._check() > level or (self._awaits_growth and self._rises > rises):
                    self._awaits_growth = self._on_rise()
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
        near = self._needed(self._takings, self._activations[0], room < limit / 2) + 1.5 * reserve
        has_grown = used - self._relieved_at >= _LEAST_GROWTH
        if room < near and has_grown and not self._relief.is_resting:
            now = self._relieved(now)
        if now.all_steps - self._last.all_steps > 1:  # Their garbage is no one step's need.
            peak -= self._relief.most_freed
        self._follow(now, peak)
        self.level = self._level(reserve, near)
        if self.level is Level.RUNNING_OUT and not self._has_run_out:
            self._has_run_out = True
            if now.used - self._relieved_at >= _LEAST_GROWTH:  # One last try.
                self._follow(self._relieved(now), 0)
                self.level = self._level(reserve, near)
        self._relief.most_freed = 0
        wait = (self.room - near) / _FASTEST_GROWTH
        self.due = run.clock.monotonic() + min(max(wait, _LEAST_SECONDS), _MOST_SECONDS)
        return self.level

    def _level(self, reserve: float, near: float) -> Level:
        if self.room >= near:
            return Level.FINE
        growth, highest = self._last.used - self._first.used, self._activations[0]
        # What only one step has taken or kept says nothing of the next steps.
        usual = highest - _excess(self._activations), growth - _excess(self._jumps)
        if self._will_run_out(reserve, *usual):
            return Level.RUNNING_OUT
        # Other processes take the memory, or workers that have not been measured yet.
        has_fallen = self._first.room - self.room >= _LEAST_GROWTH
        if has_fallen and self.room < min(reserve / 2, _LAST_ROOM) and self._steps_left() > 1:
            return Level.RUNNING_OUT
        if self._will_run_out(reserve, highest, growth):
            return Level.AT_RISK
        return Level.NEAR if self._is_growing(self._needed(self._growths, highest)) else Level.FINE

    def _needed(self, rate: _PerStep, activations: int, with_save: bool = True) -> float:
        """Return the room that the next few steps and then a save would take."""
        ahead = _STEPS_AHEAD * self.steps_between_chances * rate.usual()
        # Steps that the retry has cut down take whatever room there is.
        activations = 0 if self._run.recovered_steps else activations
        return activations + ahead + (self.save_bytes() if with_save else 0)

    def _is_growing(self, needed: float) -> bool:
        # A run that sits close to the limit, and takes a little more now and then, is left alone.
        least_rises = _LEAST_RISES // 2 if self.room < needed else _LEAST_RISES
        return self._last.used - self._first.used >= _LEAST_GROWTH and self._rises >= least_rises

    def _will_run_out(self, reserve: float, activations: int, growth: int) -> bool:
        """Return whether the run is short of room, and won't end before that is used up."""
        needed = self._needed(self._growths, activations)
        if not self._is_growing(needed) or self.room >= needed + reserve:
            return False
        steps = max(self._last.all_steps - self._first.all_steps, 1)
        still_taken = 1.25 * max(self._growths.usual(), growth / steps) * (self._steps_left() + 1)
        return not activations + still_taken + _LEAST_GROWTH < self.room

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
        self._jumps = heapq.nlargest(2, [*self._jumps, now.used - last.used])
        if now.used >= self._highest + _RISE:
            self._highest, self._rises = now.used, self._rises + 1
        # Over several steps, a peak that is gone may have been garbage.
        if now.all_steps - last.all_steps == 1 or abs(now.held - last.held) < _LEAST_GROWTH:
            activations = peak - max(now.held, last.held)
            self._activations = heapq.nlargest(2, [*self._activations, activations])
        self._last, self.room = now, now.room
        self._relieved_at = min(self._relieved_at, now.used)

    def _relieved(self, now: _Reading) -> _Reading:
        freed = self._relief.relieve(now.room)
        now = now._replace(used=now.used - freed, held=now.held - freed, room=now.room + freed)
        self._relieved_at, self._peak = now.used, 0
        self._highest = min(self._highest, now.used)
        self._first = self._first._replace(used=min(self._first.used, now.used))
        return now


def _excess(two_largest: list[int]) -> int:
    """Return how far the largest size stands out from the next, or 0 if that is mere noise."""
    excess = two_largest[0] - two_largest[1]
    return excess if excess >= _LEAST_GROWTH else 0


def _high_water() -> int:
    """Return the process's peak resident size, which is the last step's while memory grows."""
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
