"""Keras's remedies under real activations: against rematerialising by hand, and how much fits."""

import itertools
import statistics
from dataclasses import dataclass
from functools import partial

from benchmarks.harness import devices
from benchmarks.harness.figures import MIB, milliseconds, ratios, seconds
from benchmarks.harness.turns import ArmFailed, alternate, in_rounds
from benchmarks.training.paced import memory_limit, steady

_HEADROOM = 400 * MIB
_TOO_MANY_ROWS = 64
_LARGER_ROWS = {"batch": (96, 192, 320, 512), "layer": (512, 1024, 4096)}
_EVENTS = {"split", "recompute", "offload", "approximate"}
_NORMS = {"BatchNorm training": "batch", "Independent rows": "layer"}


@dataclass(frozen=True)
class _Fit:
    """Each step is a turn. Returns the kinds of the guard's events."""

    norm: str
    rows: int
    way: str
    steps: int
    headroom: int | None = _HEADROOM

    def __call__(self, turns):
        from benchmarks.training.keras_blocks import fit
        from memguard_callbacks import MemGuard

        guard = MemGuard(log_dir=None)
        devices.map_blocks_above()
        with memory_limit(turns.setting, self.headroom):
            fit(self, [guard] if self.way == "guard" else [], turns.end)
        return {event.kind for event in guard.events} & _EVENTS


def against_remat(setting):
    """Remat by hand, and accumulation over halves, have no limit: only their time is wanted."""
    steps, rows = setting.size(7, 5), []
    for title, norm in _NORMS.items():
        arms = {
            "hand": _Fit(norm, _TOO_MANY_ROWS, "hand", steps, None),
            "guard": _Fit(norm, _TOO_MANY_ROWS, "guard", steps),
            "halves": _Fit(norm, _TOO_MANY_ROWS, "halves", steps, None),
        }
        rounds = in_rounds(setting, arms, 1)
        hand, guard, halves = ([statistics.median(steady(r[arm])) for r in rounds] for arm in arms)
        rows.append(
            {
                "Model": title,
                "Remedy": ", ".join(sorted(rounds[0]["guard"].result)),
                "By hand": milliseconds(hand),
                "Time": ratios(guard, hand),
                "÷ accumulation": ratios(guard, halves),
                "Start": " against ".join(
                    seconds([r[arm].seconds[0] for r in rounds]) for arm in ("guard", "hand")
                ),
            }
        )
    return rows


def largest_batch(setting):
    """Against a batch that dies unguarded, so these are lower bounds."""
    rows = []
    for title, norm in _NORMS.items():
        if _fits(setting, _Fit(norm, _TOO_MANY_ROWS, "plain", 1)):
            raise ArmFailed(f"{_TOO_MANY_ROWS} rows fit unguarded")
        arms = (_Fit(norm, size, "guard", 1) for size in _LARGER_ROWS[norm][: setting.size(9, 2)])
        fitted = [arm.rows for arm in itertools.takewhile(partial(_fits, setting), arms)]
        largest = max(fitted, default=0)
        rows.append(
            {
                "Model": title,
                "Dies unguarded": _TOO_MANY_ROWS,
                "Exact when guarded": largest,
                "Times": f"over {largest / _TOO_MANY_ROWS:g}",
            }
        )
    return rows


def _fits(setting, arm):
    try:
        return "approximate" not in alternate(setting, {arm.way: arm})[arm.way].result
    except ArmFailed:
        return False
