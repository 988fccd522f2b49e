"""The ladder for a step that has failed on torch_xla."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Output
from memguard_callbacks.patching import replaced
from memguard_callbacks.recovery.arrays import load_of
from memguard_callbacks.recovery.errors import Obstacle, Refusal
from memguard_callbacks.recovery.ladder import Remedy, Shortage
from memguard_callbacks.recovery.microbatching.driver import SplitStep
from memguard_callbacks.torch_engine.arrays import TorchArrays
from memguard_callbacks.torch_engine.microbatching.splitter import TorchSplitter
from memguard_callbacks.torch_engine.microbatching.step import TorchStep
from memguard_callbacks.torch_engine.risk import Risk
from memguard_callbacks.xla_engine import programs
from memguard_callbacks.xla_engine.protection import LazyProtection
from memguard_callbacks.xla_engine.step import NOT_IN_BACKWARD, rehearse

_ARRAYS = TorchArrays(has_row_lists=True)
_STILL_HELD = (
    "a tensor that is too large to compute is still held, as in a list outside the model, and "
    "torch_xla's next sync would fail on it. Keep no tensors from within a step."
)


class Stages(Remedy[TorchStep]):
    """A step gets them as it runs, or not at all. This rung says why they have not served."""

    name = "Recomputing in stages"
    works_within_step = True

    def run(self, step: TorchStep, load: int) -> Output:
        raise Obstacle(step.shortfall or NOT_IN_BACKWARD)


class SplitLazyStep(SplitStep[TorchStep]):
    """Each piece is a program of its own. Those at risk are rehearsed first."""

    def __init__(self, shortage: Shortage, protection: LazyProtection) -> None:
        super().__init__(shortage, TorchSplitter(shortage.attempts))
        self._protection, self._syncs = protection, protection.syncs
        self._risk = Risk(shortage.attempts.limit)
        self._steps = self._piece_load = 0
        self._known_error: BaseException | None = None
        self._has_leftovers = False

    def run(self, step: TorchStep, load: int) -> Output:
        self._syncs.refuse_if_failed()
        if self.shortage.error is not self._known_error:
            self._settle_leftovers(step)
        self._steps += 1
        with replaced(step, "around_piece", functools.partial(self._as_one_program, step)):
            output = super().run(step, load)
        self._known_error = self.shortage.error
        self._risk.note_fitted(self._piece_load)
        return output

    def _settle_leftovers(self, step: TorchStep) -> None:
        """What a failed attempt has left. A sync computes every tensor alive, garbage included."""
        gc.collect()
        attempts = self._attempts
        if attempts.attempt(attempts.limited, self._rehearse, step)[1]:
            raise Refusal(_STILL_HELD)
        self._syncs.compute_all()

    @contextmanager
    def _as_one_program(self, step: TorchStep, piece: Batch) -> Iterator[None]:
        self._syncs.refuse_if_failed()
        if self._has_leftovers:
            self._settle_leftovers(step)
        self._has_leftovers = True
        # Otherwise each piece's place in the batch would make it another graph to compile.
        programs.compute(leaf for _, leaf in nests.leaves(piece) if torch.is_tensor(leaf))
        self._piece_load = load = load_of(piece, _ARRAYS)
        yield
        if self._risk.threatens(load, self._protection.circumstances(step.phase, self._steps)):
            self._rehearse(step)
        self._syncs.compute_all()
        self._has_leftovers = False

    def _rehearse(self, step: TorchStep) -> None:
        parameters = step.trainer.gradients.parameters
        rehearse(
            self._attempts, lambda: [*(p.grad for p in parameters), *programs.alive(torch.Tensor)]
        )
