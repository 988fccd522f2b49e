"""Saves a Keras fit at the rescue's points, and brings a new process to the same point.

The points lie in the iterator that feeds `fit`. A resumed fit begins the saved epoch as it would
any other, so that each hook runs, and all state is then put in place.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import random
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from memguard_callbacks.adapters.keras import model_state
from memguard_callbacks.adapters.keras.checkpoints.plans import checkpoint_size
from memguard_callbacks.adapters.keras.private_names import PRIVATE_NAMES
from memguard_callbacks.adapters.keras.resumed_data import KerasData
from memguard_callbacks.aliases import Logs
from memguard_callbacks.dual_callback import DualCallback
from memguard_callbacks.frameworks import lineage, loaded
from memguard_callbacks.frameworks.keras import built_weights, callbacks_of_class, is_tf_keras
from memguard_callbacks.patching import Function, patch, replaced
from memguard_callbacks.rescue.attributes import Attributes
from memguard_callbacks.rescue.fit import (
    Backup,
    CannotResume,
    Point,
    ResumableFit,
    Resumption,
    SaveCost,
)
from memguard_callbacks.rescue.identity import Identity, data_digest, digest
from memguard_callbacks.rescue.rescue import Rescue
from memguard_callbacks.rescue.state import State, frozen
from memguard_callbacks.run import Run
from memguard_callbacks.storage.guarded_save import guarded_save

if TYPE_CHECKING:
    import keras
    from keras.src.trainers.epoch_iterator import EpochIterator

    from memguard_callbacks.adapters.keras.tensorflow.traces import Traces

Execution: TypeAlias = tuple[int, int, Iterator[object]]
"""The first and last step of one call of the step function, and where its batches come from."""
_NOTES = "memguard_rescue.json"
_FILES_KEPT = 8
# Their state is of files and screens.
_OF_THIS_PROCESS = {"ProgbarLogger", "TensorBoard", "CSVLogger", "BackupAndRestore"}


class KerasFit(ResumableFit):
    """A fit of Keras 3 or tf-keras.

    Args:
        arguments: The local variables of `fit`.
        settle: Raises the error of a step that has failed in the background.

    Attributes:
        has_points: The loop is Keras 3's own. Any other must call `begin_step`.
        is_idle: The coming step is a blank one, of which no callback is to hear.
        is_halted: The fit has been stopped, and its epoch is not to be ended.
        stage: That of the latest training step: the hooks "before" it, "in" it, or "after" it.
    """

    suffixes = (".keras", ".weights.h5")
    weights_suffix = ".weights.h5"

    def __init__(
        self,
        run: Run,
        model: keras.Model,
        callbacks: list[keras.callbacks.Callback],
        arguments: State,
        settle: Callable[[], None],
    ) -> None:
        self.is_idle = self.is_halted = False
        self.stage: Literal["before", "in", "after"] = "after"
        self.logs: Logs | None = None
        """Those of the latest training step or epoch."""
        self._run, self._model, self._callbacks = run, model, callbacks
        self._arguments, self._settle = arguments, settle
        self._iterator: EpochIterator = arguments.get("epoch_iterator")
        self.has_points = self._iterator is not None
        if self.has_points:
            PRIVATE_NAMES.check("rescue", model=model)
        self._rescue = Rescue(run, self)
        self._data: KerasData | None = None
        self._traces: Traces | None = None
        self._data_before_step: State | None = None
        self._batch, self._steps_begun, self._is_training = 0, 0, False
        self._events_before = len(run.log.events)
        self._saved_earlier: list[str] = []
        stateful = (c for c in callbacks if _OF_THIS_PROCESS.isdisjoint(lineage(type(c))))
        users = (callback for callback in stateful if not isinstance(callback, DualCallback))
        self._attributes = Attributes(users, room=lambda: 2 * checkpoint_size(model, ".h5", False))
        if self.has_points:
            if self._rescue.has_place:
                self._data = data = KerasData(run, self._iterator, arguments["x"])
                self._rescue.saves_whole_epochs = run.settings.resume and not data.is_reproducible
            if run.backend == "tensorflow":
                from memguard_callbacks.adapters.keras.tensorflow import traces

                self._traces = traces.Traces(model)
            run.cleanup.enter_context(patch(self._iterator, "_enumerate_iterator", self._epoch))
            ending = patch(type(model), "_get_metrics_result_or_logs", self._after_steps)
            run.cleanup.enter_context(ending)

    # What the fit is

    def identity(self) -> Identity:
        given = self._arguments
        data = [given.get(name) for name in ("x", "y", "sample_weight", "class_weight")]
        return Identity.of(
            self.weights_digest() or digest(random.getstate()),  # That makes the weights.
            model_state.seeding(self._model),
            **model_state.describe(self._model),
            data=data_digest(data),
            batches=[given.get(name) for name in ("batch_size", "steps_per_epoch", "shuffle")],
            length=[given.get("initial_epoch"), given.get("epochs")],
        )

    def layout(self) -> State:
        return model_state.layout(self._model, self._iterator)

    def weights_digest(self) -> str:
        return model_state.weights_digest(self._model)

    # The session's hooks

    def begin(self, hooks: Callable[[], None]) -> None:
        """Run the callbacks' `on_train_begin`, and prepare to resume."""
        model, given = self._model, self._arguments
        # TensorFlow draws the seeds of later data sets and layers from its context.
        context = loaded("tensorflow.python.eager.context")
        seeds = getattr(context.context(), "_rng", None) if context else None
        owners = given.get("x"), given.get("val_x"), *self._callbacks, seeds
        resumption, state = self._rescue.begin(*owners), self._rescue.saved
        for logger in callbacks_of_class("CSVLogger", self._callbacks) if resumption else ():
            if state and (text := state["tables"].get(str(logger.filename))) is not None:
                Path(logger.filename).write_bytes(text)
            self._run.cleanup.enter_context(replaced(logger, "append", True))
        hooks()
        if resumption is None:
            return
        notes, enter = resumption.notes, self._run.cleanup.enter_context
        backed_up_epoch = getattr(model, "_initial_epoch", 0) or 0
        if not notes.get("is_exact") and backed_up_epoch > notes["epoch"]:
            self._rescue.resumption = None  # BackupAndRestore is further on.
            return
        epoch = given["epochs"] if state and state["point"] == "end" else notes["epoch"]
        if state and not model.built and (config := state["model"].get("build_config")):
            model.build_from_config(config)  # tf-keras would leave that to the first step.
        if self.has_points:
            enter(replaced(model, "_initial_epoch", epoch))
        elif is_tf_keras(model) and model.built:
            counters = epoch, (state or notes)["batch"] * (epoch < given["epochs"])
            enter(patch(model, "_maybe_load_initial_counters_from_ckpt", lambda *_: counters))
        else:
            raise CannotResume(resumption.path, "the model must be built, and trained by `fit`")
        if not self.has_points or epoch >= given["epochs"]:
            self._restore_model(resumption)
            caveats = ["The rest of this epoch reads the data from its beginning."]
            self._note_restored(*caveats * (epoch < given["epochs"]))

    def begin_epoch(self) -> None:
        """Tell the rescue that the callbacks' `on_epoch_begin` is about to run."""
        self._rescue.begin_epoch()

    def begin_step(self, batch: int) -> None:
        """Give the rescue its point before a step, in a loop that is not Keras 3's.

        Such a loop can stop only after this step.
        """
        self._batch = batch
        if self._rescue.at("step"):
            self._halt()

    def end(self, logs: Logs | None) -> Logs | None:
        """Tell the rescue that the fit is ending, and return the logs for `on_train_end`."""
        self.logs = logs or self.logs
        self._rescue.at("end")
        return self.logs

    # The points

    def _epoch(self, original: Function) -> Iterator[Execution]:
        """Feed an epoch's steps to `fit`, with a point before each."""
        executions: Iterator[Execution] = original()
        data, stride = self._data, self._iterator.steps_per_execution
        self._is_training = True
        if resumption := self._rescue.resumption:
            self._restore_model(resumption)
        if self._traces:  # Tracing may draw random numbers, so it comes before they are restored.
            self._traces.repeat()
        if resumption:
            executions = self._restore(resumption, executions)
            yield from self._idle()
        for execution in executions:
            self._batch = execution[0]
            if data:
                data.note_position(self._iterator._steps_seen - stride)
            if self._rescue.at("step"):
                self._halt()
                yield from self._idle()
                return
            self._steps_begun = self._run.step
            # Fetching several batches past the data's end has Keras end the pass before the step.
            is_cut_short = self._iterator._steps_seen > (self._iterator._num_batches or math.inf)
            self._data_before_step = data.capture() if data and is_cut_short else None
            yield execution
            if data:
                data.note_position(self._iterator._steps_seen)

    def _idle(self) -> Iterator[Execution]:
        """Yield a blank step that returns the latest logs: `fit` can't end an epoch without one."""
        logs = self.logs or {}

        def step(*args: object) -> object:
            return (logs, args[0]) if self._run.backend == "jax" else logs

        self.is_idle, is_ending = True, self._model.stop_training
        with replaced(self._model, "train_function", step):
            self._model.stop_training = False
            yield 0, 0, itertools.repeat(None)
        self.is_idle, self._model.stop_training = False, is_ending

    def _after_steps(self, original: Function, model: keras.Model, logs: Logs) -> Logs:
        """Pause where `fit` reads an epoch's logs, which is before it validates."""
        if model is not self._model or not self._is_training or self._is_in_a_callback():
            return original(model, logs)
        self._is_training = False
        if not self.is_halted:
            self._settle()
            if self._rescue.at("pause"):
                self._halt()
        return {} if self.is_halted else original(model, logs)

    def _is_in_a_callback(self) -> bool:
        """Return whether a callback's own `evaluate` is asking, and not `fit`."""
        frame = sys._getframe(2)
        while frame.f_back and "memguard_callbacks" in frame.f_globals.get("__name__", ""):
            frame = frame.f_back
        return frame.f_code.co_name != "fit"

    def _halt(self) -> None:
        """End the fit without a validation, and keep the user's own backup."""
        model, enter = self._model, self._run.cleanup.enter_context
        self.is_halted = model.stop_training = True
        enter(replaced(model, "_should_eval", lambda *_: False))
        if not self._run.step and getattr(model.optimizer, "use_ema", False):
            # `fit` would end by setting the weights to an average that has not begun.
            enter(replaced(model.optimizer, "finalize_variable_values", lambda _: None))
        for backup in callbacks_of_class("BackupAndRestore", self._callbacks):
            enter(replaced(backup, "delete_checkpoint", False))
        if self._data:
            self._data.stop()

    # Resuming

    def _restore(
        self, resumption: Resumption, executions: Iterator[Execution]
    ) -> Iterator[Execution]:
        """Put the data and the generators in place, and return the executions that are left."""
        assert self._data
        state, notes, left = resumption.state, resumption.notes, list[Execution]()
        batch, caveats = (state or notes)["batch"], []
        if state:
            position = state["data"]
        else:
            epochs_done = notes["epoch"] - self._arguments["initial_epoch"]
            position = self._data.position_of_0_3_0(epochs_done, batch)
        is_over = bool(state and state["point"] == "pause")
        is_step_done = bool(state and state.get("is_step_done"))
        if not self._data.is_reproducible and (batch or is_step_done) and not is_over:
            caveats.append("Its data is shuffled without a seed, so this epoch's data starts over.")
            batch, is_step_done, position["passes"] = 0, False, [0]
            position["counters"]["_steps_seen"] = self._iterator.steps_per_execution

        def begin_epoch() -> None:
            left.extend(itertools.islice((e for e in executions if e[0] >= batch), 1))

        self._data.restore(position, None if is_over else begin_epoch)
        self._note_restored(*caveats)
        self._data.after_restoring_generators()
        if is_over:
            return iter(())
        return executions if is_step_done else itertools.chain(left, executions)

    def _restore_model(self, resumption: Resumption) -> None:
        state = resumption.state
        if state is None:
            model_state.load_0_3_0(self._model, self._iterator, self._callbacks, resumption)
            return
        is_built = model_state.build(self._model, self._iterator)
        if self._traces:
            self._traces.expect(state["traces"])
            if not is_built:
                self._traces.repeat()  # The step builds its layers.
        model_state.load(self._model, resumption.path, state["model"])
        model_state.restore_tuned(self._model, self._callbacks, state["model"])
        for callback in self._callbacks:
            # It would turn the sign of a restored `min_delta` a second time.
            if getattr(callback, "monitor_op", True) is None:
                with suppress(ValueError, AttributeError):
                    callback._set_monitor_op()
        self._attributes.restore(state["callbacks"])
        self._saved_earlier = state["saved"]
        self.logs, self._model.stop_training = state["logs"], state["stop_training"]

    def _note_restored(self, *caveats: str) -> None:
        self._rescue.note_restored(*caveats, *model_state.caveats(self._model))

    # The save

    def backups(self) -> list[Backup]:
        is_eager = self._run.backend == "torch" and self.has_points
        tallies = self._attributes.backup()
        return [tallies, model_state.backup(self._model)] if is_eager else [tallies]

    def snapshot(self, point: Point) -> State:
        self._settle()
        loggers = callbacks_of_class("CSVLogger", self._callbacks)
        tables = (str(logger.filename) for logger in loggers if os.path.isfile(logger.filename))
        return {
            "point": point,
            "epoch": self._run.epoch,
            "batch": self._batch,
            "stop_training": self._model.stop_training,
            "logs": model_state.on_host(frozen(self.logs)),
            "model": model_state.capture(self._model, self._callbacks),
            "traces": self._traces.capture() if self._traces else {},
            "callbacks": self._attributes.capture(),
            "tables": {path: Path(path).read_bytes() for path in tables},
            "data": self._data.capture() if self._data else None,
            "saved": [*self._saved_earlier, *self._run.latest_saves.values()][-_FILES_KEPT:],
        }

    def snapshot_after(self, error: BaseException) -> State | None:
        if not self._is_training or not self._data:
            return None
        if self._run.step > self._steps_begun and self.stage == "after":  # In a callback.
            self._data.note_position(self._iterator._steps_seen)
            caveats = ["What had failed after that step is left out."]
            return {**self.snapshot("step"), "is_step_done": True, "caveats": caveats}
        # Where the retry has refused a step, it would have flagged torn weights.
        kinds = {event.kind for event in self._run.log.events[self._events_before :]}
        has_run = self.stage != "before"
        if has_run and model_state.may_be_torn(self._run.backend, error, "refused" in kinds):
            return None
        self._rescue.rewind()
        state = self.snapshot("step")
        return {**state, "data": self._data_before_step or state["data"]}

    def save(self, path: str, notes: State, state: State, alone: bool) -> None:
        def write_weights(file: str) -> None:
            self._model.save_weights(file)
            with sys.modules["h5py"].File(file, "r+") as weights:
                weights.attrs[_NOTES] = json.dumps(notes)

        def write_whole(file: str) -> None:
            with ExitStack() as patches:
                # Keras would build the weights' file in memory, if the machine has the room.
                library = loaded("keras.src.saving.saving_lib")
                if hasattr(library, "is_memory_sufficient"):
                    patches.enter_context(patch(library, "is_memory_sufficient", lambda *_: False))
                self._model.save(file)
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(_NOTES, json.dumps(notes))

        model_state.sync(self._model)
        write = write_whole if path.endswith(".keras") else write_weights
        size, spill_dir = self.save_cost(path).file, self._run.settings.spill_dir
        guarded_save(path, write, size=size, spill_dir=spill_dir)

    def save_cost(self, path: str) -> SaveCost:
        model, is_whole = self._model, path.endswith(".keras")
        file = checkpoint_size(model, ".keras" if is_whole else ".weights.h5")
        # tf-keras builds its archive in memory, and JAX keeps what it brings to the host.
        is_on_jax_device = self._run.backend == "jax" and self._run.trainer.platform() != "cpu"
        if (is_tf_keras(model) and is_whole) or is_on_jax_device:
            return SaveCost(file, file)
        sizes = (math.prod(weight.shape) for weight in built_weights(model))
        return SaveCost(file, 4 * max(sizes, default=0))

    def read_notes(self, path: str) -> State | None:
        if path.endswith(".keras"):
            with zipfile.ZipFile(path) as archive, suppress(KeyError):
                return json.loads(archive.read(_NOTES))
            return None
        with sys.modules["h5py"].File(path, "r") as file:
            return json.loads(file.attrs.get(_NOTES, "null"))

    def own_checkpoints(self, state: State) -> Iterator[str]:
        fixed = (str(c.filepath) for c in callbacks_of_class("ModelCheckpoint", self._callbacks))
        has_validated = state["epoch"] > self._arguments.get("initial_epoch", 0)
        if has_validated or state["point"] == "end":  # Or the file is an earlier fit's.
            yield from fixed
        yield from state["saved"]
