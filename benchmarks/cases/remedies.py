"""The torch engine on public architectures, in a plain loop with `guard.protect`."""

import functools
import os
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from benchmarks.harness import devices
from benchmarks.harness.figures import MIB, Figure, mebibytes
from benchmarks.harness.turns import ArmFailed, alternate, in_rounds
from benchmarks.training import architectures
from benchmarks.training.architectures import ARCHITECTURES
from memguard_callbacks import MemGuard, explain
from memguard_callbacks.recovery.risk import Risk
from memguard_callbacks.torch_engine.operators import OperatorMode
from tests.support.limits import limited
from tests.support.outcomes import kinds

_ACTIVATIONS = 800 * MIB
_MEASURED_ROWS = 16
# oneDNN keeps 1,024 kernels, each in a mapping that RLIMIT_DATA counts though it is hardly touched.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")


class _EmptyMode(OperatorMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Steps:
    """One arm, whose turns are its steps.

    Attributes:
        way: "plain", "by hand", "guard", "watched" for a guard that takes every step as at risk, or
            "empty mode" for a dispatch mode that only passes each operator on.
        room: The bytes that it may take beside its weights, gradients and batch. None for any.
        measures: Return its peak, for which each block of memory is mapped apart.
    """

    model: str
    size: int
    way: str = "plain"
    room: int | None = None
    steps: int = 1
    measures: bool = False

    def __call__(self, turns):
        device = "cuda" if turns.setting.device == "gpu" else "cpu"
        architecture = architectures.named(self.model)
        if self.room or self.measures:
            devices.map_blocks_above(64 << 10)  # As the guard does after a failure.
        torch.manual_seed(0)
        model, guard = architecture.build().to(device).train(), MemGuard(log_dir=None)
        small, batch = (_on(device, architecture.batch(size)) for size in (2, self.size))
        if self.way == "by hand":
            architecture.by_hand(model)
        elif self.way in ("guard", "watched"):
            guard.protect(model)
        if self.way == "watched":
            Risk.threatens = lambda *_: True
        model(**small)["loss"].backward()  # For the gradients, and what is loaded on first use.
        peak = devices.Peak(turns.setting)
        with limited("loop", turns.setting.device, self.room) if self.room else nullcontext():
            for _ in range(self.steps):
                model.zero_grad(set_to_none=False)
                torch.manual_seed(1)
                turns.end()
                with _EmptyMode() if self.way == "empty mode" else nullcontext():
                    model(**batch)["loss"].backward()
            turns.end()
        rise = peak.rise()
        sketch = torch.cat(
            [p.grad.flatten()[:256] for p in model.parameters() if p.grad is not None]
        )
        slowdowns = (event.details.get("slowdown") for event in guard.events)
        return {
            "peak": rise,
            "gradient": sketch.cpu().numpy(),
            "remedies": sorted({*kinds(guard)}),
            "announced": next(filter(None, slowdowns), None),
        }


def _on(device, batch):
    return {name: tensor.to(device) for name, tensor in batch.items()}


def _alone(setting, arm):
    return alternate(setting, {"arm": arm})["arm"]


def _peak(setting, arm):
    return _alone(setting, replace(arm, measures=True, steps=1)).result["peak"]


def _fits(setting, arm):
    try:
        return _alone(setting, arm)
    except ArmFailed as failure:
        if explain(str(failure)).resource not in ("host_memory", "device_memory"):
            raise
    return None


def _steady(record):
    """The first turn is the set-up, the second is the step that fails, and the last is the end."""
    return record.seconds[2:-1]


def _ratio(rounds, ours, theirs):
    pairs = (zip(_steady(r[ours]), _steady(r[theirs]), strict=True) for r in rounds)
    return Figure([statistics.median(a / b for a, b in pair) for pair in pairs], "{:.2f}")


def _step_time(rounds, name):
    return f"{statistics.median(s for r in rounds for s in _steady(r[name])):.2f} s"


def _difference(rounds, ours, theirs):
    found, expected = (rounds[0][name].result["gradient"] for name in (ours, theirs))
    return f"{abs(found - expected).max() / abs(expected).max():.0e}"


def _models(setting):
    return setting.only or list(ARCHITECTURES)[: setting.size(None, 1)]


def _sized(setting, model):
    """Return an arm whose activations take about the same on each model, and their bytes."""
    wanted = setting.size(_ACTIVATIONS, _ACTIVATIONS // 3) * (10 if setting.device == "gpu" else 1)
    rows = round(wanted / _peak(setting, Steps(model, _MEASURED_ROWS)) * _MEASURED_ROWS)
    arm = Steps(model, rows, steps=setting.size(3, 2))
    return arm, _peak(setting, arm)


def in_less_memory(setting):
    rows = []
    for model in _models(setting):
        plain, need = _sized(setting, model)
        hand_need = _peak(setting, by_hand := replace(plain, way="by hand"))
        arms = {
            "plain": plain,
            "by hand": replace(by_hand, room=max(need // 2, 2 * hand_need)),
            **{n: replace(plain, way="guard", room=need // n) for n in (2, 4, 8)},
        }
        rounds = in_rounds(setting, arms, 1)
        rows.append(
            {
                "Model": model,
                "Rows": plain.size,
                "Activations": f"{need / MIB:.0f} MiB",
                "Step": _step_time(rounds, "plain"),
                "By hand: memory": f"{hand_need / need:.2f}",
                "By hand: time": _ratio(rounds, "by hand", "plain"),
                **{f"In 1/{n}": _ratio(rounds, n, "plain") for n in (2, 4, 8)},
                "Announced": ", ".join(str(rounds[0][n].result["announced"]) for n in (2, 4, 8)),
                "1/2 ÷ by hand": _ratio(rounds, 2, "by hand"),
                "Gradients differ by": _difference(rounds, 8, "plain"),
            }
        )
    return rows


def watched_steps(setting):
    rows = []
    for model in _models(setting):
        plain = Steps(model, 4 if setting.device == "cpu" else 64, steps=setting.size(16, 2))
        watched, empty = (replace(plain, way=way) for way in ("watched", "empty mode"))
        rounds = in_rounds(setting, {"plain": plain, "watched": watched, "empty": empty}, 1)
        rows.append(
            {
                "Model": model,
                "Step": _step_time(rounds, "plain"),
                "Time": _ratio(rounds, "watched", "plain"),
                "An empty mode": _ratio(rounds, "empty", "plain"),
                "Peak": f"{_peak(setting, watched) / _peak(setting, plain):.2f}",
                "Gradients differ by": _difference(rounds, "watched", "plain"),
            }
        )
    return rows


def one_long_row(setting):
    tokens = setting.size(256, 128) * (8 if setting.device == "gpu" else 1)
    plain = Steps("one row", tokens, steps=setting.size(3, 2))
    room = int(1.02 * _peak(setting, plain))
    if not _fits(setting, replace(plain, room=room, steps=1)):
        raise ArmFailed("The short row doesn't fit in the room that was measured for it.")
    rows = []
    for times in setting.size((4, 16), (4,)):
        long = replace(plain, size=times * tokens)
        arms = {
            "guard": replace(long, way="guard", room=room),
            "by hand": replace(long, way="by hand", room=4 * room),
        }
        rounds = in_rounds(setting, arms, 1)
        rows.append(
            {
                "Room": mebibytes([room]),
                "Tokens that fit unguarded": tokens,
                "Tokens": long.size,
                "Step by hand": _step_time(rounds, "by hand"),
                "Time": _ratio(rounds, "guard", "by hand"),
                "Gradients differ by": _difference(rounds, "guard", "by hand"),
            }
        )
    return rows


@dataclass(frozen=True)
class _Hopeless:
    """Times a step that fits, and then one whose last operator no remedy serves."""

    steps: Steps

    def __call__(self, turns):
        architecture, device = architectures.named(self.steps.model), turns.setting.device
        devices.map_blocks_above(64 << 10)
        place = "cuda" if device == "gpu" else "cpu"
        model, batch = (
            architecture.build().to(place),
            _on(place, architecture.batch(self.steps.size)),
        )
        times = []

        def timed(step):
            began = time.perf_counter()
            try:
                step()
            finally:
                devices.wait_for_steps(turns.setting)
                times.append(time.perf_counter() - began)

        def step(side):
            loss = model(**batch)["loss"]
            torch.linalg.qr(loss.expand(side, side))[1].sum().backward()

        for _ in range(2):
            timed(functools.partial(step, 1))
        MemGuard(log_dir=None).protect(model)
        with limited("loop", device, self.steps.room):
            try:
                timed(functools.partial(step, int(self.steps.room**0.5)))
            except RuntimeError:
                return times[2] / times[1]
        raise ArmFailed("It fits.")


def giving_up(setting):
    rows = []
    for model in _models(setting):
        plain, need = _sized(setting, model)
        times = {
            n: _alone(setting, _Hopeless(replace(plain, room=need // n))).result for n in (2, 8)
        }
        rows.append({"Model": model, **{f"In 1/{n}": f"{t:.1f} steps" for n, t in times.items()}})
    return rows
