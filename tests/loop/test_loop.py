"""`MemGuard.loop`, beyond the contract."""

import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.children import on_stacks
from tests.support.clock import Clock, guard_with
from tests.support.limits import MIB, host_headroom, limited
from tests.support.outcomes import (
    Outcome,
    assert_pieces_add_up,
    assert_refuses,
    assert_same,
    kinds,
    new_guard,
    run_both,
)

HEADROOM = 56 * MIB


def job(helper=None, fails_in="backward", shrinks=False):
    """With accumulation, and a step that returns its logits too."""
    import contextlib

    import torch

    from tests.support.torch_jobs import Classifier, Unguarded, batches, weights_of

    def run(guards):
        torch.manual_seed(0)
        model, outcome = Classifier(fails_in, 2 * MIB, ballast=False), Outcome()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", enabled=helper == "scaler")
        given, backward = {"scaler": scaler}, lambda loss: scaler.scale(loss).backward()
        if helper == "accelerator":
            from accelerate import Accelerator

            accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
            model = accelerator.prepare(model)
            given, backward = {"accelerator": accelerator}, accelerator.backward
        loop = guards[0].loop(model, **given) if guards else Unguarded(backward)
        with loop, contextlib.ExitStack() as limits:
            for at, batch in enumerate(batches(128)):
                if shrinks and guards and at == 1:
                    limits.enter_context(limited("loop", headroom=HEADROOM))
                with torch.autocast("cpu", enabled=helper == "autocast"):
                    loss, logits = loop.backward(lambda b: tuple(model(**b).values()), batch)
                assert not guards or not (loss.requires_grad or logits.requires_grad)
                outcome.predictions += [loss.item(), logits.detach().float().numpy()]
                if at % 2:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
        outcome.weights = weights_of(model)
        return outcome

    return run


@pytest.mark.parametrize("helper", ["scaler", "accelerator", "autocast"])
@on_stacks("loop")
def test_a_scaler_an_accelerator_and_autocast_are_honoured(stack, helper):
    tolerance = 2e-2 if helper == "autocast" else 1e-5
    expected, found, guard = run_both(job(helper), stack, headroom=HEADROOM)
    assert "approximate" not in kinds(guard)
    assert_same(expected, found, tolerance)
    assert_same(expected, job(helper)([new_guard()]), tolerance=0)


@pytest.mark.parametrize("split_step", ["first", "last"])
@on_stacks("loop")
def test_an_unforeseen_failure_keeps_the_gradients_of_earlier_batches(stack, split_step):
    tighten_heap()
    guard = new_guard(split_step=split_step)
    assert_same(job("scaler")([]), job("scaler", shrinks=True)([guard]))
    assert "split" in kinds(guard)


@on_stacks("loop")
def test_a_step_is_not_split_if_it_trains_what_the_guard_was_not_given(stack):
    import torch

    from tests.support.torch_ballast import ballast
    from tests.support.torch_jobs import Unguarded, batches, weights_of

    def train(guards, gives_all):
        torch.manual_seed(0)
        parts = torch.nn.Linear(6, 4), torch.nn.Linear(4, 1)
        with guards[0].loop(parts if gives_all else parts[0]) if guards else Unguarded() as loop:
            loop.backward(lambda b: parts[1](ballast(parts[0](b["x"]))).mean(), batches()[0])
        torch.optim.SGD((both := torch.nn.Sequential(*parts)).parameters(), 1).step()
        return Outcome(weights_of(both))

    assert_refuses(
        lambda guards: train(guards, False),
        stack,
        "guard.loop([model, criterion])",
        split_step="last",
    )
    assert_pieces_add_up(lambda guards: train(guards, True), stack)


@on_stacks("loop", timeout=60)
def test_one_of_two_processes_recovers_alone(stack):
    import contextlib

    import torch

    from tests.support.ranks import on_ranks
    from tests.support.torch_jobs import Classifier, Unguarded, batches, weights_of

    def rank(number):
        def train(guard):
            torch.manual_seed(0)
            model = torch.nn.parallel.DistributedDataParallel(
                Classifier("backward", 2 * MIB, ballast=False)
            )
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            with guard.loop(model) if guard else Unguarded() as loop:
                for batch in batches(192)[number::2]:
                    loop.backward(lambda b: model(**b), batch)
                    optimizer.step()
                    optimizer.zero_grad()
            return Outcome(weights_of(model))

        tighten_heap()
        expected, guard = train(None), new_guard()
        with host_headroom(HEADROOM) if number else contextlib.nullcontext():
            assert_same(expected, train(guard))
        return "split" in kinds(guard)

    assert on_ranks(rank) == [False, True]


@on_stacks("loop")
def test_the_journal_has_the_run_and_a_kept_graph_is_named_as_a_leak(stack):
    import psutil
    import torch

    model = torch.nn.Linear(4, 1)
    model.kept = []
    limit = psutil.Process().memory_info().rss + 900 * MIB
    guard = guard_with(clock := Clock(), host_limit=limit)
    with guard.loop(model) as loop:
        for _ in range(200):
            loop.backward(lambda x: model(x).mean(), torch.ones(2, 4))
            model.kept.append(torch.ones(1 << 19))
            clock.pass_time(0.02)
            if any(event.kind == "leak" for event in guard.events):
                break
    assert "kept" in next(event.message for event in guard.events if event.kind == "leak")
    assert [run.status for run in guard.report().runs] == ["finished"]
    assert "torch loop" in str(guard.report())


@on_stacks("loop")
def test_mistakes_are_named(stack):
    import torch

    guard, model, x = new_guard(), torch.nn.Linear(4, 2), torch.ones(3, 4)
    with pytest.raises(TypeError, match="Received: SGD"):
        guard.loop(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match="or a list of them"):
        guard.loop(model.parameters())
    with pytest.raises(RuntimeError, match="within `with"):
        guard.loop(model).backward(model, x)
    with guard.loop(model) as loop:
        with pytest.raises(TypeError, match=r"tensor of shape \(3, 2\)"):
            loop.backward(model, x)
        with pytest.raises(TypeError, match="function of the batch"):
            loop.backward(model(x).sum(), x)
        assert model.weight.grad is None
        assert loop.backward(lambda b: model(b).sum(), x) == model(x).sum()


@pytest.mark.parametrize(
    "use",
    [
        lambda guard: guard.before_fit(),
        lambda guard: guard(object()),
        lambda guard: guard.set_model(object()),
        lambda guard: guard.on_train_begin(),
    ],
)
def test_an_unknown_trainer_is_told_of_the_known_ones(use):
    with pytest.raises(
        (AttributeError, TypeError), match=r"Keras.*Lightning.*transformers.*\.loop"
    ):
        use(MemGuard())


@on_stacks("loop")
def test_a_loop_that_has_ended_keeps_no_folds_model(stack):
    import weakref

    import torch

    guard, models = new_guard(), []
    for fold in guard.folds(range(2)):
        assert [model() for model in models] == [None] * fold
        models.append(weakref.ref(model := torch.nn.Linear(4, 1)))
        with guard.loop(model) as loop:
            loop.backward(model, torch.ones(1, 4))
        del model
    with pytest.raises(RuntimeError, match="has been used"), loop:
        pass
