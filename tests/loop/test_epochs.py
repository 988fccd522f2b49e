"""`guard.epochs`, in place of `range`."""

import contextlib
import logging
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from tests.rescue.programs import warm_up
from tests.rescue.scripts import fold_rows, torch_loader, torch_network
from tests.support.children import on_stacks
from tests.support.clock import Clock, guard_with
from tests.support.machine import end_script, run_program


def script(guard, each_step=lambda: None, variation="plain", inside="nothing", patience=9):
    """Two folds that share a file for their best weights. Returns all that its user sees."""
    import torch
    from tqdm import tqdm

    from tests.rescue.test_sweep import seed_everything

    seed_everything("loop")
    seen, steps = [], 0
    for fold in range(2):
        model, loader = torch_network(), torch_loader(fold_rows(fold)[0], variation)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        schedule, scaler = (
            torch.optim.lr_scheduler.StepLR(optimizer, 1),
            torch.amp.GradScaler("cpu"),
        )
        best, losses = {"loss": 0.0, "waited": 0}, []
        if inside == "protect":
            guard.protect(model)
        state = model, optimizer, schedule, scaler, best, losses
        with guard.loop(model, scaler) if inside == "loop" else contextlib.nullcontext() as loop:
            for _ in tqdm(guard.epochs(4, *state) if guard else range(4), disable=True):
                for batch in loader:
                    each_step()
                    steps += 1

                    def loss_of(batch, model=model):
                        return (model(batch[0]) - batch[1]).square().mean()

                    if loop:
                        loss = loop.backward(loss_of, batch)
                    else:
                        scaler.scale(loss := loss_of(batch)).backward()
                    losses.append(loss.item())
                    if len(losses) % 3 == 0:  # Gradients are left over at an epoch's end.
                        scaler.step(optimizer)
                        scaler.update()
                        optimizer.zero_grad()
                schedule.step()
                best["waited"] += 1
                if losses[-1] > best["loss"]:
                    best["loss"] = losses[-1]
                    torch.save(model.state_dict(), "best.pt")
                if best["waited"] == patience:
                    break
        if guard and guard.stopped:
            return None, steps
        weights = [*model.state_dict().values(), *torch.load("best.pt").values()]
        seen.append(([weight.numpy() for weight in weights], best, losses))
    end_script()
    return seen, steps


def at_step(number, action):
    counter = iter(range(10**6))
    return lambda: next(counter) == number and action()


def rescue_files():
    return sorted(path.name for path in Path("memguard_logs").glob("rescue*"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"variation": "persistent"}, marks=pytest.mark.exhaustive),
        {"variation": "sampler"},
        {"patience": 3},
        {"inside": "loop"},
        {"inside": "protect"},
    ],
    ids=str,
)
@on_stacks("loop")
def test_a_loop_that_is_ended_three_times_ends_as_the_uninterrupted_one(stack, options):
    warm_up(stack)
    plain = {**options, "inside": "nothing"}
    expected, whole = run_program(lambda: script(None, **plain)).result

    def ended(step, action):
        return run_program(lambda: script(MemGuard(resume=True), at_step(step, action), **options))

    assert ended(7, lambda: os.kill(os.getpid(), signal.SIGKILL)).status == -signal.SIGKILL
    assert ended(6, lambda: 1 / 0).result.startswith("ZeroDivisionError")
    assert ended(17, lambda: os.kill(os.getpid(), signal.SIGTERM)).status == -signal.SIGTERM
    assert rescue_files() == ["rescue-2.fit", "rescue-2.pt", "rescue.fit", "rescue.pt"]
    guard = MemGuard(resume=True)
    found, steps = script(guard, **options)
    np.testing.assert_equal(found, expected)
    assert steps == whole - 5 - 5 - 15
    assert [e.details["finished"] for e in guard.events if e.kind == "resume"] == [True, False]
    assert "unguarded" not in [event.kind for event in guard.events]
    assert rescue_files() == []


@on_stacks("loop")
def test_no_epoch_is_begun_that_would_not_finish(stack):
    warm_up(stack)

    def session():
        clock = Clock()
        guard = guard_with(clock, time_limit="2h50m", resume=True)
        seen, steps = script(guard, lambda: clock.advance(600))
        assert clock.offset < 170 * 60
        return seen, steps, guard.stopped

    sessions = [run_program(session).result for _ in range(3)]
    assert [result[1:] for result in sessions] == [(15, True), (15, True), (10, False)]
    np.testing.assert_equal(sessions[-1][0], script(None)[0])


@on_stacks("loop")
def test_other_data_is_another_fit(stack):
    import torch

    warm_up(stack)

    def train(fold, fails):
        torch.manual_seed(0)
        model, loader, ran = torch_network(), torch_loader(fold_rows(fold)[0], "plain"), []
        for epoch in MemGuard(resume=True).epochs(3, model, ran):
            assert not (fails and epoch == 2)
            ran.append((os.getpid(), len(loader)))
        return sum(pid == os.getpid() for pid, _ in ran)

    assert run_program(lambda: train(0, fails=True)).status == 1
    assert [run_program(lambda f=fold: train(f, False)).result for fold in (1, 0)] == [3, 1]


@on_stacks("loop")
def test_a_healthy_loop_logs_each_epoch_and_saves_nothing(stack):
    told, guard = [], MemGuard()
    logging.getLogger("memguard_callbacks").setLevel(logging.INFO)
    logging.getLogger("memguard_callbacks").addFilter(told.append)
    np.testing.assert_equal(script(guard), script(None))
    assert [record.args[0].split(": host ")[0] for record in told][:4] == [
        f"after epoch {epoch}" for epoch in range(4)
    ]
    assert (guard.events, rescue_files()) == ([], [])
    assert [(run.status, run.last["epoch"]) for run in guard.report().runs] == [("finished", 3)] * 2


@on_stacks("loop")
def test_what_cannot_be_restored_in_place_is_refused_at_once(stack):
    guard, model = MemGuard(), torch_network()
    for arguments, words in [
        ((3, model, 0.5), "type float"),
        ((3, (model,)), "type tuple"),
        ((3, {"teacher": model}), "the Sequential itself"),
        ((model, 3), "number of epochs"),
        ((-1,), "0 or more"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            guard.epochs(*arguments)
    assert list(guard.epochs(0)) == []


@on_stacks("loop")
def test_ranks_stop_together_and_each_gets_its_own_random_numbers_back(stack):
    import torch

    from tests.support.ranks import on_ranks

    warm_up(stack)

    def train(rank, late_in=None):
        torch.manual_seed(rank)
        clock, model = Clock(), torch.nn.parallel.DistributedDataParallel(torch_network())
        guard = guard_with(clock, time_limit="8h", resume=True)
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in guard.epochs(4, model, optimizer):
            model(torch.randn(4, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            clock.advance(9 * 3600 * (rank == 1 and epoch == late_in))
        end_script()
        return guard.stopped, [weight.tolist() for weight in model.parameters()]

    expected = on_ranks(train)
    assert [stopped for stopped, _ in on_ranks(lambda rank: train(rank, 1))] == [True, True]
    assert on_ranks(train) == expected
