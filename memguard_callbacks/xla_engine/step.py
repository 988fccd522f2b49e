"""A step at risk on torch_xla: it gets a dry run before the sync stakes the weights on it.

A backward pass that doesn't fit is cut into stages, each a program of its own. A stage keeps only
the gradients that are under way at its end. The activations that it needs are still a graph, so its
program computes them again, from the same inputs and seeds: the same arithmetic in another order.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch.autograd.graph import Node
from torch.utils.weak import TensorWeakRef

from memguard_callbacks import nests
from memguard_callbacks.aliases import Nest, Phase
from memguard_callbacks.events import note_fault
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.announcements import Announcer
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import release
from memguard_callbacks.torch_engine.arrays import is_small
from memguard_callbacks.torch_engine.gradients import add_gradients, gradients_apart
from memguard_callbacks.torch_engine.graphs import free_nodes, leaf_of, nodes_from
from memguard_callbacks.torch_engine.operators import Arguments, Operator, OperatorMode, tensors_of
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.xla_engine import programs

WHOLE = 0
"""In place of a number of stages: the backward pass stays in the step's own program."""


class LazyStep:
    """One protected step, whose backward pass runs whole if its dry run fits, or else in stages.

    Attributes:
        stages: How many the backward pass gets. It is doubled until that fits, up to `most_stages`.
        patches: They stand in for backward until they are closed.
        error: The latest refused allocation.
        awaits_optimizer_state: The dry run has left room for state that the update will make.
    """

    def __init__(
        self, trainer: TorchTrainer, attempts: Attempts, phase: Phase, stages: int, most_stages: int
    ) -> None:
        self.phase, self.stages, self._most_stages = phase, stages, most_stages
        self.patches = ExitStack()
        self.patches.enter_context(patch(torch.autograd, "backward", self._run, this_thread=True))
        self.error: Exception | None = None
        self.dry_runs_forward = True
        self.awaits_optimizer_state = self.is_beyond_stages = False
        self._trainer, self._attempts = trainer, attempts
        self._is_in_backward = False

    def dry_run_forward(self) -> None:
        if self.dry_runs_forward:
            self.dry_runs_forward = False
            # Autograd's large tensors can't be told from the user's, and most are autograd's.
            wanted = is_small if self.phase == "training" else torch.is_tensor
            dry_run(self._attempts, lambda: filter(wanted, programs.alive(torch.Tensor)))

    def _run(
        self,
        backward: Function,
        tensors: Nest,
        grad_tensors: Nest = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        *args: Nest,
        **kwargs: Nest,
    ) -> None:
        """Stand in for `torch.autograd.backward`, which the step itself may call."""
        if self._is_in_backward or create_graph or args or any(kwargs.values()):
            return backward(tensors, grad_tensors, retain_graph, create_graph, *args, **kwargs)
        nodes = list(nodes_from(root.grad_fn for _, root in nests.leaves(tensors)))
        self._is_in_backward = True
        try:
            self._fit(functools.partial(backward, tensors, grad_tensors, True), nodes)
        finally:
            self._is_in_backward = False
        if not retain_graph:
            free_nodes(nodes)
        return None

    def _fit(self, backward: Callable[[], None], nodes: list[Node]) -> None:
        """Run backward in as many stages as it takes. On an error, the gradients are as before."""
        inner = [node for node in nodes if leaf_of(node) is None]
        found = (*self._trainer.gradients.parameters, *map(leaf_of, nodes))
        leaves = list({id(leaf): leaf for leaf in found if leaf is not None}.values())
        while True:
            arguments = (inner, self.stages) if self.stages else ()
            way: Function = _in_stages if self.stages else self._whole
            _, error = self._attempts.attempt(way, backward, leaves, *arguments)
            if error is None:
                return
            self.error = error
            resource = self._attempts.oom_resource(error) or "device_memory"
            Announcer(self._attempts.run, self.phase, None, resource).announce_start(compiles=True)
            release(error)
            if self.stages >= min(self._most_stages, len(inner)):
                self.is_beyond_stages = True
                raise error
            self.stages = 2 * self.stages or 1

    def _whole(self, backward: Callable[[], None], leaves: Sequence[torch.Tensor]) -> None:
        earlier = [leaf.grad for leaf in leaves]
        # Backward adds in place. A lazy copy costs nothing, and keeps what was there.
        kept = [None if gradient is None else gradient.clone() for gradient in earlier]

        def results() -> list[torch.Tensor | None]:
            state = _state_to_come([leaf for leaf in leaves if leaf.grad is not None])
            self.awaits_optimizer_state = bool(state)
            small = filter(is_small, programs.alive(torch.Tensor))
            return [*(leaf.grad for leaf in leaves), *state, *small]

        try:
            backward()
            dry_run(self._attempts, results)
        except Exception:
            for leaf, gradient, value in zip(leaves, earlier, kept, strict=True):
                leaf.grad = None if gradient is None or value is None else gradient.copy_(value)
            raise


def dry_run(attempts: Attempts, find: Callable[[], programs.Tensors]) -> None:
    """Compute copies of the tensors found, raising only an OOM. The sync will show other faults."""
    try:
        programs.dry_run(find())
    except Exception as error:
        if attempts.oom_resource(error):
            raise
        note_fault("making a dry run of a step", error)


def _state_to_come(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Stand-ins for what the first update is sure to add, in the same program as the step."""
    trained = set(map(id, parameters))
    return [
        torch.full_like(parameter, moment)
        for optimizer in programs.alive(torch.optim.Optimizer)
        for group in vars(optimizer).get("param_groups", ())  # A wrapper has none of its own.
        for moment in range(len(group.get("betas", ())) or bool(group.get("momentum")))
        for parameter in group["params"]
        if id(parameter) in trained and not optimizer.state.get(parameter)
    ]


def _in_stages(
    backward: Callable[[], None], leaves: Sequence[torch.Tensor], nodes: Sequence[Node], stages: int
) -> None:
    """Run a backward pass as several programs, among which its graph's nodes are shared out."""
    made, begun = _Results(), itertools.count()
    per_stage = -(-len(nodes) // stages)

    def end_stage() -> None:
        programs.compute([*made.alive(), *(leaf.grad for leaf in leaves)])

    def before_node(_: object) -> None:
        if (done := next(begun)) and done % per_stage == 0:
            end_stage()

    # If memory runs out, the gradients that a program was to compute are dead.
    with gradients_apart(leaves) as gradients:
        with ExitStack() as hooks, made:
            for node in nodes:
                hooks.enter_context(node.register_prehook(before_node))
            backward()
        end_stage()
    add_gradients(zip(leaves, gradients, strict=True))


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
