"""What a fit changes on its torch modules, callbacks and data sets, and no `state_dict` has."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, IterableDataset

from memguard_callbacks.adapters.torch_resume.modules import (
    has_state_dict,
    is_readable,
    parts_of,
    weights_digest,
)
from memguard_callbacks.causes.stack import FRAMEWORKS
from memguard_callbacks.probes.tensors import buffers_of, size_of
from memguard_callbacks.rescue.attributes import Attributes, Hyperparameters
from memguard_callbacks.rescue.identity import digest
from memguard_callbacks.rescue.state import State, by_kind, frozen, objects_in
from memguard_callbacks.sizes import MIB

_SMALL, _LARGE = 64 << 10, 4 * MIB
_Key: TypeAlias = tuple[str, str, bool]
"""A buffer's module, its name, and whether it is persistent."""


class TorchAttributes(Attributes):
    """The user's own plain data, the hyperparameters of all else, buffers, and helpers.

    Args:
        module: What is trained.
        callbacks: All of the trainer's. Those that extend a stock one see to their own state.
        data: Loaders, data sets, and what else makes the batches.
        internals: The attributes that the trainer keeps on a module.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        callbacks: Iterable[object],
        data: Collection[object],
        internals: Collection[str],
    ) -> None:
        parts, callbacks = dict(parts_of(module)), list(callbacks)
        stock = {name: part for name, part in parts.items() if _is_a_frameworks(type(part))}
        own = [*(parts[n] for n in parts if n not in stock), *filter(_is_own_callback, callbacks)]
        skipped = {*vars(torch.nn.Module()), *internals}
        self._kinds: dict[str, Hyperparameters | _Buffers | _Helpers] = {
            "hyperparameters": Hyperparameters({**stock, **_data_objects(data, module)}, skipped),
            "buffers": _Buffers(module),
            "helpers": _Helpers(module, own, [c for c in callbacks if not _is_own_callback(c)]),
        }
        super().__init__(
            own,
            room=lambda: 2 * size_of(buffers_of(module.parameters())),
            skipped=skipped,
            weights=lambda: buffers_of([*module.parameters(), *module.buffers()]),
        )

    def capture(self) -> State:
        return super().capture() | {name: kind.capture() for name, kind in self._kinds.items()}

    def restore(self, state: State) -> None:
        for name, kind in self._kinds.items():
            kind.restore(state[name])
        super().restore(state)


class _Buffers:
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


class _Helpers:
    """The objects with a `state_dict` that callbacks and modules keep aside, such as an EMA.

    Args:
        module: What is trained.
        own: The user's modules and callbacks.
        stock: The other callbacks. They save their own helpers, but not all the buffers.
    """

    def __init__(self, module: torch.nn.Module, own: list[object], stock: list[object]) -> None:
        self._module, self._own, self._stock = module, by_kind(own), by_kind(stock)
        self._at_first = {key: _digest_of(helper) for key, helper in self._held_by(self._own)}

    def capture(self) -> State:
        # A teacher that never changes is not worth the disk.
        states = {
            key: frozen(helper.state_dict())
            for key, helper in self._held_by(self._own)
            if not self._at_first.get(key) or self._at_first[key] != _digest_of(helper)
        }
        buffers = {
            key: _Buffers(helper).capture()
            for key, helper in self._held_by(self._own | self._stock)
            if isinstance(helper, torch.nn.Module)
        }
        return {"states": states, "buffers": buffers}

    def restore(self, state: State) -> None:
        for key, helper in self._held_by(self._own | self._stock):
            if key in state["states"]:
                helper.load_state_dict(state["states"][key])
            if key in state["buffers"]:
                _Buffers(helper).restore(state["buffers"][key])

    def _held_by(self, owners: State) -> Iterator[tuple[str, Any]]:
        trained = {*map(id, self._module.modules()), *map(id, self._module.parameters())}
        for key, owner in owners.items():
            for name, value in getattr(owner, "__dict__", {}).items():
                if isinstance(value, torch.nn.Module):
                    is_helper = trained.isdisjoint(map(id, (value, *value.parameters())))
                else:  # The trainer saves its optimizers and loaders.
                    is_the_trainers = hasattr(type(value), "zero_grad") or isinstance(
                        value, Iterable
                    )
                    is_helper = has_state_dict(type(value)) and not is_the_trainers
                if is_helper:
                    yield f"{key} {name}", value


def _digest_of(helper: object) -> str:
    return weights_digest(helper.parameters()) if isinstance(helper, torch.nn.Module) else ""


def _data_objects(data: Collection[object], module: torch.nn.Module) -> dict[str, object]:
    """Return the data sets, transforms and collators on which a hook's change takes effect."""
    # A stream is read again from its pass's start. The others lead to all that the script holds.
    left_out = IterableDataset, DataLoader, FunctionType, MethodType, type(module)

    def within(owners: Iterable[object]) -> Iterator[tuple[str, object]]:
        parts = ((o.dataset, o.collate_fn) if isinstance(o, DataLoader) else (o,) for o in owners)
        return objects_in(itertools.chain.from_iterable(parts), left_out)

    # Persistent workers keep their first copy.
    lasting = (each for each in data if isinstance(each, DataLoader) and each.persistent_workers)
    copied = {id(each) for _, each in within(lasting)}
    return {p: o for p, o in within(data) if not (isinstance(o, left_out) or id(o) in copied)}


def _is_own_callback(callback: object) -> bool:
    return not any(_is_a_frameworks(k) and k.__base__ is not object for k in type(callback).__mro__)


def _is_a_frameworks(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in (*FRAMEWORKS, "memguard_callbacks")
