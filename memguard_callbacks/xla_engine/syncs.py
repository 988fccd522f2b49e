"""Checking torch_xla's syncs, whose failures would otherwise go unheard."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from memguard_callbacks.events import log_errors, note_fault
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.torch_xla import finish_pending_work
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.reasons import add_reason
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.xla_engine.programs import new_canary, run, wait

LOST = (
    "memory ran out in torch_xla's sync, and all that it was to compute is lost, updated weights "
    "included. Reload your last checkpoint."
)
# Waiting for the latest would leave the device idle while the next step is recorded.
_MOST_UNCHECKED = 2


class Syncs:
    """Ends a run soon after a failed sync, which loses its tensors without a word.

    Attributes:
        steps_pending: The training steps that have been recorded since the last sync.
        is_next_at_risk: The next sync is to be checked at once.
        has_failed: A sync has run out of memory, and so the weights can't be read.
    """

    def __init__(self, attempts: Attempts, device: torch.device) -> None:
        self.steps_pending = 0
        self.is_next_at_risk = False
        self._attempts, self._device = attempts, device
        self._canaries: deque[torch.Tensor] = deque()
        self.has_failed = False
        self._is_watching = False

    def watch(self) -> None:
        """Begin to check each sync. Call at a guarded step, so that a refused run is left alone."""
        if not self._is_watching:
            self._is_watching, cleanup = True, self._attempts.run.cleanup
            # `torch_xla.sync`, `mark_step` and the device loaders all end in this function.
            xla = loaded("torch_xla")._XLAC
            cleanup.enter_context(patch(xla, "_xla_step_marker", self._sync, this_thread=True))
            cleanup.callback(self._close)

    def compute_all(self) -> None:
        """Compute all that is pending and wait for it. Unlike a sync, keep the RNG state."""
        self.steps_pending = 0
        with self._fatal():
            run(lambda _: finish_pending_work(), self._device)

    def check(self, leave: int = 0) -> None:
        """Raise the error of a sync that has failed, but `leave` the latest unchecked."""
        try:
            with self._fatal():
                if not leave:
                    wait()
                while len(self._canaries) > leave:
                    self._canaries.popleft().cpu()
        except Exception as error:
            if self.has_failed:
                raise
            note_fault("checking a sync", error)

    def refuse_if_failed(self) -> None:
        """Raise `Refusal` if a sync has failed. Call before anything is tried again."""
        with log_errors("checking a sync"):
            self.check()
        if self.has_failed:
            raise Refusal(LOST)

    def _close(self) -> None:
        """Add the reason to a run's error, if the user's own read met a failed sync first."""
        error = self._attempts.run.error
        if error and self._attempts.oom_resource(error):
            with suppress(Exception):
                self.check()
            if self.has_failed:
                add_reason(error, LOST)
        self._canaries.clear()

    def _sync(self, sync: Function, *args: object, **kwargs: object) -> None:
        is_at_risk, self.is_next_at_risk, self.steps_pending = self.is_next_at_risk, False, 0
        with log_errors("marking a sync"):
            self._canaries.append(new_canary(self._device))
        with self._fatal():
            sync(*args, **kwargs)
        self.check(leave=0 if is_at_risk else _MOST_UNCHECKED)

    @contextmanager
    def _fatal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._attempts.oom_resource(error):
                self.has_failed = self._attempts.run.has_torn_weights = True
                self._canaries.clear()
                self._attempts.refuse_if_oom(error, LOST)
            raise
