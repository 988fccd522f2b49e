"""Follows a Lightning `fit`, `validate`, `test` or `predict`."""

from collections.abc import Callable
from typing import Any

import torch

from memguard_callbacks.events import contained
from memguard_callbacks.lightning import checkpoints, rescue
from memguard_callbacks.lightning.runner import LightningRunner
from memguard_callbacks.run import Run
from memguard_callbacks.sampling import Sample

_TASKS = {"fit": "fit", "validate": "evaluate", "test": "evaluate", "predict": "predict"}


class LightningSession:
    def __init__(self, guard: Any, trainer: Any, run: Run) -> None:
        self._trainer = trainer
        self._run = run
        self._runner: LightningRunner | None = None
        self._epoch_under_way: tuple[int, bool] | None = None
        if run.settings.retry_oom or run.settings.host_limit is not None:
            self._runner = LightningRunner(run, trainer, lambda: guard in trainer.callbacks)

    @classmethod
    def open(
        cls, guard: Any, trainer: Any, stage: str, new_run: Callable[..., Run]
    ) -> "LightningSession | None":
        """Start guarding, unless an earlier guard in the trainer's list already does."""
        guards = (c for c in trainer.callbacks if c.state_key == guard.state_key)
        if next(guards, guard) is not guard:
            return None
        task = _TASKS[getattr(stage, "value", stage)]
        run = new_run(trainer, framework="lightning", backend="torch", task=task)
        with contained("guarding saves"):
            checkpoints.attach(run, trainer)
        rescue.attach(run, trainer)
        run.start()
        return cls(guard, trainer, run)

    def begin_step(self, batch_index: int) -> None:
        self._run.epoch = self._trainer.current_epoch
        if self._runner:
            self._runner.batch_index = batch_index
            if (now := (self._run.epoch, self._trainer.training)) != self._epoch_under_way:
                self._epoch_under_way = now
                self._runner.forget_model()
        if sample := self._run.begin_step(counted=not self._validating_within_fit()):
            self._publish(sample)

    def end_epoch(self) -> None:
        if not self._validating_within_fit():
            self._publish(self._run.end_epoch())
        elif not self._trainer.sanity_checking:
            # For callbacks that monitor a key when validation ends.
            self._publish(self._run.sample(), to_loggers=False)

    def close(self, error: BaseException | None = None) -> None:
        self._run.close(error)

    def _validating_within_fit(self) -> bool:
        return self._run.task == "fit" and not self._trainer.training

    def _publish(self, sample: Sample, to_loggers: bool = True) -> None:
        # Not through `self.log`: prediction forbids it, and it would change what `test` returns.
        trainer, logs = self._trainer, sample.logs()
        with contained("updating callback_metrics"):
            tensors = {key: torch.tensor(value, device="cpu") for key, value in logs.items()}
            trainer.callback_metrics.update(tensors)
        for logger in trainer.loggers if to_loggers else ():
            with contained("logging memory"):
                step = trainer.global_step
                logger.log_metrics({**logs, "epoch": trainer.current_epoch}, step=step)
