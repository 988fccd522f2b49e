"""Follows a Keras `fit`, `evaluate` or `predict` through its callback list.

Wrapping the list, and not standing in it, puts the guard before and after every other callback
wherever the user placed it, and shows it their exceptions, for which Keras has no hook.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from memguard_callbacks.adapters.keras import causes, loggers, loop, other_calls
from memguard_callbacks.adapters.keras.checkpoints.saves import KerasSaves
from memguard_callbacks.adapters.keras.engine import StepKind
from memguard_callbacks.adapters.keras.loggers import MemoryLogs
from memguard_callbacks.adapters.keras.resume import KerasFit
from memguard_callbacks.adapters.keras.view import KerasView
from memguard_callbacks.aliases import Logs
from memguard_callbacks.events import log_errors, tell
from memguard_callbacks.frameworks.keras import loaded_keras, loaded_libraries
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.errors import announce_no_retry
from memguard_callbacks.rescue.rescue import Rescue
from memguard_callbacks.run import NewRun, Run
from memguard_callbacks.trainer_view import Task

if TYPE_CHECKING:
    import keras

    from memguard_callbacks.adapters.keras.runner import Runner

_TASKS: dict[StepKind, Task] = {"train": "fit", "test": "evaluate", "predict": "predict"}


def attach(model: keras.Model, session: type[KerasSession], new_run: NewRun) -> None:
    """Attach to the callback list that is calling `set_model`."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "set_model" and _runs_a_list(frame)):
        frame = frame.f_back
    if frame is None:
        tell("this run is not guarded: put the guard in a keras.callbacks.CallbackList.")
        return
    callbacks = frame.f_locals["self"]
    if "_memguard" not in vars(callbacks):
        callbacks._memguard = session(callbacks, new_run)
    callbacks._memguard.model = model


def _runs_a_list(frame: FrameType) -> bool:
    owner = frame.f_locals.get("self")
    lists = tuple(library.callbacks.CallbackList for library in loaded_libraries())
    return isinstance(owner, lists)


class KerasSession:
    """Opens a run when a callback list begins one, and tells it of each step and epoch.

    Args:
        callbacks: The list, whose hooks are wrapped for as long as it lives.
        new_run: Opens a run with the guard's settings.
    """

    saves = KerasSaves

    def __init__(self, callbacks: keras.callbacks.CallbackList, new_run: NewRun) -> None:
        self.model: keras.Model = None
        self._callbacks = callbacks
        self._new_run = new_run
        self._run: Run | None = None
        self._runner: Runner[Any] | None = None
        self._fit: KerasFit | None = None
        self._outer_phase = ""
        self._wrap("on_epoch_begin", self._begin_epoch)
        self._wrap("on_epoch_end", self._end_epoch)
        for phase in _TASKS:
            self._wrap(f"on_{phase}_begin", functools.partial(self._begin, phase), opens=True)
            self._wrap(f"on_{phase}_end", functools.partial(self._end, phase))
            self._wrap_steps(phase)

    def backend(self) -> str:
        return loaded_keras().backend.backend()

    def new_runner(self, run: Run) -> Runner[Any]:
        from memguard_callbacks.adapters.keras import private_names

        private_names.check(self.model, run.backend)
        module = importlib.import_module(f"memguard_callbacks.adapters.keras.{run.backend}.steps")
        return module.RUNNER(run, self.model)

    def _wrap(self, name: str, around: Callable[..., None], opens: bool = False) -> None:
        hook = getattr(self._callbacks, name)

        def wrapper(*args: Any, **kwargs: Any) -> None:
            if self._run and opens:
                self._run.close_if_abandoned()
            if self._run and self._run.status != "running":
                self._run = None
            try:
                if self._run or opens:
                    around(self._run, hook, *args, **kwargs)
                else:
                    hook(*args, **kwargs)
            except BaseException as error:
                if self._run:
                    self._run.close(error)
                raise

        setattr(self._callbacks, name, wrapper)

    def _wrap_steps(self, phase: StepKind) -> None:
        """Wrap a phase's batch hooks, without `_wrap`, whose extra calls would slow every step."""
        names = f"on_{phase}_batch_begin", f"on_{phase}_batch_end"
        begin_hook, end_hook = (getattr(self._callbacks, name) for name in names)
        trains = phase == "train"

        def begin(batch: int, logs: Logs | None = None) -> None:
            run = self._run
            if run is None or run.status != "running":
                return begin_hook(batch, logs)
            self._view.coming_step = phase, batch
            try:
                if fit := self._fit if trains else None:
                    if fit.is_idle:
                        return None
                    if not fit.has_points:
                        fit.begin_step(batch)
                    fit.stage = "before"
                if sample := run.begin_step(phase == self._outer_phase):
                    with log_errors("logging memory"):
                        self._logs.write_within_epoch(sample)
                begin_hook(batch, logs)
                if fit:
                    fit.stage = "in"
                if self._runner:
                    self._runner.install(phase)
            except BaseException as error:
                run.close(error)
                raise

        def end(batch: int, logs: Logs | None = None) -> None:
            if trains and (fit := self._fit):
                if fit.is_idle:
                    return
                fit.stage, fit.logs = "after", logs
            try:
                end_hook(batch, logs)
            except BaseException as error:
                if self._run:
                    self._run.close(error)
                raise

        vars(self._callbacks).update(zip(names, (begin, end), strict=True))

    def _begin(
        self, phase: StepKind, run: Run | None, hook: Function, logs: Logs | None = None
    ) -> None:
        if run is not None:  # This is the validation inside a fit.
            return hook(logs)
        self._open(phase, caller=sys._getframe(2))
        if self._fit:
            return self._fit.begin(functools.partial(hook, logs))
        return hook(logs)

    def _open(self, phase: StepKind, caller: FrameType) -> None:
        backend, task = self.backend(), _TASKS[phase]
        # A loop of the user's own may begin and end a run from different functions.
        frame = caller if caller.f_code.co_name == task else None
        self._view = KerasView(self.model, backend, task, self._callbacks.callbacks, frame)
        run = self._new_run(self._view, task)
        run.cleanup.callback(self._view.let_go)
        self._run, self._outer_phase = run, phase
        self._logs = MemoryLogs(run, self._callbacks.callbacks)
        if run.settings.check_disk:
            with run.feature("the disk guard"):
                self.saves(run, self.model, self._callbacks.callbacks).attach()
        with run.feature("the loggers' disk guard"):
            loggers.attach(run, self._callbacks.callbacks)
        try:
            self._runner = self.new_runner(run)
        except Exception as error:
            announce_no_retry(run, f"with this Keras and its {backend} backend ({error})")
        run.cleanup.callback(setattr, self, "_runner", None)
        if task == "fit" and self._runner:
            with run.feature("the retry of the callbacks' own calls"):
                other_calls.cover_within(run, self.model, self._runner)
        run.causes.scene = causes.scene_of(frame)
        if loop.is_keras_own(caller):
            with run.feature("explaining errors between steps"):
                loop.watch_for_errors(run, caller)
        if task == "fit" and not self._view.obstacle_to_stopping():
            with run.feature(Rescue.feature):
                callbacks, arguments = self._callbacks.callbacks, self._view.arguments
                self._fit = KerasFit(run, self.model, callbacks, arguments, self._settle)
                run.cleanup.callback(setattr, self, "_fit", None)
        run.start(functools.partial(_is_executing, frame) if frame else None)

    def _settle(self) -> None:
        if self._runner:
            self._runner.check_finished_steps()

    def _end(self, phase: StepKind, run: Run, hook: Function, logs: Logs | None = None) -> None:
        self._settle()
        hook(self._fit.end(logs) if self._fit and phase == "train" else logs)
        if phase != self._outer_phase:
            return
        if phase == "predict" and loop.is_keras_own(caller := sys._getframe(2)):
            with log_errors("following the join of the outputs"):
                loop.follow_join(run, caller, run.close)  # It may take the most memory.
                run.status_if_abandoned = "finished"
                return
        run.close()

    def _begin_epoch(self, run: Run, hook: Function, epoch: int, logs: Logs | None = None) -> None:
        run.epoch = epoch
        if self._fit:
            self._fit.begin_epoch()
        hook(epoch, logs)

    def _end_epoch(self, run: Run, hook: Function, epoch: int, logs: Logs | None = None) -> None:
        self._settle()
        if self._fit and self._fit.is_halted:  # No callback may take this for a whole epoch.
            return
        self._view.coming_step = None, 0
        hook(epoch, {**(logs or {}), **run.end_epoch().logs()})


def _is_executing(frame: FrameType) -> bool:
    # Walking another thread's stack can crash CPython. Clearing is refused while a frame runs,
    # and afterwards frees only what Keras's `fit` had left behind.
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False
