"""Finding the torch modules that couple the rows of a batch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm


def batch_norms_in_training(root: Any) -> dict[str, Any]:
    """Return, by name, the BatchNorm modules that would use the batch's own statistics."""
    return {
        name: module
        for name, module in root.named_modules()
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
    }


@contextmanager
def evaluating(modules: Iterable[Any]) -> Iterator[None]:
    switched = [module for module in modules if module.training]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True
