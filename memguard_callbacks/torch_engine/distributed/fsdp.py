"""Telling FSDP's own work, which the other ranks wait for, from what a rank does alone.

A unit is a module whose weights FSDP gathers around its call. Between those gatherings a rank may
split, recompute and offload as it likes, and the others see only a slow rank.
"""

import traceback

from torch import nn

from memguard_callbacks.frameworks import lineage

IN_FSDP = (
    "memory ran out while FSDP gathered weights or reduced gradients, which can't be repeated on "
    "one rank. Shard smaller modules."
)
UNDER_FSDP = "under FSDP, whose ranks exchange weights within it"
_WRAPPER, _MIXIN = "FullyShardedDataParallel", "FSDPModule"
_PACKAGE = "torch.distributed.fsdp"


def is_unit(module: nn.Module) -> bool:
    return not {_WRAPPER, _MIXIN}.isdisjoint(lineage(module.__class__))


def is_fsdps_own(error: BaseException) -> bool:
    """Whether FSDP raised it, and not a module that FSDP had called."""
    frames = traceback.walk_tb(error.__traceback__)
    names = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    known = [name for name in names if name.startswith((_PACKAGE, nn.Module.__module__))]
    return bool(known) and known[-1].startswith(_PACKAGE)


def sharding_obstacle(model: nn.Module) -> str | None:
    """Ranks that divide a layer among them must compute alike, so none can take a remedy alone."""
    return "under tensor parallelism" if _divides_layers(model, is_in_unit=False) else None


def _divides_layers(module: nn.Module, is_in_unit: bool) -> bool:
    is_in_unit = is_in_unit or is_unit(module)
    for parameter in module.parameters(recurse=False):
        placements = getattr(parameter, "placements", ())
        # FSDP alone shards over its mesh's last axis, and replicates over any before it.
        if placements and not (is_in_unit and all(p.is_replicate() for p in placements[:-1])):
            return True
    return any(_divides_layers(child, is_in_unit) for child in module.children())
