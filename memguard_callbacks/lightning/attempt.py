"""A Lightning step tried whole, and what it takes to undo it and run it again."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from memguard_callbacks.events import contained
from memguard_callbacks.lightning.collectives import COMMUNICATES, collectives_so_far
from memguard_callbacks.lightning.ddp import IN_COMMUNICATION, Replica
from memguard_callbacks.lightning.state import Inventory, StepState
from memguard_callbacks.retry.halving import Retry
from memguard_callbacks.retry.refusal import Refusal, announce_no_retry, unsupported
from memguard_callbacks.torch_support.snapshot import BatchBackup

_UNRECORDED = "whose state it could not record beforehand"
# `sync_dist=True` is a barrier and a sum.
_COLLECTIVES_PER_LOG = 2


@dataclass
class Attempt:
    """`call` runs the step on a piece of `batch`."""

    phase: str
    call: Callable[[Any], Any]
    batch: Any
    undo: Callable[[], None] = lambda: None
    shared_logs: Callable[[], dict[str, int]] = field(default=dict)


class WholeSteps:
    """Runs Lightning's own step, having noted the state that it starts from."""

    def __init__(self, retry: Retry, trainer: Any, inventory: Callable[[], Inventory]) -> None:
        self._retry = retry
        self._trainer = trainer
        self._inventory = inventory
        self._has_peers = trainer.world_size > 1

    def run(self, attempt: Attempt, replica: Replica, step: Callable[[], Any]) -> Any:
        listens = self._has_peers and self._retry.run.is_first(("step", attempt.phase))
        before = None

        def on_entry() -> None:
            nonlocal before
            self._note_state(attempt)
            if listens:
                with contained("counting collectives"):
                    before = collectives_so_far()

        attempt.undo = functools.partial(_refuse, IN_COMMUNICATION)
        with self._retry.limit:
            output = replica.run_whole(on_entry, step)
        if before is not None:
            for_logs = _COLLECTIVES_PER_LOG * sum(attempt.shared_logs().values())
            if collectives_so_far() - before > for_logs:
                announce_no_retry(self._retry.run, COMMUNICATES)
        return output

    def _note_state(self, attempt: Attempt) -> None:
        with contained("noting the state before a step"):
            backup, state = BatchBackup(attempt.batch), StepState(self._inventory(), self._trainer)

            def undo() -> None:
                state.restore()
                backup.check()

            attempt.batch, attempt.undo, attempt.shared_logs = backup.batch, undo, state.shared_logs
            return
        attempt.undo = functools.partial(_refuse, unsupported(_UNRECORDED))
        announce_no_retry(self._retry.run, _UNRECORDED)


def _refuse(reason: str) -> None:
    raise Refusal(reason)
