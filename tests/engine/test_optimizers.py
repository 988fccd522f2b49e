"""Updates that run out of memory, and optimizers whose state doesn't fit on the card."""

import functools
import gc
import io

import pytest
import torch
from torch import nn

from tests.engine.models import Module
from tests.engine.on_a_card import assert_exact_in, in_a_loop, in_lightning, refusal_in
from tests.support.children import on_stacks
from tests.support.outcomes import message


def heavy():
    hidden = (nn.Linear(128, 128) for _ in range(12))
    return nn.Sequential(nn.Linear(6, 128), *hidden, nn.Linear(128, 3))


class Lion(torch.optim.Optimizer):
    """Not torch's own, and with a norm over all gradients, so it can't be run on some weights."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        loss = torch.enable_grad()(closure)() if closure else None
        weights = self.param_groups[0]["params"]
        norm = torch.stack([weight.grad.norm() for weight in weights]).norm()
        for weight in weights:
            state = self.state[weight]
            for name, rate in (("fast", 0.1), ("slow", 0.01)):
                state.setdefault(name, torch.zeros_like(weight)).lerp_(weight.grad / norm, rate)
            weight.sub_((state["fast"] + state["slow"]).tanh(), alpha=0.01)
        return loss


OPTIMIZERS = {
    "foreach": torch.optim.AdamW,
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "own": Lion,
}
# Gradients, two moments and for some a temporary. This leaves room for little more than the first.
SHARE = 0.38


def in_loop(optimizer):
    batches = lambda: torch.randn(4, 8, 6).double().to("sim")  # noqa: E731
    return in_a_loop(heavy, lambda model, x: model(x).square().mean(), batches, optimizer)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("trainer", ["loop", "lightning"])
@on_stacks("sim")
def test_state_that_does_not_fit_waits_on_the_host_with_the_same_result(stack, trainer, name):
    kind = type(
        "Heavy", (Module,), {"configure_optimizers": lambda m: OPTIMIZERS[name](m.parameters())}
    )
    job = in_loop(OPTIMIZERS[name]) if trainer == "loop" else in_lightning(lambda: kind(heavy()))
    guard = assert_exact_in(SHARE, job, tolerance=0)
    assert "the optimizer's update ran out of device memory" in message(guard, "offload")


@on_stacks("sim")
def test_transformers_trains_saves_and_resumes_with_its_state_on_the_host(stack):
    from tests.sim.trainers import transformers_trainer

    class Regression(nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def job(guards, on_start):
        for steps, checkpoint in ((2, None), (4, True)):
            torch.manual_seed(0)
            model, data = Regression(*heavy()), [{"x": x} for x in torch.randn(64, 6)]
            options = {"max_steps": steps, "lr_scheduler_type": "constant"}
            trainer = transformers_trainer(model, data, guards, **options)
            trainer.args.save_strategy, trainer.args.save_steps = "steps", 2
            if not checkpoint:
                on_start()
            trainer.train(checkpoint and "out/checkpoint-2")
            weights = [x.cpu() for x in model.state_dict().values()]
            del trainer, model
            gc.collect()
        return weights

    assert_exact_in(SHARE, job, tolerance=0)


@on_stacks("sim")
def test_state_dict_and_load_state_dict_work_while_the_state_is_on_the_host(stack):
    from tests.support.torch_jobs import Unguarded

    def job(guards, on_start):
        torch.manual_seed(0)
        model, x = heavy().to("sim"), torch.randn(8, 6).to("sim")
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        on_start()
        with guards[0].loop(model) if guards else Unguarded() as loop:
            for step in range(5):
                loop.backward(lambda x: model(x).square().mean(), x)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
                if step == 1:
                    torch.save(optimizer.state_dict(), file := io.BytesIO())
                if step == 3:
                    optimizer.state.clear()
                    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu"))
        return [x.cpu() for x in model.state_dict().values()]

    assert_exact_in(SHARE, job, tolerance=0)


@on_stacks("sim")
def test_an_update_that_cannot_be_made_names_the_optimizer_and_not_the_batch(stack):
    class Orthogonal(torch.optim.SGD):
        def step(self):
            torch.linalg.qr(self.param_groups[0]["params"][2].grad.repeat(16, 1))

    reason = refusal_in(0.3, in_loop(Orthogonal))
    assert "in the optimizer's update" in reason
    assert "an optimizer with less state" in reason
    assert "smaller batch" not in reason
