"""The guard's time in a healthy step, by taking it out of one running fit and putting it back.

Within one process there is far less noise than between two, so this shows parts of a percent.
It leaves out the journal's samples and the guard's thread.
"""

import itertools
import statistics
from dataclasses import dataclass

from benchmarks.cases.healthy import TEN_MILLISECONDS, TINY
from benchmarks.harness import devices
from benchmarks.harness.figures import milliseconds
from benchmarks.harness.turns import alternate
from benchmarks.training import Job, new_training
from memguard_callbacks import MemGuard

_SETTLING_STEPS, _TIMED_STEPS = 2, 6
_BLOCK = _SETTLING_STEPS + _TIMED_STEPS
_WITHOUT = "without"


class _Switch:
    """A seam is (owner, attribute), and may add the attribute's unguarded value."""

    def __init__(self, parts):
        self.parts = {_WITHOUT: [], **parts}
        self._guarded = [vars(owner)[name] for owner, name, *_ in parts["All"]]

    def leave_only(self, part):
        for seam, guarded in zip(self.parts["All"], self._guarded, strict=True):
            owner, name, *unguarded = seam
            if seam in self.parts[part] or unguarded:
                vars(owner)[name] = guarded if seam in self.parts[part] else unguarded[0]
            else:
                vars(owner).pop(name, None)


@dataclass(frozen=True)
class _Switched:
    job: Job

    def __call__(self, turns):
        training, counter = new_training(turns.setting, self.job), itertools.count(-_BLOCK)
        switch, order, marks = None, [], []

        def before_step():
            nonlocal switch
            block, step = divmod(next(counter), _BLOCK)
            if block >= 0 and step in (0, _SETTLING_STEPS):
                devices.wait_for_steps(turns.setting)
                marks.append(turns.monotonic())
            if block >= 0 and step == 0:
                switch = switch or _Switch(training.guards_seams())
                order.append(list(switch.parts)[block % len(switch.parts)])
                switch.leave_only(order[-1])

        training.fit([MemGuard()], before_step)
        times = {part: [] for part in switch.parts}
        for part, began, ended in zip(order, marks[1::2], marks[2::2], strict=False):
            times[part].append((ended - began) / _TIMED_STEPS)
        return times


def added_to_a_step(setting):
    rows = []
    for name, job, blocks in (("Tiny", TINY, 1200), ("Ordinary", TEN_MILLISECONDS, 240)):
        arm = _Switched(job.but(steps=_BLOCK * setting.size(blocks, 16)))
        times = alternate(setting, {"guard": arm})["guard"].result
        without = times.pop(_WITHOUT)
        row = {"Model": name, "Step": milliseconds([statistics.median(without)])}
        for part, with_part in times.items():
            share = statistics.median(a / b for a, b in zip(with_part, without, strict=False)) - 1
            row[part] = f"{share * statistics.median(without) * 1e6:+.0f} µs ({share:+.1%})"
        rows.append(row)
    return rows
