"""Keeping the gradients of a pass that may fail apart from those that the parameters have."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from memguard_callbacks.patching import replaced
from memguard_callbacks.recovery.errors import Refusal, unsupported
from memguard_callbacks.torch_engine.arrays import version

_IN_ONE_BUFFER = (
    "that failed in backward while adding to gradients that are views of one buffer; let zero_grad"
    " set them to None"
)
_IN_INSTALMENTS = (
    "that failed in backward while accumulating gradients for weights shared across reentrant"
    " checkpoints; use checkpoint(..., use_reentrant=False)"
)


def summed(total: torch.Tensor | None, gradient: torch.Tensor) -> torch.Tensor:
    """Add a gradient to a total, in place where the total's layout allows."""
    if total is None:
        return gradient
    return gradient + total if total.is_sparse else total.add_(gradient)


@torch.no_grad()
def add_gradients(pairs: Iterable[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
    """Add to each parameter's `grad` the gradient that it is paired with."""
    for parameter, gradient in pairs:
        if gradient is not None:
            parameter.grad = summed(parameter.grad, gradient)


@contextmanager
def gradients_apart(parameters: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor | None]]:
    """Leave `grad` as it is. If the block succeeds, the list gets what its backward passes gave."""
    earlier, made = [parameter.grad for parameter in parameters], list[torch.Tensor | None]()
    for parameter in parameters:
        parameter.grad = None
    try:
        yield made
        made += (parameter.grad for parameter in parameters)
    finally:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient


class Gradients:
    """The gradients of a module's and its optimizers' parameters, while a step may run again."""

    def __init__(
        self, module: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        optimized = (p for o in optimizers for group in o.param_groups for p in group["params"])
        self.parameters = list({id(p): p for p in (*module.parameters(), *optimized)}.values())
        self._before: dict[int, tuple[torch.Tensor, int]] = {}
        self._instalments: dict[int, int] = {}
        self._finished: dict[int, int] = {}
        self._collected: list[torch.Tensor | None] = []
        self.is_collecting = False

    def note_before_backward(self) -> None:
        held = (parameter for parameter in self.parameters if parameter.grad is not None)
        self._before = {id(p): (p.grad, version(p.grad)) for p in held}

    def note_after_backward(self) -> None:
        self._before = {}

    def undo_failed_backward(self, keep_all: bool) -> None:
        """Drop the gradients of a failed backward pass, as far as they can be taken back.

        What was added to an earlier batch's gradient, or sent to other ranks (`keep_all`), can't
        be. It is that parameter's whole gradient, so it stays and the microbatches' is dropped.
        """
        self._finished, before, self._before = self._additions(), self._before, {}
        storages = [g.untyped_storage().data_ptr() for g, _ in before.values() if not g.is_sparse]
        if self._finished and len(set(filter(None, storages))) < sum(map(bool, storages)):
            # Views of one tensor share their count of changes.
            raise Refusal(unsupported(_IN_ONE_BUFFER))
        for parameter in self.parameters:
            earlier = before.get(id(parameter), (None,))[0]
            if not keep_all:
                parameter.grad = earlier
            elif parameter.grad is not earlier:
                self._finished.setdefault(id(parameter), 1)

    @property
    def has_finished_some(self) -> bool:
        return bool(self._finished)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Send the backward passes within this block to a sum of their own."""
        with replaced(self, "is_collecting", True), gradients_apart(self.parameters) as made:
            self._collected = made
            yield

    @contextmanager
    def counting_instalments(self) -> Iterator[None]:
        self.note_before_backward()
        try:
            yield
            self._instalments = self._additions()
        finally:
            self._before = {}

    def check_finished_are_whole(self) -> None:
        """Refuse if a kept gradient may be one instalment of several, as reentrant passes give."""
        if any(self._instalments.get(key, n) != n for key, n in self._finished.items()):
            raise Refusal(unsupported(_IN_INSTALMENTS))

    def deliver(self) -> Container[int]:
        """Add the collected gradients, and return the ids of parameters that had theirs already."""
        pairs, self._collected = zip(self.parameters, self._collected, strict=False), []
        finished, self._finished = self._finished, {}
        add_gradients(pair for pair in pairs if id(pair[0]) not in finished)
        return finished

    def _additions(self) -> dict[int, int]:
        counts = {key: version(grad) - before for key, (grad, before) in self._before.items()}
        return {key: count for key, count in counts.items() if count}
