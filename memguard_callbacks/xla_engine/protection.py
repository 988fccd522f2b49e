"""A step at risk on torch_xla: it gets a dry run before the sync stakes the weights on it.

A backward pass that doesn't fit is cut into stages, each a program of its own. A stage keeps only
the gradients that are under way at its end. The activations that it needs are still a graph, so its
program computes them again, from the same inputs and seeds: the same arithmetic in another order.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch.autograd.graph import Node
from torch.utils.weak import TensorWeakRef

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Nest, Phase
from memguard_callbacks.events import log_errors, note_fault
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.announcements import Announcer, Applied, Outlook
from memguard_callbacks.recovery.arrays import numel_of
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle, release
from memguard_callbacks.recovery.risk import Risk
from memguard_callbacks.torch_engine.arrays import ARRAYS
from memguard_callbacks.torch_engine.graphs import free_nodes, leaf_of, nodes_from
from memguard_callbacks.torch_engine.operators import Arguments, Operator, OperatorMode, tensors_of
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo import add_gradients, gradients_apart, is_small
from memguard_callbacks.xla_engine import programs
from memguard_callbacks.xla_engine.programs import Syncs

WHOLE = 0
"""In place of a number of stages: the backward pass stays in the step's own program."""
MOST_STAGES = 16
NOT_IN_BACKWARD = (
    "on torch_xla only a backward pass can be run in stages, and this step fails outside one."
)
# By then a step has met the optimizer's state and earlier gradients.
_STEPS_UNTIL_ROUTINE = 3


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


@dataclass
class _History:
    """Of one phase. Fewer stages are never tried again, since each try is a compilation."""

    risk: Risk[int]
    steps: int = 0
    stages: dict[int, int] = field(default_factory=dict)
    """For each size of batch that has needed some."""
    least_beyond_stages: float = math.inf

    def stages_for(self, numel: int) -> int:
        return max((n for served, n in self.stages.items() if served <= numel), default=WHOLE)


class LazyProtection:
    """Gives a dry run, and stages if it needs them, to each step at risk in one run.

    Attributes:
        step: The protected step under way.
    """

    is_routine = False
    remedies = "Recomputing in stages"

    def __init__(self, trainer: TorchTrainer, attempts: Attempts) -> None:
        self.step: LazyStep | None = None
        self.syncs = Syncs(attempts, trainer.device)
        self._trainer, self._attempts = trainer, attempts
        self._histories = defaultdict[Phase, _History](
            lambda: _History(Risk(attempts.limit, operator.ge))
        )
        self._numel = 0
        self._trainable: int | None = None
        attempts.run.cleanup.callback(self.abandon)

    @property
    def is_active(self) -> bool:
        return self.step is not None

    def begin(
        self, phase: Phase, batch: Batch, is_wary: bool = True, is_early: bool = False
    ) -> None:
        """Do what `Protection.begin` does. A step that isn't wary gets only its dry run."""
        self.abandon()
        if is_early:
            return
        with log_errors("judging a step's risk"):
            self.syncs.watch()
            history, numel = self._histories[phase], numel_of(batch, ARRAYS)
            history.steps += 1
            if phase == "training":
                # Accumulated batches share a program. Each doubling of it gets a dry run.
                self.syncs.steps_pending += 1
                numel <<= self.syncs.steps_pending.bit_length() - 1
            may_stage = is_wary and numel < history.least_beyond_stages
            stages = history.stages_for(numel) if may_stage else WHOLE
            if stages or history.risk.threatens(numel, self.circumstances(phase, history.steps)):
                most = MOST_STAGES if may_stage else WHOLE
                self._numel, self.syncs.is_next_at_risk = numel, True
                self.step = LazyStep(self._trainer, self._attempts, phase, stages, most)
                self.step.dry_runs_forward = not stages or numel > max(history.stages)

    def begin_after_failure(self, phase: Phase, batch: Batch, error: BaseException) -> NoReturn:
        raise Obstacle(NOT_IN_BACKWARD)  # A step gets its stages as it runs, or not at all.

    def check(self) -> None:
        if self.step:
            self.step.dry_run_forward()

    def is_routine_update(self, optimizer: object) -> bool:
        return False

    def updating(
        self, optimizer: object, is_loading: bool = False
    ) -> AbstractContextManager[object]:
        """Leave an update alone: it only records operations, for the sync."""
        return nullcontext()

    def shortfall(self) -> str:
        """Return why the step under way, which has run out of memory, could not be helped."""
        if self.step and self.step.is_beyond_stages:
            return f"its backward pass doesn't fit in {self.step.stages} stages."
        return NOT_IN_BACKWARD

    def refusal_behind(self, error: BaseException) -> None:
        return None

    def finish(self, counts: bool = True) -> None:
        """End a step that has succeeded."""
        if (step := self._end_step()) is None:
            return
        history = self._histories[step.phase]
        if step.stages == WHOLE:
            history.risk.note_passed(self._numel)
            return
        # The loss and the like, so that the update's program holds nothing of this step.
        self.syncs.compute_all()
        if step.stages > 1 or not step.awaits_optimizer_state:
            history.stages[self._numel] = step.stages
        with log_errors("reporting a recovery"):
            self._announce(step)
        self._attempts.run.count_recovered(step.phase)

    def abandon(self) -> None:
        if (step := self._end_step()) and step.is_beyond_stages:
            history = self._histories[step.phase]
            history.least_beyond_stages = min(history.least_beyond_stages, self._numel)
            history.risk.note_failed(self._numel)

    def forget_model(self) -> None:
        """Look at the model anew: callbacks may add layers or unfreeze them between epochs."""
        self._trainable = None

    def circumstances(self, phase: Phase, steps: int) -> Hashable:
        """Return a value that changes whenever what has fitted may fit no longer."""
        if self._trainable is None:
            self._trainable = sum(p.requires_grad for p in self._trainer.module.parameters())
        return self._trainable, min(steps, _STEPS_UNTIL_ROUTINE if phase == "training" else 1)

    def _end_step(self) -> LazyStep | None:
        step, self.step = self.step, None
        if step:
            step.patches.close()
        return step

    def _announce(self, step: LazyStep) -> None:
        run = self._attempts.run
        resource = step.error and self._attempts.oom_resource(step.error)
        if resource and run.is_first(("recompute", step.phase)):
            how = f"in {step.stages} stages" if step.stages > 1 else "apart from the update"
            clause = f"its backward pass run {how}, and the forward pass recomputed"
            applied = Applied("recompute", clause, {"modules": [], "stages": step.stages})
            Announcer(run, step.phase, None, resource).announce_fit([applied], Outlook())
