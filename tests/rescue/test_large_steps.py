"""Steps that write to more memory than the machine has, and steps that only reserve it."""

import resource

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.probes.host import own_memory
from tests.support.children import on_stacks
from tests.support.machine import MIB, run_program


def fit(stack, guard, length=8, layers=1, in_step=None):
    """Two steps. Each layer's output takes 32 KiB times `length`. Returns weights and events."""
    guard = guard is not None and MemGuard(**guard)
    x = np.random.default_rng(0).normal(size=(40, length, 4)).astype("float32")
    fit_on_stack = _lightning if stack == "lightning" else _keras
    weights = fit_on_stack([guard] if guard else [], x, layers, in_step)
    kinds = [event.kind for event in guard.events] if guard else []
    return np.concatenate([np.ravel(weight) for weight in weights]), kinds


def _keras(guards, x, layers, in_step):
    import keras

    class Hook(keras.layers.Identity):
        def call(self, x):
            in_step()
            return x

    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    body = [dense(width, "tanh") for _ in range(layers) for width in (256, 4)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *body, *[Hook()] * bool(in_step)])
    model.compile("sgd", "mse")
    model.fit(x, x, batch_size=32, shuffle=False, verbose=0, callbacks=guards)
    return model.get_weights()


def _lightning(guards, x, layers, in_step):
    import pytorch_lightning as pl
    import torch
    from torch import nn

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            blocks = ((nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 4)) for _ in range(layers))
            self.net = nn.Sequential(*(nn.Sequential(*block) for block in blocks))

        def training_step(self, batch):
            if in_step:
                in_step()
            return (self.net(batch) - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    torch.manual_seed(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer, net = pl.Trainer(max_epochs=1, callbacks=guards, **quiet), Net()
    trainer.fit(net, torch.utils.data.DataLoader(x, 32))
    return net.state_dict().values()


@pytest.mark.parametrize(
    ("length", "layers"),
    [(4096, 1), pytest.param(512, 16, marks=pytest.mark.exhaustive)],
    ids=["large tensors", "many tensors"],
)
@on_stacks(default=["lightning"])
def test_a_batch_too_large_for_the_machine_is_retried(stack, length, layers):
    if stack == "tensorflow":  # It has only an estimate, and acts where that leaves no doubt.
        length *= 2

    def program(guard):
        return lambda: fit(stack, guard, length, layers)

    assert run_program(program(None), room=300).status == -9
    ending = run_program(program({}), room=300)
    assert ending.status == 0, ending.result
    assert "rescue" not in ending.result[1]
    np.testing.assert_allclose(ending.result[0], run_program(program(None)).result[0], atol=1e-5)


@pytest.mark.exhaustive
@on_stacks()
def test_a_step_that_just_fits_stays_the_same(stack):
    def measured():
        before = own_memory().held
        weights, _ = fit(stack, None, 4096)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        now = own_memory()
        return weights, (peak - (now.resident - now.held) - before) // MIB

    expected, needed = run_program(measured).result
    weights, events = run_program(lambda: fit(stack, {}, 4096), room=needed + 100).result
    assert events == []
    np.testing.assert_array_equal(weights, expected)


def reserve_in_numpy():
    np.zeros(2000 * MIB, "uint8")[0] = 1


def reserve_in_torch():
    import torch

    torch.empty(500 * MIB)


def map_a_file():
    with open("sparse", "wb") as file:
        file.truncate(2000 * MIB)
    np.memmap("sparse", mode="c")


@pytest.mark.parametrize("in_step", [reserve_in_numpy, reserve_in_torch, map_a_file])
@on_stacks("torch", "lightning", default=["lightning"])
def test_a_step_that_only_reserves_more_than_there_is_stays_the_same(stack, in_step):
    weights, events = run_program(lambda: fit(stack, {}, in_step=in_step), room=500).result
    assert events == []
    np.testing.assert_array_equal(weights, run_program(lambda: fit(stack, None)).result[0])


@on_stacks("lightning")
def test_only_host_limit_limits_the_process_and_only_in_its_steps(stack):
    def is_limited():
        return resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY

    for guard in ({}, {"host_limit": "64GiB"}):
        seen = []
        fit(stack, guard, in_step=lambda seen=seen: seen.append(is_limited()))
        assert seen == [bool(guard)] * 2
        assert not is_limited()
