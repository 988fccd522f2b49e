"""Guarding the calls of a model that are not given the guard as a callback.

Each `fit`, `evaluate` and `predict` makes a callback list and tells it the model. That is the seam,
so nothing is set on the model, and it may override those methods as it likes.
"""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from memguard_callbacks.adapters.keras import loop
from memguard_callbacks.aliases import Logs
from memguard_callbacks.dual_callback import DualCallback
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks.keras import library_of, loaded_keras
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.run import Run

if TYPE_CHECKING:
    import keras

    from memguard_callbacks.adapters.keras.engine import StepKind
    from memguard_callbacks.adapters.keras.runner import Runner

_guards: weakref.WeakKeyDictionary[keras.Model, DualCallback] = weakref.WeakKeyDictionary()
_lasting_patches = ExitStack()
_patched_lists: set[type] = set()


def join_keras() -> None:
    """Patch Keras 3's loading of arrays on TensorFlow, which comes before any callback."""
    with log_errors("joining Keras"):
        if (library := loaded_keras()) and library.backend.backend() == "tensorflow":
            # By name, as it imports this module.
            importlib.import_module(f"{__package__}.tensorflow.large_arrays").install()


def protect(model: keras.Model, guard: DualCallback) -> None:
    """Add the guard to each later call of the model that is given none."""
    if (kind := library_of(model).callbacks.CallbackList) not in _patched_lists:
        _lasting_patches.enter_context(patch(kind, "set_model", _add_guard))
        _patched_lists.add(kind)
    _guards[model] = guard
    join_keras()


def is_protected(model: keras.Model) -> bool:
    return model in _guards


def _add_guard(
    set_model: Function, callbacks: keras.callbacks.CallbackList, model: keras.Model
) -> None:
    with log_errors("looking for the model's guard"):
        if model in _guards and not _is_guarded(callbacks):
            callbacks.callbacks.append(_guards[model])
    set_model(callbacks, model)


def _is_guarded(callbacks: keras.callbacks.CallbackList) -> bool:
    has_guard = any(isinstance(callback, DualCallback) for callback in callbacks.callbacks)
    return has_guard or "_memguard_covered" in vars(callbacks)


def cover_within(run: Run, model: keras.Model, runner: Runner[Any]) -> None:
    """Guard the calls of the model that a fit's callbacks make, as steps of the same run."""

    def cover(
        set_model: Function, callbacks: keras.callbacks.CallbackList, other: keras.Model
    ) -> None:
        if other is model and not _is_guarded(callbacks):
            with log_errors("guarding a callback's call"):
                _install_from(callbacks, run, runner)
        set_model(callbacks, other)

    kind = library_of(model).callbacks.CallbackList
    run.cleanup.enter_context(patch(kind, "set_model", cover, this_thread=True))


def _install_from(callbacks: keras.callbacks.CallbackList, run: Run, runner: Runner[Any]) -> None:
    def begin_batch(kind: StepKind, hook: Function, batch: int, logs: Logs | None = None) -> None:
        hook(batch, logs)
        if run.status == "running":
            runner.install(kind, ends_run=False)

    def end(kind: StepKind, hook: Function, logs: Logs | None = None) -> None:
        runner.uninstall()
        runner.check_finished_steps()
        hook(logs)
        if kind == "predict" and run.status == "running" and loop.is_keras_own(sys._getframe(1)):
            with log_errors("following the join of the outputs"):
                loop.follow_join(run, sys._getframe(1), lambda _: None)

    for kind in ("train", "test", "predict"):
        for name, around in ((f"on_{kind}_batch_begin", begin_batch), (f"on_{kind}_end", end)):
            vars(callbacks)[name] = functools.partial(around, kind, getattr(callbacks, name))
    callbacks._memguard_covered = True
