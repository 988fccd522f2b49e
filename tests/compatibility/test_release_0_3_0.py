"""Rescue checkpoints that 0.3.0 wrote, when SIGTERM came in the ninth step of `programs.train`."""

import os
import shutil
from pathlib import Path

import numpy as np

from memguard_callbacks import MemGuard
from tests.rescue.programs import train
from tests.support.children import on_stacks
from tests.support.machine import end_script, run_program

STORED = Path(__file__).with_name("release_0_3_0")


@on_stacks("jax", "lightning", "transformers")
def test_a_stored_rescue_checkpoint_resumes(stack):
    shutil.copytree(STORED / stack, "memguard_logs")
    stored = os.listdir("memguard_logs")
    # Neither a smoke run nor another model takes it.
    assert run_program(lambda: train(stack, {"resume": True}, epochs=1)).result.steps == 6
    assert run_program(lambda: train(stack, {"resume": True}, width=9)).result.steps == 18
    guard = MemGuard(resume=True)
    resumed, whole = train(stack, guard), train(stack, None)
    assert (resumed.steps, resumed.updates) == (9, 18)
    assert [event.details["step"] for event in guard.events if event.kind == "resume"] == [9]
    for found, expected in zip(resumed.weights, whole.weights, strict=True):
        np.testing.assert_allclose(
            found, expected, atol=1e-5
        )  # Another processor made the first nine.
    end_script()
    assert not set(stored) & set(os.listdir("memguard_logs"))
