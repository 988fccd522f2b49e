"""Walking an autograd graph, and freeing the tensors that it has saved."""

import contextlib
import functools
import traceback
from collections.abc import Iterable, Iterator
from typing import NoReturn, Protocol

import torch
from torch.autograd.graph import Node
from torch.utils.checkpoint import _CheckpointFrame

from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Function
from memguard_callbacks.torch_engine.operators import tensors_of, without_modes


class SavedTensor(Protocol):
    """What a node holds for backward, as `_raw_saved_self` gives it."""

    def register_hooks(self, pack: Function, unpack: Function, /) -> None: ...


def nodes_from(roots: Iterable[Node | None]) -> Iterator[Node]:
    pending, seen = list(roots), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def leaf_of(node: Node) -> torch.Tensor | None:
    """Return the tensor whose `grad` this node adds to, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def leaves_of(loss: torch.Tensor) -> list[torch.Tensor]:
    """List the tensors that a loss's backward pass gives gradients to."""
    return [leaf for leaf in map(leaf_of, nodes_from([loss.grad_fn])) if leaf is not None]


def is_reentrant(node: Node) -> bool:
    """Return whether a node is a reentrant checkpoint, whose own backward the graph hides."""
    return type(node).__name__ == "CheckpointFunctionBackward"


def free_graph(loss: torch.Tensor) -> None:
    """Drop the activations saved for a backward pass that will never finish."""
    free_nodes(nodes_from([loss.grad_fn]))


def free_graphs_in(error: BaseException) -> None:
    """Free the graphs of the losses in an error's frames, for a step that calls backward."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(torch.autograd):
            given = [frame.f_locals.get(name) for name in ("tensors", "outputs")]
            frame.f_locals.update(dict.fromkeys(frame.f_locals))  # It outlives `frame.clear`.
            with log_errors("freeing a failed step's graph"):
                free_nodes(nodes_from(loss.grad_fn for loss in tensors_of(given)))


# Packing detaches a tensor, and a mode would get a saved Python number as one that it can't detach.
@without_modes()
def free_nodes(nodes: Iterable[Node]) -> None:
    """Drop what these nodes have saved, and what a checkpoint has recomputed of that."""
    for saved in (saved for node in nodes for saved in _saved_by(node)):
        # The releases that torch_xla needs don't show the hook.
        if (unpack := getattr(saved, "unpack_hook", None)) is None:
            with contextlib.suppress(RuntimeError):  # It is None, has hooks, or has been freed.
                saved.register_hooks(lambda _: None, _unavailable)
        for cell in getattr(unpack, "__closure__", None) or ():
            if isinstance(cell.cell_contents, _CheckpointFrame):
                cell.cell_contents.recomputed.clear()


def _saved_by(node: Node) -> Iterator[SavedTensor]:
    for name in _saved_names(node.__class__):
        with contextlib.suppress(RuntimeError):  # Backward has freed it.
            saved = getattr(node, name)
            yield from filter(None, saved if isinstance(saved, tuple) else (saved,))


@functools.lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _unavailable(_: None) -> NoReturn:
    raise RuntimeError("MemGuard freed this graph after its backward pass ran out of memory.")
