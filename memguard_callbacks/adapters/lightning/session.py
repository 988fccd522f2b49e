"""Following a Lightning `fit`, `validate`, `test` or `predict`."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
from typing import TYPE_CHECKING

import torch

from memguard_callbacks.adapters.lightning import causes, loggers, private_names
from memguard_callbacks.adapters.lightning.checkpoints import saves
from memguard_callbacks.adapters.lightning.resume import LightningFit
from memguard_callbacks.adapters.lightning.view import LightningView
from memguard_callbacks.adapters.torch_shared import alarm
from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.probes.sampling import Sample
from memguard_callbacks.recovery.errors import announce_no_retry
from memguard_callbacks.rescue.rescue import Rescue
from memguard_callbacks.run import NewRun, Run
from memguard_callbacks.trainer_view import Task

if TYPE_CHECKING:
    import pytorch_lightning as pl

    from memguard_callbacks.adapters.lightning.steps import LightningRunner

_TASKS: dict[str, Task] = {
    "fit": "fit",
    "validate": "evaluate",
    "test": "evaluate",
    "predict": "predict",
}


class LightningSession:
    """Attaches the guard's features to one run, and passes the trainer's hooks on to it."""

    def __init__(self, trainer: pl.Trainer, run: Run) -> None:
        self._trainer = trainer
        self._run = run
        self._runner = _new_runner(run, trainer)
        self._stage: object = None
        self._counts_steps = True

    @classmethod
    def open(
        cls, guard: pl.Callback, trainer: pl.Trainer, stage: str, new_run: NewRun
    ) -> LightningSession | None:
        """Start guarding, unless an earlier guard in the trainer's list already does."""
        guards = (c for c in trainer.callbacks if c.state_key == guard.state_key)
        if next(guards, guard) is not guard:
            return None
        run = new_run(LightningView(trainer), _TASKS[getattr(stage, "value", stage)])
        if run.task == "fit":
            with run.feature(Rescue.feature):
                LightningFit(run, trainer)
        run.causes.scene = causes.scene_of(trainer)
        with run.feature("ending all ranks when one fails"):
            alarm.attach(run, lambda: trainer.interrupted)
        with run.feature("explaining a spawned rank's errors"):
            _close_on_error_if_spawned(run, trainer)
        with run.feature("the disk guard"):
            saves.attach(run, trainer)
        with run.feature("the loggers' disk guard"):
            loggers.attach(run, trainer)
        run.start()
        return cls(trainer, run)

    def begin_step(self) -> None:
        epoch, stage = self._trainer.current_epoch, self._trainer.state.stage
        if epoch != self._run.epoch or stage is not self._stage:
            self._run.epoch, self._stage = epoch, stage
            self._counts_steps = not self._validating_within_fit()
            if self._runner:
                self._runner.forget_model()
        if sample := self._run.begin_step(self._counts_steps):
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
        with log_errors("updating callback_metrics"):
            tensors = {key: torch.tensor(value, device="cpu") for key, value in logs.items()}
            trainer.callback_metrics.update(tensors)
        for logger in trainer.loggers if to_loggers else ():
            with log_errors("logging memory"):
                step = trainer.global_step
                logger.log_metrics({**logs, "epoch": trainer.current_epoch}, step=step)


def _new_runner(run: Run, trainer: pl.Trainer) -> LightningRunner | None:
    if not run.settings.retry_oom and run.settings.host_limit is None:
        return None
    try:
        from memguard_callbacks.adapters.lightning.steps import LightningRunner

        private_names.check(trainer)
    except (AttributeError, ImportError) as error:
        announce_no_retry(run, f"with these versions of Lightning and torch ({error!r})")
        return None
    return LightningRunner(run, trainer)


def _close_on_error_if_spawned(run: Run, trainer: pl.Trainer) -> None:
    """Show a spawned or forked rank's run its own exceptions. Lightning tells only the parent."""
    if trainer.strategy.launcher is None or multiprocessing.parent_process() is None:
        return

    def closing_on_error(original: Function, *args: object, **kwargs: object) -> object:
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            run.close(error)
            raise

    # For an error anywhere else. Such a process runs no `atexit` function.
    at_exit = multiprocessing.util.Finalize(None, run.close, (), {"status": "failed"}, 0)
    run.cleanup.callback(at_exit.cancel)
    run.cleanup.enter_context(patch(trainer.strategy, "setup", closing_on_error))
    run.cleanup.enter_context(patch(trainer, "_run_stage", closing_on_error))
