"""Running a job by a chosen plan, with no limit."""

import dataclasses

import pytest

from memguard_callbacks.graph_engine.planner import Planner, Recipe
from tests.support.outcomes import new_guard


def run_with(job, choose):
    """Return the outcome, the first plan that `choose(planner)` gave, and the whole step's peak."""
    from memguard_callbacks.adapters.keras.engine import KerasStep

    def fail(step):
        raise MemoryError

    def plan(planner, *_):
        made.append((choose(planner), planner.whole_peak))
        return dataclasses.replace(made[-1][0], peak=0)

    made = []
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(KerasStep, "run", fail)
        patches.setattr(Planner, "plan", plan)
        outcome = job([new_guard()])
    return outcome, *made[0]


def looping(parts=4):
    return lambda planner: planner.follow(Recipe(0, False), [parts], 0)


def recomputing(planner):
    return planner.follow(Recipe(None, True), [1], 0)
