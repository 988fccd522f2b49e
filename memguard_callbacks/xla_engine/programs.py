"""Running torch_xla's pending graph, in part or whole, so that a failure shows."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

from memguard_callbacks.events import log_errors, note_fault
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.torch_xla import finish_pending_work, platform
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.probes.host import own_memory
from memguard_callbacks.reasons import add_reason
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.sizes import MIB

T = TypeVar("T")
Tensors = Iterable[torch.Tensor | None]
_KEPT_BY_A_PROGRAM = 64 * MIB
_MOST_SECONDS_TO_FREE = 0.5
LOST = (
    "memory ran out in torch_xla's sync, and all that it was to compute is lost, updated weights "
    "included. Reload your last checkpoint."
)
# Waiting for the latest would leave the device idle while the next step is recorded.
_MOST_UNCHECKED = 2


def pending(tensors: Tensors) -> list[torch.Tensor]:
    """Return those of the tensors that are still a graph, and not yet a value."""
    lazy = [tensor for tensor in tensors if tensor is not None and tensor.is_xla]
    flags = loaded("torch_xla")._XLAC._check_tensor_need_materialization(lazy)
    return [tensor for tensor, is_pending in zip(lazy, flags, strict=True) if is_pending]


def alive(kind: type[T]) -> list[T]:
    """Return all live objects of a class. It is slow, since it looks at all of Python's objects."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def compute(tensors: Tensors) -> None:
    """Turn these into values, in one program. If that raises, they are dead."""
    if todo := pending(tensors):
        xla = loaded("torch_xla")._XLAC
        run(lambda canary: xla._xla_sync_multi([*todo, canary], [], True, True), todo[0].device)


def dry_run(tensors: Tensors) -> None:
    """Compute copies and drop them. Whether or not that raises, the graph stays as it was."""
    by_age = {loaded("torch_xla")._XLAC._xla_get_tensor_id(t): t for t in pending(tensors)}
    # In another order they would be another graph to compile.
    compute([by_age[age].detach().clone() for age in sorted(by_age)])


def new_canary(device: torch.device) -> torch.Tensor:
    """Make a result that is cheap to read, since a program may fail unheard until one is read."""
    return torch.ones((), device=device).neg()


def wait() -> None:
    """Wait for the device, and raise if the last program couldn't start. Read no result then."""
    loaded("torch_xla").core.xla_model.wait_device_ops()


def run(launch: Callable[[torch.Tensor], None], device: torch.device) -> None:
    """Launch a program that includes the given canary, and raise if it fails."""
    canary, before = new_canary(device), _on_the_cpu()
    try:
        launch(canary)
    except Exception:
        with suppress(Exception):  # The device would raise it again, at whatever comes next.
            wait()
        raise
    wait()
    canary.cpu()
    # The CPU frees a program's scratch memory just after its end, which could fail the next one.
    deadline = time.monotonic() + _MOST_SECONDS_TO_FREE
    while _on_the_cpu() > before + _KEPT_BY_A_PROGRAM and time.monotonic() < deadline:
        time.sleep(0.002)


def _on_the_cpu() -> int:
    """Return the bytes in use if the device is the CPU, or else 0."""
    return own_memory().data if platform() == "cpu" else 0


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
