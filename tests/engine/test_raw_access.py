"""Code that goes to a tensor's memory itself finds it there, and what it writes is kept."""

import copy
import importlib
import io
import sys
import sysconfig
from pathlib import Path

import torch
from torch import nn

from tests.engine.models import Module, Network, assert_exact, training
from tests.engine.on_a_card import assert_exact_in, in_a_loop
from tests.sim.build import compiled
from tests.support.children import on_stacks, run_in_child


def deep():
    return nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(16, 16), nn.Tanh())))


def batches():
    return torch.randn(2, 256, 16).double().to("sim")


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


READERS = {
    "tolist": lambda tensor: torch.tensor(tensor.tolist()),
    "repr": lambda tensor: torch.tensor([hash(repr(tensor))]),
    "deepcopy": copy.deepcopy,
    "save": saved_and_loaded,
}


@on_stacks("sim")
def test_an_evicted_tensor_can_be_read_in_any_way(stack):
    sizes = []
    for name, read in READERS.items():

        def step(model, x, read=read):
            early = model[:2](x).detach()
            loss = model(x).square().mean()
            sizes.append(torch._C.TensorBase.untyped_storage(early).nbytes())
            return loss, read(early)

        print(name)
        assert_exact_in(0.4, in_a_loop(deep, step, batches))
        assert sizes[-1] == 0


@on_stacks("lightning", gpu_too=True)
def test_what_numpy_writes_later_does_not_reach_a_recomputed_tensor(stack, device):
    def loss(module, x, y):
        scales = torch.ones(len(x), 1, 1)
        hidden = module.network.spread(x).sin() * 1 + scales.to(x.device)
        output = module.network.blocks(hidden.cos())
        scales.numpy()[:] = 5
        return nn.functional.cross_entropy(module.network.head(output.mean(1)), y)

    assert "recompute" in assert_exact(training(lambda: Module(Network(), loss)), device)


def with_extension(folder):
    sys.path.append(folder)
    doubling = importlib.import_module("doubling")

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return doubling.of(x.contiguous())

        @staticmethod
        def backward(ctx, gradient):
            return doubling.of(gradient.contiguous())

    def step(model, x):
        for layer in model:
            shift = x.detach().cos()
            doubling.in_place(shift)
            x = Doubling.apply(layer(x)) * shift / 4
        return x.square().mean()

    assert_exact_in(0.4, in_a_loop(deep, step, batches))


def test_a_cpp_extension_is_seen_within_a_custom_function_and_outside_one(tmp_path):
    flags = f"-I{sysconfig.get_path('include')}", "-ltorch_python"
    library = compiled("doubling", [Path(__file__).with_name("extension.cpp")], *flags)
    run_in_child("sim", with_extension, {"folder": str(library.parent)}, tmp_path)


@on_stacks("sim")
def test_a_tensor_that_must_be_whole_for_its_pointer_is_refused_with_that_reason(stack):
    from tests.engine.on_a_card import refusal_in

    def step(model, x):
        (x[..., None] * x[:, None]).data_ptr()
        return model(x).sum()

    assert "reads a tensor's memory itself" in refusal_in(0.4, in_a_loop(deep, step, batches))
