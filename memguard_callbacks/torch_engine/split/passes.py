"""One pass of a torch step over some pieces."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from memguard_callbacks.recovery.split.batches import CuttableBatch
from memguard_callbacks.torch_engine.split.deferred_logs import DeferredLogs, Key, output_key
from memguard_callbacks.torch_engine.split.fixed_randomness import uncompiled
from memguard_callbacks.torch_engine.split.formulas import Formula
from memguard_callbacks.torch_engine.step import TorchStep

LOSS: Key = output_key((), training=True)

# For one piece: a weight for its loss, or one for each leaf of its formula. None for no backward.
Weight = float | list[float] | None


def run_piece(
    step: TorchStep,
    logs: DeferredLogs,
    batch: CuttableBatch,
    rows: Sequence[int],
    weight: Weight,
) -> None:
    piece = batch.take(rows)
    with uncompiled(), step.attempts.limit, step.trainer.replica.alone(), step.around_piece(piece):
        with logs.piece(len(rows)):
            output = step.call(piece)
        logs.note_output(output, step.training)
        objective = _objective(logs.records[-1].scalars.get(LOSS), weight)
        logs.settle(output)
        del output, piece
        if objective is not None and step.training:
            is_later = len(logs.records) > 1
            with step.trainer.gradients.counting_instalments() if is_later else nullcontext():
                step.trainer.backward(objective)


def _objective(loss: Formula | None, weight: Weight) -> Any:
    if loss is None or not weight:
        return None
    if not isinstance(weight, list):
        return loss.result * weight if loss.result.requires_grad else None
    # Straight from the reductions: the user's own division is 0/0 for a piece with no target.
    terms = [leaf.value * w for leaf, w in zip(loss.leaves, weight, strict=False) if w]
    return sum(terms[1:], terms[0]) if terms else None


def losses_of(logs: DeferredLogs) -> list[Formula | None]:
    return [record.scalars.get(LOSS) for record in logs.records]


def already_weighted(
    losses: list[Formula | None], used: Sequence[Weight], right: Sequence[Weight]
) -> bool:
    """Whether weighting each piece's own loss by `used` gave the gradient that `right` would."""
    for loss, weight, wanted in zip(losses, used, right, strict=True):
        if loss is None or wanted is None:
            continue
        with torch.no_grad():
            slopes = loss.slopes([reading.value for reading in loss.readings])
        if not np.allclose(np.multiply(slopes, weight or 0.0), wanted, rtol=1e-6, atol=0):
            return False
    return True
