"""What guarding a large save costs."""

import os
import time
from dataclasses import dataclass
from unittest import mock

from benchmarks.harness.figures import Figure, milliseconds, ratios
from benchmarks.harness.turns import in_rounds
from benchmarks.training.saving import WIDTH, keras_runner, lightning_runner
from memguard_callbacks import MemGuard
from memguard_callbacks.storage import staging, ways

_TARGETS = ("new", "overwritten")


@dataclass(frozen=True)
class _Saves:
    name: str
    guarded: bool
    count: int

    def __call__(self, turns):
        layers = turns.setting.size(500, 20) * 10**6 // (4 * WIDTH * WIDTH)
        run = (lightning_runner if self.name.endswith(".ckpt") else keras_runner)(layers)

        def save_in_turns(save):
            save(self.name)
            for target in _TARGETS * self.count:
                turns.end(os.sync)
                # Only now, or the other arm's save would be the one to reuse its pages.
                if target == "new":
                    os.remove(self.name)
                    os.sync()
                turns.restart_clock()
                save(self.name)
            turns.end(os.sync)

        writes = []

        def write_beside(target, write, name):
            def timed(path):
                began = time.monotonic()
                write(path)
                writes.append(time.monotonic() - began)

            return staging.write_beside(target, timed, name)

        with mock.patch.object(ways, "write_beside", write_beside):
            run(self.name, MemGuard() if self.guarded else None, save_in_turns)
        return writes


def large_saves(setting):
    # Keras's two formats are written by the same code on every backend.
    name = {"lightning": "model.ckpt", "jax": "model.weights.h5"}.get(setting.stack, "model.keras")
    count = setting.size(3, 1)
    arms = {arm: _Saves(name, arm == "guard", count) for arm in ("plain", "guard", "again")}
    rounds, rows = in_rounds(setting, arms, 3), []
    for turn, target in enumerate(_TARGETS, 1):
        # Stalls of the disk only ever add time, so each round counts with its quickest save.
        plain, guard, again = ([min(r[arm].seconds[turn:-1:2]) for r in rounds] for arm in arms)
        ratio = ratios(guard, plain)
        outside = [
            1000 * (whole - write)
            for record in (r["guard"] for r in rounds)
            for whole, write in zip(record.seconds[turn:-1:2], record.result[turn::2], strict=True)
        ]
        rows.append(
            {
                "File": f"`{name}`, {target}",
                "Unguarded": milliseconds(plain),
                "Time": ratio,
                "A/A": ratios(again, plain),
                "≤ 1.05": ratio.at_most(1.05),
                "Outside the framework's writer": Figure(outside, "{:.0f}", " ms"),
            }
        )
    return rows
