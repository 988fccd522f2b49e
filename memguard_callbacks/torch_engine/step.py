"""A torch step tried whole, and what it takes to undo it and run it again."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.events import note_fault
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Refusal, announce_no_retry, unsupported
from memguard_callbacks.torch_engine.distributed import IN_COMMUNICATION
from memguard_callbacks.torch_engine.graphs import free_graph, is_reentrant, nodes_from
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo import BatchBackup, StepState

_UNRECORDED = "whose state it could not record beforehand"


@dataclass
class TorchStep:
    """One step of a torch trainer, with the state that is needed to undo it.

    Attributes:
        call: Runs the user's step on `batch`, or on a microbatch of it.
        around_microbatch: Gives the context for a microbatch's forward and backward passes.
        is_reentrant: Its failed backward pass had reentrant checkpoints.
        shared_logs: How often the failed attempts have logged each name to all ranks.
    """

    trainer: TorchTrainer
    attempts: Attempts
    phase: Phase
    batch: Batch
    call: Callable[[Batch], Output]

    def __post_init__(self) -> None:
        self.training = self.phase == "training"
        self.around_microbatch: Callable[[Batch], AbstractContextManager[object]] = nullcontext
        self.shared_logs, self.is_reentrant = Counter[str](), False
        self._before: tuple[BatchBackup, StepState] | None = None
        self._obstacle: str | None = None
        self._loss: torch.Tensor | None = None

    def run(self) -> Output:
        """Run the forward pass, so that it can be undone."""
        batch, self._obstacle = self.batch, IN_COMMUNICATION
        return self.trainer.replica.run_whole(self.note_state, lambda: self.call(batch))

    def run_backward(self, loss: torch.Tensor, backward: Callable[[], object]) -> None:
        """Run the backward pass of the loss that `run` has given."""
        self._loss = loss
        self.trainer.gradients.note_before_backward()
        backward()
        self.trainer.gradients.note_after_backward()

    def collecting(self) -> AbstractContextManager[None]:
        """Return the context in which a step that runs again keeps its gradients apart."""
        return self.trainer.gradients.collecting() if self.training else nullcontext()

    def undo(self) -> None:
        if (loss := self._loss) is not None:
            self._loss, replica = None, self.trainer.replica
            replica.note_failed_backward(loss)
            self.is_reentrant = any(map(is_reentrant, nodes_from([loss.grad_fn])))
            free_graph(loss)
            self.trainer.gradients.undo_failed_backward(keep_all=replica.watches_backward)
        if self._obstacle:
            raise Refusal(self._obstacle)
        if self._before:
            backup, state = self._before
            self.shared_logs.update(state.logs.shared_since())
            state.restore()
            backup.check()

    def note_state(self) -> None:
        """Snapshot the state for `undo`."""
        try:
            self._before = BatchBackup(self.batch), self.trainer.note_state()
            self.batch, self._obstacle = self._before[0].batch, None
        except Exception as error:
            note_fault("noting the state before a step", error)
            self._obstacle = unsupported(_UNRECORDED)
            announce_no_retry(self.attempts.run, _UNRECORDED)
