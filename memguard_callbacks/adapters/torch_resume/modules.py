"""Describing torch modules and optimizers, and the state of theirs that `state_dict` leaves out."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

from memguard_callbacks.causes.stack import calls_of
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.rescue.identity import Seeding, digest, settings_in
from memguard_callbacks.rescue.state import State, frozen
from memguard_callbacks.sizes import MIB

Groups: TypeAlias = list[list[State]]
_VALUES_SAMPLED = 64


def seeding() -> Seeding:
    """Return the seed that the script has given to torch, and how far its RNG has moved on."""
    if (seed := torch.initial_seed()) >= 2**32:  # Without a seed, torch draws one of 64 bits.
        return Seeding()
    now, fresh = torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state()
    return Seeding(seed, "" if now.equal(fresh) else digest(now.numpy().tobytes()))


def describe_module(module: torch.nn.Module) -> list[object]:
    """Return a module's layers with their settings, and its weights' shapes and trainability."""
    layers = [
        (name, type(part).__name__, part.extra_repr() if _is_stock(part) else "")
        for name, part in parts_of(module)
    ]
    return [layers, [(shape_of(p), p.dtype, p.requires_grad) for p in module.parameters()]]


def describe_optimizer(optimizer: torch.optim.Optimizer) -> list[object]:
    groups = [{**group, "params": len(group["params"])} for group in optimizer.param_groups]
    return [type(optimizer).__name__, settings_in(groups)]


def parts_of(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield a module's submodules except metrics, which users remove to mend a leak."""
    left_out: tuple[str, ...] = ()
    for name, part in module.named_modules():
        if any(kind.__module__.startswith("torchmetrics") for kind in type(part).__mro__):
            left_out += (f"{name}.",)
        if not f"{name}.".startswith(left_out):
            yield name, part


def metrics_in(module: torch.nn.Module) -> dict[str, Any]:
    """Return the torchmetrics metrics among a module and its submodules."""
    package = loaded("torchmetrics")
    parts = module.named_modules() if package else ()
    return {name: part for name, part in parts if isinstance(part, package.Metric)}


def metric_states(metrics: dict[str, Any]) -> State:
    """Return copies of their states. The tensors in a list are only added to, and are shared."""
    return {
        name: {"_update_count": metric._update_count}
        | {
            k: list(v) if isinstance(v, list) else frozen(v, MIB)
            for k, v in metric.metric_state.items()
        }
        for name, metric in metrics.items()
    }


def set_metric_states(metrics: dict[str, Any], states: State) -> None:
    for name in metrics.keys() & states.keys():
        metric = metrics[name]
        vars(metric).update(states[name])
        metric._computed = None
        metric.to(metric.device)


def has_state_dict(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def shape_of(weight: torch.Tensor) -> tuple[int, ...] | str:
    return "?" if torch.nn.parameter.is_lazy(weight) else tuple(weight.shape)


def weights_digest(weights: Iterable[torch.Tensor]) -> str:
    """Return a digest of some values of each weight, or "" if one is lazy, sharded or on XLA."""
    samples: dict[torch.device, list[torch.Tensor]] = {}
    for weight in weights:
        if not is_readable(weight):
            return ""
        values = weight.detach()
        if values.is_contiguous():
            values = values.view(-1)[:: values.numel() // _VALUES_SAMPLED | 1]
        else:
            values = values[(slice(0, 4),) * values.dim()].flatten()
        samples.setdefault(weight.device, []).append(values.real.float())
    return digest([torch.cat(each).cpu().numpy().tobytes() for each in samples.values()])


def modes_of(module: torch.nn.Module) -> State:
    """Return what is frozen and what is in eval mode, which hooks change as training goes on."""
    return {
        "trains": {name: part.training for name, part in module.named_modules()},
        "requires_grad": {name: p.requires_grad for name, p in module.named_parameters()},
    }


def set_modes(module: torch.nn.Module, modes: State) -> None:
    for name, part in module.named_modules():
        part.training = modes["trains"].get(name, part.training)
    for name, weight in module.named_parameters():
        if modes["requires_grad"].get(name, weight.requires_grad) != weight.requires_grad:
            weight.requires_grad_(not weight.requires_grad)


def groups_of(optimizers: Iterable[torch.optim.Optimizer], module: torch.nn.Module) -> Groups:
    """Return each optimizer's parameter groups, with the weights by name."""
    names = {id(weight): name for name, weight in module.named_parameters()}
    return [
        [{**group, "params": [names.get(id(p)) for p in group["params"]]} for group in groups]
        for groups in (optimizer.param_groups for optimizer in optimizers)
    ]


def set_groups(
    optimizers: Iterable[torch.optim.Optimizer], module: torch.nn.Module, saved: Groups
) -> None:
    """Restore the optimizers' parameter groups, since fine-tuning adds some as it goes."""
    weights = dict(module.named_parameters())
    for optimizer, groups in zip(optimizers, saved, strict=True):
        if all(name in weights for group in groups for name in group["params"]):
            optimizer.param_groups[:] = [
                {**group, "params": [weights[name] for name in group["params"]]} for group in groups
            ]


def has_failed_in_update(error: BaseException, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
    """Return whether the error came from within an optimizer's `step`, and not its closure."""
    # The name alone doesn't tell: many modules have a `step` that computes their loss.
    steps = (inspect.unwrap(type(optimizer).step) for optimizer in optimizers)
    codes, is_updating = {getattr(step, "__code__", None) for step in steps}, False
    for call in calls_of(error):
        is_a_step = call.name == "step" and (call.is_a_trainers or call.frame.f_code in codes)
        if "closure" in call.name:
            is_updating = False
        elif is_a_step or call.module.startswith("torch.optim."):
            is_updating = True
    return is_updating


class Backup:
    """A copy of the small tensors that a forward pass moves, from before the latest step."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._groups: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for tensor in filter(is_readable, tensors):
            own, copies = self._groups.setdefault((tensor.dtype, tensor.device), ([], []))
            own.append(tensor.detach())
            copies.append(tensor.detach().clone())

    @classmethod
    def of_buffers(cls, module: torch.nn.Module) -> "Backup":
        """Back up a module's small buffers, such as BatchNorm's statistics."""
        return cls(b for b in module.buffers() if is_readable(b) and b.nbytes <= MIB)

    def take(self) -> None:
        for own, copies in self._groups.values():
            torch._foreach_copy_(copies, own)

    def put_back(self) -> None:
        for own, copies in self._groups.values():
            torch._foreach_copy_(own, copies)


def is_readable(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has values that can be read with no collective or compilation."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.device.type in ("xla", "meta"):
        return False
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and (tensor.untyped_storage().size() > 0 or not tensor.numel())


def _is_stock(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")
