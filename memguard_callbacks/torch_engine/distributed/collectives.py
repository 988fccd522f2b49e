"""Noticing a step that talks to the other ranks, which a piece of it must never do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memguard_callbacks.recovery.refusal import Refusal, unsupported
from memguard_callbacks.torch_engine.operators import is_collective

COMMUNICATES = "that communicates with the other ranks, as all_gather and SyncBatchNorm do"


def collectives_so_far() -> int:
    return torch.distributed.group.WORLD._get_sequence_number_for_group()


@contextmanager
def forbidding_collectives() -> Iterator[None]:
    """Refuse before anything is sent. The other ranks would wait for ever, or add the wrong sum."""
    with _Forbidding() as mode:
        yield
    if mode.was_tried:  # The step has caught the refusal.
        raise Refusal(unsupported(COMMUNICATES))


class _Forbidding(TorchDispatchMode):
    supports_higher_order_operators = True
    was_tried = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_collective(func):
            self.was_tried = True
            raise Refusal(unsupported(COMMUNICATES))
        return func(*args, **(kwargs or {}))
