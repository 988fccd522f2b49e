"""Watching a step changes no bit, leaves no trace, and is only for steps at risk."""

import functools
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

from tests.engine.models import Module, light, rows, training
from tests.engine.on_a_card import Unlimited, in_lightning
from tests.engine.steps import STEPS
from tests.support.children import on_stacks
from tests.support.lightning_jobs import table
from tests.support.outcomes import assert_same, kinds, new_guard

small = functools.partial(light, None)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 4, 2, dropout=0.2, batch_first=True)
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder, self.convolution = nn.TransformerEncoder(layer, 2), nn.Conv1d(4, 4, 3)

    def forward(self, x):
        hidden = self.lstm(x.view(-1, 4, 2))[0]
        padding = torch.arange(4, device=x.device) > 1 + (x[:, :1] > 0)
        hidden = self.convolution(self.encoder(hidden, src_key_padding_mask=padding))
        return F.max_pool1d(hidden, 1).flatten(1).softmax(1).cumprod(1)


@on_stacks("lightning")
@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_watched_steps_are_identical_bit_for_bit(stack, precision):
    builders = {name: functools.partial(build, small) for name, build in STEPS.items()}
    if precision == "32":
        builders["sequences"] = lambda: Module(small(Sequences()))
    for name, build in builders.items():
        print(name)
        evaluates = name in ("sequences", "two calls")
        job, guard = training(build, precision=precision, evaluates=evaluates), new_guard()
        assert_same(job([]), job([guard]), tolerance=0)
        assert {event.kind for event in guard.events} <= {"use_folds"}


def shape_by_fake_tensors(x):
    """As a DTensor works out the shape of a result."""
    with FakeTensorMode():
        return torch.empty(x.shape).clone().shape


# Under a bare dispatch mode, each of these gives other numbers than without one.
SENSITIVE = {
    "fake tensors": lambda x: x.sum() * shape_by_fake_tensors(x)[0],
    "prod": lambda x: (x + 1).prod(1).sum(),
    "prod as the loss": lambda x: (x / 20 + 1).prod(),
    "masked_fill": lambda x: x.masked_fill(x > 0, x[0, 0]).sin().sum(),
    "complex cumprod": lambda x: torch.complex(x, x.T).cumprod(1).abs().sum(),
    "complex pinv": lambda x: torch.linalg.pinv(torch.complex(x, x.T.cos())).abs().sum(),
    "svdvals": lambda x: (x * torch.linalg.svdvals(x.detach())).sum(),
    "eigvalsh": lambda x: (x * torch.linalg.eigvalsh(x.detach())).sum(),
    "bilinear": torch.autocast("cpu")(lambda x: F.bilinear(x, x, x.expand(3, 12, 12)).sum()),
    "pinv": torch.autocast("cpu")(lambda x: x.sum() + torch.linalg.pinv(x.detach()).float().sum()),
}


@on_stacks("loop")
def test_operators_that_notice_a_mode_give_the_same_bits(stack):
    for name, function in SENSITIVE.items():
        torch.manual_seed(0)
        x = nn.Parameter(torch.randn(12, 12))
        expected = function(x), *torch.autograd.grad(function(x), x)
        with new_guard().loop(nn.ParameterList([x])) as loop:
            found = loop.backward(function, x), x.grad
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=name)


@on_stacks("loop")
def test_attention_under_inference_mode_and_autocast_gives_the_same_bits(stack):
    class Attention(nn.Linear):
        def forward(self, x):
            return F.scaled_dot_product_attention(*[super().forward(x)] * 3)

    torch.manual_seed(0)
    model, x = Attention(16, 16), torch.randn(3, 8, 16)  # Three axes take the plain path.
    with torch.inference_mode(), torch.autocast("cpu"):
        expected = model(x)
        assert torch.equal(new_guard().protect(model)(x), expected)


def watched_steps(sizes, **options):
    watched = []

    def loss(module, x, y):
        watched.append(_get_current_dispatch_mode() is not None)
        return F.cross_entropy(module.network(x), y)

    data = torch.utils.data.DataLoader([table(count) for count in sizes], None)
    training(lambda: Module(small(), loss), lambda: data, **options)([new_guard()])
    return [step for step, is_watched in enumerate(watched) if is_watched]


@on_stacks("lightning")
def test_the_steps_of_two_updates_are_watched_and_then_only_larger_ones(stack):
    assert watched_steps([8, 8, 8, 4, 12, 12, 10], max_epochs=2) == [0, 1, 4]
    assert watched_steps([8] * 9, accumulate_grad_batches=3) == [0, 1, 2, 3, 4, 5]


@on_stacks("sim")
def test_steps_near_the_limit_are_watched_and_remedies_end_when_there_is_room_again(stack):
    watched, shares = [], [None, 1.1, 0.5, None, None]

    class Following(Module):
        def on_train_epoch_start(self):
            watched.append(0)
            if self.trainer.callbacks:
                share = shares[self.current_epoch]
                run.leave(share) if share else torch.sim.set_limit()

        def training_step(self, batch, batch_idx):
            watched[-1] += _get_current_dispatch_mode() is not None
            return super().training_step(batch, batch_idx)

    from memguard_callbacks.recovery import risk

    risk._READING_SHARE = float("inf")  # These steps are too short for a reading each.
    job = in_lightning(lambda: Following(light(per_row=1 << 16)), lambda: rows(64), max_epochs=5)
    run = Unlimited(job)
    watched.clear()
    assert kinds(run.assert_same(lambda: None))
    assert watched == [2, 4, 4, 1, 0]


@on_stacks("lightning")
@pytest.mark.parametrize("compiled", ["network", "module", "function"])
def test_compiled_code_stays_compiled_and_is_compiled_no_more_often(stack, compiled):
    def counts(callbacks):
        torch.compiler.reset()
        graphs, runs = [], []

        def backend(graph, inputs):
            graphs.append(graph)
            return lambda *args: runs.append(1) or graph(*args)

        def build():
            module = Quiet(nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)))
            if compiled == "network":
                module.network = torch.compile(module.network, backend=backend)
            elif compiled == "function":
                module.loss = torch.compile(module.loss, backend=backend)
            return torch.compile(module, backend=backend) if compiled == "module" else module

        outcome = training(build, lambda: rows(64))(callbacks)
        return len(graphs), len(runs), [weights.tolist() for weights in outcome.weights]

    assert counts([new_guard()]) == counts([])


class Quiet(Module):
    """torch can't compile Lightning's `log`."""

    def training_step(self, batch, batch_idx):
        return self.loss(self, *batch)


def traces():
    classes = torch.Tensor, torch.optim.SGD, torch.optim.Optimizer, *torch.autograd.Function.__mro__
    return (
        [dict(vars(owner)) for owner in (*classes, torch.autograd)],
        torch._C._len_torch_dispatch_stack(),
        torch._C._only_lift_cpu_tensors(),
        sys.getprofile(),
    )


@pytest.mark.parametrize("ending", ["fits", "is recovered", "is refused", "is interrupted"])
@on_stacks("sim")
def test_a_run_leaves_no_trace_and_does_not_hold_its_model(stack, ending):
    def step(x):
        model.kept = model(x)
        if ending == "is interrupted":
            raise KeyboardInterrupt
        spectrum = torch.fft.fft(x.repeat(1, 1 << 14)) if ending == "is refused" else x
        return model.kept.sum() + spectrum.abs().sum()

    model = light(per_row=1 << 16).to("sim")
    optimizer, guard = torch.optim.SGD(model.parameters(), 0.1), new_guard()
    before, held = traces(), torch.sim.memory_allocated()
    limit = None if ending == "fits" else held + (1 << 19)
    try:
        with torch.sim.limited(limit), guard.loop(model) as loop:
            loop.backward(step, torch.ones(16, 6, device="sim"))
            optimizer.step()
    except (KeyboardInterrupt, torch.OutOfMemoryError) as error:
        assert ending == ("is interrupted" if type(error) is KeyboardInterrupt else "is refused")  # noqa: PT017
    else:
        assert bool(kinds(guard)) == (ending == "is recovered")
    assert traces() == before
    assert model.kept.shape == (16, 3)
    assert model.kept.isfinite().all()
    reference, model, optimizer = weakref.ref(model), None, None
    gc.collect()
    assert (reference(), torch.sim.memory_allocated()) == (None, 0)


@pytest.mark.parametrize("broken", ["Tape.describe", "Tape.add_result", "Tape.add_version"])
@on_stacks("lightning")
def test_a_fault_in_the_tape_turns_the_retry_off_and_training_goes_on(stack, broken):
    from memguard_callbacks.torch_engine.tape import Tape

    job, guard = training(lambda: Module(small(nn.BatchNorm1d(8)))), new_guard()
    expected = job([])
    setattr(Tape, broken.partition(".")[2], None)
    assert_same(expected, job([guard]), tolerance=0)
    assert [(e.kind, e.details["features"]) for e in guard.events] == [("unguarded", ["the retry"])]
