"""The checks for a TPU's owner, on eight host devices whose memory really runs out."""

import pytest

from memguard_callbacks.tpu import jax_checks
from tests.support.children import on_stacks
from tests.support.limits import MIB, WIDE_HEADROOM, limited
from tests.support.outcomes import new_guard

ROOM = 500 * MIB


def results_on(count, guard=new_guard, room=ROOM, headroom=ROOM, only_data_parallel=False):
    from tests.keras.devices import make_devices

    make_devices(count)
    jax_checks._run([], count, 1, infers=False)  # JAX's threads start before the limit.
    results = {}
    with limited("jax", headroom=headroom):
        for claim, holds in jax_checks.checks(guard, room):
            results[claim] = holds
            if only_data_parallel and "evaluate" in claim:
                break
    return results


def failed(results):
    return [claim for claim, holds in results.items() if not holds]


@on_stacks("jax", timeout=400)
def test_all_hold_with_replicas_and_sharded_weights(stack):
    distributions = jax_checks._distributions
    jax_checks._distributions = lambda: list(distributions())[1:]
    results = results_on(4, room=WIDE_HEADROOM, headroom=WIDE_HEADROOM)
    assert not failed(results)
    assert len(results) == 6
    assert "ModelParallel over 2x2: its chunks divide among 2 replicas" in results
    assert any("with 4 of them sharded" in claim for claim in results), results


@pytest.mark.exhaustive
@on_stacks("jax", timeout=600)
def test_all_hold_on_eight_devices(stack):
    results = results_on(8)
    assert not failed(results)
    assert len(results) == 12
    assert "DataParallel over 8: evaluate and predict (recovered) are right" in results
    assert "ModelParallel over 4x2: its chunks divide among 4 replicas" in results
    assert any("with 4 of them sharded" in claim for claim in results), results


@on_stacks("jax")
def test_devices_without_figures_fail(stack):
    assert list(jax_checks.checks(new_guard)) == [
        ("the devices say how much memory they have", False)
    ]


@pytest.mark.exhaustive
@on_stacks("jax", timeout=400)
def test_a_batch_that_fits_proves_nothing(stack):
    ran_out, divides = failed(results_on(2, room=MIB, only_data_parallel=True))
    assert "runs out" in ran_out
    assert "divide" in divides


@pytest.mark.exhaustive
@on_stacks("jax", timeout=400)
def test_a_step_that_is_not_recovered_fails(stack):
    results = results_on(1, lambda: new_guard(retry_oom=False))
    assert results == {"DataParallel over 1: a batch that is too large is recovered": False}


@pytest.mark.exhaustive
@on_stacks("jax", timeout=400)
def test_chunks_of_the_wrong_rows_fail(stack):
    from memguard_callbacks.graph_engine.jax.stages import JaxChunk

    take = JaxChunk.take
    JaxChunk.take = lambda chunk, *args: take(JaxChunk(0, chunk.rows, chunk.of, 2), *args)
    training, inference = failed(results_on(2, only_data_parallel=True))
    assert "each batch counts once" in training
    assert "evaluate and predict" in inference
