"""Holding randomness still, so that the same rows give the same result in any batch."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class FixedRandomness(TorchDispatchMode):
    """Turns dropout off, and every other draw into a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.drew = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        name = func.overloadpacket.__name__
        if name == "_cudnn_init_dropout_state":  # It drops nothing, and rejects a rate of 0.
            return func(*args, **kwargs)
        names = [argument.name for argument in func._schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        rates = {"dropout_p", "dropout", *(["p"] if "dropout" in name else [])} & set(names)
        for rate in rates:
            if given.get(rate) and given.get("train") is not False:
                self.drew = True
                if rate in kwargs:
                    kwargs[rate] = 0.0
                else:
                    args[names.index(rate)] = 0.0
        result = func(*args, **kwargs)
        if rates or torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        if not torch.is_tensor(result) or name.startswith("rrelu"):
            return result
        self.drew = True
        return result.copy_(_constant_draw(name, given, result))


def _constant_draw(name: str, given: dict[str, Any], result: Any) -> Any:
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


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run `torch.compile`d code as written: the guard must see inside a piece's step."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield
