"""Where offloaded tensors go, and that nothing is left of them."""

import os
import signal
from pathlib import Path

import psutil
import torch

from memguard_callbacks.torch_engine import offload
from tests.engine.models import Module, Network
from tests.engine.on_a_card import assert_exact_in, in_lightning, refusal_in
from tests.engine.test_remedies import sorted_activations
from tests.support.children import on_stacks
from tests.support.outcomes import message


def offloading(**hooks):
    kind = type("Offloading", (Module,), hooks)
    return in_lightning(lambda: kind(Network(blocks=0, length=64), sorted_activations), max_steps=1)


def open_files_in(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(os.path.abspath(folder))]


@on_stacks("sim")
def test_a_cards_tensors_go_to_the_host_without_waiting_for_the_card(stack):
    syncs = []
    note = lambda *_: syncs.append(torch.sim.host_syncs())  # noqa: E731
    guard = assert_exact_in(0.4, offloading(on_train_batch_start=note, on_after_backward=note))
    (event,) = (event for event in guard.events if event.kind == "offload")
    assert (event.details["place"], event.details["bytes"] > 1 << 20) == ("host memory", True)
    assert syncs[-1] - syncs[-2] == syncs[1] - syncs[0]


@on_stacks("sim")
def test_a_file_goes_with_its_step_and_has_no_name_that_a_kill_could_leave(stack):
    def before_backward(module, loss):
        seen.append((len(open_files_in("spill")), os.listdir("spill")))
        if is_killed and seen[-1][0]:
            os.kill(os.getpid(), signal.SIGKILL)

    os.mkdir("spill")
    offload.memory_can_spare = lambda size: False
    seen, is_killed = [], os.fork() == 0
    after = lambda *_: seen.append(open_files_in("spill"))  # noqa: E731
    job = offloading(on_before_backward=before_backward, on_train_batch_end=after)
    guard = assert_exact_in(0.4, job, spill_dir="spill")
    assert os.wait()[1] == signal.SIGKILL
    assert (seen[-2:], os.listdir("spill")) == ([(1, []), []], [])
    assert os.path.abspath("spill") in message(guard, "offload")


@on_stacks("sim")
def test_without_room_anywhere_recipes_serve_and_otherwise_the_refusal_says_so(stack):
    offload.memory_can_spare = lambda size: False
    offload._DISK_RESERVE = psutil.disk_usage("/").total << 10
    assert "neither host memory nor any disk" in refusal_in(0.4, offloading())
    guard = assert_exact_in(0.4, in_lightning(lambda: Module(Network(blocks=6, length=64))))
    assert [event.kind for event in guard.events] == ["recompute"]
