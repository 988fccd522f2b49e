"""Running a few rows of a step so that each gives the same alone as among others."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from memguard_callbacks.aliases import Nest
from memguard_callbacks.patching import replaced
from memguard_callbacks.recovery.microbatching.driver import Caveats
from memguard_callbacks.torch_engine.operators import Arguments, Operator, schema_of
from memguard_callbacks.torch_engine.trainer import TorchTrainer

# The relative differences that rounding explains. A card may compute float32 as TensorFloat-32.
_ROUNDING = {"cpu": 1e-4, "card": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}


def tolerance(trainer: TorchTrainer) -> float:
    """Return the relative difference that the rounding in a trainer's steps explains."""
    formats = {"cpu" if trainer.device.type == "cpu" else "card", trainer.autocast_dtype()}
    formats |= {str(p.dtype).removeprefix("torch.") for p in trainer.module.parameters()}
    return max(rounding for name, rounding in _ROUNDING.items() if name in formats)


@contextmanager
def time_major_inputs(root: torch.nn.Module) -> Iterator[list[torch.Size]]:
    """Collect the input shapes of the layers that take time on axis 0."""
    shapes: list[torch.Size] = []

    def note(_: torch.nn.Module, args: Nest) -> None:
        if args and torch.is_tensor(args[0]) and args[0].ndim == 3:
            shapes.append(args[0].shape)

    with ExitStack() as stack:
        for layer in root.modules():
            if getattr(layer, "batch_first", None) is False:
                stack.enter_context(layer.register_forward_pre_hook(note))
        yield shapes


def batch_norms_in_training(root: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return, by name, the BatchNorm modules that would use the batch's own statistics."""
    return {
        name: module
        for name, module in root.named_modules()
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
    }


@contextmanager
def independent_rows(root: torch.nn.Module, caveats: Caveats) -> Iterator[None]:
    """Freeze BatchNorm, turn dropout off, and make every other random draw a constant."""
    with ExitStack() as stack, _FixedRandomness(caveats):
        for module in batch_norms_in_training(root).values():
            stack.enter_context(replaced(module, "training", False))
        yield


class _FixedRandomness(TorchDispatchMode):
    def __init__(self, caveats: Caveats) -> None:
        super().__init__()
        self._caveats = caveats

    def __torch_dispatch__(
        self, func: Operator, types: Nest, args: Nest = (), kwargs: Arguments | None = None
    ) -> Nest:
        schema, kwargs = schema_of(func), kwargs or {}
        name, given = schema.name, schema.by_name(args, kwargs)
        if name == "_cudnn_init_dropout_state":  # It drops nothing, and rejects a rate of 0.
            return func(*args, **kwargs)
        names = {"dropout_p", "p"} if "dropout" in name else {"dropout_p", "dropout"}
        rates = names.intersection(schema.arguments)
        if given.get("train") is not False and any(map(given.get, rates)):
            self._caveats.draws_random_numbers = True
            return func(**given | dict.fromkeys(rates, 0.0))
        result = func(*args, **kwargs)
        if rates or not (schema.is_random and torch.is_tensor(result)) or name.startswith("rrelu"):
            return result
        self._caveats.draws_random_numbers = True
        return result.copy_(_constant_draw(name, given, result))


def _constant_draw(name: str, given: Arguments, result: torch.Tensor) -> torch.Tensor:
    if name == "randperm":  # No row stays in place, so mixing rows shows.
        return torch.arange(len(result)).roll(1)
    if name == "multinomial":
        return given["self"].topk(1).indices
    if name.startswith("bernoulli"):
        return torch.tensor(1)
    low = given.get("low") or given.get("from") or 0
    if name.startswith(("randint", "random")) or not result.is_floating_point():
        return torch.tensor(low)
    return torch.tensor(low + 0.75 * ((given.get("to") or 1) - low))
