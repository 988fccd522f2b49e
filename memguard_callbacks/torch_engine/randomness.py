"""Noting the global random generators, to draw the same numbers again."""

import random
from types import ModuleType
from typing import TypeAlias

import numpy as np
import torch

from memguard_callbacks.frameworks import loaded

_DeviceState: TypeAlias = torch.Tensor | int | None


class TorchRngState:
    """A snapshot of torch's RNG state, on the host and on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_host, self._on_device = self._read()

    def restore(self) -> None:
        torch.set_rng_state(self._on_host)
        # Setting it makes cuDNN's RNNs seed their dropout anew, and torch_xla its later steps.
        if not _same(self._on_device, self._read()[1]):
            _generator_of(self.device).set_rng_state(self._on_device, self.device)

    def _read(self) -> tuple[torch.Tensor, _DeviceState]:
        if self.device.type == "cpu":
            return torch.get_rng_state(), None
        return torch.get_rng_state(), _generator_of(self.device).get_rng_state(self.device)


class RngState(TorchRngState):
    """A snapshot of the RNG state of torch, NumPy and Python."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._others = np.random.get_state(), random.getstate()

    def restore(self) -> None:
        super().restore()
        np.random.set_state(self._others[0])
        random.setstate(self._others[1])


def _generator_of(device: torch.device) -> ModuleType:
    if device.type == "xla":
        return loaded("torch_xla").core.xla_model
    return torch.get_device_module(device)


def _same(first: _DeviceState, second: _DeviceState) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second)
    return first == second
