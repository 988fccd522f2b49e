"""Telling the user which remedies their steps get. Each thing is said once in a run."""

import functools
from collections.abc import Iterable

import torch

from memguard_callbacks.aliases import Phase
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import format_size
from memguard_callbacks.torch_engine.offload import HOST_MEMORY
from memguard_callbacks.torch_engine.pager import Remedies
from memguard_callbacks.torch_engine.trainer import TorchTrainer

_NAMES_SHOWN = 3
_OWN_CODE = "the step's own code"


def announce(
    run: Run,
    remedies: Remedies,
    trainer: TorchTrainer,
    *,
    phase: Phase,
    resource: str,
    rows: int | None,
) -> None:
    """Record an event for each remedy that a step has needed.

    Args:
        rows: Those of the step's batch; None for the optimizer's update.
    """
    what = "the optimizer's update" if rows is None else f"a {phase} step"
    ran_out = f"ran out of {resource.replace('_', ' ')}"
    record = functools.partial(run.log.record, phase=phase, resource=resource)
    if remedies.split and run.is_first(("split", what, remedies.redrew)):
        names, rows = _names(trainer, remedies.split), rows or 1
        piece_rows = -(-rows // remedies.chunks)
        pieces = (
            f"in pieces of {piece_rows}"
            if remedies.chunks <= rows
            else f"in {remedies.chunks} pieces"
        )
        message = (
            f"{what} of {rows} row{'s' * (rows > 1)} {ran_out}; it fits with the operators of"
            f" {_listed(names)} run {pieces}. Your code sees the whole batch."
        )
        if remedies.redrew:
            message += (
                " A dropout mask was too large for its own kernel, so it may be another draw than"
                " the unlimited run's, and as valid."
            )
        record(
            "split",
            message,
            scope="network",
            rows=rows,
            piece_rows=piece_rows,
            replicas=1,
            modules=names,
        )
    if remedies.recomputed and run.is_first(("recompute", what)):
        names = _names(trainer, remedies.recomputed)
        message = f"{what} {ran_out}; it fits with the results of {_listed(names)} recomputed."
        record("recompute", message, modules=names)
    if remedies.offloaded and run.is_first(("offload", what)):
        size = format_size(remedies.offloaded)
        place = remedies.place if remedies.place == HOST_MEMORY else f"a file in {remedies.place}"
        message = f"{what} {ran_out}; it fits with {size} offloaded to {place}."
        record("offload", message, bytes=remedies.offloaded, place=remedies.place)


def _names(trainer: TorchTrainer, modules: Iterable[torch.nn.Module | None]) -> list[str]:
    paths = {m: trainer.name_of(m, path) for path, m in trainer.module.named_modules()}
    names = (paths.get(m) or type(m).__name__ if m is not None else _OWN_CODE for m in modules)
    return sorted(dict.fromkeys(names), key=_OWN_CODE.__eq__)


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
