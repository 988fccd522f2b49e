"""The buffers of a torch module that a checkpoint would lose."""

from collections.abc import Iterator
from typing import TypeAlias

import torch

from memguard_callbacks.adapters.torch_resume.modules import is_readable, parts_of
from memguard_callbacks.rescue.identity import digest
from memguard_callbacks.rescue.state import frozen
from memguard_callbacks.sizes import MIB

_SMALL, _LARGE = 64 << 10, 4 * MIB
_Key: TypeAlias = tuple[str, str, bool]
"""A buffer's module, its name, and whether it is persistent."""


class Buffers:
    """Those that no checkpoint has, and the small ones, which a validation may move."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._constants = {key: digest(each) for key, each in self._all() if each.nbytes > _LARGE}

    def capture(self) -> dict[_Key, torch.Tensor]:
        return {
            key: frozen(buffer, _SMALL)
            for key, buffer in self._all()
            if key not in self._constants or self._constants[key] != digest(buffer)
        }

    def restore(self, state: dict[_Key, torch.Tensor]) -> None:
        parts = dict(parts_of(self._module))
        for (path, name, is_persistent), saved in state.items():
            if path not in parts:
                continue
            own = getattr(parts[path], name, None)
            if own is None or (own.shape, own.dtype) != (saved.shape, saved.dtype):
                made = saved.to(saved.device if own is None else own.device, copy=True)
                parts[path].register_buffer(name, made, is_persistent)
            elif not own.equal(saved.to(own.device)):  # An expanded one can't be written to.
                own.detach().copy_(saved)

    def _all(self) -> Iterator[tuple[_Key, torch.Tensor]]:
        for path, part in parts_of(self._module):
            for name, buffer in part.named_buffers(recurse=False):
                is_persistent = name not in part._non_persistent_buffers_set
                if is_readable(buffer) and (buffer.nbytes <= _SMALL or not is_persistent):
                    yield (path, name, is_persistent), buffer
