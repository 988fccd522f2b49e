"""Saves a `Trainer`'s fit at the rescue's points, and brings a new process to the same point.

The checkpoint is a folder like the trainer's own, and the trainer loads it. That leaves out the
data's order, the callbacks' state, and an evaluation that was due, which are seen to here.
"""

import copy
import inspect
import json
import logging
import os
import secrets
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers.trainer
from transformers import Trainer, TrainerControl, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint, has_length

from memguard_callbacks.adapters.torch_resume import modules
from memguard_callbacks.adapters.torch_resume.fit import TorchFit
from memguard_callbacks.adapters.transformers.private_names import PRIVATE_NAMES
from memguard_callbacks.adapters.transformers.view import TransformersView
from memguard_callbacks.aliases import Nest
from memguard_callbacks.causes.stack import callers
from memguard_callbacks.patching import Around, Function, patch, replaced
from memguard_callbacks.rescue.fit import Point, SaveCost
from memguard_callbacks.rescue.identity import Identity, Seeding, data_digest, settings_in
from memguard_callbacks.rescue.state import State, by_kind, frozen
from memguard_callbacks.run import Run

_NOTES = "memguard_rescue.json"
_TOTALS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")
_LOOPS = ("_run_epoch", "_inner_training_loop")
_FIGURES = ("grad_norm", "learning_rate", "epoch")
_OF_OPTIMIZER = (
    "optim optim_args learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm"
    " lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio label_smoothing_factor"
)
_OF_BATCHES = "per_device_train_batch_size gradient_accumulation_steps data_seed"


class TransformersFit(TorchFit):
    """One call of `Trainer.train`."""

    suffixes = (".ckpt",)

    def __init__(self, run: Run, trainer: Trainer, view: TransformersView) -> None:
        PRIVATE_NAMES.check("rescue")
        self._trainer, self._view = trainer, view
        self._given: str | bool | None = None
        self._trial: str | None = None
        self._until_restored = run.cleanup.enter_context(ExitStack())
        self._loss: torch.Tensor | None = None
        """The trainer's running loss after the latest update."""
        self._batches_done = self._batches_before = self._updates = self._epochs_begun = 0
        self._is_resumed_stream = False
        self._loaders_before: dict[object, State] = {}
        self._counts_before = 0, 0.0
        """The tokens and the operations counted before the update under way."""
        self._figures: State | None = None
        """The loop's `_FIGURES` as they were saved, until it has made an update of its own."""
        self._is_halted = self._has_epoch_ended = self._are_steps_over = False
        self._is_data_over = self._is_updating = self._is_fetching = False
        handler = trainer.callback_handler
        seams: list[tuple[object, str, Around]] = [
            (handler, "on_train_begin", self._begin),
            (handler, "on_epoch_begin", self._begin_epoch),
            (trainer, "get_batch_samples", self._before_step),
            (handler, "on_pre_optimizer_step", self._before_update),
            (handler, "on_step_end", self._after_step),
            (handler, "on_epoch_end", self._end_epoch),
            (trainer, "_maybe_log_save_evaluate", self._log_save_evaluate),
        ]
        self._attach(run, seams, trainer.args.gradient_accumulation_steps)

    @property
    def module(self) -> torch.nn.Module:
        return self._trainer.model

    def checkpoint_to_resume(self, given: str | bool | None, trial: object) -> str | bool | None:
        """Return what `train` is to resume from, in place of what the user has given it."""
        trainer, self._given = self._trainer, given
        # A search sets a trial's arguments within `train`, so nothing else tells them apart.
        self._trial = None if trial is None else secrets.token_hex()
        owners = trainer.model, trainer.train_dataset, trainer.eval_dataset, trainer.data_collator
        resumption = self._rescue.begin(*owners, *trainer.callback_handler.callbacks)
        if resumption is None:
            return given
        self._until_restored.enter_context(replaced(trainer.args, "eval_on_start", False))
        # Its own skipping draws other random numbers, and takes a stream's passes for a single one.
        if self._saved_pass() or (resumption.state and not resumption.state["batches_done"]):
            skipping = patch(transformers.trainer, "skip_first_batches", lambda _, data, *n: data)
            self._until_restored.enter_context(skipping)
        return resumption.path

    # What the fit is

    def identity(self) -> Identity:
        trainer, args = self._trainer, self._trainer.args

        def arguments(names: str) -> object:
            return settings_in([getattr(args, name, None) for name in names.split()])

        own = trainer.optimizer and modules.describe_optimizer(trainer.optimizer)
        config = getattr(trainer.model, "config", None)
        return Identity.of(
            self.weights_digest(),
            Seeding(args.seed),  # The trainer sets it after the model has been made.
            model=[modules.describe_module(trainer.model), getattr(config, "name_or_path", None)],
            optimizer=[arguments(_OF_OPTIMIZER), own],
            data=data_digest(trainer.train_dataset),
            batches=arguments(_OF_BATCHES),
            length=arguments("num_train_epochs max_steps"),
            trial=self._trial,
            processes=args.world_size,
        )

    def layout(self) -> State:
        model = self._trainer.model
        weights = (f"`{key}` of shape {tuple(p.shape)}" for key, p in model.named_parameters())
        optimizer = f'optim="{self._trainer.args.optim.value}"'
        return {"model": [f"the class {type(model).__name__}", *weights], "optimizer": [optimizer]}

    def _place_in_training(self, loader: object) -> int | None:
        data = self._trainer.callback_handler.train_dataloader
        if not self._is_fetching:  # A callback is reading it.
            return None
        is_dispatched = self._trainer.args.world_size > 1 and "Dispatcher" in type(data).__name__
        return 0 if loader is getattr(data, "base_dataloader", data) and not is_dispatched else None

    def _saved_pass(self) -> object:
        """Return the pass over the training data that is to be continued, or None."""
        state = None if self._trainer.args.ignore_data_skip else self._rescue.saved
        return state["loaders"].get(0, {}).get("pass") if state else None

    # The points

    def _begin(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        trainer = self._trainer
        data = trainer.train_dataset, trainer.eval_dataset, trainer.data_collator
        self._follow_attributes(trainer.callback_handler.callbacks, data)
        trainer.control = original(*args, **kwargs)
        state = self._rescue.saved
        if state and (state["point"] == "end" or state["are_steps_over"]):
            self._restore(state)  # The trainer will go straight to the next epoch, if there is one.
            if state["point"] == "pause" and not self._is_halted:
                trainer.control = self._event("on_epoch_end")
                self._run_what_is_due(state)
            self._is_halted |= trainer.control.should_training_stop
        return trainer.control

    def _begin_epoch(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        if self._is_halted:
            return self._trainer.control
        self._has_epoch_ended = self._are_steps_over = self._is_data_over = False
        self._batches_done, self._epochs_begun = 0, self._epochs_begun + 1
        self._rescue.begin_epoch()
        for stream in self._loaders.streams.values():
            stream.forget()
        return original(*args, **kwargs)

    def _before_step(self, original: Function, *args: Nest, **kwargs: Nest) -> object:
        trainer = self._trainer
        self._until_restored.close()  # The trainer has skipped and evaluated by now, or not at all.
        if state := self._rescue.saved:
            self._restore(state)
        elif self._rescue.resumption:  # Format 1 has the RNG state with the step's batches in hand.
            self._run.on_step.append(self._rescue.note_restored)
        if not (self._is_halted or self._are_steps_over or trainer.control.should_training_stop):
            self._at("step")
        if self._is_halted or trainer.control.should_training_stop:
            # It would warn that there is no data.
            logger = logging.getLogger(transformers.trainer.__name__)
            self._run.cleanup.enter_context(replaced(logger, "filters", [_is_no_false_alarm]))
            trainer.control.should_training_stop = True
            return [], None
        self._updates, self._batches_before = trainer.state.global_step, self._batches_done
        self._counts_before = trainer.state.num_input_tokens_seen, trainer.current_flos
        if not self._batches_done:  # The epoch's pass begins within this step.
            self._loaders_before = self._loaders.capture()
        if self._is_data_over:
            return [], None
        data = trainer.callback_handler.train_dataloader
        if self._is_resumed_stream:  # The trainer numbers its epochs from 0 again.
            data.set_epoch(self._epochs_begun - 1)
        self._is_fetching = True
        batches, count = original(*args, **kwargs)
        self._is_fetching = False
        self._batches_done += len(batches)
        self._is_data_over = getattr(data, "end_of_dataloader", False)
        return batches, count

    def _before_update(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        control = original(*args, **kwargs)
        self._is_updating, self._figures = True, None
        return control

    def _after_step(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        """Pause before the callbacks, which may swap in averaged weights for what is due."""
        state, step = self._trainer.state, self._trainer.state.global_step
        if self._is_resumed_stream and self._is_updating:  # It takes all passes so far for one.
            planned = state.max_steps * self._trainer.args.gradient_accumulation_steps
            state.epoch = self._epochs_begun - 1 + self._batches_done / planned
        self._is_updating = False
        self._are_steps_over = float(state.epoch).is_integer()
        strategies = self._trainer.args.eval_strategy, self._trainer.args.save_strategy
        intervals = zip(strategies, (state.eval_steps, state.save_steps), strict=True)
        is_due = any(strategy == "steps" and step % every == 0 for strategy, every in intervals)
        if is_due or self._are_steps_over or step >= state.max_steps:
            self._at("pause")
        return self._trainer.control if self._is_halted else original(*args, **kwargs)

    def _end_epoch(self, original: Function, *args: Nest, **kwargs: Nest) -> TrainerControl:
        self._has_epoch_ended = True
        return self._trainer.control if self._is_halted else original(*args, **kwargs)

    def _log_save_evaluate(
        self, original: Function, loss: torch.Tensor, grad_norm: Nest, *args: Nest, **kwargs: Nest
    ) -> None:
        if self._is_halted:
            return
        if self._figures:
            grad_norm = self._figures["grad_norm"]
            kwargs.update({name: self._figures[name] for name in kwargs.keys() & _FIGURES})
        original(loss, grad_norm, *args, **kwargs)
        self._loss = loss.clone() if self._run.settings.resume else loss
        if self._has_epoch_ended and self._trainer.control.should_training_stop:
            self._at("end")

    def _at(self, point: Point) -> None:
        self._note_position()
        if self._rescue.at(point, has_batch=point != "step" or not self._is_data_over):
            self._is_halted = self._trainer.control.should_training_stop = True

    def _note_position(self) -> None:
        for stream in self._loaders.streams.values():
            stream.note_position(self._batches_done)
            if self._are_steps_over or self._is_data_over:
                stream.forget()

    # Resuming

    def _restore(self, state: State) -> None:
        """Put in place what the trainer has not loaded, and run a pause that was cut short."""
        trainer, saved_pass = self._trainer, self._saved_pass()
        loaders = dict(state["loaders"])
        if not saved_pass and 0 in loaders:
            loaders[0] = {**loaders[0], "pass": None}
        data = trainer.callback_handler.train_dataloader
        self._loaders.expect(loaders, [getattr(data, "base_dataloader", data)])
        self._batches_done = state["batches_done"] if saved_pass else 0
        self._is_data_over, self._epochs_begun = state["is_data_over"], state["epochs_begun"]
        self._is_resumed_stream = not has_length(data) and hasattr(data, "set_epoch")
        self._figures = state["variables"]
        vars(trainer).update(state["totals"])
        vars(trainer.state).update(log_history=state["trainer_state"].log_history)
        self._loss = self._running_loss().fill_(state["loss"])
        modules.set_modes(trainer.model, state["modes"])
        self._restore_attributes(state["attributes"])
        for key, callback in by_kind(trainer.callback_handler.callbacks).items():
            vars(callback).update(state["callbacks"].get(key, {}))
        self._rescue.note_restored()
        self._is_halted = state["point"] == "end"
        if state["point"] == "pause":
            trainer.control = self._event("on_step_end")
            self._run_what_is_due(state)

    def _event(self, name: str) -> TrainerControl:
        trainer = self._trainer
        return getattr(trainer.callback_handler, name)(trainer.args, trainer.state, trainer.control)

    def _run_what_is_due(self, state: State) -> None:
        """Log, evaluate and save, as the trainer's loop would have."""
        values = {**_variables_of_the_loop(), **state["variables"], "tr_loss": self._running_loss()}
        names = list(inspect.signature(Trainer._maybe_log_save_evaluate).parameters)[1:]
        self._trainer._maybe_log_save_evaluate(*(values.get(name) for name in names))

    def _running_loss(self, error: BaseException | None = None) -> torch.Tensor:
        loss = getattr(self._trainer, "_tr_loss", None)
        return _variables_of_the_loop(error)["tr_loss"] if loss is None else loss

    # The save

    def snapshot(self, point: Point, error: BaseException | None = None) -> State:
        trainer, variables = self._trainer, _variables_of_the_loop(error)
        callbacks = by_kind(trainer.callback_handler.callbacks)
        exported = {key: c for key, c in callbacks.items() if isinstance(c, ExportableState)}
        trainer_state = copy.copy(trainer.state)
        trainer_state.log_history = list(trainer.state.log_history)
        trainer_state.stateful_callbacks = TrainerState(
            stateful_callbacks=[*exported.values(), TrainerControl()]
        ).stateful_callbacks
        loss = self._running_loss(error) if variables and point == "pause" else self._loss
        state = {
            "point": point,
            "epoch": int(trainer.state.epoch or 0),
            "trainer_state": trainer_state,
            "are_steps_over": self._are_steps_over,
            "batches_done": self._batches_done,
            "epochs_begun": self._epochs_begun,
            "is_data_over": self._is_data_over,
            "loss": 0.0 if loss is None else loss.item(),
            "variables": self._figures or {name: variables.get(name) for name in _FIGURES},
            "totals": {name: vars(trainer)[name] for name in _TOTALS if name in vars(trainer)},
            "scheduler": trainer.lr_scheduler.state_dict(),
            "rates": [group["lr"] for group in trainer.optimizer.param_groups],
            "callbacks": {key: c.state().get("attributes", {}) for key, c in exported.items()},
            "modes": modules.modes_of(trainer.model),
        }
        loaders, attributes = self._loaders.capture(), self._attributes.capture()
        return {**frozen(state), "loaders": loaders, "attributes": attributes}

    def snapshot_after(self, error: BaseException) -> State | None:
        if self._is_updating or self._trainer.state.global_step == 0:
            return None
        if self._trainer.state.global_step != self._updates:
            self._note_position()
            return self.snapshot("pause", error)
        self._rescue.rewind()
        state = {**self.snapshot("step", error), "batches_done": self._batches_before}
        tokens, state["totals"]["current_flos"] = self._counts_before
        state["trainer_state"].num_input_tokens_seen = tokens
        state["is_data_over"] &= self._batches_done == self._batches_before
        return state if self._batches_before else {**state, "loaders": self._loaders_before}

    def save(self, path: str, notes: State, state: State, alone: bool) -> None:
        trainer = self._trainer

        def write(folder: str) -> None:
            trainer.save_model(folder, _internal_call=True)
            with ExitStack() as stack:  # A plateau's scheduler may have moved in a pause.
                scheduler = SimpleNamespace(state_dict=lambda: state["scheduler"])
                stack.enter_context(replaced(trainer, "lr_scheduler", scheduler))
                for group, rate in zip(trainer.optimizer.param_groups, state["rates"], strict=True):
                    stack.callback(group.update, lr=group["lr"])
                    group["lr"] = rate
                trainer._save_optimizer_and_scheduler(folder)
            if hasattr(trainer, "_save_scaler"):
                trainer._save_scaler(folder)
            state["trainer_state"].save_to_json(os.path.join(folder, TRAINER_STATE_NAME))
            Path(folder, _NOTES).write_text(json.dumps(notes))

        if trainer.args.should_save:
            self._write(path, write)

    def save_cost(self, path: str) -> SaveCost:
        on_device = sum(w.nbytes for w in self._view.saved_weights() if not w.is_cpu)
        return SaveCost(self._view.checkpoint_size(with_optimizer=True), on_device)

    def read_notes(self, path: str) -> State | None:
        return json.loads(Path(path, _NOTES).read_text())

    def own_checkpoints(self, state: State) -> Iterator[str]:
        return filter(None, [state["trainer_state"].best_model_checkpoint])

    def has_later_checkpoint(self, path: str, notes: State) -> bool:
        own, folder = self._given, self._trainer.args.output_dir
        if own is True:
            own = get_last_checkpoint(folder) if os.path.isdir(folder) else None
        state = own and TrainerState.load_from_json(os.path.join(own, TRAINER_STATE_NAME))
        return bool(state and state.global_step > notes["steps"])

    def any_rank(self, flag: bool) -> bool:
        return self._view.any_rank(flag)


def _variables_of_the_loop(error: BaseException | None = None) -> State:
    """Return the local variables of the trainer's loop, which is running or has raised `error`."""
    ended = (frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None))
    frames = [*reversed(list(callers(sys._getframe(1)))), *ended]  # Its own would make a cycle.
    loops = (frame for frame in frames if frame.f_code.co_name in _LOOPS)
    return {name: value for frame in loops for name, value in frame.f_locals.items()}


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    return "single sample" not in str(record.msg)
