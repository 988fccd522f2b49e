"""A Lightning trainer as the torch engine sees it: its phases, backward pass and logged values."""

import functools
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel

from memguard_callbacks import nests
from memguard_callbacks.adapters.lightning.view import package_of
from memguard_callbacks.aliases import Phase
from memguard_callbacks.torch_engine.distributed import Replica
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo import LoggedValues

if TYPE_CHECKING:
    import pytorch_lightning as pl
    from pytorch_lightning.trainer.connectors.logger_connector import _LoggerConnector
    from pytorch_lightning.trainer.connectors.logger_connector.result import (
        _ResultCollection,
        _ResultMetric,
    )

HOOKS: dict[Phase, str] = {
    "training": "training_step",
    "validation": "validation_step",
    "test": "test_step",
    "prediction": "predict_step",
}
_PHASES: dict[str, Phase] = {
    "train": "training",
    "sanity_check": "validation",
    "validate": "validation",
    "test": "test",
    "predict": "prediction",
}
_LOADERS = {
    "training": "train_dataloader",
    "validation": "val_dataloaders",
    "test": "test_dataloaders",
    "prediction": "predict_dataloaders",
}
_SET_BY_LOGGING = {"_current_fx_name", "_metric_attributes"}
_SET_LATER = {"_hparams", "_hparams_initial"}


def phase_of(trainer: "pl.Trainer") -> Phase | None:
    # `trainer.training` and its kin are slow: they compare stages as lower-case text.
    return _PHASES.get(getattr(trainer.state.stage, "_value_", ""))


def loaders_batch_sizes(trainer: "pl.Trainer") -> list[int]:
    """Return the size of a full batch and then those of the last ones, if they are known."""
    nest = getattr(trainer, _LOADERS[phase_of(trainer) or "training"])
    loaders = [x for _, x in nests.leaves(nest) if isinstance(x, torch.utils.data.DataLoader)]
    sizes = {getattr(loader.batch_sampler, "batch_size", None) for loader in loaders}
    if len(sizes) != 1 or not (size := sizes.pop()):
        return []
    return [size, *(len(x.sampler) % size for x in loaders if isinstance(x.sampler, Sized))]


class ResultsSnapshot(LoggedValues):
    """A snapshot of what `self.log` had been given before a step."""

    def __init__(self, results: "_ResultCollection | None", connector: "_LoggerConnector") -> None:
        self._entries = {} if results is None else results
        self._connector = connector
        # Lightning replaces a logged value and never changes it in place.
        self._before = {key: entry.__dict__.copy() for key, entry in self._entries.items()}
        self._hook = connector._current_fx

    def restore(self) -> None:
        for key, entry in list(self._entries.items()):
            if _is_shared(entry):
                continue
            if key in self._before:
                vars(entry).update(self._before[key])
            else:
                del self._entries[key]
        # A hook's first log of an epoch clears its values, and shared ones aren't logged again.
        if not self.shared_since():
            self._connector._current_fx = self._hook

    def shared_since(self) -> dict[str, int]:
        counts = (
            (e.meta.name, e._update_count - self._before.get(key, {}).get("_update_count", 0))
            for key, e in self._entries.items()
            if _is_shared(e)
        )
        return {name: count for name, count in counts if count}


def _is_shared(entry: "_ResultMetric") -> bool:
    """Return whether logging to an entry is a collective, as with `sync_dist=True` on a step."""
    sync = entry.meta.sync
    return entry.is_tensor and entry.meta.on_step and sync.should and not sync.rank_zero_only


class LightningTrainer(TorchTrainer):
    log_method = "log"

    def __init__(self, trainer: "pl.Trainer") -> None:
        super().__init__(trainer.lightning_module, has_peers=trainer.world_size > 1)
        self.internals = _internals(package_of(trainer))
        self._trainer = trainer
        self._device = trainer.strategy.root_device  # The module is moved there only later.
        self._plain_backward = trainer.precision_plugin.backward
        self._stage = self._results = None

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self._trainer.optimizers

    def backward(self, loss: torch.Tensor) -> None:
        trainer = self._trainer
        loss = loss / trainer.accumulate_grad_batches
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            loss = scaler.scale(loss)
        self._plain_backward(loss, self.module, trainer.optimizers[0])

    def autocast_dtype(self) -> str | None:
        precision = str(self._trainer.precision)
        if "16" not in precision:
            return None
        return "bfloat16" if "bf16" in precision else "float16"

    def batch_sizes(self) -> Sequence[int]:
        return loaders_batch_sizes(self._trainer)

    @contextmanager
    def repeating(self, phase: Phase) -> Iterator[None]:
        module = self.module
        hook, module._current_fx_name = module._current_fx_name, HOOKS[phase]  # `log` reads it.
        try:
            yield
        finally:
            module._current_fx_name = hook

    def note_logs(self) -> ResultsSnapshot:
        # The trainer finds a stage's results by comparing stages as text, which is slow.
        if (stage := self._trainer.state.stage) is not self._stage:
            self._stage, self._results = stage, self._trainer._results
        return ResultsSnapshot(self._results, self._trainer._logger_connector)

    def forget_model(self) -> None:
        super().forget_model()
        self.module, self._stage = self._trainer.lightning_module, None

    @functools.cached_property
    def replica(self) -> Replica:
        model = self._trainer.strategy.model
        if isinstance(model, DistributedDataParallel):
            return Replica(model, self._bypassing_ddp)
        return Replica()

    def drop_stale_gradients(self) -> None:
        """Zero the last update's gradients, which Lightning does only after the forward pass."""
        trainer, helpers = self._trainer, package_of(self._trainer).utilities.model_helpers
        hooks = ("optimizer_zero_grad", "on_before_zero_grad")
        if any(helpers.is_overridden(hook, self.module) for hook in hooks):
            return
        if trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0:
            trainer.optimizers[0].zero_grad()

    @contextmanager
    def _bypassing_ddp(self) -> Iterator[None]:
        strategy = self._trainer.strategy
        ddp, strategy.model = strategy.model, strategy.model.module
        try:
            yield
        finally:
            strategy.model = ddp


@functools.cache
def _internals(package: ModuleType) -> frozenset[str]:
    return frozenset(vars(package.LightningModule())) - _SET_BY_LOGGING | _SET_LATER
