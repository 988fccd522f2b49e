"""Steps whose code may run again, because the user has asked for that with `split_step`."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from memguard_callbacks.aliases import Batch, Nest, Output, Phase
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle, Refusal, release
from memguard_callbacks.recovery.ladder import OomHistory, Recovery, Remedy
from memguard_callbacks.recovery.microbatching.driver import SplitStep
from memguard_callbacks.run import Run
from memguard_callbacks.torch_engine.arrays import TorchArrays, detached
from memguard_callbacks.torch_engine.distributed import IN_COMMUNICATION
from memguard_callbacks.torch_engine.graphs import free_graph, is_reentrant, nodes_from
from memguard_callbacks.torch_engine.microbatching.microbatcher import TorchMicrobatcher
from memguard_callbacks.torch_engine.protection import Protection
from memguard_callbacks.torch_engine.trainer import TorchTrainer, loss_in
from memguard_callbacks.torch_engine.undo.snapshot import TorchRngState
from memguard_callbacks.torch_engine.undo.step import TorchStep
from memguard_callbacks.xla_engine.protection import LazyProtection
from memguard_callbacks.xla_engine.remedies import SplitLazyStep, Stages

EXACT_REMEDIES = "Recomputing, offloading and splitting operators"


class RepeatedSteps:
    """Does for a `StepRunner` what its `forward` and `backward` say, and undoes a failed step.

    A step that is run again computes its gradients at once. They are kept apart until the trainer
    calls backward, since it may zero the earlier ones in between.

    Attributes:
        early_failure: The next step has run out of memory already, before its own code.
    """

    def __init__(
        self, attempts: Attempts, trainer: TorchTrainer, protection: Protection | LazyProtection
    ) -> None:
        self._attempts, self._trainer, self._protection = attempts, trainer, protection
        self._splits_first = attempts.run.settings.split_step == "first"
        self._recovery = Recovery(attempts, TorchArrays(has_row_lists=True), self._ladder)
        self._awaiting_backward: TorchStep | None = None
        self._has_gradients = False
        self.early_failure: BaseException | None = None

    def forward(self, phase: Phase, batch: Batch, call: Callable[[Batch], Output]) -> Output:
        trainer, attempts, protection = self._trainer, self._attempts, self._protection
        step = TorchStep(trainer, attempts, phase, batch, call)
        error, self.early_failure = self.early_failure, None
        self._awaiting_backward, self._has_gradients = None, False
        if error or self._recovery.foresees_failure(step):
            attempts.refusing(IN_COMMUNICATION, trainer.replica.begin_forward)
        else:
            is_protected = protection.begin(phase, batch, is_wary=not self._splits_first)
            output, error = attempts.attempt(
                step.run, *[protection.forward()] if is_protected else ()
            )
            if error is None:
                if step.training and output is not None:
                    self._awaiting_backward = step
                else:
                    protection.finish()
                return output
            self._stop_protecting(step, error)
        if step.training:
            trainer.drop_stale_gradients()
        output = self._recover(step, error)
        if step.training and output is not None:
            loss_in(output).requires_grad_()
            self._has_gradients = True
        trainer.replica.end_forward(trainer.gradients.parameters if self._has_gradients else [])
        return output

    def backward(self, loss: torch.Tensor, backward: Callable[[], object]) -> Output | None:
        attempts, protection = self._attempts, self._protection
        step, self._awaiting_backward = self._awaiting_backward, None
        if self._has_gradients:
            self._has_gradients = False
            return attempts.refusing(IN_COMMUNICATION, self._deliver)
        if step is None:
            attempts.limited(backward)
            return None
        with protection.backward() if protection.is_active else nullcontext():
            error = step.attempt_backward(loss, backward)
        if error is None:
            return protection.finish()
        free_graph(loss)
        self._stop_protecting(step, error)
        output = self._recover(step, error)
        try:
            self._deliver()
            return output
        except Refusal as refusal:
            reason = str(refusal)
        attempts.refuse(error, reason)

    def _stop_protecting(self, step: TorchStep, error: BaseException) -> None:
        if self._protection.is_active:
            step.shortfall = self._protection.shortfall()
            release(error)
        self._protection.abandon()

    def _recover(self, step: TorchStep, error: BaseException | None) -> Output:
        step.call = functools.partial(_with_fresh_casts, step.call)
        with self._trainer.repeating(step.phase):
            return self._recovery.recover(step, error)

    def _deliver(self) -> None:
        self._trainer.replica.end_backward(finished=self._trainer.gradients.deliver())

    def _ladder(self, ooms: OomHistory) -> list[Remedy[TorchStep]]:
        if isinstance(protection := self._protection, LazyProtection):
            return [Stages(ooms), SplitLazyStep(ooms, protection)]
        remedies = [
            Restart(ooms, protection),
            SplitStep(ooms, TorchMicrobatcher(self._attempts)),
        ]
        return remedies[::-1] if self._splits_first else remedies


class Restart(Remedy[TorchStep]):
    """Runs again, and watched, a step that has failed unwatched."""

    name = EXACT_REMEDIES
    works_within_step = True

    def __init__(self, ooms: OomHistory, protection: Protection) -> None:
        super().__init__(ooms)
        self._protection = protection

    def run(self, step: TorchStep, numel: int) -> Output:
        if step.shortfall:
            raise Obstacle(step.shortfall)
        attempts, protection = self.ooms.attempts, self._protection
        state, random = step.trainer.note_state(), TorchRngState(step.trainer.device)
        protection.begin_after_failure(step.phase, step.batch, self.ooms.error)
        try:
            output, error = attempts.attempt(_run_again, step)
        except Refusal as refusal:
            protection.abandon()
            state.restore()
            raise Obstacle(str(refusal)) from None
        if error is None:
            protection.finish(counts=False)
            announce_restart(attempts.run, step.phase)
            return output
        shortfall = protection.shortfall()
        release(error)
        protection.abandon()
        attempts.undo(error, state.restore)
        random.restore()
        step.check_batch()
        raise Obstacle(shortfall)


def announce_restart(run: Run, phase: Phase) -> None:
    """Tell the user, once for each phase, that a step's code has run twice."""
    message = (
        f"a {phase} step may differ from the unlimited run's: it ran out of memory where the guard"
        " was not watching, so its code was started again. Gradients, metrics, logged values, small"
        " buffers and the model's own attributes were put back first; anything else that it had"
        " done by then, as to a scheduler, a teacher or a file, has happened again."
    )
    run.record_once(phase, "approximate", message, phase=phase, causes=["restarted"], layers=[])


def _run_again(step: TorchStep) -> Output:
    trainer = step.trainer
    collecting = trainer.gradients.collecting() if step.training else nullcontext()
    with _logging_afterwards(step), collecting, step.attempts.limit, trainer.replica.alone():
        output = step.call(step.batch)
        if not step.training or output is None:
            return output
        loss = loss_in(output)
        nodes = nodes_from([loss.grad_fn])
        if trainer.gradients.has_finished_some and any(map(is_reentrant, nodes)):
            raise Refusal("reentrant checkpoints hide which gradients were whole when it failed.")
        trainer.backward(loss)
    return detached(output)


def _with_fresh_casts(call: Callable[[Batch], Output], batch: Batch) -> Output:
    """Call a step after dropping autocast's cached weights, which may lack a graph."""
    torch.clear_autocast_cache()
    return call(batch)


@contextmanager
def _logging_afterwards(step: TorchStep) -> Iterator[None]:
    """Hold back `self.log` until the block ends, and skip what all ranks have heard already."""
    trainer, shared, held = step.trainer, Counter(step.shared_logs()), []

    def hold(log: Function, name: str, *args: Nest, **kwargs: Nest) -> None:
        shared[name] -= 1
        if shared[name] < 0:
            held.append(functools.partial(log, name, *args, **kwargs))

    method = trainer.log_method if trainer.has_peers else None
    with patch(trainer.module, method, hold) if method else nullcontext():
        yield
    for log in held:
        log()
