"""Ends every rank, with the explanation, when one has run out of something.

The others are waiting for it in a collective, under NCCL for half an hour. The word travels
through the process group's key-value store, so that no step gains a collective.
"""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable

import torch

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.reasons import MARK, add_reason, full_text, has_reason
from memguard_callbacks.run import Run

_POLL_SECONDS = 1.0
_DELIVERY_SECONDS = 3.0
_GRACE_SECONDS = 10.0
_run_numbers = itertools.count()  # The same on every rank.


def attach(run: Run, is_interrupted: Callable[[], bool] = lambda: False) -> None:
    """End this run, with the explanation, if another rank fails; tell the others if this one does.

    Args:
        run: Nothing is done unless it has several ranks.
        is_interrupted: Tells whether the trainer is on its way out already.
    """
    if (run.world_size or 1) > 1 and in_process_group():
        alarm = _Alarm(run, is_interrupted)
        run.cleanup.callback(alarm.close)
        threading.Thread(target=alarm.watch, name="memguard-ranks", daemon=True).start()


class _Alarm:
    def __init__(self, run: Run, is_interrupted: Callable[[], bool]) -> None:
        self._run = run
        self._is_interrupted = is_interrupted
        self._store = torch.distributed.group.WORLD.get_group_store()
        self._key = f"memguard/{next(_run_numbers)}/failure"
        self._heard: str | None = None
        self._closed = threading.Event()

    def watch(self) -> None:
        with log_errors("listening to the other ranks"):  # The store goes when rank 0 exits.
            while not self._closed.wait(_POLL_SECONDS) and not self._listen():
                pass
        if self._heard:
            self._end_if_stuck()

    def _end_if_stuck(self) -> None:
        """End the process once its steps stop. A prediction waits for nobody, and may finish."""
        has_moved = threading.Event()
        self._run.on_step.append(has_moved.set)
        # An interrupted trainer is on its way out, and may be saving a checkpoint.
        while not self._closed.wait(_GRACE_SECONDS) and not self._is_interrupted():
            if not has_moved.is_set():
                self._end_process()
            has_moved.clear()

    def close(self) -> None:
        self._closed.set()
        if not isinstance(error := self._run.error, Exception):
            return
        with log_errors("telling the other ranks"):
            if explain(error).resource or has_reason(error):
                return self._raise_alarm(error)
            self._listen()
        if self._heard:
            add_reason(error, self._heard)

    def _listen(self) -> bool:
        if self._heard is None and self._store.check([self._key]):
            self._heard = self._store.get(self._key).decode(errors="replace")
            self._run.log.record("rank_failed", self._heard)
            self._store.add(f"{self._key}/heard", 1)
        return self._heard is not None

    def _raise_alarm(self, error: Exception) -> None:
        reason = full_text(error).partition(MARK)[2].partition("\n")[0]
        words = f"rank {self._run.rank} has failed."
        words += f" {found.summary}" if (found := explain(error)).resource else ""
        words += f" {reason[:1].upper()}{reason[1:]}"
        self._store.set(self._key, words.strip().encode(errors="replace"))
        heard = self._store.add(f"{self._key}/heard", int(self._heard is None))
        # This process may be the store's server.
        deadline = time.monotonic() + _DELIVERY_SECONDS
        while heard < (self._run.world_size or 1) and time.monotonic() < deadline:
            time.sleep(0.05)
            heard = self._store.add(f"{self._key}/heard", 0)

    def _end_process(self) -> None:
        """Close the run and exit, since no exception reaches a thread in a collective."""
        with log_errors("ending this rank"):
            self._run.close(RuntimeError("Another rank has failed."))
            print(f"{MARK}{self._heard} Exiting.", file=sys.stderr, flush=True)
            sys.stdout.flush()
        os._exit(1)
