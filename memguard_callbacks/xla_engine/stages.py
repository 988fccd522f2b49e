"""A backward pass cut into several programs.

Each stage keeps only the gradients that are under way at its end. The activations that it needs
are still a graph, so its program computes them again, from the same inputs and the same seeds. It
is the step's own arithmetic in another order, whatever the layers do.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch.autograd.graph import Node
from torch.utils.weak import TensorWeakRef

from memguard_callbacks.aliases import Nest
from memguard_callbacks.torch_engine.operators import Arguments, Operator, OperatorMode, tensors_of
from memguard_callbacks.xla_engine import programs


def run_in_stages(
    backward: Callable[[], None],
    nodes: Sequence[Node],
    leaves: Sequence[torch.Tensor],
    stages: int,
) -> None:
    """The leaves must have no gradients yet: if memory runs out, those that they get are dead."""
    made, begun = _Results(), itertools.count()
    per_stage = -(-len(nodes) // stages)

    def end_stage() -> None:
        programs.compute([*made.alive(), *(leaf.grad for leaf in leaves)])

    def before_node(_: object) -> None:
        if (done := next(begun)) and done % per_stage == 0:
            end_stage()

    with ExitStack() as hooks, made:
        for node in nodes:
            hooks.enter_context(node.register_prehook(before_node))
        backward()
    end_stage()


class _Results(OperatorMode):
    """Autograd shows nobody the gradients that wait for a later node, so note all that is made."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[TensorWeakRef] = []

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Nest = (), kwargs: Arguments | None = None
    ) -> Nest:
        result = func(*args, **(kwargs or {}))
        self._made += map(TensorWeakRef, tensors_of(result))
        return result

    def alive(self) -> list[torch.Tensor | None]:
        return [reference() for reference in self._made]
