"""Everything besides gradients that a Lightning step changes, so that it can be undone."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
import torchmetrics

from memguard_callbacks.retry import nests
from memguard_callbacks.retry.refusal import Refusal, unsupported
from memguard_callbacks.torch_support.snapshot import TensorSnapshot

_MODULE_INTERNALS = {
    *vars(torch.nn.Module()),
    "_hparams",
    "_hparams_initial",
    "_param_requires_grad_state",
}
_MOST_ITEMS = 256
_ABSENT = object()


class Inventory:
    """The parts of a module that hold state. Walking a model is too slow for every step."""

    def __init__(self, module: Any) -> None:
        self.module = module
        named = dict(module.named_modules())
        for name, value in _own_attributes(module):  # Metrics in a plain list or dict.
            if isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_ITEMS:
                for path, leaf in nests.leaves(value):
                    if isinstance(leaf, torch.nn.Module):
                        named.update(leaf.named_modules(prefix=".".join(map(str, (name, *path)))))
        self.metrics = {n: m for n, m in named.items() if isinstance(m, torchmetrics.Metric)}
        self.buffer_owners = {n: m for n, m in named.items() if m._buffers}


class MetricState:
    def __init__(self, metrics: Iterable[Any]) -> None:
        self._attributes = [(metric, dict(vars(metric))) for metric in metrics]
        states = [saved[name] for metric, saved in self._attributes for name in metric._defaults]
        self._lists = [(state, state[:]) for state in states if isinstance(state, list)]
        self._tensors = TensorSnapshot(filter(torch.is_tensor, states), copy_all=True)

    def restore(self) -> None:
        # The same objects come back, as metrics of a compute group share them.
        for metric, saved in self._attributes:
            vars(metric).update(saved)
        for state, items in self._lists:
            state[:] = items
        self._tensors.restore()

    @staticmethod
    def set_batch_value(metric: Any, value: Any) -> None:
        """What Lightning logs for a step when it is given the metric itself."""
        metric._forward_cache = value


class StepState:
    """Taken before every step, so it copies only what is small."""

    def __init__(self, inventory: Inventory, trainer: Any) -> None:
        module = self._module = inventory.module
        self._attributes = dict(vars(module))
        self._lengths: list[tuple[str, Any, int]] = []
        self._copies: list[tuple[str, Any, Any]] = []
        self._named_tensors: list[tuple[str, Any]] = []
        for name, value in _own_attributes(module):
            self._remember(name, value)
        self._buffers = [
            (prefix, owner, dict(owner._buffers))
            for prefix, owner in inventory.buffer_owners.items()
            if owner.training or owner is module
        ]
        buffers = [b for *_, saved in self._buffers for b in saved.values() if b is not None]
        self._tensors = TensorSnapshot([*buffers, *(t for _, t in self._named_tensors)])
        self._metrics = MetricState(inventory.metrics.values()) if inventory.metrics else None
        # Lightning replaces a logged value and never changes it in place.
        self._results, self._connector = trainer._results, trainer._logger_connector
        self._logged = {key: dict(vars(entry)) for key, entry in (self._results or {}).items()}
        self._logging_hook = self._connector._current_fx

    def _remember(self, name: str, value: Any) -> None:
        if isinstance(value, list):  # Steps append to these, and they grow long.
            self._lengths.append((name, value, len(value)))
        elif isinstance(value, torch.Tensor):
            self._named_tensors.append((name, value))
        elif isinstance(value, (dict, set, deque)) and len(value) <= _MOST_ITEMS:
            self._copies.append((name, value, value.copy()))
            for item in value.values() if isinstance(value, dict) else ():
                if item is not value:
                    self._remember(name, item)

    def restore(self) -> None:
        vars(self._module).clear()
        vars(self._module).update(self._attributes)
        for _, items, length in self._lengths:
            del items[length:]
        for _, container, copy in self._copies:
            container.clear()
            (container.extend if isinstance(container, deque) else container.update)(copy)
        for _, owner, saved in self._buffers:
            owner._buffers.update(
                {n: b for n, b in saved.items() if not torch.nn.parameter.is_lazy(b)}
            )
        self._tensors.restore()
        if self._metrics:
            self._metrics.restore()
        for key in list(self._results or ()):
            if key in self._logged:
                vars(self._results[key]).update(self._logged[key])
            else:
                del self._results[key]
        self._connector._current_fx = self._logging_hook
        if self._tensors.lost():
            raise Refusal(unsupported("that changes a large buffer in place"))

    def changed_buffers(self) -> dict[str, Any]:
        """Copies of the buffers that differ from this snapshot, by name."""
        changed = {id(tensor) for tensor, _ in self._tensors.differences()}
        return {
            f"{prefix}.{name}".lstrip("."): now.detach().clone()
            for prefix, owner, saved in self._buffers
            for name, now in owner._buffers.items()
            if now is not None and (id(now) in changed or now is not saved.get(name))
        }

    def changed_attributes(self) -> set[str]:
        """The lists that the step appended to, and the counters that it advanced."""
        names = {name for name, items, length in self._lengths if len(items) != length}
        for name, value in _own_attributes(self._module):
            before = self._attributes.get(name, _ABSENT)
            if type(value) in (int, float) and before is not _ABSENT and value is not before:
                names.add(name)
        changed = {id(tensor) for tensor, _ in self._tensors.differences()}
        names.update(name for name, tensor in self._named_tensors if id(tensor) in changed)
        return {f"self.{name}" for name in names}


def _own_attributes(module: Any) -> list[tuple[str, Any]]:
    return [item for item in vars(module).items() if item[0] not in _MODULE_INTERNALS]
