"""Which of a fit's first steps are sampled, on made-up curves."""

import random

import pytest

from memguard_callbacks.events import EventLog
from memguard_callbacks.trainer_view import FitLength
from memguard_callbacks.watch.monitor import Pace
from tests.journal.support import PlainLoop, leak_watch
from tests.support.clock import Clock

MIB = 1 << 20
STEPS = 1000


def follow(curve, gauge="host", unit=MIB):
    """The steps sampled by their count alone, and those at which a leak is reported."""
    pace, log, samples, warned = (
        Pace(Clock(), 10, counts_steps=True),
        EventLog(verbose=False),
        [],
        [],
    )
    watch = leak_watch(log, PlainLoop(FitLength(STEPS, 1)))
    log.listeners.append(lambda _: warned.append(samples[-1]["step"]))
    for step in range(STEPS):
        if step >= pace.step_due:
            figures = {f"{gauge}_used": (1000 + curve(step)) * unit, f"{gauge}_limit": 5000 * unit}
            samples.append({"time": step / 100, "step": step, "epoch": 0, **figures})
            watch.check(samples)
            pace.set_next(step, samples)
    return [sample["step"] for sample in samples], warned


def test_a_level_run_is_sampled_far_less_than_a_growing_one():
    noise = random.Random(0)
    level, warned = follow(lambda step: noise.uniform(0, 1))
    growing, _ = follow(lambda step: 2 * step)
    assert not warned
    assert len(level) < 40
    assert len(growing) > 90


@pytest.mark.parametrize(("gauge", "unit"), [("host", MIB), ("device0", MIB), ("files", 1)])
def test_a_leak_that_begins_after_a_calm_stretch_is_reported_before_the_limit(gauge, unit):
    _, warned = follow(lambda step: 10 * max(step - 400, 0), gauge, unit)
    assert len(warned) == 1
    assert 400 < warned[0] < 800


def test_samples_are_never_further_apart_than_the_setting():
    assert Pace(Clock(), 0.5, counts_steps=False).seconds(is_calm=True) == 0.5
