"""Stands in for Keras's step functions on JAX, where a step's error may surface late."""

import atexit
import faulthandler
import functools
import itertools
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import keras
from keras.src.backend.jax import trainer

from memguard_callbacks.adapters.keras.engine import KerasStep, StepKind
from memguard_callbacks.adapters.keras.jax.arrays import (
    GROUPS,
    BatchList,
    JaxArrays,
    quick_signature,
    unstacked,
)
from memguard_callbacks.adapters.keras.jax.attempts import JaxEngine
from memguard_callbacks.adapters.keras.jax.microbatches import JaxMicrobatcher
from memguard_callbacks.adapters.keras.reschedule import Reschedule
from memguard_callbacks.adapters.keras.runner import INPUT_PIPELINE, Runner
from memguard_callbacks.aliases import Batch, Output
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.reasons import has_reason
from memguard_callbacks.recovery.arrays import numel_of
from memguard_callbacks.recovery.errors import unsupported
from memguard_callbacks.recovery.ladder import OomHistory, Remedy
from memguard_callbacks.recovery.microbatching.driver import SplitStep
from memguard_callbacks.recovery.rollback import STATE_LOST
from memguard_callbacks.recovery.sizing import TriedSizes
from memguard_callbacks.run import Run

# What puts a batch on the device, in newer and in older releases.
_PLACING_A_BATCH = ("_data_to_jax_arrays_on_devices", "_distribute_data")
_AFTER_THE_LAST_STEP = ("state_sync", "jax_state_sync", "_get_metrics_result_or_logs")
_EXIT_SECONDS = 15


class JaxRunner(Runner[JaxEngine]):
    harmed_by = ("train", "test", "predict")

    def __init__(self, run: Run, model: keras.Model) -> None:
        super().__init__(run, model, JaxArrays())
        self._on_cpu = jax.default_backend() == "cpu"
        self._fused: dict[str, TriedSizes] = {kind: TriedSizes() for kind in GROUPS}
        # An output of the oldest step that has not been seen to finish, and one of the latest.
        self._unfinished: jax.Array | None = None
        self._latest: jax.Array | None = None
        self._fetching_thread: int | None = None
        if jax.process_count() > 1:
            run.cleanup.callback(lambda: _leave_promptly_after(run.error))
        for name in filter(functools.partial(hasattr, type(model)), _AFTER_THE_LAST_STEP):
            run.cleanup.enter_context(patch(type(model), name, self._after_last_step))
        for name in filter(functools.partial(hasattr, trainer), _PLACING_A_BATCH):
            run.cleanup.enter_context(patch(trainer, name, self._place_or_keep))

    def new_engine(self, kind: StepKind) -> JaxEngine:
        return JaxEngine(self.model, kind, self.attempts, self.arrays, self._go_back)

    def remedies(self, ooms: OomHistory, engine: JaxEngine) -> list[Remedy[KerasStep]]:
        return [Reschedule(ooms), SplitStep(ooms, JaxMicrobatcher(engine))]

    def obstacle(self) -> str | None:
        if getattr(keras.config, "is_nnx_enabled", bool)():
            return "with NNX enabled"
        if jax.process_count() > 1:
            return "that spans several JAX processes, whose others wait inside the step"
        return None

    def oom_resource(self, error: BaseException) -> str | None:
        resource = super().oom_resource(error)
        if not self._on_cpu:
            return resource
        # The CPU's kernel library gives no cause, so only believe it under a limit.
        if isinstance(error, jax.errors.JaxRuntimeError) and "YNNPACK" in str(error):
            return "host_memory" if self.attempts.limit.headroom() < math.inf else None
        return resource and "host_memory"

    def call(self, kind: StepKind, function: Function, *args: Any) -> Output:
        state, iterator = args
        engine = self._engines.get(kind) or self.engine(kind)
        engine.state = state
        try:
            self.check_finished_steps(wait=False)
            fetched = self._fetch(iterator)
            if self.model.steps_per_execution > 1:
                outputs = self._execution(kind, function, fetched)
            elif function is engine.function and engine.rollback.is_routine(
                quick_signature(fetched)
            ):
                outputs, error = self.attempts.attempt(function, state, iter(fetched))
                if error is None:
                    assert outputs
                    outputs, engine.state = outputs
                else:
                    outputs = self.recover(kind, function, fetched[0], error)
                engine.steps_done += 1
            else:
                outputs = self.step(kind, function, fetched[0])
        except StopIteration:
            raise
        except BaseException:
            engine.hand_state_to_model()
            raise
        finally:
            state, engine.state = engine.state, ()
        self._note_dispatched(outputs)
        return outputs, state

    def call_without_retry(self, reason: str, function: Function, *args: Any) -> Output:
        self.check_finished_steps(wait=False)
        outputs, state = super().call_without_retry(reason, function, *args)
        self._note_dispatched(outputs)
        return outputs, state

    def check_finished_steps(self, wait: bool = True) -> None:
        """Raise an earlier step's asynchronous error, or Keras would train on with dead weights.

        A dead state gives dead outputs, so looking at those of some steps is enough.
        """
        array = self._latest if wait else self._unfinished
        if array is None:
            return
        if wait:
            self._latest = None
        if array.is_deleted():  # By a callback, or by the next step if it was part of the state.
            self._unfinished = None
        elif wait or array.is_ready():
            self._unfinished = None
            if (error := self.attempts.attempt(array.block_until_ready)[1]) is not None:
                self.attempts.refuse(error, self._go_back())

    def _note_dispatched(self, outputs: Output) -> None:
        leaves = jax.tree_util.tree_leaves(outputs)
        self._latest = leaves[0] if leaves and isinstance(leaves[0], jax.Array) else None
        if self._unfinished is None:
            self._unfinished = self._latest

    def _go_back(self) -> str:
        """Restore the state that a failed step destroyed, if backed up, and return why to stop."""
        if self._obstacle:
            self._run.has_torn_weights = True
            return unsupported(self._obstacle)
        engines = [self._engines[kind] for kind in GROUPS if kind in self._engines]
        reason = next(filter(None, (engine.put_back_last_copy() for engine in engines)), None)
        for engine in engines:
            if reason is None:
                engine.mark_as_lost()
            engine.state = ()
        self._unfinished = self._latest = None
        self._run.has_torn_weights = reason is None
        return reason or STATE_LOST

    def _after_last_step(
        self, original: Function, model: keras.Model, *args: Any, **kwargs: Any
    ) -> object:
        """Call `original`, and handle an OOM of the epoch's last step that surfaces in it."""
        try:
            return original(model, *args, **kwargs)
        except Exception as error:
            is_steps = model is self.model and not self._run.causes.is_outside_step(error)
            if is_steps and self.oom_resource(error) and not has_reason(error):
                with suppress(Exception):
                    self.attempts.refuse(error, self._go_back())
                self._run.close(error)
            raise

    def _place_or_keep(self, place: Function, batch: Batch, *args: Any, **kwargs: Any) -> Batch:
        """Put a batch on the device, or leave it on the host to be cut if it doesn't fit."""
        try:
            return place(batch, *args, **kwargs)
        except Exception as error:  # It would end Keras's generator, and the epoch with it.
            is_spread = keras.distribution.distribution() is not None  # Microbatches wouldn't.
            is_fetching = self._fetching_thread == threading.get_ident()
            if is_spread or not is_fetching or not self.oom_resource(error):
                raise
            return batch

    def _fetch(self, iterator: Iterator[Batch]) -> list[Batch]:
        self._fetching_thread = threading.get_ident()
        try:
            if BatchList:
                return [next(iterator)]
            return [next(iterator), *itertools.islice(iterator, self.model.steps_per_execution - 1)]
        except Exception as error:
            self.attempts.refuse_if_oom(error, INPUT_PIPELINE)
            raise
        finally:
            self._fetching_thread = None

    def _execution(self, kind: StepKind, function: Function, fetched: list[Batch]) -> Output:
        """Run `steps_per_execution` steps: fused if they fit, else one by one."""
        engine, sizes = self.engine(kind), self._fused[kind]
        if not (sizes.has_failures and sizes.should_avoid(numel_of(fetched, self.arrays))):
            outputs, failure = self.attempts.attempt(engine.attempt_fused, function, fetched)
            if failure is None:
                is_stacked = BatchList and not isinstance(fetched[0], BatchList)
                engine.steps_done += (
                    self.model.steps_per_execution if is_stacked else len(unstacked(fetched))
                )
                return outputs
            self.attempts.undo(failure, engine.undo_attempt)
            sizes.note_failure(numel_of(fetched, self.arrays))
        return self.steps(kind, function, unstacked(fetched))


def _leave_promptly_after(error: BaseException | None) -> None:
    """Limit how long the process takes to exit, if this error ends it.

    JAX's exit handler waits five minutes for the other processes, which wait in the step for this
    one. Only its end frees them.
    """

    def bound_exit(identity: int) -> None:
        if id(getattr(sys, "last_value", None)) == identity:
            sys.stdout.flush()
            # This timer needs neither the interpreter's lock nor a new Python thread.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=nowhere)

    if error is not None:
        atexit.register(bound_exit, id(error))


RUNNER = JaxRunner
