"""Running torch_xla's pending graph, in part or whole, so that a failure shows."""

import gc
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import torch

from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.torch_xla import platform
from memguard_callbacks.probes.host import own_memory
from memguard_callbacks.sizes import MIB

T = TypeVar("T")
Tensors = Iterable[torch.Tensor | None]
_KEPT_BY_A_PROGRAM = 64 * MIB
_MOST_SECONDS_TO_FREE = 0.5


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
