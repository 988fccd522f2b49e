"""Telling FSDP's own work, which the other ranks wait for, from what a rank does alone.

A unit is a module whose weights FSDP gathers around its call. Between those gatherings a rank may
split, recompute and offload as it likes, and the others see only a slow rank.
"""

import traceback

from torch import nn

IN_FSDP = (
    "memory ran out while FSDP gathered weights or reduced gradients, which can't be repeated on "
    "one rank. Shard smaller modules."
)
_PACKAGE = "torch.distributed.fsdp"


def is_fsdps_own(error: BaseException) -> bool:
    """Whether FSDP raised it, and not a module that FSDP had called."""
    frames = traceback.walk_tb(error.__traceback__)
    names = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    known = [name for name in names if name.startswith((_PACKAGE, nn.Module.__module__))]
    return bool(known) and known[-1].startswith(_PACKAGE)
