"""What the guard costs a run that never fails."""

import random
from dataclasses import replace

from benchmarks.harness.figures import MIB, Figure, milliseconds, paired_ratio
from benchmarks.harness.turns import in_rounds
from benchmarks.training import Job
from benchmarks.training.paced import PacedFit, Refits, steady
from benchmarks.training.peaks import UPDATES, PeakFit

TEN_MILLISECONDS = Job(width=256, hidden=768, rows=384)
TINY = Job(width=32, hidden=64)
# A turn should take some tens of milliseconds.
_TINY_STEPS_A_TURN = {"tensorflow": 32, "jax": 64, "torch": 8, "lightning": 50}
_TINY_WARM_UP_TURNS = 20
# Processes that do the same work differ by a percent or two for as long as they live.
_ROUNDS = 7


def ordinary_steps(setting):
    first, turns = setting.size((100, 60), (10, 10))
    rounds, step = _compare(setting, TEN_MILLISECONDS, first, 2, turns)
    job = TEN_MILLISECONDS.but(steps=UPDATES)
    peaks = in_rounds(setting, {"plain": PeakFit(job, False), "guard": PeakFit(job, True)}, 2)
    peak = Figure([r["guard"].result.size / r["plain"].result.size for r in peaks], "{:.2f}")
    host = Figure([_more_host(r) / MIB for r in rounds], "{:+.1f}", " MiB")
    return [
        {
            "Step": milliseconds(step),
            "Time": _ratio(rounds, "guard"),
            "A/A": _ratio(rounds, "again"),
            "Peak memory": peak,
            "Host memory": host,
        }
    ]


def heap_effects(setting):
    """glibc gives back the top of its heap after a step, and how much depends on the layout."""
    first, turns = setting.size((100, 60), (10, 10))
    plain = _paced(TEN_MILLISECONDS, first, 2, turns)
    arms = {"plain": plain, "guard": replace(plain, callback="guard")}
    arms.update({f"{name}, kept": replace(arm, keeps_heap=True) for name, arm in arms.items()})
    rounds = in_rounds(setting, arms, _ROUNDS)

    def row(heap, suffix):
        ours, theirs = (f"{name}{suffix}" for name in ("guard", "plain"))
        faults = [
            Figure([r[arm].result.page_faults / (2 * turns) for r in rounds], "{:.0f}")
            for arm in (theirs, ours)
        ]
        counts = dict(zip(("Page faults a step", "With the guard"), faults, strict=True))
        return {"Heap": heap, "Time": _ratio(rounds, ours, theirs), **counts}

    return [row("default", ""), row("kept", ", kept")]


def tiny_steps(setting):
    every = _TINY_STEPS_A_TURN[setting.stack]
    rows = [_tiny_row(setting, TINY, every)]
    if setting.stack != "lightning":
        rows.append(_tiny_row(setting, TINY.but(steps_per_execution=16), max(every // 8, 1)))
    return rows


def varying_lengths(setting):
    """Every step counts but the first, so those at risk do too."""
    turns = setting.size(150, 5)
    lengths = random.Random(0).choices(range(8, 72, 4), k=2 * turns + 2)
    job = TEN_MILLISECONDS.but(rows=16, group_rows=16, lengths=tuple(lengths))
    fit = PacedFit(job, None, 1, 2, turns)
    arms = {"plain": fit, "guard": replace(fit, callback="guard"), "again": fit}
    rounds = in_rounds(setting, arms, 3)
    totals = {arm: [sum(steady(r[arm])) for r in rounds] for arm in arms}

    def ratio(arm):
        return Figure([a / b for a, b in zip(totals[arm], totals["plain"], strict=True)])

    step = milliseconds([total / (2 * turns) for total in totals["plain"]])
    return [{"Step": step, "Time": ratio("guard"), "A/A": ratio("again")}]


def under_host_limit(setting):
    fit = _paced(TEN_MILLISECONDS, 20, 2, setting.size(100, 5))
    guards = {size: replace(fit, callback="guard", host_limit=size) for size in ("12GiB", "2GiB")}
    rounds = in_rounds(setting, {"plain": fit, **guards}, 3)
    return [{"host_limit": size, "Time": _ratio(rounds, size)} for size in guards]


def short_fits(setting):
    """What a guard costs once for each run, whatever its length."""
    fits = setting.size(15, 2)
    arms = {name: Refits(TINY.but(steps=1), name == "guard", fits) for name in ("plain", "guard")}
    rounds = in_rounds(setting, arms, 1)
    pairs = [
        pair for r in rounds for pair in zip(*(r[arm].seconds[2:-1] for arm in arms), strict=True)
    ]
    added = Figure([1000 * (guard - plain) for plain, guard in pairs], "{:+.1f}", " ms")
    return [{"Unguarded": milliseconds([plain for plain, _ in pairs]), "Added": added}]


def _tiny_row(setting, job, every):
    has_monitor = setting.stack == "lightning"
    turns = setting.size(20 if has_monitor else 30, 5)
    first = setting.size(_TINY_WARM_UP_TURNS, 1) * every
    rounds, call = _compare(setting, job, first, every, turns, has_monitor)
    row = {
        "Steps a call": job.steps_per_execution,
        "Call": milliseconds(call),
        "Time": _ratio(rounds, "guard"),
        "A/A": _ratio(rounds, "again"),
    }
    if has_monitor:
        row["Against DeviceStatsMonitor"] = _ratio(rounds, "guard", "monitor")
    return row


def _paced(job, first, every, turns):
    calls = first + every * turns + 1
    return PacedFit(job.but(steps=calls * job.steps_per_execution), None, first, every, turns)


def _compare(setting, job, first, every, turns, with_monitor=False):
    fit = _paced(job, first, every, turns)
    arms = {"plain": fit, "guard": replace(fit, callback="guard"), "again": fit}
    if with_monitor:
        arms["monitor"] = replace(fit, callback="monitor")
    rounds = in_rounds(setting, arms, _ROUNDS)
    return rounds, [sum(steady(r["plain"])) / turns / every for r in rounds]


def _ratio(rounds, arm, baseline="plain"):
    return Figure([paired_ratio(steady(r[arm]), steady(r[baseline])) for r in rounds])


def _more_host(records):
    return records["guard"].result.host[-1] - records["plain"].result.host[-1]
