"""What a model itself shows of whether its steps can be retried."""

import torch
from torch.nn.parallel import DistributedDataParallel

from memguard_callbacks.frameworks import lineage, loaded
from memguard_callbacks.torch_engine.distributed.ddp import ddp_obstacle
from memguard_callbacks.torch_engine.private_names import PRIVATE_NAMES, check_retry

_SHARDED = ("FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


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


def ddp_obstacle_in(model: torch.nn.Module) -> str | None:
    """Return what keeps a training step from running again under the model's DDP, if it has one."""
    ddp = ddp_in(model)
    return ddp_obstacle(ddp, training=True) if ddp else None


def xla_obstacle() -> str | None:
    """Return why a step on torch_xla can't be retried, or None for a single lazy device."""
    xla = loaded("torch_xla")
    try:
        PRIVATE_NAMES.check("retry on torch_xla")
    except AttributeError as error:
        return f"with this version of torch_xla ({error!r})"
    if xla.runtime.is_spmd():
        return "under torch_xla's SPMD mode"
    if xla.runtime.world_size() > 1:
        return "under torch_xla in several processes, which must all run the same programs"
    if xla.experimental.is_eager_mode():
        return "under torch_xla's eager mode"
    return None
