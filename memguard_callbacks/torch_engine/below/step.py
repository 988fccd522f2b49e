"""One protected step: its forward and backward passes, with the remedies beneath them."""

import functools
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import torch
from torch.autograd.graph import Node

from memguard_callbacks.aliases import Nest, Phase
from memguard_callbacks.events import contained
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.interrupts import interrupts_kept
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.excess import Excess
from memguard_callbacks.recovery.failures import release
from memguard_callbacks.recovery.malloc import loosen_heap_after_pieces, tighten_heap_for_pieces
from memguard_callbacks.sizes import MIB
from memguard_callbacks.torch_engine.below.backward import Progress, Start, starts_of
from memguard_callbacks.torch_engine.below.calls import Call
from memguard_callbacks.torch_engine.below.final_callbacks import keeping_final_callbacks
from memguard_callbacks.torch_engine.below.interception import Interception
from memguard_callbacks.torch_engine.below.network import Network
from memguard_callbacks.torch_engine.below.offload import Offloader
from memguard_callbacks.torch_engine.below.operations import RetryOperations, unwatched
from memguard_callbacks.torch_engine.below.plan import WHOLE, Plan
from memguard_callbacks.torch_engine.below.structure import Path
from memguard_callbacks.torch_engine.below.vault import Vault
from memguard_callbacks.torch_engine.distributed.fsdp import is_fsdps_own
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo.graphs import free_nodes, is_reentrant
from memguard_callbacks.tracebacks import clear_frames

_RESERVE = 2 * MIB


class ProtectedStep:
    """Attributes:
    error: The latest refused allocation, if there was any.
    excess: By how much that one missed.
    has_other_draw: Backward has used other random numbers than forward did.
    """

    def __init__(
        self,
        trainer: TorchTrainer,
        attempts: Attempts,
        interception: Interception,
        plan: Plan,
        phase: Phase,
    ) -> None:
        self.plan = plan
        self.phase = phase
        self.is_compiled = interception.is_compiled
        self.least_rows = attempts.run.settings.min_batch_size
        self.error: BaseException | None = None
        self.excess: Excess | None = None
        self.has_other_draw = self.failed_between_calls = self.has_offloaded_calls = False
        self.offloader = Offloader(Vault(attempts.run.settings.spill_dir))
        self.network = Network(trainer, self, interception, self.offloader)
        self._trainer = trainer
        self._attempts = attempts
        self._interception = interception
        self._operations = RetryOperations(trainer.device, self.network, self._make_room)
        self._reserve = None if plan.rung == WHOLE else _reserve()
        self._failed_in_module = False
        # FSDP's wrapper may stand around the trainer's module, and so out of sight.
        self._may_be_sharded = in_process_group() and not trainer.replica.is_wrapped
        self._roots: list[Node] = []
        self._finished: list[torch.Tensor] = []

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Around the step's code, which may call backward itself."""
        tighten_heap_for_pieces()
        with self._watching(), self.backward():
            yield

    @contextmanager
    def backward(self) -> Iterator[None]:
        with interrupts_kept(), patch(torch.autograd, "backward", self._backward, this_thread=True):
            yield

    @property
    def has_tried_all(self) -> bool:
        """Whether starting the step again would bring no new remedy."""
        is_hindered = self._interception.hides_calls or self.offloader.lacks_room
        return not (is_hindered and self.plan.rung == WHOLE) and not self._failed_in_module

    def ran_out(self, error: BaseException) -> bool:
        self._reserve = None
        return bool(self._attempts.ran_out(error))

    def note_failure(self, error: BaseException) -> None:
        if self.plan.rung == WHOLE:
            with contained("weighing the activations"):
                self.plan.weigh(self._operations.live_bytes())
        self.error, self.excess = error, Excess(self._attempts, error)
        tighten_heap_for_pieces()  # A limit may have come since the step began.
        release(error)
        self._reserve = _reserve()

    def offload_earlier_calls(self) -> bool:
        stored = self.offloader.vault.stored
        is_worthwhile = self.network.outermost_calls > 1 and not self.network.is_redoing
        if is_worthwhile and self._offload():
            self.has_offloaded_calls = True
        return self.offloader.vault.stored > stored + _RESERVE

    def escalate(self) -> bool:
        """For a step that starts again after a failure in a backward pass that it didn't follow."""
        splits = [visit for visit in self.network.visits if visit.treatment == "split"]
        self.network.visits.clear()
        return self.plan.escalate(splits[:1], has_gradients=True, excess=None)

    def close(self) -> None:
        for call in list(self.network.calls):
            call.forget()
        self.offloader.vault.close()
        clear_frames(self.error)  # They hold failed graphs, whose checkpoints hold this step.
        self.error = self._reserve = None
        loosen_heap_after_pieces()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.network.intercepting())
            is_traced = self.is_compiled and self.plan.rung == WHOLE
            if (method := self._trainer.log_method) and not is_traced:
                stack.enter_context(patch(self._trainer.module, method, self._log))
            stack.enter_context(self._operations)
            yield

    def _log(self, log: Function, *args: Nest, **kwargs: Nest) -> object:
        if self.network.is_redoing:
            return None
        self.network.before_logging()
        return log(*args, **kwargs)

    def _make_room(self, error: Exception) -> bool:
        """For an operation that has failed. Making its call again with a remedy is cheaper."""
        if not self.ran_out(error):
            return False
        can_unwind = self.network.can_unwind
        if can_unwind and not self.plan.rung.offloads:
            return False
        self.failed_between_calls |= not can_unwind
        if is_first := self.error is None:
            self.note_failure(error)
        return self._offload() or is_first

    def _offload(self) -> bool:
        self._reserve, has_made_room = None, False  # Offloading takes a little memory first.
        with contained("offloading"):
            if self._may_be_sharded:  # This may be one of FSDP's streams, which runs ahead.
                torch.get_device_module(self._trainer.device).synchronize()
            with unwatched():
                results = [tensor.grad_fn for tensor in self._operations.live_results()]
            keepers = [call.keeper for call in self.network.calls]
            has_made_room = self.offloader.offload([*results, *keepers, *self._roots])
        self._reserve = _reserve()
        return has_made_room

    # Backward

    def _backward(
        self,
        backward: Function,
        tensors: Nest,
        grad_tensors: Nest = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        *args: Nest,
        **kwargs: Nest,
    ) -> None:
        def plain() -> None:
            backward(tensors, grad_tensors, retain_graph, create_graph, *args, **kwargs)

        is_nested = torch._C._current_graph_task_id() != -1
        is_usual = not create_graph and all(x is None for x in (*args, *kwargs.values()))
        with self._operations.paused(), self.network.standing_aside():
            starts = None
            with contained("preparing a backward pass"):
                if is_usual and not is_nested:
                    losses = _listed(tensors)
                    starts = starts_of(losses, _listed(grad_tensors, len(losses)))
            if starts is None:
                return plain()
            with keeping_final_callbacks() if self._may_be_sharded else nullcontext():
                try:
                    return self._resumable(starts, plain, backward, bool(retain_graph))
                finally:
                    for leaf in self._finished:
                        leaf.requires_grad_(True)
                    self._roots, self._finished = [], []

    def _resumable(
        self, starts: list[Start], run: Callable[[], None], backward: Function, keeps_graph: bool
    ) -> None:
        trainer, earlier = self._trainer, []
        is_alone = not trainer.has_peers and not self._may_be_sharded
        is_fresh = is_alone and all(p.grad is None for p in trainer.module.parameters())
        while starts:
            self._roots = [start.edge.node for start in starts]
            if self.plan.rung.offloads:
                self._offload()
            with ExitStack() as hooks:
                progress = None
                with contained("following a backward pass"):
                    progress = Progress(starts, list(self.network.calls), is_fresh)
                    progress.follow(hooks, keeps_graph)
                if progress is None:
                    return run()
                _, error = self._attempts.attempt(run)
            if error is None:
                return None
            if is_fsdps_own(error):
                raise error
            self.note_failure(error)
            earlier.append([start.edge for start in starts])  # They own their graphs.
            starts = self._resumed(progress, error, keeps_graph)
            edges, gradients = [s.edge for s in starts], [s.gradient for s in starts]
            run = functools.partial(backward, edges, gradients, keeps_graph)
        return None

    def _resumed(self, progress: Progress, error: Exception, keeps_graph: bool) -> list[Start]:
        self._finished += [leaf for leaf in progress.finished_leaves() if leaf.requires_grad]
        calls = progress.interrupted_calls()
        # FSDP begins a unit's backward pass from hooks on its results.
        if self._may_be_sharded and not all(map(progress.has_entered, calls)):
            if progress.has_begun_calls():
                raise error
            calls = []
        if not calls:
            self.failed_between_calls = True
            if not self._may_run_again(node := progress.failed_node()) or not self._offload():
                number = node._sequence_nr() if node else -1
                visits = self.network.visits
                self._failed_in_module = any(v.first_node <= number < v.end_node for v in visits)
                raise error
            return progress.remainder({})
        if not self.plan.escalate(progress.path_to_failure(calls[0]), True, self.excess):
            raise error
        for call in calls:
            if not keeps_graph:
                free_nodes(progress.nodes_left_in(call))
            if progress.is_reentrant(call):
                _reset_gradients(call.module, but=self._finished)
        starts = progress.remainder({call: self._redo(call) for call in calls})
        self._freeze_finished()
        for call in () if keeps_graph else calls:
            call.forget()
        return starts

    def _freeze_finished(self) -> None:
        """Their gradients are whole, so no new graph may lead to them until the pass has ended."""
        for leaf in self._finished:
            leaf.requires_grad_(False)

    def _may_run_again(self, node: Node | None) -> bool:
        """A node of the user's own may have added to gradients, or talked to other ranks."""
        if self.network.has_hidden_collectives:
            return False
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        return not (node and is_custom and (is_reentrant(node) or self.network.has_communicated))

    def _redo(self, call: Call) -> dict[Path, torch.Tensor]:
        network, superseded = self.network, set(map(id, call.visits))
        network.visits = [visit for visit in network.visits if id(visit) not in superseded]
        first_visit = len(network.visits)
        with call.replaying(), torch.enable_grad(), self._watching():
            self._freeze_finished()
            network.is_redoing = True
            try:
                output = network.call(call.module, call.function, *call.arguments())
            finally:
                network.is_redoing = False
            drew = call.state.start.random.has_moved()
            visits = [*call.visits, *network.visits[first_visit:]]
            is_other = self.is_compiled or any(v.remark == "anew" for v in visits)
            self.has_other_draw |= drew and is_other
            return call.results(output)


def _reserve() -> mmap.mmap | None:
    """Small pieces can fill a limit to the last page, where Python itself would crash."""
    with suppress(OSError, MemoryError):
        return mmap.mmap(-1, _RESERVE, access=mmap.ACCESS_COPY)
    return None


def _listed(value: Nest, count: int = 1) -> list[Nest]:
    return list(value) if isinstance(value, (list, tuple)) else [value] * count


def _reset_gradients(module: torch.nn.Module, but: Sequence[torch.Tensor]) -> None:
    finished = set(map(id, but))
    for parameter in module.parameters():
        if id(parameter) not in finished:
            parameter.grad = None
