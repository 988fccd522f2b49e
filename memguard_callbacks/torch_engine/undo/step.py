"""A torch step tried whole, and what it takes to undo it and run it again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.events import log_errors, note_fault
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Refusal, announce_no_retry, unsupported
from memguard_callbacks.torch_engine.distributed import (
    COMMUNICATES,
    IN_COMMUNICATION,
    collectives_so_far,
)
from memguard_callbacks.torch_engine.graphs import free_graph
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo.snapshot import BatchBackup, TorchRngState
from memguard_callbacks.torch_engine.undo.state import StepState

_UNRECORDED = "whose state it could not record beforehand"
# A value that is logged to all ranks takes a barrier and a sum.
_COLLECTIVES_PER_LOG = 2
_UNPROTECTED = nullcontext()


class TorchStep:
    """One step of a torch trainer, with the state that is needed to undo it.

    Attributes:
        call: Runs the user's step on `batch`, or on a microbatch of it.
        shortfall: Why it has failed in spite of the exact remedies, if it had them.
    """

    shortfall: str | None = None
    _random: TorchRngState | None = None
    _backup: BatchBackup | None = None
    _state: StepState | None = None
    _obstacle: str | None = None
    _failed_loss: torch.Tensor | None = None

    def __init__(
        self,
        trainer: TorchTrainer,
        attempts: Attempts,
        phase: Phase,
        batch: Batch,
        call: Callable[[Batch], Output],
    ) -> None:
        self.trainer = trainer
        self.attempts = attempts
        self.phase = phase
        self.batch = batch
        self.call = call

    @property
    def training(self) -> bool:
        return self.phase == "training"

    def run(self, protection: AbstractContextManager[object] = _UNPROTECTED) -> Output:
        """Snapshot the state for `undo`, and run the forward pass within `protection`."""
        batch = self.batch
        if self.trainer.has_peers or self.trainer.replica.is_wrapped:
            with protection:
                return self._run_among_peers(batch)
        self._note_state()
        with self.attempts.limit, protection:
            return self.call(batch)

    def around_microbatch(self, microbatch: Batch) -> AbstractContextManager[None]:
        """Return the context for one microbatch's forward and backward passes.

        Args:
            microbatch: The microbatch.
        """
        return _UNPROTECTED

    def attempt_backward(
        self, loss: torch.Tensor, backward: Callable[[], object]
    ) -> Exception | None:
        """Run the backward pass of the loss that `run` gave, and return its OOM, if any."""
        gradients, attempts = self.trainer.gradients, self.attempts
        gradients.note_before_backward()
        _, error = attempts.attempt(attempts.limited, backward)
        if error is None:
            gradients.note_after_backward()
        else:
            self._failed_loss = loss
        return error

    def undo(self) -> None:
        if (loss := self._failed_loss) is not None:
            self._failed_loss, replica = None, self.trainer.replica
            replica.note_failed_backward(loss)
            free_graph(loss)
            self.trainer.gradients.undo_failed_backward(keep_all=replica.watches_backward)
        if self._obstacle:
            raise Refusal(self._obstacle)
        if self._state and self._random:
            self._state.restore()
            self._random.restore()
        self.check_batch()

    def check_batch(self) -> None:
        if self._backup:
            self._backup.check()

    def shared_logs(self) -> dict[str, int]:
        """Return how often the unsplit attempt has logged each name to all ranks."""
        return self._state.logs.shared_since() if self._state else {}

    def _run_among_peers(self, batch: Batch) -> Output:
        run = self.attempts.run
        listens = self.trainer.has_peers and run.is_first(("step", self.phase))
        before = None

        def on_entry() -> None:
            nonlocal before
            self._note_state()
            if listens:
                with log_errors("counting collectives"):
                    before = collectives_so_far()

        self._obstacle = IN_COMMUNICATION
        with self.attempts.limit:
            output = self.trainer.replica.run_whole(on_entry, lambda: self.call(batch))
        if before is not None:
            for_logs = _COLLECTIVES_PER_LOG * sum(self.shared_logs().values())
            if collectives_so_far() - before > for_logs:
                announce_no_retry(run, COMMUNICATES)
        return output

    def _note_state(self) -> None:
        try:
            backup, self._state = BatchBackup(self.batch), self.trainer.note_state()
            self._random = TorchRngState(self.trainer.device)
            self._backup, self.batch, self._obstacle = backup, backup.batch, None
        except Exception as error:
            note_fault("noting the state before a step", error)
            self._obstacle = unsupported(_UNRECORDED)
            announce_no_retry(self.attempts.run, _UNRECORDED)
