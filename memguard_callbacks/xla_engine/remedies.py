"""Microbatches on torch_xla, for `split_step`."""

import functools
import gc
import operator
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Output
from memguard_callbacks.patching import replaced
from memguard_callbacks.recovery.arrays import numel_of
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.recovery.ladder import OomHistory
from memguard_callbacks.recovery.microbatching.driver import SplitStep
from memguard_callbacks.recovery.risk import Risk
from memguard_callbacks.torch_engine.arrays import ARRAYS
from memguard_callbacks.torch_engine.microbatching.microbatcher import TorchMicrobatcher
from memguard_callbacks.torch_engine.step import TorchStep
from memguard_callbacks.xla_engine import programs
from memguard_callbacks.xla_engine.protection import LazyProtection
from memguard_callbacks.xla_engine.step import dry_run

_STILL_HELD = (
    "a tensor that is too large to compute is still held, as in a list outside the model, and "
    "torch_xla's next sync would fail on it. Keep no tensors from within a step."
)


class SplitLazyStep(SplitStep[TorchStep]):
    """Runs each microbatch as a program of its own, after a dry run if it is at risk."""

    def __init__(self, ooms: OomHistory, protection: LazyProtection) -> None:
        super().__init__(ooms, TorchMicrobatcher(ooms.attempts))
        self._protection, self._syncs = protection, protection.syncs
        self._risk = Risk[int](ooms.attempts.limit, operator.ge)
        self._steps = self._numel = 0
        self._known_error: BaseException | None = None
        self._has_leftovers = False

    def run(self, step: TorchStep, numel: int) -> Output:
        self._syncs.refuse_if_failed()
        if self.ooms.error is not self._known_error:
            self._settle_leftovers(step)
        self._steps += 1
        with replaced(step, "around_microbatch", functools.partial(self._as_one_program, step)):
            output = super().run(step, numel)
        self._known_error = self.ooms.error
        self._risk.note_passed(self._numel)
        return output

    def _settle_leftovers(self, step: TorchStep) -> None:
        """Compute or drop what a failed attempt has left, as a sync computes even garbage."""
        gc.collect()
        attempts = self._attempts
        if attempts.attempt(attempts.limited, self._dry_run, step)[1]:
            raise Refusal(_STILL_HELD)
        self._syncs.compute_all()

    @contextmanager
    def _as_one_program(self, step: TorchStep, microbatch: Batch) -> Iterator[None]:
        self._syncs.refuse_if_failed()
        if self._has_leftovers:
            self._settle_leftovers(step)
        self._has_leftovers = True
        # Otherwise each microbatch's place in the batch would make it another graph to compile.
        programs.compute(leaf for _, leaf in nests.leaves(microbatch) if torch.is_tensor(leaf))
        self._numel = numel_of(microbatch, ARRAYS)
        yield
        circumstances = self._protection.circumstances(step.phase, self._steps)
        if self._risk.threatens(self._numel, circumstances):
            self._dry_run(step)
        self._syncs.compute_all()
        self._has_leftovers = False

    def _dry_run(self, step: TorchStep) -> None:
        parameters = step.trainer.gradients.parameters
        dry_run(
            self._attempts, lambda: [*(p.grad for p in parameters), *programs.alive(torch.Tensor)]
        )
