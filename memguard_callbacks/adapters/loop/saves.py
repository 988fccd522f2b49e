"""The disk guard for `torch.save`, where that saves a protected model's state to a path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memguard_callbacks import nests
from memguard_callbacks.adapters.loop.trainer import Models
from memguard_callbacks.aliases import Nest
from memguard_callbacks.events import EventLog, log_errors
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.settings import Settings
from memguard_callbacks.storage.guarded_save import save_alone
from memguard_callbacks.storage.writer import is_writing

_DEEPEST_STATE = 3


@contextmanager
def guarding_saves(models: Models, settings: Settings, log: EventLog) -> Iterator[None]:
    """Send each `torch.save` of a protected model's state to a path through the disk guard."""

    def save(original: Function, obj: Nest, f: Nest, *args: Nest, **kwargs: Nest) -> None:
        is_ours = False
        with log_errors("looking into what is saved"):
            is_ours = _is_plain_path(f) and not is_writing() and _holds_state(obj, models)
        if not is_ours:
            return original(obj, f, *args, **kwargs)

        def write(path: str) -> None:
            original(obj, path, *args, **kwargs)

        save_alone(os.path.abspath(f), write, None, settings.on_disk_full, settings.spill_dir, log)

    with patch(torch, "save", save):
        yield


def _is_plain_path(path: object) -> bool:
    """Return whether `path` is a regular file, or a new one in an existing folder."""
    if not isinstance(path, (str, os.PathLike)):
        return False
    is_new = not os.path.lexists(path) and os.path.isdir(os.path.dirname(path) or os.curdir)
    return is_new or os.path.isfile(path)


def _holds_state(saved: Nest, models: Models) -> bool:
    """Return whether `saved` has a protected model's weights.

    They are matched by name and shape, so that a copy on the CPU counts too.
    """
    weights = {
        (name.rpartition("module.")[2], weight.shape)
        for model in models.alive()
        for name, weight in model.named_parameters()
    }

    def holds(item: Nest, depth: int) -> bool:
        if isinstance(item, torch.nn.Module):
            return any(module in models.alive() for module in item.modules())
        for key, inner in (nests.children(item) or {}).items():
            if torch.is_tensor(inner):
                name = str(key).removeprefix("_orig_mod.").rpartition("module.")[2]
                if not inner.is_nested and (name, inner.shape) in weights:
                    return True
            elif depth and holds(inner, depth - 1):
                return True
        return False

    return holds(saved, _DEEPEST_STATE)
