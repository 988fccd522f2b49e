"""The line as a recovery starts, and the line when the step fits."""

import logging
import re

import pytest

from memguard_callbacks.recovery.announcements import fitting_rows
from memguard_callbacks.report.wording import duration
from tests.support.children import CONTRACT_STACKS, KERAS_STACKS, on_stacks, run_in_child
from tests.support.jobs import contract_job, headroom_for
from tests.support.limits import MIB, limited
from tests.support.outcomes import assert_dies_unguarded, new_guard


def warnings_logged():
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("memguard_callbacks").addHandler(handler)
    return lines


def recover(stack):
    """Return the batch size that the guard names."""
    lines, guard = warnings_logged(), new_guard()
    with limited(stack, headroom=headroom_for(stack)):
        contract_job(stack, epochs=1)([guard])
    start, fitted = (line for line in lines if "ran out of" in line)
    assert "a training step of 32 rows ran out of host memory. Trying to run it in less" in start
    assert ("compiling" in start) == (stack in ("tensorflow", "jax"))
    assert re.search(r"Such steps take about ([\d.]+ times )?as long as whole ones", fitted)
    rows = int(re.search(r"A batch of (\d+) would fit whole", fitted)[1])
    assert f"A batch of {rows} in training" in str(guard.report())
    activations = guard.report().to_dict()["runs"][0]["memory"]["parts"]["activations"]
    assert activations["bytes"] > headroom_for(stack)
    if stack in KERAS_STACKS:
        assert "(Wide)" in next(iter(activations["largest"])), activations
    return rows


def follow(stack, rows):
    # On a CPU, JAX may begin a step before it has freed the last one's memory.
    steps = 1 if stack == "jax" else 2
    with limited(stack, headroom=headroom_for(stack)):
        assert contract_job(stack, epochs=1, rows=steps * rows, batch_size=rows)([]).steps == steps
    assert_dies_unguarded(
        contract_job(stack, batch_size=4 * rows), stack, "cpu", headroom_for(stack)
    )


USUAL = ("tensorflow", "lightning")  # One for each engine.


@pytest.mark.parametrize(
    "stack",
    [pytest.param(s, marks=() if s in USUAL else pytest.mark.exhaustive) for s in CONTRACT_STACKS],
)
def test_two_lines_are_said_and_the_batch_that_they_name_fits_unguarded(stack, tmp_path):
    rows = run_in_child(stack, recover, {"stack": stack}, tmp_path)
    run_in_child(stack, follow, {"stack": stack, "rows": rows}, tmp_path)


@on_stacks("tensorflow")
def test_the_start_is_said_before_the_planning(stack):
    from memguard_callbacks.graph_engine.planner import Planner

    lines = warnings_logged()

    def plan(*_):
        raise KeyboardInterrupt

    Planner.plan = plan
    with limited(stack, headroom=headroom_for(stack)), pytest.raises(KeyboardInterrupt):
        contract_job(stack, epochs=1)([new_guard()])
    assert "Trying to run it in less" in lines[0]


@pytest.mark.parametrize("entry", ["loop", "protect"])
@on_stacks("sim")
def test_modules_go_by_what_the_user_would_type_and_by_their_class(stack, entry):
    import torch
    from torch import nn

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(nn.Linear(4, 1 << 14), nn.Tanh())

    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.crit = nn.CrossEntropyLoss()

        def forward(self, x):
            return self.crit(x, torch.zeros(len(x), dtype=torch.long, device=x.device))

    Encoder.forward = lambda self, x: self.blocks(x)
    encoder, scorer, guard = Encoder().to("sim:0"), Scorer(), new_guard()
    batch = torch.ones(128, 4).to("sim:0")
    with torch.sim.limited(12 * MIB):
        if entry == "protect":
            guard.protect(scorer)(guard.protect(encoder)(batch)).backward()
        else:
            with guard.loop([encoder, scorer]) as loop:
                loop.backward(lambda x: scorer(encoder(x)), batch)
    told = str(guard.report())
    assert "`Scorer.crit` (CrossEntropyLoss)" in told
    assert "`Encoder.blocks[1]` (Tanh)" in told


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (0.31, "0.3 s"),
        (90, "90 s"),
        (150, "2 min 30 s"),
        (3599.9, "60 min"),
        (8.5 * 3600, "8 h 30 min"),
        (12 * 3600 - 5, "12 h"),
        (36 * 3600, "1 d 12 h"),
    ],
)
def test_a_length_of_time_keeps_its_second_unit(seconds, words):
    assert duration(seconds) == words


def test_the_batch_that_fits_is_rounded_down_and_is_never_the_one_that_failed():
    shares = (-1, 0.001, 0.02, 0.39, 0.999, 1.2)
    assert [fitting_rows(100, share) for share in shares] == [0, 0, 2, 32, 96, 0]
