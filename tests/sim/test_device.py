"""The stand-in itself, without the guard."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.children import on_stacks


@on_stacks("sim")
def test_it_trains_as_the_cpu_does(stack):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    on_cpu = nn.Sequential(*layers, nn.LayerNorm(200), nn.Linear(200, 4))
    on_card = copy.deepcopy(on_cpu).to("sim")
    x, y = torch.randn(16, 3, 12, 12), torch.randint(4, (16,))
    for model, place in ((on_cpu, "cpu"), (on_card, "sim")):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(place)), y.to(place)).backward()
            optimizer.step()
    torch.testing.assert_close(on_card.cpu().state_dict(), on_cpu.state_dict())


@on_stacks("sim")
def test_it_has_its_own_threads_generators_and_autocast(stack):
    x, threads = torch.ones(4, device="sim", requires_grad=True), []
    (y := x * 2).register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    assert threads != [threading.get_ident()]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    host, card = torch.get_rng_state(), torch.sim.get_rng_state()
    first = F.dropout(torch.ones(99, device="sim"))
    torch.sim.set_rng_state(card)
    assert torch.equal(first, F.dropout(torch.ones(99, device="sim")))
    assert torch.equal(host, torch.get_rng_state())
    with torch.autocast("sim"):
        product = x[None] @ x[:, None]
        assert (product.dtype, product.softmax(0).dtype) == (torch.float16, torch.float32)


@on_stacks("sim")
def test_it_counts_and_refuses_memory(stack):
    x = torch.ones(4, device="sim", requires_grad=True)
    before, large = torch.sim.memory_allocated(), torch.empty(1 << 18, device="sim")
    assert torch.sim.memory_allocated() - before == 1 << 20
    refused = pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 1024\.00 KiB")
    with torch.sim.limited(before + (3 << 19)), refused:
        large + 1
    loss = (x * x).sum()
    torch.sim.fail_allocation(2)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        loss.backward()


@on_stacks("sim")
def test_the_guard_logs_the_cards_that_are_in_use(stack):
    from memguard_callbacks.probes.sampling import Sampler

    with torch.sim.limited(8 << 20):
        held = torch.empty(1 << 18, device="sim")
        figures = Sampler("torch").read().figures()
    assert (figures["device0_used"], figures["device0_limit"]) == (held.nbytes, 8 << 20)
    assert "device1_limit" not in figures
