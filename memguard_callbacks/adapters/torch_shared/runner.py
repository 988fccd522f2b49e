"""The one way in for every torch trainer: its steps, backward passes and updates."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NoReturn, TypeVar

import torch

from memguard_callbacks.adapters.torch_shared.repeats import RepeatedSteps
from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.reasons import has_reason
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import (
    TORN_WEIGHTS,
    UPDATE_DOES_NOT_FIT,
    announce_no_retry,
    release,
    unsupported,
)
from memguard_callbacks.torch_engine.arrays import detached
from memguard_callbacks.torch_engine.distributed import IN_FSDP, is_fsdps_own
from memguard_callbacks.torch_engine.graphs import free_graphs_in
from memguard_callbacks.torch_engine.protection import Protection
from memguard_callbacks.torch_engine.trainer import TorchTrainer, loss_in
from memguard_callbacks.xla_engine.protection import LazyProtection

T = TypeVar("T")
Step = Callable[[Batch], Output]
_open_runners: list["StepRunner"] = []


class StepRunner:
    """Runs the steps of one run. The user's code runs once, unless `split_step` allows more.

    A step that runs out of memory and can't be helped raises its original error, with the reason.

    Args:
        give_way: For a run that only `protect` has opened: ends it, as a trainer's run begins.
    """

    def __init__(
        self, attempts: Attempts, trainer: TorchTrainer, give_way: Callable[[], None] | None = None
    ) -> None:
        for other in () if give_way else tuple(_open_runners):
            if other.give_way:
                other.give_way()
        _open_runners.append(self)
        attempts.run.cleanup.callback(_open_runners.remove, self)
        self.attempts = attempts
        self.give_way: Callable[[], None] | None = give_way
        is_lazy = trainer.device.type == "xla"
        self.protection = (LazyProtection if is_lazy else Protection)(trainer, attempts)
        self._trainer = trainer
        attempts.run.causes.accounts.optimizer_state = trainer.optimizer_state
        self._repeats: RepeatedSteps | None = None
        if attempts.run.settings.split_step != "never":
            self._repeats = RepeatedSteps(attempts, trainer, self.protection)
        self._has_unguarded_steps = False
        self._obstacle: str | None = None

    def forget_model(self) -> None:
        """Drop what is known of the model, since callbacks may add or unfreeze layers."""
        self._trainer.forget_model()
        self.protection.forget_model()

    def move_batch(self, phase: Phase, batch: Batch, move: Step) -> Batch:
        """Copy a batch to the device, as the first part of its step."""
        self.protection.begin(phase, batch, is_early=True)
        return self._guarded(move, batch)

    def fail_next_step(self, error: BaseException) -> None:
        """Treat an OOM in copying a batch to the device as its step's, for `split_step`."""
        assert self._repeats
        self._repeats.early_failure = error

    def forward(
        self, phase: Phase, batch: Batch, step: Step, obstacle: str | None = None
    ) -> Output:
        """Run a step up to its loss. In training, call `backward` next unless it returns None.

        Args:
            obstacle: Why `split_step` can't serve it, in words that follow "can't retry a step".
        """
        self._obstacle = obstacle
        if self._repeats and not obstacle:
            return self._repeats.forward(phase, batch, step)
        self.protection.begin(phase, batch)
        output = self._guarded(step, batch)
        if phase != "training" or output is None:
            self.protection.finish()
        return output

    def backward(self, loss: torch.Tensor, backward: Callable[[], object]) -> Output | None:
        """Run the backward pass of the loss that `forward` has given, and end the step.

        Returns:
            The step's new output, if it had to be run again.
        """
        if self._repeats and not self._obstacle:
            return self._repeats.backward(loss, backward)
        self._guarded(backward)
        self.protection.finish()
        return None

    def train(self, batch: Batch, step: Step, obstacle: str | None = None) -> Output:
        """Run a training step and the trainer's backward pass. Returns the output, detached."""
        output = self.forward("training", batch, step, obstacle)
        loss, output = loss_in(output), detached(output)
        again = self.backward(loss, lambda: self._trainer.backward(loss))
        return output if again is None else detached(again)

    def run(
        self, phase: Phase, batch: Batch, step: Callable[[], T], obstacle: str | None = None
    ) -> T:
        """Run a step that calls backward itself if it trains, and so can't be run again."""
        self._obstacle = obstacle
        self.protection.begin(phase, batch)
        output = self._guarded(step)
        self.protection.finish()
        return output

    def run_part(self, call: Callable[[], T], obstacle: str) -> T:
        """Run a call or a backward pass of a step whose beginning and end the caller decides."""
        self._obstacle = obstacle
        return self._guarded(call)

    def run_between_steps(self, batch: Batch, call: Callable[[], T]) -> T:
        """Run a protected model's call as a step of its own, unless it is within one."""
        protection = self.protection
        if self._repeats or self._has_unguarded_steps or not isinstance(protection, Protection):
            return call()
        if protection.is_in_step or protection.is_active:
            return call()
        return self.run("prediction", batch, call, "of a model's call outside the trainer's steps")

    def run_unguarded(self, step: Callable[[], T], obstacle: str | None) -> T:
        """Run a step without OOM recovery, because of an `obstacle` or since the retry is off."""
        attempts, self._has_unguarded_steps = self.attempts, True
        with attempts.limit:
            if obstacle is None or not attempts.run.settings.retry_oom:
                return step()
            announce_no_retry(attempts.run, obstacle)
            return attempts.refusing(unsupported(obstacle), step)

    def update(self, optimizer: torch.optim.Optimizer, step: Callable[[], T]) -> T:
        """Run an optimizer's update. Within a step, it is a part of that step."""
        try:
            if self.protection.is_routine_update(optimizer):
                return step()
            with self.attempts.limit, self.protection.updating(optimizer):
                return step()
        except Exception as error:
            self._refuse_if_in_update(error)
            raise

    def update_with_closure(
        self,
        optimizer: torch.optim.Optimizer,
        step: Callable[[Callable[[], object]], T],
        closure: Callable[[], object],
    ) -> T:
        """Call `step(closure)`, and guard as an update what follows each call of the closure."""
        is_updating, contexts = False, None

        def then_update() -> object:
            nonlocal is_updating, contexts
            if contexts:
                contexts.close()
            is_updating, contexts = False, None
            loss, is_updating = closure(), True
            if not self.protection.is_routine_update(optimizer):
                (contexts := ExitStack()).enter_context(self.attempts.limit)
                contexts.enter_context(self.protection.updating(optimizer))
            return loss

        try:
            result = step(then_update)
        except BaseException as error:
            if contexts:
                contexts.__exit__(type(error), error, error.__traceback__)
            if is_updating:
                self._refuse_if_in_update(error)
            raise
        if contexts:
            contexts.close()
        return result

    def _refuse_if_in_update(self, error: BaseException) -> None:
        is_oom = isinstance(error, Exception) and self.attempts.oom_resource(error)
        is_new = is_oom and not has_reason(error)
        if is_new and not self.attempts.run.causes.is_outside_step(error):  # In a hook, say.
            self._refuse_update(error)

    def loading_state(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[object]:
        """Return a context that watches `load_state_dict`, whose state may not fit the device."""
        return self.protection.updating(optimizer, is_loading=True)

    def _refuse_update(self, error: BaseException) -> NoReturn:
        self.attempts.run.has_torn_weights = True
        self.attempts.refuse(error, f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS}")

    def _guarded(self, call: Callable[..., T], *args: Batch) -> T:
        try:
            if self.protection.is_routine:
                return call(*args)
            with self.attempts.limit:
                output = call(*args)
                self.protection.check()
            return output
        except BaseException as error:
            is_oom = isinstance(error, Exception) and self.attempts.oom_resource(error)
            refused = error if is_oom else self.protection.refusal_behind(error)
            if refused is None or has_reason(refused):
                self.protection.abandon()
                raise
        self.refuse(refused)

    def refuse(self, error: BaseException) -> NoReturn:
        """End the current step after an unrecoverable OOM, and raise it with the reason."""
        reason = self.protection.shortfall()
        optimizer = self._trainer.update_that_raised(error)
        if is_fsdps_own(error):
            reason = IN_FSDP
        free_graphs_in(error)
        release(error)
        self.protection.abandon()
        if optimizer:
            self._refuse_update(error)
        if self._obstacle and self._repeats:
            reason += f" split_step doesn't serve a step {self._obstacle}."
        self.attempts.refuse(error, reason, could_split=not (self._obstacle or self._repeats))


def trainers_runner() -> StepRunner | None:
    """Return the runner of the guarded trainer or `guard.loop` that is running, if one is."""
    return next((runner for runner in reversed(_open_runners) if runner.give_way is None), None)
