"""Everything besides gradients that a torch step changes, so that it can be undone."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from memguard_callbacks import nests
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.recovery.refusal import Refusal, unsupported
from memguard_callbacks.torch_engine.undo.attributes import MOST_ITEMS, Attributes
from memguard_callbacks.torch_engine.undo.snapshot import TensorSnapshot

if TYPE_CHECKING:
    from torchmetrics import Metric


def is_metric(module: torch.nn.Module) -> bool:
    torchmetrics = loaded("torchmetrics")
    return torchmetrics is not None and isinstance(module, torchmetrics.Metric)


class Inventory:
    """The parts of a module that hold state. Walking a model is too slow for every step."""

    def __init__(self, module: torch.nn.Module, internals: frozenset[str]) -> None:
        self.module = module
        self.internals = internals
        named = dict(module.named_modules())
        for name, value in vars(module).items():  # Metrics in a plain list or dict.
            is_container = name not in internals and isinstance(value, (list, tuple, dict))
            if is_container and len(value) <= MOST_ITEMS:
                for path, leaf in nests.leaves(value):
                    if isinstance(leaf, torch.nn.Module):
                        named.update(leaf.named_modules(prefix=".".join(map(str, (name, *path)))))
        self.metrics = {n: m for n, m in named.items() if is_metric(m)}
        self.buffer_owners = [m for m in named.values() if m._buffers]


class LoggedValues:
    """What a trainer had been given to log before a step. This base is for one that keeps none."""

    def restore(self) -> None:
        pass

    def shared_since(self) -> dict[str, int]:
        """How often each name has since been logged to all ranks, which can't be undone."""
        return {}


NO_LOGS = LoggedValues()


class MetricState:
    def __init__(self, metrics: Iterable["Metric"]) -> None:
        self._attributes = [(metric, dict(vars(metric))) for metric in metrics]
        states = [saved[name] for metric, saved in self._attributes for name in metric._defaults]
        self._lists = [(state, state[:]) for state in states if isinstance(state, list)]
        self._tensors = TensorSnapshot(filter(torch.is_tensor, states), copy_all=True)

    def restore(self) -> None:
        # The same objects come back, as metrics of a compute group share them.
        for metric, saved in self._attributes:
            vars(metric).clear()
            vars(metric).update(saved)
        for state, items in self._lists:
            state[:] = items
        self._tensors.restore()

    @staticmethod
    def set_batch_value(metric: "Metric", value: object) -> None:
        """What a trainer logs for a step when it is given the metric itself."""
        metric._forward_cache = value

    @staticmethod
    def keep_local(metrics: Iterable["Metric"]) -> None:
        """`compute` would gather from all ranks, which a value for one step doesn't."""
        for metric in metrics:
            metric._to_sync = False


class StepState:
    """Taken before every step, so it copies only what is small."""

    def __init__(self, inventory: Inventory, logs: LoggedValues) -> None:
        self.logs = logs
        module = self._module = inventory.module
        self._attributes = Attributes(vars(module), inventory.internals)
        self._buffers = [
            (owner, owner._buffers.copy())
            for owner in inventory.buffer_owners
            if owner.training or owner is module
        ]
        tensors = [b for _, saved in self._buffers for b in saved.values() if b is not None]
        self._tensors = TensorSnapshot([*tensors, *self._attributes.tensors])
        self._metrics = MetricState(inventory.metrics.values()) if inventory.metrics else None

    def restore(self) -> None:
        self._attributes.restore(vars(self._module))
        for owner, saved in self._buffers:
            owner._buffers.update(
                {n: b for n, b in saved.items() if not torch.nn.parameter.is_lazy(b)}
            )
        self._tensors.restore()
        if self._metrics:
            self._metrics.restore()
        self.logs.restore()
        if self._tensors.lost():
            raise Refusal(unsupported("that changes a large buffer in place"))
