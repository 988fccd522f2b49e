"""Wraps a trainer's strategy so that steps that run out of memory are recovered."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from memguard_callbacks.adapters.lightning.obstacles import is_sharding, obstacle, restart_obstacle
from memguard_callbacks.adapters.lightning.phases import HOOKS, phase_of
from memguard_callbacks.adapters.lightning.trainer import LightningTrainer
from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.patching import Around, Function, patch
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.ladder import Recovery
from memguard_callbacks.recovery.refusal import (
    Refusal,
    announce_no_retry,
    unsupported,
)
from memguard_callbacks.run import Run
from memguard_callbacks.torch_engine.arrays import TorchArrays
from memguard_callbacks.torch_engine.below.update import Updates
from memguard_callbacks.torch_engine.distributed.ddp import IN_COMMUNICATION
from memguard_callbacks.torch_engine.distributed.fsdp import IN_FSDP, is_fsdps_own
from memguard_callbacks.torch_engine.ladder import (
    ladder,
    listed_shortfall,
    protection_for,
    shortfall,
)
from memguard_callbacks.torch_engine.lazy.protection import LazyProtection
from memguard_callbacks.torch_engine.lazy.syncs import Syncs
from memguard_callbacks.torch_engine.step import TorchStep
from memguard_callbacks.torch_engine.undo.snapshot import BatchBackup

if TYPE_CHECKING:
    import pytorch_lightning as pl

_BATCH_TOO_LARGE = "the batch itself does not fit on the device."


@dataclass
class _HostBatch:
    """A batch as it was on the host, for a phase in which copying it whole has failed."""

    batch: Batch
    to_device: Callable[[Batch], Batch]
    is_foreseen_to_fail: bool = False
    error: BaseException | None = None


class LightningRunner:
    def __init__(self, run: Run, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._torch = LightningTrainer(trainer)
        self._retries = run.settings.retry_oom
        self._attempts = Attempts(run)
        self._splits_first = run.settings.split_step == "first"
        self._protection = protection_for(self._torch, self._attempts)
        self._updates = Updates(self._attempts)
        remedies = functools.partial(ladder, self._protection)
        self._recovery = Recovery(self._attempts, TorchArrays(has_row_lists=True), remedies)
        self._restart_obstacles: dict[Phase, str | None] = {}
        self._obstacles: dict[Phase | None, str | None] = {}
        self._on_host: _HostBatch | None = None
        self._phases_cut_on_host: set[Phase] = set()
        self._awaiting_backward: TorchStep | None = None
        self._has_piece_gradients = False
        strategy = trainer.strategy
        # An operation on a shard may communicate, so none is tried again.
        self._protects_updates = not is_sharding(strategy)
        seams: list[tuple[object, str, Around]] = [
            *((strategy, hook, functools.partial(self._step, p)) for p, hook in HOOKS.items()),
            (strategy, "batch_to_device", self._batch_to_device),
            (strategy, "optimizer_step", self._optimizer_step),
            (trainer.precision_plugin, "backward", self._backward),
        ]
        for owner, name, around in seams:
            run.cleanup.enter_context(patch(owner, name, around))
        if isinstance(self._protection, LazyProtection):
            run.cleanup.callback(_keep_the_reason, trainer, self._protection.syncs)

    def forget_model(self) -> None:
        self._torch.forget_model()
        self._protection.forget_model()
        self._updates.forget_model()

    # The seams

    def _batch_to_device(self, move: Function, batch: Batch, *args: Any, **kwargs: Any) -> Batch:
        self._on_host, phase, attempts = None, phase_of(self._trainer), self._attempts
        if phase is None or self._must_run_whole(phase) or self._restart_obstacles[phase]:
            return self._whole_only(phase, move, batch, *args, **kwargs)

        def to_device(rows: Batch) -> Batch:
            return move(rows, *args, **kwargs)

        backup = BatchBackup(batch)
        if phase in self._phases_cut_on_host:
            fails = self._recovery.foresees_failure(self._new_step(phase, batch, to_device))
            self._on_host = _HostBatch(backup.batch, to_device, fails)
            if fails:
                return batch
        moved, error = attempts.attempt(attempts.limited, to_device, batch)
        if error is None:
            return moved
        attempts.undo(error, backup.check)
        self._phases_cut_on_host.add(phase)
        self._on_host = _HostBatch(backup.batch, to_device, error=error)
        return backup.batch

    def _step(self, phase: Phase, original: Function, *args: Any, **kwargs: Any) -> Output:
        on_host, self._on_host, self._awaiting_backward = self._on_host, None, None
        self._has_piece_gradients = False
        if not args or self._must_run_whole(phase):
            return self._whole_only(phase, original, *args, **kwargs)
        if self._restart_obstacles[phase]:
            return self._run_once(phase, args[0], functools.partial(original, *args, **kwargs))

        def call(rows: Batch) -> Output:
            if on_host:
                rows = args[0] if rows is on_host.batch else on_host.to_device(rows)
            return original(rows, *args[1:], **kwargs)

        step = self._new_step(phase, on_host.batch if on_host else args[0], call)
        error = on_host.error if on_host else None
        fails = on_host.is_foreseen_to_fail if on_host else self._recovery.foresees_failure(step)
        if fails or error:
            step.obstacle_below = _BATCH_TOO_LARGE if on_host else None
            self._attempts.refusing(IN_COMMUNICATION, self._torch.replica.begin_forward)
        else:
            protected = self._protection.begin(phase, step.batch, is_wary=not self._splits_first)
            whole = (lambda: step.run(protected.forward())) if protected else step.run
            output, error = self._attempts.attempt(whole)
            if error is None:
                if step.training and output is not None:
                    self._awaiting_backward = step
                else:
                    self._finish(phase)
                return output
            self._give_up_below(step)
        if step.training:
            self._torch.drop_stale_gradients()
        return self._as_step_output(self._recover(step, error))

    def _backward(self, original: Function, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        step, self._awaiting_backward = self._awaiting_backward, None
        if self._has_piece_gradients:
            self._has_piece_gradients = False
            return self._attempts.refusing(IN_COMMUNICATION, self._deliver)
        backward = functools.partial(original, loss, *args, **kwargs)
        if self._restart_obstacles.get("training") and not self._must_run_whole("training"):
            return self._backward_once(backward)
        if step is None:
            return self._attempts.limited(backward)
        if protected := self._protection.step:
            with protected.backward():
                error = step.attempt_backward(loss, backward)
        else:
            error = step.attempt_backward(loss, backward)
        if error is None:
            return self._finish("training") if protected else None
        self._give_up_below(step)
        self._recover(step, error)  # Lightning keeps the output of the whole forward pass.
        try:
            return self._deliver()
        except Refusal as refusal:
            reason = str(refusal)
        self._attempts.refuse(error, reason)

    def _optimizer_step(
        self, original: Function, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any
    ) -> object:
        try:
            if self._updates.is_at_risk(optimizer) or self._attempts.limit.is_set:
                return self._update_with_care(original, optimizer, *args, **kwargs)
            return original(optimizer, *args, **kwargs)
        except Exception as error:
            # Hooks such as `on_after_backward` run within this call too.
            causes = self._attempts.run.causes
            if not self._must_run_whole("training") and not causes.is_outside_step(error):
                self._updates.refuse_if_ran_out(optimizer, error)
            raise

    def _update_with_care(
        self, original: Function, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any
    ) -> object:
        is_guarded = self._protects_updates and not self._must_run_whole("training")
        is_at_risk = is_guarded and self._updates.is_at_risk(optimizer)
        with self._updates.protecting(optimizer) if is_at_risk else nullcontext():
            if self._attempts.limit.is_set:
                return self._update_limited(original, optimizer, *args, **kwargs)
            return original(optimizer, *args, **kwargs)

    def _update_limited(
        self,
        original: Function,
        optimizer: torch.optim.Optimizer,
        closure: Callable[[], object],
        *args: Any,
        **kwargs: Any,
    ) -> object:
        with ExitStack() as limited:

            def then_limit() -> object:  # The step itself runs inside the closure.
                limited.close()
                loss = closure()
                limited.enter_context(self._attempts.limit)
                return loss

            return original(optimizer, then_limit, *args, **kwargs)

    # Steps that can't be recovered

    def _must_run_whole(self, phase: Phase) -> bool:
        if phase not in self._obstacles:
            self._obstacles[phase] = found = obstacle(self._trainer, HOOKS[phase])
            self._restart_obstacles[phase] = restart_obstacle(self._trainer, HOOKS[phase])
            if found:
                announce_no_retry(self._attempts.run, found)
        # Lightning's batch size finder, which needs the errors, takes all callbacks away.
        return not self._retries or bool(self._obstacles[phase]) or not self._trainer.callbacks

    def _whole_only(self, phase: Phase | None, call: Function, *args: Any, **kwargs: Any) -> Output:
        found = self._obstacles.get(phase) if self._retries else None
        with self._attempts.limit:
            if found:
                return self._attempts.refusing(unsupported(found), call, *args, **kwargs)
            return call(*args, **kwargs)

    def _run_once(self, phase: Phase, batch: Batch, call: Callable[[], Output]) -> Output:
        """A step whose code can't be run again has only the remedies below it."""
        protected = self._protection.begin(phase, batch)
        try:
            with self._attempts.limit, protected.forward() if protected else nullcontext():
                output = call()
        except Exception as error:
            self._refuse_restart(phase, error)
            raise
        if phase != "training" or not self._torch.module.automatic_optimization:
            self._finish(phase)
        return output

    def _refuse_restart(self, phase: Phase, error: Exception) -> None:
        protected, reason = self._protection.step, unsupported(self._restart_obstacles[phase] or "")
        self._protection.abandon()
        if is_fsdps_own(error):
            reason = IN_FSDP
        elif protected:
            reason += listed_shortfall(protected)
        self._attempts.refuse_if_ran_out(error, reason)

    def _backward_once(self, backward: Callable[[], None]) -> None:
        if not self._torch.module.automatic_optimization:  # This is within the step.
            return backward()
        protected = self._protection.step
        try:
            with self._attempts.limit, protected.backward() if protected else nullcontext():
                backward()
        except Exception as error:
            self._refuse_restart("training", error)
            raise
        return self._finish("training")

    # Recovered steps

    def _finish(self, phase: Phase) -> None:
        if self._protection.step and self._protection.finish():
            self._attempts.run.count_recovered(phase)

    def _give_up_below(self, step: TorchStep) -> None:
        if protected := self._protection.step:
            step.obstacle_below = shortfall(protected) if protected.has_tried_all else None
            self._protection.abandon()

    def _new_step(self, phase: Phase, batch: Batch, call: Callable[[Batch], Output]) -> TorchStep:
        return TorchStep(self._torch, self._attempts, phase, batch, call)

    def _recover(self, step: TorchStep, error: BaseException | None) -> Output:
        module = self._torch.module
        # `self.log` reads it, and we may be in backward.
        hook, module._current_fx_name = module._current_fx_name, HOOKS[step.phase]
        try:
            return self._recovery.recover(step, error)
        finally:
            module._current_fx_name = hook

    def _as_step_output(self, output: Output) -> Output:
        """Lightning will call backward on the loss. That call then delivers the gradients."""
        parameters = []
        if self._trainer.training and output is not None:
            (output["loss"] if isinstance(output, Mapping) else output).requires_grad_()
            self._has_piece_gradients = True
            parameters = self._torch.gradients.parameters
        self._torch.replica.end_forward(parameters)
        return output

    def _deliver(self) -> None:
        self._torch.replica.end_backward(finished=self._torch.gradients.deliver())


def _keep_the_reason(trainer: "pl.Trainer", syncs: Syncs) -> None:
    """The teardown copies tensors to the host. If they are dead, its error would hide ours."""
    patched = ExitStack()

    def tear_down(original: Function) -> None:
        with patched, suppress(RuntimeError):
            original()

    if syncs.has_failed:
        patched.enter_context(patch(trainer, "_teardown", tear_down))
