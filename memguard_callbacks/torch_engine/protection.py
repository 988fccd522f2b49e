"""Decides which steps and updates are watched, and remembers what they have needed."""

import functools
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from memguard_callbacks.aliases import Batch, Phase
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks.torch import empty_host_cache
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import collector
from memguard_callbacks.recovery.risk import MeasuredRisk
from memguard_callbacks.torch_engine import leftovers
from memguard_callbacks.torch_engine.announcements import Reporter
from memguard_callbacks.torch_engine.arrays import ARRAYS, rows_of
from memguard_callbacks.torch_engine.chunks import MOST_CHUNKS
from memguard_callbacks.torch_engine.executor import Lessons
from memguard_callbacks.torch_engine.optimizers import Optimizers, one_tensor_at_a_time
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.watch import Watch, open_watch, remove_closed_watches

NOT_READY = (
    "a step ran out of memory although one as large had fitted with room to spare, so the guard was"
    " not watching it."
)
_OUTSIDE_OPERATORS = (
    "memory ran out outside torch's operators, such as in NumPy or in a kernel that allocates for"
    " itself, where the guard can't make room."
)
_NO_DATA = ("Cannot access data pointer", "its data is not allocated yet")


class Protection:
    """Watches one run's risky steps. A step runs between `begin` and either `finish` or `abandon`.

    Attributes:
        is_active: A watched step or update is under way.
        is_in_step: A step is under way, watched or not.
        is_routine: The latest step or update is at no risk, and under no limit of the process.
        watch: It may stay open after its step, while some tensor is evicted.
    """

    remedies = "Recomputing, offloading and splitting operators"

    def __init__(self, trainer: TorchTrainer, attempts: Attempts) -> None:
        self.is_active = self.is_in_step = self.is_routine = False
        self.optimizers = Optimizers(trainer, attempts.run.cleanup)
        self._trainer, self._attempts = trainer, attempts
        self._risks = defaultdict[Hashable, MeasuredRisk](lambda: MeasuredRisk(attempts.limit))
        self._lessons = Lessons()
        self._reporter = Reporter(trainer, attempts)
        self.watch: Watch | None = None
        self._trainable: int | None = None
        self._steps = 0
        self._phase: Phase = "training"
        self._numels: dict[Hashable, int] = {}
        self._routine: dict[Hashable, tuple[int, float]] = {}
        self._limit = attempts.limit
        self._has_pinned = self._is_early = False
        attempts.run.cleanup.callback(self._close)

    def begin(
        self, phase: Phase, batch: Batch, is_wary: bool = True, is_early: bool = False
    ) -> None:
        """Watch a step if it is at risk.

        Args:
            is_wary: False to watch it only if a step as large has needed a remedy.
            is_early: The step's own call, with another `begin`, is yet to come.
        """
        has_begun, self._is_early = self._is_early and self.is_active, is_early
        if self.is_active and (is_early or not has_begun):
            self.finish()
        self._numels.clear()
        self._judge(phase, phase, batch, self._steps + 1, is_wary)
        self._steps += phase == "training" and not is_early

    def add_call(self, phase: Phase, callee: Hashable, batch: Batch, is_first: bool) -> None:
        """Begin or go on with a step of several calls, and watch it from here if it is at risk."""
        if is_first:
            if self.is_active:  # An update, whose closure this is.
                self.finish(counts=False)
            self._numels.clear()
            self._steps += phase == "training"
        self._judge(phase, (phase, callee), batch, self._steps, is_wary=True)

    def _judge(self, phase: Phase, kind: Hashable, batch: Batch, step: int, is_wary: bool) -> None:
        self.is_in_step = True
        try:
            numel = self._numels.get(kind, 0) + (ARRAYS.batch_numel(batch) or 1)
            self._numels[kind] = numel
            if self._stays_routine(kind, numel):
                return
            risk = self._risks[kind]
            circumstances: Hashable = self._survey() if self._trainable is None else self._trainable
            if phase == "training":
                circumstances = circumstances, self.optimizers.stage(step)
            is_short = risk.is_short(numel)
            is_at_risk = (is_wary and risk.threatens(numel, circumstances)) or is_short
            if not (is_at_risk or self.watch or self.optimizers.is_parked):
                self._routine[kind] = numel, risk.reading_due
            elif not self.is_active:
                self._open(phase, is_short, rows_of(batch))
        except Exception as error:
            self._attempts.run.turn_off("the retry", error)

    def _stays_routine(self, kind: Hashable, numel: int) -> bool:
        """Return whether an earlier verdict of no OOM risk still holds. Most steps do no more."""
        most, until = self._routine.get(kind, (0, 0.0))
        self.is_routine = numel <= most and time.monotonic() < until and self._limit.is_absent()
        return self.is_routine

    def begin_after_failure(self, phase: Phase, batch: Batch, error: BaseException) -> None:
        """Restart, watched and within a budget, a step that was undone after an unwatched OOM."""
        self._risks[phase].note_failed(ARRAYS.batch_numel(batch) or 1)
        self._lessons.error = error
        self._routine.clear()
        self.begin(phase, batch)

    def is_routine_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether an optimizer's update is at no risk, and so can skip `updating`."""
        key = id(optimizer)
        return key in self.optimizers.updates and self._stays_routine((key, False), 1)

    @contextmanager
    def updating(
        self, optimizer: torch.optim.Optimizer, is_loading: bool = False
    ) -> Iterator[None]:
        """Watch an optimizer's update if it is at risk, unless it is a part of a watched step.

        Args:
            is_loading: It is `load_state_dict`, which copies all the state to the device.
        """
        risk, is_in_step = self._risks[kind := (id(optimizer), is_loading)], self.is_active
        try:
            stage = self._trainable, self.optimizers.count_update(optimizer)
            is_at_risk = is_loading or risk.threatens(1, stage) or risk.is_short(1)
            if not (is_at_risk or self.watch or self.optimizers.is_parked):
                self._routine[kind] = 1, risk.reading_due
            elif not is_in_step:
                self._numels = {kind: 1}
                self._open("training", risk.is_short(1), None)
        except Exception as error:
            self._attempts.run.turn_off("the retry", error)
        is_short = risk.is_short(1) and not is_loading
        try:
            with one_tensor_at_a_time(optimizer) if is_short else nullcontext():
                yield
        except BaseException:
            if not is_in_step:
                self.abandon()
            raise
        if not is_in_step:
            self.finish(counts=False)

    def check(self) -> None:
        """Raise an OOM that a part of a step has left hidden. Only torch_xla hides any."""

    def finish(self, counts: bool = True) -> None:
        """End a step that has succeeded.

        Args:
            counts: Add it to the run's recovered steps, if it has needed a remedy.
        """
        watch, was_active, self.is_active = self.watch, self.is_active, False
        self.is_in_step = False
        if watch is None or not was_active:
            return
        remedies = watch.pager.remedies
        self._lessons.error = error = remedies.error or self._lessons.error
        for kind, numel in self._numels.items():
            (risk := self._risks[kind]).note_need(numel, watch.tape.peak)
            (risk.note_failed if remedies and error else risk.note_passed)(numel)
        if remedies and error:
            if counts:
                self._attempts.run.count_recovered(self._phase)
            self._has_pinned |= bool(remedies.offloaded)
        with log_errors("reporting a recovery"):
            self._reporter.finish(watch.tape, remedies, error)
        self.close_if_idle()

    def close_if_idle(self) -> None:
        """Close the watch between steps, unless some tensor has to stay evicted."""
        if (watch := self.watch) is None or self.is_active:
            return
        if not leftovers.load_leftovers(watch):
            self.optimizers.park(watch)
        if watch.may_close_here and (leftovers.load_leftovers(watch) or not watch.can_linger):
            self.watch = None
            leftovers.close(watch)

    def abandon(self, has_failed: bool = True) -> None:
        """End a step that has failed. Free its graph first, or its activations are loaded."""
        watch, self.watch = self.watch, None
        self.is_active = self.is_in_step = False
        if watch:
            self._lessons.error = watch.pager.remedies.error or self._lessons.error
            self.optimizers.park(watch)
            leftovers.close(watch, has_failed)

    def shortfall(self) -> str:
        """Return why the current step's OOM could not be recovered."""
        if not self.is_active or self.watch is None:
            self._reporter.forget()
            return NOT_READY
        return self.watch.obstacle or _OUTSIDE_OPERATORS

    def refusal_behind(self, error: BaseException) -> BaseException | None:
        """Return the earlier OOM that has caused an error of another kind, if one has."""
        watch = self.watch
        if watch and watch.tape.evicted and any(words in str(error) for words in _NO_DATA):
            watch.obstacle = "native code asked for a tensor's memory while that was evicted."
            return watch.pager.remedies.error or self._lessons.error
        return None

    def forget_model(self) -> None:
        """Drop what is known of the model, since callbacks may add or unfreeze layers."""
        self._trainable = None
        self._routine.clear()

    def _open(self, phase: Phase, is_short: bool, rows: int | None) -> None:
        self._routine.clear()
        if self.watch is None:
            if open_watch():  # That of an outer guard sees these operators.
                return
            watch = Watch(self._attempts, self._lessons, self._trainer.device, self._older_tensors)
            watch.pager.on_failure = functools.partial(self._reporter.note_failure, watch.tape)
            watch.on_backward = functools.partial(self._reporter.note_backward, watch.tape)
            watch.open()
            self.watch = watch
        collector.begin_attempt()
        watch, least_rows = self.watch, self._attempts.run.settings.min_batch_size
        watch.obstacle = None
        watch.pager.begin_step(keeps_budget=is_short and self._lessons.error is not None)
        watch.executor.chunker.most_chunks = (
            rows / least_rows if rows and least_rows > 1 else MOST_CHUNKS
        )
        self._phase = phase
        self._reporter.begin(phase, rows, max(self._numels.values()))
        self.is_active = True
        self.optimizers.unpark(watch)

    def _older_tensors(self) -> Iterator[torch.Tensor]:
        if not self._trainer.has_peers:  # Others' gradients may be views of DDP's buckets.
            parameters = self._trainer.module.parameters()
            yield from (p.grad for p in parameters if p.is_leaf and p.grad is not None)
        yield from self.optimizers.state_tensors()

    def _survey(self) -> int:
        module = self._trainer.module
        self._lessons.may_replay_random = not any(
            isinstance(layer, torch.nn.RNNBase)
            and layer.dropout
            and next(layer.parameters()).is_cuda
            for layer in module.modules()
        )
        self._trainable = sum(parameter.requires_grad for parameter in module.parameters())
        return self._trainable

    def _close(self) -> None:
        self.abandon(has_failed=self._attempts.run.error is not None)
        remove_closed_watches()
        self.optimizers.move_back()
        self._lessons = Lessons()
        if self._has_pinned:
            empty_host_cache()
