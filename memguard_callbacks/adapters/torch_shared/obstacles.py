"""What a model itself shows of whether its steps can be retried."""

import torch
from torch.nn.parallel import DistributedDataParallel

from memguard_callbacks.frameworks import lineage, loaded
from memguard_callbacks.torch_engine.private_names import PRIVATE_NAMES as ENGINE_NAMES
from memguard_callbacks.torch_engine.private_names import check_retry
from memguard_callbacks.xla_engine.private_names import PRIVATE_NAMES as XLA_NAMES

UNDER_FSDP = "under FSDP, whose ranks exchange weights within it"
_FSDP_UNITS = {"FullyShardedDataParallel", "FSDPModule"}
_SHARDED = {*_FSDP_UNITS, "DeepSpeedEngine"}
# With these, what a rank sends depends on how its backward pass went.
_OPTIONS_THAT_FIX_BACKWARD = {
    "static_graph": "static_graph=True",
    "skip_all_reduce_unused_params": "skip_all_reduce_unused_params=True",
    "_delay_all_reduce_params": "delay_all_reduce_named_params",
}
_OPTIONS_THAT_FIX_FORWARD = {
    "mixed_precision": "mixed_precision",
    "buffer_hook": "a buffer communication hook",
    "_use_python_reducer": "the Python reducer",
}


def ddp_in(model: torch.nn.Module) -> DistributedDataParallel | None:
    return next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)


def device_of(model: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def obstacle_in(model: torch.nn.Module) -> str | None:
    """Return why a model's steps can't be retried, to end "can't retry a step", or None."""
    try:
        check_retry(model)
    except (AttributeError, ImportError) as error:
        return f"with this version of torch ({error!r})"
    if device_of(model).type == "xla" and (found := xla_obstacle()):
        return found
    classes = {name for kind in set(map(type, model.modules())) for name in lineage(kind)}
    if sharded := classes.intersection(_SHARDED):
        return f"under {min(sharded)}"
    return None


def ddp_obstacle(model: DistributedDataParallel, training: bool) -> str | None:
    """Return what keeps a step of this DDP model from running again, or None."""
    try:
        ENGINE_NAMES.check("retry under DDP", ddp=model)
    except AttributeError as error:
        return f"under this torch's DDP ({error})"
    options = {**_OPTIONS_THAT_FIX_FORWARD, **(_OPTIONS_THAT_FIX_BACKWARD if training else {})}
    for attribute, option in options.items():
        if getattr(model, attribute, None):
            return f"under DDP with {option}"
    return None


def ddp_obstacle_in(model: torch.nn.Module) -> str | None:
    """Return what keeps a training step from running again under the model's DDP, if it has one."""
    ddp = ddp_in(model)
    return ddp_obstacle(ddp, training=True) if ddp else None


def xla_obstacle() -> str | None:
    """Return why a step on torch_xla can't be retried, or None for a single lazy device."""
    xla = loaded("torch_xla")
    try:
        XLA_NAMES.check("retry on torch_xla")
    except AttributeError as error:
        return f"with this version of torch_xla ({error!r})"
    if xla.runtime.is_spmd():
        return "under torch_xla's SPMD mode"
    if xla.runtime.world_size() > 1:
        return "under torch_xla in several processes, which must all run the same programs"
    if xla.experimental.is_eager_mode():
        return "under torch_xla's eager mode"
    return None


def sharding_obstacle(model: torch.nn.Module) -> str | None:
    """Return an obstacle if ranks divide a layer among them, since they must then compute alike."""
    return "under tensor parallelism" if _divides_layers(model, is_in_unit=False) else None


def _divides_layers(module: torch.nn.Module, is_in_unit: bool) -> bool:
    is_in_unit = is_in_unit or not _FSDP_UNITS.isdisjoint(lineage(module.__class__))
    for parameter in module.parameters(recurse=False):
        placements = getattr(parameter, "placements", ())
        # FSDP alone shards over its mesh's last axis, and replicates over any before it.
        if placements and not (is_in_unit and all(p.is_replicate() for p in placements[:-1])):
            return True
    return any(_divides_layers(child, is_in_unit) for child in module.children())
