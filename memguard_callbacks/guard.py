"""`MemGuard`, the one callback."""

import copy
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from memguard_callbacks.aliases import Array, Batch, Output
from memguard_callbacks.argument_warnings import (
    check_folders,
    question_host_limit,
    question_time_limit,
)
from memguard_callbacks.dual_callback import KNOWN_TRAINERS, DualCallback
from memguard_callbacks.events import Event, EventLog, log_errors, tell
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.keras import is_tf_keras, loaded_libraries
from memguard_callbacks.frameworks.torch import is_module
from memguard_callbacks.settings import Settings, SplitOrder

if TYPE_CHECKING:
    import torch  # type: ignore[import-not-found,unused-ignore]

    from memguard_callbacks.adapters.keras.session import KerasSession
    from memguard_callbacks.adapters.lightning.session import LightningSession
    from memguard_callbacks.adapters.loop.epochs import Epochs
    from memguard_callbacks.adapters.loop.loop import Loop
    from memguard_callbacks.adapters.loop.protected import ProtectedModels
    from memguard_callbacks.adapters.loop.trainer import Accelerator, Scaler
    from memguard_callbacks.journal.rank_journals import Address
    from memguard_callbacks.probes.sampling import Sampler
    from memguard_callbacks.report.report import Report
    from memguard_callbacks.run import Clock, NewRun, Run
    from memguard_callbacks.trainer_view import Task, TrainerView

T = TypeVar("T")
# Lightning gives each callback these methods of the module, which would keep it alive.
_LIGHTNING_ADDS = ("log", "log_dict")
_RESCUE_ARGUMENTS = ("time_limit", "resume", "save_every", "rescue_path")


class MemGuard(DualCallback):
    """A Keras, Lightning and transformers callback that logs memory and survives running out of it.

    Sizes are bytes, or text such as "2GiB".

    Args:
        retry_oom: Retry a step that runs out of memory so that it needs less, with the same update.
        split_step: When your step may run again, once for each microbatch, which can
            change its result: "never"; "last", if nothing else fits; or "first", which is fastest.
            The default is "never", or "first" if `loss_weight`, `count_rows`, `take_rows` or
            `join_outputs` is given.
        min_batch_size: The smallest microbatch to try.
        loss_weight: `microbatch -> number`, its share of the loss, such as its count of real
            tokens. For losses whose reduction the guard can't work out.
        count_rows: `batch -> int`. With `take_rows`, for batches whose rows are not on axis 0.
        take_rows: `(batch, list of row numbers) -> microbatch`.
        join_outputs: `list of the microbatches' predictions -> the batch's`, where the rows of the
            predictions are not on axis 0.
        host_limit: Make a step's allocations fail once this process would hold more than this,
            so that the step is retried where the kernel would have killed it. Linux only.
        check_disk: Guard checkpoint saves.
        disk_reserve: Free space below which the guard warns; None for no such warning.
        on_disk_full: "skip" a save that doesn't fit, or "raise".
        spill_dir: A folder on another filesystem for saves that don't fit.
        log_dir: Where the journal goes; None for no files.
        rescue_path: Save a checkpoint here and stop cleanly just before host memory reaches
            its limit. None to save it in `log_dir` and train on.
        time_limit: Save and stop in time for the process to end within this long of its start:
            seconds, a `timedelta`, or text such as "8h30m".
        resume: Go on from where an earlier run of this fit was interrupted, and skip a fit that
            an interrupted job had finished.
        save_every: How often to save a checkpoint to resume from, given like `time_limit`. With
            `resume`, the default is 15 minutes, or as much longer as keeps the cost under 1%.
        sample_seconds: How often memory is read within an epoch.
        verbose: Log events as warnings. When False or 0 they are logged at INFO.
    """

    # What each run reads the time and the machine from.
    _clock: "Clock" = time
    _sampler: "Sampler | None" = None
    _counts_epochs = False

    def __init__(
        self,
        *,
        retry_oom: bool = True,
        split_step: SplitOrder | None = None,
        min_batch_size: int = 1,
        loss_weight: Callable[[Batch], float | Array] | None = None,
        count_rows: Callable[[Batch], int] | None = None,
        take_rows: Callable[[Batch, list[int]], Batch] | None = None,
        join_outputs: Callable[[list[Output]], Output] | None = None,
        host_limit: int | str | None = None,
        check_disk: bool = True,
        disk_reserve: int | str | None = "256MiB",
        on_disk_full: Literal["skip", "raise"] = "skip",
        spill_dir: str | os.PathLike[str] | None = None,
        log_dir: str | os.PathLike[str] | None = "memguard_logs",
        rescue_path: str | os.PathLike[str] | None = None,
        time_limit: float | str | timedelta | None = None,
        resume: bool = False,
        save_every: float | str | timedelta | None = None,
        sample_seconds: float = 10.0,
        verbose: bool | int | Literal["auto"] = True,
    ) -> None:
        self.settings = Settings.checked(locals())
        self._start_afresh()
        question_host_limit(self.settings, self._log)
        question_time_limit(self.settings)
        if self.settings.resume:  # Here too, since spawned ranks leave it to their parent.
            from memguard_callbacks.rescue.records import clear_when_the_job_ends

            clear_when_the_job_ends(self.settings)

    def _start_afresh(self, copied_from: "tuple[Address, int | None] | None" = None) -> None:
        # Not at the top, to keep the import quick.
        from memguard_callbacks.folds import Folds
        from memguard_callbacks.watch.recorder import Recorder

        self._copied_from = copied_from
        self._log = EventLog(self.settings.verbose)
        self._recorder = Recorder(self.settings, self._log)
        self._folds = Folds(self._log, self.settings.time_limit, self._clock)
        self._lightning: dict[int, LightningSession] = {}
        self._protected: ProtectedModels | None = None
        self._join_frameworks()
        if loaded("transformers.trainer"):  # `add_callback` calls no hook.
            with log_errors("joining transformers"):
                _join_transformers()
        if loaded("keras") and loaded("tensorflow"):
            from memguard_callbacks.adapters.keras.other_calls import join_keras

            join_keras()

    @property
    def events(self) -> list[Event]:
        """Return what the guard has done or noticed, oldest first, over all its runs."""
        self._recorder.collect_from_ranks()
        return self._log.events

    @property
    def stopped(self) -> bool:
        """Return whether this process has left work undone, so that the script must run again."""
        return self._recorder.has_stopped_fits() or self._folds.has_deadline_stopped_work()

    def folds(self, iterable: Iterable[T]) -> Iterable[T]:
        """Yield the items unchanged, and reset the frameworks and accelerators between them.

        Args:
            iterable: One item for each fold or trial, such as `KFold().split(x)`.
        """
        return self._folds.over(iterable)

    def new_fold(self) -> None:
        """Reset the frameworks and accelerators now, as `folds` does between two items."""
        self._folds.reset()

    def protect(self, model: T) -> T:
        """Guard a model from now on, whoever calls it, and return it.

        Args:
            model: A torch module, for its calls, the loss computed from them, their backward
                passes, its optimizers' updates and `torch.save` of its state. Or a Keras model,
                for its `fit`, `evaluate` and `predict`.
        """
        if isinstance(model, tuple(library.Model for library in loaded_libraries())):
            from memguard_callbacks.adapters.keras.other_calls import protect

            protect(model, self)
        elif is_module(type(model)):
            self._protected_models().add(model)
        else:
            raise TypeError(
                "protect takes a torch.nn.Module or a Keras model. For an object that holds one,"
                " such as a pipeline, give it that: guard.protect(pipe.model). Received: an object"
                f" of type {type(model).__name__}"
            )
        return model

    def _protected_models(self) -> "ProtectedModels":
        from memguard_callbacks.adapters.loop.protected import ProtectedModels

        if self._protected is None:
            self._protected = ProtectedModels(self._new_run, self.settings, self._log, self._folds)
        return self._protected

    def loop(
        self,
        model: "torch.nn.Module | Sequence[torch.nn.Module]",
        scaler: "Scaler | Accelerator | None" = None,
        *,
        accelerator: "Accelerator | None" = None,
    ) -> "Loop":
        """Guard a torch loop of your own, which may use a `GradScaler` or an `Accelerator`.

        with guard.loop(model) as loop:
            for batch in loader:
                loss = loop.backward(lambda b: model(**b).loss, batch)
                optimizer.step()
                optimizer.zero_grad()

        Args:
            model: The module that the loop trains, or a list of several.
            scaler: The loop's `GradScaler`, or its `Accelerator`.
            accelerator: The loop's `Accelerator`, given by name.
        """
        from memguard_callbacks.adapters.loop.loop import Loop

        return Loop(self._new_run, model, scaler, accelerator)

    def epochs(self, count: int, *state: object) -> "Epochs":
        """Yield the epochs that are left of a torch loop of your own, in place of `range(count)`.

        With `time_limit` it saves and ends before an epoch that would not finish. With `resume`
        it saves after every epoch, and a later run of the script goes on from there.

        Args:
            count: The number of epochs in all.
            state: All that the loop changes. Each has `state_dict` and `load_state_dict`, or is a
                dict or list of your own values. They are restored in place.
        """
        from memguard_callbacks.adapters.loop.epochs import Epochs

        epochs = Epochs(self._new_run, self._protected_models(), count, state, sys._getframe(1))
        self._counts_epochs = True
        return epochs

    def report(self) -> "Report":
        """Return this guard's runs, which print as text, show as HTML, and can be saved."""
        return self._recorder.report()

    def _new_run(self, trainer: "TrainerView", task: "Task") -> "Run":
        from memguard_callbacks.run import Run, close_abandoned_runs

        close_abandoned_runs()
        run = Run(self.settings, self._log, trainer, task, self._clock, self._sampler)
        if trainer.place:
            run.take_place(*trainer.place)
        with run.feature("following the folds"):
            self._folds.attach(run)
        parent = None
        if trainer.place:
            # A forked rank has the guard itself, and a spawned one a copy.
            for address, fold in filter(None, (self._origin(), self._copied_from)):
                if address.is_parents():
                    parent, run.fold, run.job_pid = address, fold, address.pid
        with run.feature("the journal and the memory watch"):
            self._recorder.attach(run, parent)
        if task == "fit":
            with log_errors("trying the folders"):
                check_folders(self.settings, self._log)
            given = [name for name in _RESCUE_ARGUMENTS if getattr(self.settings, name)]
            if given and (obstacle := trainer.obstacle_to_stopping()):
                run.on_step.append(functools.partial(self._tell_of_no_rescue, run, given, obstacle))
        if loaded("torch"):
            from memguard_callbacks.adapters.torch_shared.prefetching import Prefetching

            Prefetching(self._log, run.cleanup, run.feature)
        if task == "fit" and run.backend == "tensorflow":
            run.on_start.append(functools.partial(_check_parameter_servers, run))
        return run

    def _tell_of_no_rescue(self, run: "Run", given: list[str], obstacle: str) -> None:
        """Warn, at the first step, that this fit can't honour the `given` rescue arguments.

        A plain loop can if it uses `epochs`, which has been called by then.
        """
        if not run.all_steps and not (self._counts_epochs and run.trainer.framework == "loop"):
            run.turn_off(" and ".join(given), obstacle)

    def _origin(self) -> "tuple[Address, int | None]":
        return self._recorder.mailbox.address, self._folds.fold

    def __getstate__(self) -> dict[str, Any]:
        # A copy keeps the settings and events. Runs and folds under way stay with the original.
        left_behind: tuple[str, ...] = ("_log", "_recorder", "_folds", "_lightning", "_keras_model")
        left_behind += ("_protected", *_LIGHTNING_ADDS)
        kept = {name: value for name, value in vars(self).items() if name not in left_behind}
        return {**kept, "events": list(self.events), "_copied_from": self._origin()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_afresh(state.get("_copied_from"))
        self._log.events += self.__dict__.pop("events")

    def __deepcopy__(self, memo: dict[int, Any]) -> "MemGuard":
        # Tuners and wrappers train with copies that the user never sees.
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._recorder.original = self._recorder
        return twin

    # Keras. The adapter attaches to the whole callback list, so one hook is enough.

    def set_model(self, model: Any) -> None:
        if not isinstance(model, tuple(library.layers.Layer for library in loaded_libraries())):
            raise TypeError(f"{type(model).__name__} is not a Keras model. {KNOWN_TRAINERS}")
        from memguard_callbacks.adapters.keras.session import attach

        self._keras_model = weakref.ref(model)
        attach(model, _keras_session_class(model), self._new_run)

    # transformers. The adapter gets around the trainer's own methods.

    def on_init_end(self, *args: object, **kwargs: object) -> None:
        _require_transformers(args)
        _join_transformers()

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if self._keras_model or caller.startswith(("keras.", "tf_keras.")):
            return
        _require_transformers(args)
        from memguard_callbacks.adapters.transformers.entry import is_any_guarded

        if not is_any_guarded():
            _join_transformers()
            tell("this run is not guarded: pass the guard in Trainer(callbacks=[...]).")

    # Lightning. Its two packages have unrelated classes, and a subclass may name either's.

    state_key = "MemGuard"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        from memguard_callbacks.adapters.lightning.session import LightningSession

        if unfinished := self._lightning.pop(id(trainer), None):
            unfinished.close()
        if session := LightningSession.open(self, trainer, stage, self._new_run):
            self._lightning[id(trainer)] = session

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(trainer, exception)

    def _leave(self, trainer: Any, error: BaseException | None) -> None:
        if session := self._lightning.pop(id(trainer), None):
            session.close(error)
        for name in _LIGHTNING_ADDS:
            self.__dict__.pop(name, None)

    def _begin_step(
        self, trainer: Any, pl_module: Any, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if session := self._lightning.get(id(trainer)):
            session.begin_step()

    def _end_epoch(self, trainer: Any, pl_module: Any) -> None:
        if session := self._lightning.get(id(trainer)):
            with log_errors("logging memory"):
                session.end_epoch()

    on_train_batch_start = on_validation_batch_start = _begin_step
    on_test_batch_start = on_predict_batch_start = _begin_step
    on_train_epoch_end = on_validation_epoch_end = _end_epoch
    on_test_epoch_end = on_predict_epoch_end = _end_epoch


def _require_transformers(arguments: tuple[object, ...]) -> None:
    library = loaded("transformers.trainer")
    if not library or not any(isinstance(given, library.TrainerState) for given in arguments):
        raise TypeError(f"The guard doesn't know this trainer. {KNOWN_TRAINERS}")


def _join_transformers() -> None:
    from memguard_callbacks.adapters.transformers.entry import install

    install(_new_run_of)


def _new_run_of(callback: object) -> "NewRun | None":
    return callback._new_run if isinstance(callback, MemGuard) else None


def _keras_session_class(model: object) -> "type[KerasSession]":
    if is_tf_keras(model):
        from memguard_callbacks.adapters.keras.legacy.session import TfKerasSession

        return TfKerasSession
    from memguard_callbacks.adapters.keras.session import KerasSession

    return KerasSession


def _check_parameter_servers(run: "Run") -> None:
    from memguard_callbacks.parameter_servers import warn_of_imbalance

    warn_of_imbalance(run, run.trainer.model)
