"""Follows a `Trainer`'s `train`, `evaluate` or `predict`."""

import functools
from types import TracebackType

from transformers import Trainer, TrainerControl

from memguard_callbacks.adapters.torch_shared import alarm
from memguard_callbacks.adapters.transformers import causes, checkpoints
from memguard_callbacks.adapters.transformers.logits import GatheredLogits
from memguard_callbacks.adapters.transformers.resume import TransformersFit
from memguard_callbacks.adapters.transformers.steps import TransformersRunner
from memguard_callbacks.adapters.transformers.view import TransformersView
from memguard_callbacks.aliases import Nest, Output, Phase
from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Around, Function, patch
from memguard_callbacks.probes.sampling import Sample
from memguard_callbacks.rescue.rescue import Rescue
from memguard_callbacks.run import NewRun
from memguard_callbacks.trainer_view import Task

_EVALUATING: dict[Task, Phase] = {"fit": "validation", "evaluate": "test", "predict": "prediction"}


class TransformersSession:
    """A context manager around the call. A step of a fit's run is one update."""

    def __init__(self, trainer: Trainer, task: Task, new_run: NewRun) -> None:
        self._trainer = trainer
        self._view = TransformersView(trainer)
        self._run = new_run(self._view, task)
        self._runner: TransformersRunner | None = None
        self._fit: TransformersFit | None = None
        self._unlogged: Sample | None = None
        self._has_logged = False

    def __enter__(self) -> "TransformersSession":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        self._run.close(error)
        self._runner = self._fit = None

    def start(self) -> None:
        run, trainer, handler = self._run, self._trainer, self._trainer.callback_handler
        with run.feature("offloading an evaluation's logits"):
            gathered = GatheredLogits(run, _EVALUATING[run.task])
            run.causes.scene = causes.scene_of(trainer, gathered.held)
        with run.feature("ending all ranks when one fails"):
            alarm.attach(run)
        seams: list[tuple[object, str, Around]] = [
            (trainer, "log", self._log),
            (trainer, "prediction_step", self._prediction_step),
        ]
        if run.task == "fit":
            with run.feature("the disk guard"):
                checkpoints.attach(run, trainer, self._view)
            seams += [
                (trainer, "training_step", self._training_step),
                (trainer, "_load_optimizer_and_scheduler", self._load_optimizer),
                (handler, "on_train_begin", self._on_train_begin),
                (handler, "on_epoch_begin", self._on_epoch_begin),
                (handler, "on_step_begin", self._on_step_begin),
                (handler, "on_epoch_end", self._on_epoch_end),
            ]
        for owner, name, around in seams:
            run.cleanup.enter_context(patch(owner, name, around))
        if run.task == "fit" and not self._view.obstacle_to_stopping():
            with run.feature(Rescue.feature):
                self._fit = TransformersFit(run, trainer, self._view)
        run.start()

    def checkpoint_to_resume(self, given: str | bool | None, trial: object) -> str | bool | None:
        """Return the rescue checkpoint if there is one to go on from, and else `given`."""
        return self._fit.checkpoint_to_resume(given, trial) if self._fit else given

    # Steps

    def _training_step(self, original: Function, *args: Nest, **kwargs: Nest) -> Output:
        return self._steps().train(original, *args, **kwargs)

    def _load_optimizer(self, original: Function, checkpoint: str | None) -> None:
        self._steps().load_optimizer(original, checkpoint)

    def _prediction_step(self, original: Function, *args: Nest, **kwargs: Nest) -> Output:
        self._begin_step(trains=False)
        return self._steps().evaluate(_EVALUATING[self._run.task], original, *args, **kwargs)

    def _steps(self) -> TransformersRunner:
        """Return the runner. It is made late, since `model_init` makes the model within `train`."""
        if self._runner is None:
            self._runner = TransformersRunner(self._run, self._trainer)
        return self._runner

    def _begin_step(self, trains: bool) -> None:
        self._view.trains = trains
        self._unlogged = self._run.begin_step(trains or self._run.task != "fit") or self._unlogged

    # The callbacks' events

    def _on_train_begin(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        self._view.model = self._trainer.model
        self._run.cleanup.enter_context(patch(self._trainer.optimizer, "step", self._update))
        return original(*args, **kwargs)

    def _update(self, original: Function, *args: Nest, **kwargs: Nest) -> object:
        return self._steps().update(functools.partial(original, *args, **kwargs))

    def _on_epoch_begin(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        self._run.epoch = int(self._trainer.state.epoch or 0)
        if self._runner:
            self._runner.forget_model()
        return original(*args, **kwargs)

    def _on_step_begin(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        self._begin_step(trains=True)
        return original(*args, **kwargs)

    def _on_epoch_end(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        with log_errors("logging memory"):
            self._unlogged = self._run.end_epoch()
        return original(*args, **kwargs)

    # Logs

    def _log(self, original: Function, logs: dict[str, float], *args: Nest, **kwargs: Nest) -> None:
        """Add memory to a log. A step's gets only a sample that is already taken, to save time."""
        if self._trainer.args.push_to_hub and "eval_loss" in logs:  # It goes on the model's card.
            return original(logs, *args, **kwargs)
        memory: dict[str, float] = {}
        with log_errors("logging memory"):
            sample, self._unlogged = self._unlogged, None
            if sample is None and not ("loss" in logs and self._has_logged):
                sample = self._run.sample()
            memory, self._has_logged = sample.logs() if sample else {}, True
        logs.update(memory)
        try:
            return original(logs, *args, **kwargs)
        finally:  # `evaluate` and `train` return this very dictionary.
            for key in memory:
                logs.pop(key, None)
