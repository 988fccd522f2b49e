"""The guard's time in a healthy step, by taking it out of one running fit and putting it back.

Within one process there is far less noise than between two, so this shows parts of a percent.
"""

import itertools
import random
import statistics
import threading
import time
from dataclasses import dataclass

from benchmarks.cases.healthy import TEN_MILLISECONDS, TINY
from benchmarks.harness import devices
from benchmarks.harness.figures import median_with_interval, milliseconds
from benchmarks.harness.turns import alternate
from benchmarks.training import Job, new_training
from memguard_callbacks import MemGuard, patching

_SETTLING_STEPS, _TIMED_STEPS = 1, 3
_BLOCK = _SETTLING_STEPS + _TIMED_STEPS
_WARM_UP_BLOCKS = 4
# What each arm's column shows.
_COLUMNS = {"guard": "Time", "again": "A/A", "empty": "Empty callback"}
_ARMS = ("plain", *_COLUMNS)


class _Switch:
    """Takes away the guard's patches, and its other seams, which are (owner, attribute)."""

    def __init__(self, training):
        self._owner, self._empty = training.callbacks_owner(), training.empty_callback()
        self._callbacks, self._is_guarded = self._owner.callbacks, True
        seams = training.guards_seams()
        self._seams = [(vars(owner), name, vars(owner)[name]) for owner, name in seams]

    def set(self, arm):
        is_guarded = arm == "guard"
        others = [c for c in self._callbacks if is_guarded or not isinstance(c, MemGuard)]
        self._owner.callbacks = others + [self._empty] * (arm == "empty")
        for patch in patching._patches.values():
            if is_guarded != self._is_guarded:
                patch._put(patch._wrapper if is_guarded else patch._before)
        self._is_guarded = is_guarded
        for attributes, name, guarded in self._seams:
            if is_guarded:
                attributes[name] = guarded
            else:
                attributes.pop(name, None)


@dataclass(frozen=True)
class _Switched:
    """A round is one block of steps for each arm, in a random order."""

    job: Job
    rounds: int

    def __call__(self, turns):
        training, draw = new_training(turns.setting, self.job), random.Random(0)
        order = [arm for _ in range(self.rounds) for arm in draw.sample(_ARMS, len(_ARMS))]
        counter = itertools.count(-_BLOCK * _WARM_UP_BLOCKS)
        switch, marks, threads = None, [], []

        def before_step():
            nonlocal switch
            block, step = divmod(next(counter), _BLOCK)
            if block >= 0 and step in (0, _SETTLING_STEPS):
                devices.wait_for_steps(turns.setting)
                marks.append(turns.monotonic())
            if step == 0 and block in (0, len(order)):
                threads.append(_seconds_in_guards_threads())
            if step == 0 and block >= 0:
                switch = switch or _Switch(training)
                switch.set(order[block] if block < len(order) else "guard")

        training.fit([MemGuard()], before_step)
        times = {arm: [] for arm in _ARMS}
        for arm, began, ended in zip(order, marks[1::2], marks[2::2], strict=False):
            times[arm].append((ended - began) / _TIMED_STEPS)
        return times, (threads[1] - threads[0]) / (marks[-1] - marks[0])


def added_to_a_step(setting):
    rows = []
    for name, job, usual in (("Tiny", TINY, 800), ("Ordinary", TEN_MILLISECONDS, 400)):
        rounds = setting.size(usual, 8)
        steps = _BLOCK * (_WARM_UP_BLOCKS + len(_ARMS) * rounds) + 1
        arm = _Switched(job.but(steps=steps), rounds)
        times, in_threads = alternate(setting, {"guard": arm})["guard"].result
        ratios = {
            column: [a / b for a, b in zip(times[arm], times["plain"], strict=True)]
            for arm, column in _COLUMNS.items()
        }
        step = statistics.median(times["plain"])
        row = {
            "Model": name,
            "Step": milliseconds([step]),
            **{column: median_with_interval(values) for column, values in ratios.items()},
            "Added": f"{(statistics.median(ratios['Time']) - 1) * step * 1e6:+.0f} µs",
            "Threads": f"{in_threads:.2%}",
        }
        rows.append(row)
    return rows


def _seconds_in_guards_threads():
    """They run in every arm, so no ratio shows them."""
    own = (thread for thread in threading.enumerate() if thread.name.startswith("memguard"))
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in own)
