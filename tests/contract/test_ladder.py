"""A remedy is one class, and one line in a ladder."""

import pytest

from memguard_callbacks.recovery.errors import Obstacle, Refusal
from memguard_callbacks.recovery.ladder import Remedy
from memguard_callbacks.recovery.risk import Risk
from tests.support.children import on_stacks
from tests.support.jobs import contract_job, headroom_for
from tests.support.limits import MIB, host_headroom, limited
from tests.support.outcomes import approximations, assert_same, full_text, new_guard, run_both


def use_ladder(stack, *first):
    """Put these remedies before those of the stack's own ladder."""
    if stack == "lightning":
        from memguard_callbacks.adapters.torch_shared.repeats import RepeatedSteps as owner
    else:
        from memguard_callbacks.adapters.keras.runner import Runner as owner
    own = owner._ladder
    owner._ladder = lambda *args: [*(kind(args[-1]) for kind in first), *own(*args)]


class Useless(Remedy):
    name = "Hoping"
    calls = 0

    def run(self, step, numel):
        Useless.calls += 1
        raise Obstacle("hope frees nothing.")


@on_stacks("torch", "lightning")
def test_an_obstacle_leads_to_the_next_remedy_which_is_remembered(stack):
    use_ladder(stack, Useless)
    job = contract_job(stack, ballast=True, epochs=1)
    expected = job([])
    with limited(stack):
        assert_same(expected, job([new_guard(split_step="first")]))
    assert Useless.calls == 1 < expected.steps


@on_stacks("torch", "lightning")
def test_a_refusal_lists_each_obstacle(stack):
    use_ladder(stack, Useless)
    with limited(stack), pytest.raises(RuntimeError, match="allocate") as caught:
        contract_job(stack, ballast=True)([new_guard(min_batch_size=32, split_step="first")])
    assert "MemGuard: it ran out even with 32 rows" in full_text(caught.value)
    assert "\n- Hoping: hope frees nothing." in full_text(caught.value)


@on_stacks("lightning")
def test_nothing_is_tried_after_a_remedy_has_done_damage(stack):
    class Clumsy(Useless):
        def run(self, step, numel):
            raise Refusal("the weights are torn.")

    use_ladder(stack, Clumsy, Useless)
    with limited(stack), pytest.raises(RuntimeError, match="MemGuard: the weights are torn"):
        contract_job(stack, ballast=True)([new_guard(split_step="first")])
    assert Useless.calls == 0


@on_stacks("lightning")
def test_only_splitting_needs_a_batch_that_can_be_cut(stack):
    import torch

    from tests.causes.test_lightning import module
    from tests.folds.training import trainer

    cache, scores = [torch.empty(200 * MIB, dtype=torch.uint8)], []

    class DropCache(Remedy):
        name = "Dropping the cache"

        def run(self, step, numel):
            cache.clear()
            return step.run()

    def test_step(self, graph):
        torch.empty(150 * MIB, dtype=torch.uint8)
        scores.append(float(graph["nodes"].sum()))

    use_ladder(stack, DropCache)
    graphs = torch.utils.data.DataLoader(
        [{"nodes": torch.ones(5), "edges": torch.ones(2, 7)}], None
    )
    with host_headroom(100 * MIB):
        trainer([new_guard(split_step="first")]).test(module(test_step=test_step), graphs)
    assert (cache, scores) == ([], [5.0])


@on_stacks("torch", "lightning", "loop", default=["torch"])
def test_a_step_that_fails_unwatched_is_started_again_once_and_comes_out_the_same(stack):
    Risk.threatens = lambda *_: False
    job = contract_job(stack, noisy=True, epochs=1)
    expected, found, guard = run_both(job, stack, headroom=headroom_for(stack), split_step="last")
    assert approximations(guard) == {"restarted"}
    assert_same(expected, found)
