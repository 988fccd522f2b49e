"""Writes a Lightning checkpoint straight to its file, where a rename will make that atomic.

Lightning builds the whole file in RAM, and then again in TMPDIR. Either can be what runs out.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import fsspec  # type: ignore[import-untyped,import-not-found,unused-ignore]
import torch

from memguard_callbacks.aliases import Nest
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.paths import is_remote
from memguard_callbacks.storage.guarded_save import guarded_save
from memguard_callbacks.storage.workspace import is_workspace
from memguard_callbacks.storage.writer import is_writing

if TYPE_CHECKING:
    import pytorch_lightning as pl

# The last save is usually made after `fit` has returned, so the patch outlasts the run. It does
# nothing for a plugin that no guard has served.
_open_patches = ExitStack()
_spill_dirs: weakref.WeakKeyDictionary[pl.plugins.CheckpointIO, str | None] = (
    weakref.WeakKeyDictionary()
)


def serve(plugin: pl.plugins.CheckpointIO, stock_plugin: type, spill_dir: str | None) -> None:
    """Stream the saves that `plugin` makes through Lightning's own, in this run and after it."""
    _open_patch(stock_plugin)
    _spill_dirs[plugin] = spill_dir


def local_spelling(path: str | Path) -> str:
    """Return a local path as the operating system spells it; a remote one unchanged."""
    is_local = fsspec.utils.get_protocol(str(path)) in ("file", "local")
    return fsspec.core.strip_protocol(str(path)) if is_local else str(path)


@functools.cache
def _open_patch(stock_plugin: type) -> None:
    module = sys.modules[stock_plugin.__module__]
    write = functools.partial(_write, stock_plugin)
    _open_patches.enter_context(patch(module, "_atomic_save", write))


def _write(stock_plugin: type, original: Function, checkpoint: Nest, filepath: str | Path) -> None:
    path, stream = local_spelling(filepath), functools.partial(_stream, checkpoint)
    caller = sys._getframe(2).f_locals.get("self")
    is_served = isinstance(caller, stock_plugin) and any(caller is p for p in _spill_dirs)
    if is_writing() and any(map(is_workspace, Path(path).parts)):
        stream(path)
    elif is_served and not (is_writing() or is_remote(path) or _is_no_plain_file(path)):
        guarded_save(path, stream, spill_dir=_spill_dirs[caller])
    else:
        original(checkpoint, filepath)


def _is_no_plain_file(path: str) -> bool:
    """Return whether this is a link or the like, which Lightning renames over."""
    is_plain = os.path.isfile(path) and os.access(path, os.W_OK) and not os.path.islink(path)
    return os.path.lexists(path) and not is_plain


def _stream(checkpoint: Nest, path: str) -> None:
    # Given a name and not a file, torch would put that name into the archive.
    with open(path, "wb") as file:
        torch.save(checkpoint, file)
