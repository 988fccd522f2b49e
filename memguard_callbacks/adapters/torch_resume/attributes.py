"""What a fit changes on its torch modules, callbacks and data sets, and no `state_dict` has."""

import itertools
from collections.abc import Collection
from types import FunctionType, MethodType

import torch
from torch.utils.data import DataLoader, IterableDataset

from memguard_callbacks.adapters.torch_resume.buffers import Buffers
from memguard_callbacks.adapters.torch_resume.helpers import Helpers
from memguard_callbacks.adapters.torch_resume.modules import parts_of
from memguard_callbacks.causes.stack import FRAMEWORKS
from memguard_callbacks.probes.tensors import buffers_of, size_of
from memguard_callbacks.rescue.attributes import Attributes, Values
from memguard_callbacks.rescue.hyperparameters import Hyperparameters
from memguard_callbacks.rescue.state import State, objects_in


class TorchAttributes:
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
        callbacks: Collection[object] = (),
        data: Collection[object] = (),
        internals: Collection[str] = (),
    ) -> None:
        parts = dict(parts_of(module))
        stock = {name: part for name, part in parts.items() if _is_a_frameworks(type(part))}
        own = [*(parts[n] for n in parts if n not in stock), *filter(_is_own_callback, callbacks)]
        skipped = {*vars(torch.nn.Module()), *internals}
        self.hyperparameters = Hyperparameters(stock | _data_objects(data, module), skipped)
        self._buffers = Buffers(module)
        self._helpers = Helpers(module, own, [c for c in callbacks if not _is_own_callback(c)])
        self.plain = Attributes(
            own,
            room=lambda: 2 * size_of(buffers_of(module.parameters())),
            skipped=skipped,
            weights=lambda: buffers_of([*module.parameters(), *module.buffers()]),
        )

    def capture(self) -> State:
        return {
            "hyperparameters": self.hyperparameters.capture(),
            "buffers": self._buffers.capture(),
            "helpers": self._helpers.capture(),
            "plain": self.plain.capture(),
        }

    def restore_early(self, state: State, numbers: Values) -> None:
        """Restore what the hooks at an epoch's start may read. They may build the rest."""
        self.hyperparameters.restore(state["hyperparameters"])
        self.plain.restore_early(state["plain"], numbers)

    def restore(self, state: State) -> list[str]:
        """Restore all that `capture` has returned, and name the helpers that aren't there."""
        self.hyperparameters.restore(state["hyperparameters"])
        self._buffers.restore(state["buffers"])
        self.plain.restore(state["plain"])
        return self._helpers.restore(state["helpers"])


def _data_objects(data: Collection[object], module: torch.nn.Module) -> dict[str, object]:
    """Return the data sets, transforms and collators on which a hook's change takes effect."""
    # A stream is read again from its pass's start. The others lead to all that the script holds.
    left_out = IterableDataset, DataLoader, FunctionType, MethodType, type(module)

    parts = ((o.dataset, o.collate_fn) if isinstance(o, DataLoader) else (o,) for o in data)
    found = objects_in(itertools.chain.from_iterable(parts), left_out)
    return {path: each for path, each in found if not isinstance(each, left_out)}


def _is_own_callback(callback: object) -> bool:
    return not any(_is_a_frameworks(k) and k.__base__ is not object for k in type(callback).__mro__)


def _is_a_frameworks(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in (*FRAMEWORKS, "memguard_callbacks")
