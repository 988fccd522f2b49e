"""What saving and resuming have in common for Lightning, transformers and a torch loop."""

import functools
import os
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import torch
from torch.utils.data import DataLoader

from memguard_callbacks.adapters.torch_resume import modules
from memguard_callbacks.adapters.torch_resume.attributes import TorchAttributes
from memguard_callbacks.adapters.torch_resume.loaders import Loaders
from memguard_callbacks.patching import Around, Function, patch
from memguard_callbacks.rescue.fit import Backup, ResumableFit
from memguard_callbacks.rescue.rescue import Rescue
from memguard_callbacks.rescue.state import State
from memguard_callbacks.run import Run
from memguard_callbacks.storage.guarded_save import guarded_save
from memguard_callbacks.storage.writer import is_writing

T = TypeVar("T")


class TorchFit(ResumableFit):
    """A fit of a torch module on `DataLoader`s, whose ranks share torch's process group."""

    @property
    def module(self) -> torch.nn.Module:
        """Return what is trained."""
        raise NotImplementedError

    def weights_digest(self) -> str:
        return modules.weights_digest(self.module.parameters())

    def backups(self) -> list[Backup]:
        return [modules.Backup.of_buffers(self.module), self._attributes.plain.backup()]

    def from_rank_zero(self, value: T) -> T:
        values = [value]
        if self._run.trainer.place:
            torch.distributed.broadcast_object_list(values)
        return values[0]

    def _attach(
        self, run: Run, seams: Iterable[tuple[object, str, Around]], accumulated: int = 1
    ) -> None:
        """Make the fit's `Rescue`, and follow its loaders and the script's saves.

        Args:
            seams: The trainer's functions in which the points lie, as `patch` takes them.
            accumulated: The batches in one update.
        """
        self._run, self._rescue = run, Rescue(run, self)
        self._loaders = Loaders(run, self._place_in_training, accumulated)
        self._attributes = TorchAttributes(torch.nn.Module())
        if run.settings.resume:
            noting = functools.partial(_note_save, run)
            run.cleanup.enter_context(patch(torch, "save", noting, this_thread=True))
        for seam in seams:
            run.cleanup.enter_context(patch(*seam))

    def _follow_attributes(
        self, callbacks: Collection[object], data: Collection[object], skipped: Collection[str] = ()
    ) -> None:
        """Note the user's attributes as the fit begins, so that a save has those that change."""
        if self._rescue.has_place:
            with self._run.feature("saving your modules' and callbacks' attributes"):
                self._attributes = TorchAttributes(self.module, callbacks, data, skipped)
                self._loaders.hyperparameters = self._attributes.hyperparameters

    def _restore_attributes(self, state: State) -> None:
        self._rescue.report_unmade(self._attributes.restore(state))

    def _place_in_training(self, loader: DataLoader) -> int | None:
        """Return a loader's place among the training loaders, if it is being read for a step."""
        return None

    def _write(self, path: str, write: Callable[[str], object], size: int | None = None) -> None:
        guarded_save(path, write, size=size, spill_dir=self._run.settings.spill_dir)


def load(path: str, mmap: bool = True) -> State:
    """Load one of the guard's own checkpoints onto the host."""
    return torch.load(path, map_location="cpu", mmap=mmap, weights_only=False)


def _note_save(run: Run, original: Function, *args: object, **kwargs: object) -> None:
    """Note a file that the script saves itself, which it may load again after the fit."""
    original(*args, **kwargs)
    path = kwargs.get("f", args[1] if args[1:] else None)
    if isinstance(path, (str, os.PathLike)) and not is_writing():
        path = os.path.abspath(path)
        run.overwritten_files = [*(p for p in run.overwritten_files if p != path), path][-2:]
