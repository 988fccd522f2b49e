"""Keras on JAX over eight devices, as on a TPU v5e-8, gets the whole ladder."""

import re

import pytest

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.keras.plans import looping, recomputing, run_with
from tests.support.children import on_stacks
from tests.support.limits import MIB, limited
from tests.support.outcomes import assert_same, kinds, new_guard

ROOM = 450 * MIB
MOVES_ROWS = re.compile("all-gather|all-to-all|collective-permute")


def recovers(job, replicas, room=ROOM, **settings):
    """No unguarded control: the devices would wait for each other until XLA aborts."""
    from tests.keras.meshes import layout_of

    tighten_heap()  # Or what the unlimited run has freed would be room for the other.
    expected, guard = job([]), new_guard(**settings)
    with limited("jax", headroom=room):
        found = job([guard])
    assert_same(expected, found)
    assert layout_of(found.subject) == layout_of(expected.subject)
    assert all(place.is_fully_replicated for place in layout_of(found.subject)) == (replicas == 8)
    assert found.logs["memguard/recovered_steps"][0] >= found.steps
    assert ("approximate" in kinds(guard)) == ("split_step" in settings)
    for split in (event.details for event in guard.events if event.kind == "split"):
        assert (split["replicas"], split["piece_rows"] % replicas) == (replicas, 0)
    return expected, guard


def scopes(guard):
    return {e.details["phase"]: e.details["scope"] for e in guard.events if e.kind == "split"}


def variation(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("replicas", "case", "fused"),
    [
        (8, "stock", 2),
        variation(8, "batch_norm_and_dropout", 2),
        variation(2, "own_step", 1),
        variation(8, "large_dropout", 1),
        variation(8, "own_step", 2),
        variation(4, "batch_norm_and_dropout", 1),
        variation(4, "whole_batch_loss", 2),
        variation(2, "large_dropout", 2),
        variation(1, "whole_batch_loss", 1),
        variation(1, "batch_norm_and_dropout", 2),
    ],
)
@on_stacks("jax", timeout=600)
def test_training_recovers_with_each_row_on_its_replica(stack, replicas, case, fused):
    from tests.keras.meshes import job_on, watch_stages

    stages = watch_stages()
    _, guard = recovers(job_on(replicas, case, fused, ends_short=case != "stock"), replicas)
    assert scopes(guard) == {"training": "network"}
    assert stages
    if replicas == 8:  # Sharded kernels make even the whole step move activations.
        assert not any(MOVES_ROWS.search(stage.as_text()) for stage in stages)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("replicas", "fused"), [(8, 1), (4, 2)])
@on_stacks("jax", timeout=600)
def test_all_phases_recover_and_a_healthy_run_is_untouched(stack, replicas, fused):
    from tests.keras.meshes import job_on

    job = job_on(replicas, "stock", fused, evaluates=True)
    expected, guard = recovers(job, replicas)
    assert scopes(guard) == dict.fromkeys(
        ["training", "validation", "test", "prediction"], "network"
    )
    assert_same(expected, job([healthy := new_guard()]), tolerance=0)
    assert not healthy.events


@pytest.mark.exhaustive
@pytest.mark.parametrize("replicas", [8, 4])
@on_stacks("jax", timeout=600)
def test_batch_norm_in_every_block_is_recomputed(stack, replicas):
    from tests.keras.meshes import job_on

    _, guard = recovers(job_on(replicas, "deep"), replicas, 640 * MIB)  # Its compiler needs more.
    assert "recompute" in kinds(guard)


@pytest.mark.exhaustive
@pytest.mark.parametrize("replicas", [8, 2])
@on_stacks("jax", timeout=600)
def test_the_last_resort_splits_the_step(stack, replicas):
    from tests.keras.meshes import job_on, watch_stages

    stages = watch_stages()
    _, guard = recovers(job_on(replicas, "stock", 2), replicas, split_step="first")
    assert scopes(guard) == {"training": "step"}
    assert not stages


@pytest.mark.parametrize("remedy", [variation("loops"), "recomputing"])
@on_stacks("jax")
def test_no_mask_or_gradient_is_made_whole_on_each_device(stack, remedy):
    """No input of the stages that make them says how they are to be divided."""
    import keras
    from keras import layers

    from tests.keras import backbones, meshes
    from tests.keras.devices import under
    from tests.support.keras_jobs import job

    def build():
        blocks = (x for _ in range(3) for x in (layers.Dropout(0.2), layers.Dense(8, "tanh")))
        embedding, pooling = layers.Embedding(22, 8), layers.GlobalAveragePooling1D()
        return keras.Sequential([keras.Input((24,)), embedding, *blocks, pooling, layers.Dense(3)])

    tokens, stages = backbones.tokens(20, 24)[0] % 22, meshes.watch_stages()
    run = under(meshes.mesh_of(4), job(build, lambda: (tokens, tokens[:, 0] % 3), {"epochs": 1}))
    choose = looping(parts=2) if remedy == "loops" else recomputing
    assert_same(run([]), run_with(run, choose)[0])
    assert meshes.shares_of(stages, (22, 8)) == {2}
    if remedy == "recomputing":  # A chunk's activations never leave its stage.
        assert meshes.shares_of(stages, (20, 24, 8)) == {4}
