"""Steps whose code may run again, because the user has asked for that with `split_step`."""

import functools
from collections.abc import Callable

import torch

from memguard_callbacks.aliases import Batch, Nest, Output, Phase
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle, Refusal, release
from memguard_callbacks.recovery.ladder import OomHistory, Recovery, Remedy, StepT
from memguard_callbacks.recovery.microbatching.driver import SplitStep
from memguard_callbacks.torch_engine.arrays import ARRAYS
from memguard_callbacks.torch_engine.distributed import IN_COMMUNICATION
from memguard_callbacks.torch_engine.graphs import free_graphs_in
from memguard_callbacks.torch_engine.microbatching.microbatcher import TorchMicrobatcher
from memguard_callbacks.torch_engine.microbatching.passes import run_again
from memguard_callbacks.torch_engine.protection import Protection
from memguard_callbacks.torch_engine.step import TorchStep
from memguard_callbacks.torch_engine.trainer import TorchTrainer, loss_in
from memguard_callbacks.xla_engine.protection import LazyProtection
from memguard_callbacks.xla_engine.remedies import SplitLazyStep

_RESTARTED = (
    "step may differ from the unlimited run's: it ran out of memory where the guard was not"
    " watching, so its code was started again. Gradients, metrics, logged values, small buffers and"
    " the model's own attributes were put back first; anything else that it had done by then, as to"
    " a scheduler, a teacher or a file, has happened again."
)


class WholeSteps:
    """Tries steps whole. An OOM ends the step's protection, and goes on to the caller.

    Attributes:
        shortfall: Why the latest has failed in spite of the exact remedies, if it had them.
    """

    def __init__(self, attempts: Attempts, protection: Protection | LazyProtection) -> None:
        self.attempts, self.protection = attempts, protection
        self.shortfall: str | None = None

    def begin(self, phase: Phase, batch: Batch) -> None:
        """Begin a step. End it with the protection's `finish`."""
        self.shortfall = None
        self.protection.begin(phase, batch, self.attempts.run.settings.split_step != "first")

    def run(self, part: Callable[..., Output], *args: Nest) -> Output:
        """Run the step under way, or one of its passes."""
        try:
            with self.attempts.limit:
                output = part(*args)
                self.protection.check()
            return output
        except BaseException as error:
            if self.attempts.oom_resource(error):
                free_graphs_in(error)
                if self.protection.is_active:
                    self.shortfall = self.protection.shortfall()
                    release(error)
            self.protection.abandon()
            raise


class Restart(Remedy[StepT]):
    """Runs again, and watched, a step that has failed unwatched.

    Args:
        run_again: Runs a step that has been undone, so that it can be undone once more.
    """

    def __init__(
        self, ooms: OomHistory, whole: WholeSteps, run_again: Callable[[StepT], Output]
    ) -> None:
        super().__init__(ooms)
        self.name, self._whole, self._run_again = whole.protection.remedies, whole, run_again

    def takes_over(self, step: StepT) -> bool:
        return False  # Later steps as large are watched from their start.

    def run(self, step: StepT, numel: int) -> Output:
        whole, attempts, phase = self._whole, self.ooms.attempts, step.phase
        if not whole.shortfall:
            whole.protection.begin_after_failure(phase, step.batch, self.ooms.error)
            try:
                output, error = attempts.attempt(whole.run, self._run_again, step)
            except Refusal as refusal:
                step.undo()
                raise Obstacle(str(refusal)) from None
            if error is None:
                whole.protection.finish(counts=False)
                details = {"phase": phase, "causes": ["restarted"], "layers": []}
                attempts.run.record_once(phase, "approximate", f"a {phase} {_RESTARTED}", **details)
                return output
            attempts.undo(error, step.undo)
        raise Obstacle(whole.shortfall or whole.protection.shortfall())


class RepeatedSteps(WholeSteps):
    """Does for a `StepRunner` what its `forward` and `backward` say, and undoes a failed step.

    A step that is run again computes its gradients at once. They are kept apart until the trainer
    calls backward, since it may zero the earlier ones in between.

    Attributes:
        early_failure: The next step has run out of memory already, before its own code.
    """

    def __init__(
        self, attempts: Attempts, trainer: TorchTrainer, protection: Protection | LazyProtection
    ) -> None:
        super().__init__(attempts, protection)
        self._trainer, self._recovery = trainer, Recovery(attempts, ARRAYS, self._ladder)
        self._awaiting_backward: TorchStep | None = None
        self._has_gradients = False
        self.early_failure: BaseException | None = None

    def forward(self, phase: Phase, batch: Batch, call: Callable[[Batch], Output]) -> Output:
        trainer, attempts = self._trainer, self.attempts
        step = TorchStep(trainer, attempts, phase, batch, call)
        error, self.early_failure, self.shortfall = self.early_failure, None, None
        self._awaiting_backward, self._has_gradients = None, False
        if error or self._recovery.foresees_failure(step):
            attempts.refusing(IN_COMMUNICATION, trainer.replica.begin_forward)
        else:
            self.begin(phase, batch)
            output, error = attempts.attempt(self.run, step.run)
            if error is None:
                if step.training and output is not None:
                    self._awaiting_backward = step
                else:
                    self.protection.finish()
                return output
        if step.training:
            trainer.drop_stale_gradients()
        output = self._recover(step, error)
        if step.training and output is not None:
            loss_in(output).requires_grad_()
            self._has_gradients = True
        trainer.replica.end_forward(trainer.gradients.parameters if self._has_gradients else [])
        return output

    def backward(self, loss: torch.Tensor, backward: Callable[[], object]) -> Output | None:
        attempts, step, self._awaiting_backward = self.attempts, self._awaiting_backward, None
        if self._has_gradients:
            self._has_gradients = False
            return attempts.refusing(IN_COMMUNICATION, self._deliver)
        if step is None:
            attempts.limited(backward)
            return None
        if (error := attempts.attempt(self.run, step.run_backward, loss, backward)[1]) is None:
            return self.protection.finish()
        output = self._recover(step, error)
        try:
            self._deliver()
            return output
        except Refusal as refusal:
            reason = str(refusal)
        attempts.refuse(error, reason)

    def _recover(self, step: TorchStep, error: BaseException | None) -> Output:
        step.call = functools.partial(_with_fresh_casts, step.call)
        with self._trainer.repeating(step.phase):
            return self._recovery.recover(step, error)

    def _deliver(self) -> None:
        self._trainer.replica.end_backward(finished=self._trainer.gradients.deliver())

    def _ladder(self, ooms: OomHistory) -> list[Remedy[TorchStep]]:
        restart = Restart(ooms, self, run_again)
        if isinstance(self.protection, LazyProtection):
            return [restart, SplitLazyStep(ooms, self.protection)]
        split = SplitStep(ooms, TorchMicrobatcher(self.attempts))
        is_first = self.attempts.run.settings.split_step == "first"
        return [split, restart] if is_first else [restart, split]


def _with_fresh_casts(call: Callable[[Batch], Output], batch: Batch) -> Output:
    """Call a step after dropping autocast's cached weights, which may lack a graph."""
    torch.clear_autocast_cache()
    return call(batch)
