"""`keras.applications` in a part of their activations' memory, beside rematerialising by hand."""

import os
import statistics
from dataclasses import dataclass

import psutil

from benchmarks.harness import devices
from benchmarks.harness.figures import MIB
from benchmarks.harness.turns import alternate
from memguard_callbacks import MemGuard
from memguard_callbacks.probes.heap import trim_heap
from tests.support.limits import reset_resident_peak, resident_peak

_NAMES = ("EfficientNetB0", "ResNet50")
_ROWS, _SIZE, _STEPS = 64, 64, 4


@dataclass(frozen=True)
class _Fit:
    """Each step is a turn. Returns the most that a later step adds to the resident memory."""

    name: str
    jit: bool
    by_hand: bool = False
    room: float | None = None

    def __call__(self, turns):
        import keras
        import numpy as np

        from benchmarks.training.keras_blocks import backbone

        def end_step(*_):
            model.get_weights()  # JAX's step runs in the background.
            rises.append(resident_peak() - marks[-1])
            turns.end(mark)

        def mark():
            trim_heap()
            reset_resident_peak()
            marks.append(psutil.Process().memory_info().rss)

        devices.map_blocks_above()
        size = turns.setting.size(_SIZE, 32)
        model, rises, marks = backbone(self.name, size, self.by_hand, self.jit), [], []
        x = np.random.default_rng(0).random((_ROWS, size, size, 3), "float32")
        mark()
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=end_step)]
        if self.room:
            callbacks.append(MemGuard(log_dir=None, host_limit=marks[0] + int(self.room)))
        turns.restart_clock()
        model.fit(x, np.arange(_ROWS) % 5, _ROWS, _STEPS, 0, callbacks)
        return max(rises[1:])


def recovered_backbones(setting):
    """The limit leaves half of what an unlimited step adds. Set BACKBONE or JIT to run only one."""
    names = os.environ.get("BACKBONE", " ".join(_NAMES[: setting.size(2, 1)])).split()
    jits = map(int, os.environ.get("JIT", "1" if setting.stack == "jax" else "01"))
    rows = []
    for name, jit in ((name, bool(jit)) for jit in jits for name in names):
        plain = alternate(setting, {"plain": _Fit(name, jit)})["plain"]
        arms = {"hand": _Fit(name, jit, True), "guard": _Fit(name, jit, room=plain.result / 2)}
        hand, guard = alternate(setting, arms).values()
        first = plain.seconds[0], guard.seconds[0]
        later = [statistics.median(x.seconds[1:_STEPS]) for x in (plain, hand, guard)]
        rows.append(
            {
                "Model": name,
                "XLA": "yes" if jit else "no",
                "MiB: unlimited, by hand, guard": ", ".join(
                    f"{x.result / MIB:,.0f}" for x in (plain, hand, guard)
                ),
                "First step ÷ unlimited": f"{first[1] / first[0]:.2f} ({first[0]:.0f} s)",
                "Later ÷ unlimited": f"{later[2] / later[0]:.2f} ({later[0]:.1f} s)",
                "Later ÷ by hand": f"{later[2] / later[1]:.2f}",
            }
        )
    return rows
