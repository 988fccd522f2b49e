"""Hands a trainer's steps, backward passes and updates to the torch engine."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch

from memguard_callbacks.adapters.lightning.obstacles import obstacle, restart_obstacle
from memguard_callbacks.adapters.lightning.trainer import HOOKS, LightningTrainer, phase_of
from memguard_callbacks.adapters.torch_shared.runner import StepRunner
from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.patching import Around, Function, patch
from memguard_callbacks.reasons import has_reason
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.run import Run
from memguard_callbacks.torch_engine.undo import BatchBackup
from memguard_callbacks.xla_engine.protection import LazyProtection
from memguard_callbacks.xla_engine.syncs import Syncs

if TYPE_CHECKING:
    import pytorch_lightning as pl


class LightningRunner:
    """Patches a trainer's strategy for one run."""

    def __init__(self, run: Run, trainer: "pl.Trainer") -> None:
        self._trainer, self._settings = trainer, run.settings
        self._torch = LightningTrainer(trainer)
        self._runner = StepRunner(Attempts(run), self._torch)
        self._obstacles: dict[Phase, tuple[str | None, str | None]] = {}
        self._to_device: Callable[[Batch], Batch] | None = None
        self._awaits_backward = False
        strategy = trainer.strategy
        seams: list[tuple[object, str, Around]] = [
            *((strategy, hook, functools.partial(self._step, p)) for p, hook in HOOKS.items()),
            (strategy, "optimizer_step", self._optimizer_step),
            (strategy, "load_optimizer_state_dict", self._load_optimizers),
            (trainer.precision_plugin, "backward", self._backward),
        ]
        if self._torch.device.type != "cpu" or self._settings.split_step != "never":
            seams.append((strategy, "batch_to_device", self._batch_to_device))
        for owner, name, around in seams:
            run.cleanup.enter_context(patch(owner, name, around))
        if isinstance(protection := self._runner.protection, LazyProtection):
            run.cleanup.callback(_keep_the_reason, run, trainer, protection.syncs)

    def forget_model(self) -> None:
        self._runner.forget_model()

    def _batch_to_device(self, move: Function, batch: Batch, *args: Any, **kwargs: Any) -> Batch:
        self._to_device, attempts = None, self._runner.attempts

        def to_device(rows: Batch) -> Batch:
            return move(rows, *args, **kwargs)

        if (phase := phase_of(self._trainer)) is None or not self._is_guarded(phase):
            return attempts.limited(to_device, batch)
        if self._settings.split_step == "never" or self._obstacles[phase][1]:
            return self._runner.move_batch(phase, batch, to_device)
        backup = BatchBackup(batch)
        moved, error = attempts.attempt(attempts.limited, to_device, batch)
        if error is None:
            return moved
        attempts.undo(error, backup.check)
        self._to_device = to_device  # It stays on the host, where its microbatches are cut.
        self._runner.fail_next_step(error)
        return backup.batch

    def _step(self, phase: Phase, original: Function, *args: Any, **kwargs: Any) -> Output:
        to_device, self._to_device, self._awaits_backward = self._to_device, None, False
        if not args or not self._is_guarded(phase):
            whole = functools.partial(original, *args, **kwargs)
            return self._runner.run_unguarded(whole, self._obstacles.get(phase, [None])[0])

        def step(rows: Batch) -> Output:
            return original(to_device(rows) if to_device else rows, *args[1:], **kwargs)

        unrepeatable = self._obstacles[phase][1]
        if phase == "training" and not self._torch.module.automatic_optimization:
            return self._runner.run(phase, args[0], functools.partial(step, args[0]), unrepeatable)
        output = self._runner.forward(phase, args[0], step, unrepeatable)
        self._awaits_backward = phase == "training"
        return output

    def _backward(self, original: Function, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        backward = functools.partial(original, loss, *args, **kwargs)
        if self._awaits_backward:
            self._awaits_backward = False
            self._runner.backward(loss, backward)
        else:
            self._runner.attempts.limited(backward)

    def _optimizer_step(
        self,
        original: Function,
        optimizer: torch.optim.Optimizer,
        closure: Callable[[], object],
        *args: Any,
        **kwargs: Any,
    ) -> object:
        if not self._is_guarded("training"):
            return original(optimizer, closure, *args, **kwargs)
        return self._runner.update_with_closure(
            optimizer, lambda closure: original(optimizer, closure, *args, **kwargs), closure
        )

    def _load_optimizers(self, original: Function, *args: Any, **kwargs: Any) -> None:
        optimizers = self._trainer.optimizers
        is_guarded = optimizers and self._settings.retry_oom
        with self._runner.loading_state(optimizers[0]) if is_guarded else nullcontext():
            original(*args, **kwargs)

    def _is_guarded(self, phase: Phase) -> bool:
        if (found := self._obstacles.get(phase)) is None:
            trainer, hook = self._trainer, HOOKS[phase]
            found = self._obstacles[phase] = (
                obstacle(trainer),
                restart_obstacle(trainer, hook),
            )
        # Lightning's batch size finder, which needs the errors, takes all callbacks away.
        return self._settings.retry_oom and not found[0] and bool(self._trainer.callbacks)


def _keep_the_reason(run: Run, trainer: "pl.Trainer", syncs: Syncs) -> None:
    """Mute Lightning's teardown after a refusal on torch_xla, since its error would hide ours.

    It copies tensors to the host, which fails if they are dead, or still too large to compute.
    """
    patched = ExitStack()

    def tear_down(original: Function) -> None:
        with patched, suppress(RuntimeError):
            original()

    if syncs.has_failed or (run.error and has_reason(run.error)):
        patched.enter_context(patch(trainer, "_teardown", tear_down))
