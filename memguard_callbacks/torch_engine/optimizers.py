"""The optimizers of a run, and their state when it doesn't fit on the device.

Within a watched step that state is evicted like any tensor. Between steps, what has found no room
is parked: its tensors are ordinary CPU tensors, so `state_dict` and checkpoints work as ever.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from memguard_callbacks.aliases import Nest
from memguard_callbacks.frameworks.torch import free_memory
from memguard_callbacks.torch_engine.leftovers import move_to_host
from memguard_callbacks.torch_engine.storages import Layout, new_evicted, storage_of
from memguard_callbacks.torch_engine.tape import Claim
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.watch import Watch

# An optimizer that has made no update by then may never make one.
_MOST_EARLY_STEPS = 100
_homes = WeakIdKeyDictionary()
"""The device of each parked tensor. A later run may have to go on with it."""


class Optimizers:
    """Counts the updates of one run's optimizers, and offloads their state between steps.

    Attributes:
        updates: How many each optimizer has made, by its `id`.
    """

    def __init__(self, trainer: TorchTrainer, cleanup: ExitStack) -> None:
        self._trainer = trainer
        self.updates: Counter[int] = Counter()
        self._routine_from: int | None = None
        self._early_steps = 0
        self._hook = register_optimizer_step_post_hook(self._note_update)
        cleanup.callback(self._hook.remove)

    @property
    def is_parked(self) -> bool:
        """Return whether some state is offloaded, so that only a watched update can use it."""
        return bool(_homes.data) and any(map(_homes.__contains__, self.state_tensors()))

    def stage(self, steps: int) -> int:
        """Return a number that changes with each training step until they are all alike.

        That is after each optimizer's second update, by when a round of accumulation has met its
        state. A `GradScaler` can put the first one off for long.
        """
        if self._routine_from is None:
            updates = self._trainer.updates_after(steps - 1)
            if updates is None:
                counts = (self.updates[id(unwrapped(o))] for o in self._trainer.optimizers)
                updates = min(counts, default=0)
            self._early_steps += 1
            if updates >= 2 or self._early_steps > _MOST_EARLY_STEPS:
                self._routine_from = steps - 1
        return min(steps, self._routine_from or steps)

    def count_update(self, optimizer: Optimizer) -> Hashable:
        """Return 0 before an optimizer's first update, which allocates its state, and 1 after."""
        return min(self.updates[id(optimizer)], 1)

    def state_tensors(self) -> Iterator[torch.Tensor]:
        state = self._trainer.optimizer_state()
        return (tensor for tensor in state if tensor.dim() and not hasattr(tensor, "to_local"))

    def park(self, watch: Watch) -> None:
        """Turn the evicted optimizer state into plain CPU tensors, until `unpark`."""
        devices = {tensor: tensor.device for tensor in self.state_tensors()}
        for tensor in move_to_host(watch, devices):
            if devices[tensor].type != "cpu":  # There it is now a mapped file, and usable as it is.
                _homes[tensor] = devices[tensor]

    def unpark(self, watch: Watch) -> None:
        """Turn the parked CPU tensors back into offloaded tensors of their own device."""
        if not self.is_parked:
            return
        with watch.in_engine():
            for tensor in filter(_homes.__contains__, list(self.state_tensors())):
                layout, device = Layout.of(tensor), _homes.pop(tensor)
                value = watch.tape.add_result(
                    storage := new_evicted(device), storage_of(tensor).nbytes(), device
                )
                watch.pager.mark_evicted(claim := Claim(value))
                claim.offloaded, value.used = watch.pager.offloader.adopt(tensor, device), 0
                tensor.data = layout.on(storage)

    def move_back(self) -> None:
        """Return the parked state to its device as far as it fits, at the end of a run."""
        for tensor, device in list(_homes.items()):
            if free_memory(device) > 2 * tensor.nbytes:
                with suppress(torch.OutOfMemoryError):
                    tensor.data = tensor.data.to(device)
                    del _homes[tensor]

    def _note_update(self, optimizer: Optimizer, *_: Nest) -> None:
        if (key := id(optimizer)) not in self.updates:  # Its state is new to the next steps.
            weakref.finalize(optimizer, self.updates.pop, key, None).atexit = False
            if optimizer in map(unwrapped, self._trainer.optimizers):
                self._routine_from, self._early_steps = None, 0
        self.updates[key] += 1


@contextmanager
def one_tensor_at_a_time(optimizer: Optimizer) -> Iterator[None]:
    """Turn an optimizer's `foreach` off, with which each operator needs all the state at once."""
    groups = [g for g in optimizer.param_groups if "foreach" in g and not g.get("fused")]
    before = [group["foreach"] for group in groups]
    for group in groups:
        group["foreach"] = False
    try:
        yield
    finally:
        for group, foreach in zip(groups, before, strict=True):
            group["foreach"] = foreach


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside the wrappers of accelerate and Lightning."""
    return getattr(optimizer, "optimizer", optimizer)
