"""A Lightning trainer, as the torch engine sees it."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel

from memguard_callbacks.adapters.lightning.logged_values import ResultsSnapshot
from memguard_callbacks.adapters.lightning.phases import HOOKS, loaders_batch_sizes
from memguard_callbacks.adapters.lightning.view import package_of
from memguard_callbacks.aliases import Phase
from memguard_callbacks.torch_engine.distributed.ddp import DdpReplica, Replica
from memguard_callbacks.torch_engine.trainer import TorchTrainer

if TYPE_CHECKING:
    import pytorch_lightning as pl

_SET_BY_LOGGING = {"_current_fx_name", "_metric_attributes"}
_SET_LATER = {"_hparams", "_hparams_initial"}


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

    def new_replica(self) -> Replica:
        model = self._trainer.strategy.model
        if isinstance(model, DistributedDataParallel):
            return DdpReplica(model, self._bypassing_ddp)
        return Replica()

    def drop_stale_gradients(self) -> None:
        """Lightning zeroes the last update's gradients only after the forward pass."""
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
