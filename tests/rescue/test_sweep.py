"""A job that is interrupted, anywhere and by anything, ends as the uninterrupted job does."""

import contextlib
import importlib
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import warnings
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from memguard_callbacks.nests import leaves
from tests.rescue import scripts
from tests.rescue.programs import warm_up
from tests.support.children import KERAS_STACKS, run_in_child
from tests.support.clock import Clock, guard_with
from tests.support.machine import end_script, run_program

STACKS = (*KERAS_STACKS, "lightning", "transformers")
WAYS = ("clock", "sigterm", "sigkill", "ctrl_c", "error")
# How many jobs `make test` tries of which variations. `make test-all` tries the others.
QUICK = {
    "tensorflow": {"tf_data": 1},
    "jax": {"arrays": 1},
    "torch": {"arrays": 2, "py_dataset": 1, "steps_per_epoch": 1, "stride": 1},
    "lightning": {"plain": 2, "often_validated": 1, "workers": 1, "iterable": 1, "averaged": 1},
    "transformers": {"plain": 2, "by_steps": 1, "iterable logging_strategy": 1},
}
ENDINGS = (
    "SIGTERMException",
    "SystemExit",
    "KeyboardInterrupt",
    "MemoryError",
    "_ArrayMemoryError",
)


class Interruption(NamedTuple):
    way: str
    site: str
    """"step", "step_end", "validation", "epoch_end", or "rename" for a rename in a save."""
    number: int
    """Of the times that its process reaches the site, from 0."""


# The first job of these variations begins with interruptions that need special care.
EDGES = {
    # Between two passes, workers must be seeded anew.
    ("lightning", "workers"): [Interruption("sigterm", "epoch_end", 0)],
    ("transformers", "workers"): [Interruption("sigterm", "epoch_end", 0)],
    # The epoch's last hooks run before the workers start, and change the data set.
    ("transformers", "persistent"): [Interruption("clock", "step", 4)],
    # An epoch's last call has fewer batches than the others.
    **{(stack, "stride"): [Interruption("error", "step", 2)] for stack in KERAS_STACKS},
    # A callback fails after an epoch's last step.
    **{
        (stack, variation): [Interruption("error", "step_end", 4)]
        for stack in KERAS_STACKS
        for variation in scripts.variations(stack)
        if variation in ("arrays", "py_dataset", "generator", "loader", "tf_data", "tf_augmented")
    },
    ("lightning", "plain"): [Interruption("error", "step_end", 4)],
    ("transformers", "eval_on_start"): [Interruption("error", "step_end", 4)],
    # The trainer counts no passes of a stream, and logs at a pass's end what its last step gave.
    ("transformers", "iterable logging_strategy"): [
        Interruption("clock", "epoch_end", 0),
        Interruption("sigterm", "step", 1),
        Interruption("error", "epoch_end", 0),
    ],
    # The tokens of a failed update's first batch have been counted.
    ("transformers", "accumulated"): [Interruption("error", "step", 3)],
    # The resumed process's first epoch has more columns than the file's first row had.
    ("torch", "validation_freq"): [Interruption("sigterm", "step", 7)],
    # TensorFlow's first graph would be for the epoch's last batch, which has fewer rows.
    ("tensorflow", "batch_size"): [Interruption("sigterm", "step", 5)],
    # The second fold stops before its optimizer has been built.
    ("tensorflow", "use_ema"): [Interruption("clock", "step", 1)],
    # Before and within SWA's extra epoch, and after the end of a fit that had one.
    ("lightning", "average reload_dataloaders_every_n_epochs"): [
        Interruption("ctrl_c", "step_end", 14),
        Interruption("sigterm", "step", 1),
        Interruption("sigterm", "step", 6),
    ],
}


def job(stack, variation, folds, interruption=None, is_guarded=True):
    """Run the script once. Returns what its user sees, and how often each site was reached."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    clock, reached = Clock(), Counter()

    def reach(site):
        reached[site] += 1
        clock.advance(60 * (site == "step"))
        if interruption and site == interruption.site:
            since = reached[site] - 1 - interruption.number
            if since == 0 or (since > 0 and interruption.way == "error"):
                interrupt(interruption.way, clock)

    sys.addaudithook(
        lambda event, args: event == "os.rename" and "rescue" in str(args[1]) and reach("rename")
    )
    # Only a kill needs the saves by the clock.
    often = {"save_every": 170} if interruption and interruption.way == "sigkill" else {}
    guards = [guard_with(clock, time_limit="8h", resume=True, **often)] if is_guarded else []
    seed_everything(stack)
    if variation == "loader":  # Keras seeds torch only where that is its backend.
        importlib.import_module("torch").manual_seed(0)
    seen = [
        scripts.script_of(stack)(guards, *scripts.fold_rows(fold), reach, variation)
        for fold in range(folds)
    ]
    end_script()
    events = [event for guard in guards for event in guard.events]
    faults = [event.message for event in events if event.kind in ("unguarded", "inexact_resume")]
    assert not faults, faults
    if None in seen:
        assert guards[0].stopped
        return None
    return {path: np.asarray(_plain(leaf)) for path, leaf in leaves(seen)}, reached


def _plain(leaf):
    return leaf.detach().numpy() if hasattr(leaf, "detach") else leaf


def interrupt(way, clock):
    if way == "clock":
        clock.advance(9 * 3600)
    elif way == "error":
        np.empty(1 << 60, "uint8")
    else:
        numbers = {"sigterm": signal.SIGTERM, "sigkill": signal.SIGKILL, "ctrl_c": signal.SIGINT}
        os.kill(os.getpid(), numbers[way])


def seed_everything(stack):
    if stack in KERAS_STACKS:
        return sys.modules["keras"].utils.set_random_seed(0)
    random.seed(0)
    np.random.seed(0)
    return sys.modules["torch"].manual_seed(0)


@contextlib.contextmanager
def in_a_new_folder():
    before = os.getcwd()
    with tempfile.TemporaryDirectory(dir=before) as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def finished(*arguments, **options):
    ending = run_program(lambda: job(*arguments, **options))
    assert ending.status == 0, ending.result
    return ending.result


def assert_ends_the_same(script, interruptions, expected, whole):
    with in_a_new_folder():
        for interruption in interruptions:
            ending = run_program(lambda each=interruption: job(*script, each))
            if ending.status == 0 and ending.result:  # There was less left than its number.
                found = ending.result[0]
                break
            assert ending.status <= 0 or ending.result.startswith(ENDINGS), ending.result
        else:
            found, reached = finished(*script)
            if len(interruptions) == 1 and interruption.site == "step":
                again = reached["step"] - (whole["step"] - interruption.number)
                # Next to nothing is done again.
                assert again <= 4 * (interruption.way in ("sigkill", "error")), (
                    interruption,
                    again,
                )
        differing = [
            path for path in expected if not np.array_equal(found.get(path), expected[path])
        ]
        differing += found.keys() - expected.keys()
        shown = [(path, found.get(path), expected.get(path)) for path in differing[:6]]
        assert not differing, (interruptions, len(differing), shown)
        left = [path.name for path in Path("memguard_logs").glob("rescue*")]
        assert not left, (interruptions, left)


def everywhere(whole):
    sites = {site: whole[site] for site in ("step", "step_end", "validation", "epoch_end")}
    places = [(site, number) for site, count in sites.items() for number in range(count)]
    return places + [("rename", number) for number in range(12)]


def sweep(stack, variation, seed, count):
    """Try `count` generated jobs, or with None each place once."""
    warm_up(stack)
    # Each fold is traced anew in each process, which takes most of the time.
    script = stack, variation, 1 if count == 1 and stack in ("tensorflow", "jax") else 2
    with in_a_new_folder():
        expected, whole = finished(*script, is_guarded=False)
    rng, places = random.Random(f"{stack} {variation} {seed}"), everywhere(whole)
    ways = itertools.cycle(rng.sample(WAYS, len(WAYS)))

    def at(site, number):
        return Interruption("sigkill" if site == "rename" else next(ways), site, number)

    early = [(site, number) for site, number in places if number <= whole[site] // 3]
    thrice = ([at(*place) for place in rng.sample(early, 3)] for _ in itertools.count())
    if count is None:
        jobs = [[], *([at(*place)] for place in places), *itertools.islice(thrice, 3)]
    else:
        jobs = [next(thrice) if n % 2 == 0 else [at(*rng.choice(places))] for n in range(count)]
    if count and (edges := EDGES.get((stack, variation))):
        jobs[0][: len(edges)] = edges
    for interruptions in jobs:
        assert_ends_the_same(script, interruptions or [at("step", 10**6)], expected, whole)


def cases():
    for stack in STACKS:
        with_edges = (variation for own, variation in EDGES if own == stack)
        for number, variation in enumerate(
            dict.fromkeys([*scripts.variations(stack), *with_edges])
        ):
            count = QUICK[stack].get(variation)
            yield pytest.param(
                stack, variation, count or 3, marks=[] if count else pytest.mark.exhaustive
            )
            if not number:
                yield pytest.param(stack, variation, None, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("stack", "variation", "count"), list(cases()))
def test_an_interrupted_job_ends_as_the_uninterrupted_one(stack, variation, count, tmp_path):
    if (stack, variation) == ("torch", "stride") and version("keras").startswith("3.13."):
        pytest.skip("this Keras has no steps_per_execution on torch")
    seed, more = os.environ.get("SWEEP_SEED", "0"), os.environ.get("SWEEP_JOBS")
    arguments = {"stack": stack, "variation": variation, "seed": seed}
    run_in_child(stack, sweep, {**arguments, "count": count and int(more or count)}, tmp_path, 550)
