"""The objects with a `state_dict` that callbacks and modules keep aside, such as an EMA."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from memguard_callbacks.adapters.torch_resume import modules
from memguard_callbacks.adapters.torch_resume.buffers import Buffers
from memguard_callbacks.rescue.state import State, by_kind, frozen


class Helpers:
    """Captures and restores the helpers of some owners.

    Args:
        module: What is trained.
        own: The user's modules and callbacks.
        stock: The other callbacks. They save their own helpers, but not all the buffers.
    """

    def __init__(self, module: torch.nn.Module, own: list[object], stock: list[object]) -> None:
        self._module, self._own, self._stock = module, by_kind(own), by_kind(stock)
        self._at_first = {key: _digest_of(helper) for key, helper in self._held_by(self._own)}

    def capture(self) -> State:
        own = dict(self._held_by(self._own))
        # A teacher that never changes is not worth the disk.
        states = {
            key: frozen(helper.state_dict())
            for key, helper in own.items()
            if not self._at_first.get(key) or self._at_first[key] != _digest_of(helper)
        }
        in_modules = {
            key: (Buffers(helper).capture(), modules.metric_states(modules.metrics_in(helper)))
            for key, helper in (*own.items(), *self._held_by(self._stock))
            if isinstance(helper, torch.nn.Module)
        }
        return {"states": states, "in_modules": in_modules}

    def restore(self, state: State) -> list[str]:
        """Load what `capture` has returned, and name the helpers that aren't there to take it."""
        helpers = dict(self._held_by(self._own | self._stock))
        for key in helpers.keys() & state["states"].keys():
            helpers[key].load_state_dict(state["states"][key])
        for key in helpers.keys() & state["in_modules"].keys():
            buffers, metrics = state["in_modules"][key]
            Buffers(helpers[key]).restore(buffers)
            modules.set_metric_states(modules.metrics_in(helpers[key]), metrics)
        return [key for key, saved in state["states"].items() if saved and key not in helpers]

    def _held_by(self, owners: State) -> Iterator[tuple[str, Any]]:
        trained = {*map(id, self._module.modules()), *map(id, self._module.parameters())}
        for key, owner in owners.items():
            for name, value in getattr(owner, "__dict__", {}).items():
                if isinstance(value, torch.nn.Module):
                    if trained.isdisjoint(map(id, (value, *value.parameters()))):
                        yield f"{key}.{name}", value
                elif modules.has_state_dict(type(value)) and not _is_optimizer_or_loader(value):
                    yield f"{key}.{name}", value


def _is_optimizer_or_loader(value: object) -> bool:
    """Return whether this is of a kind that the trainer saves itself."""
    return hasattr(type(value), "zero_grad") or isinstance(value, Iterable)


def _digest_of(helper: object) -> str:
    if not isinstance(helper, torch.nn.Module):
        return ""
    return modules.weights_digest(helper.parameters())
