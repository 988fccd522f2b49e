"""All of a Lightning fit's state but its weights and optimizer: taking it, and putting it back."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from typing import TYPE_CHECKING

import torchmetrics

from memguard_callbacks.adapters.lightning.view import package_of
from memguard_callbacks.adapters.torch_resume import modules
from memguard_callbacks.patching import Function, patch, replaced
from memguard_callbacks.rescue.checkpoints import Checkpoints
from memguard_callbacks.rescue.fit import Point
from memguard_callbacks.rescue.state import State, by_kind, frozen
from memguard_callbacks.rescue.streams import Mark, Stream
from memguard_callbacks.run import Run

if TYPE_CHECKING:
    import pytorch_lightning as pl

_BATCHES = "epoch_loop.batch_progress"
_LOGGED = ("value", "cumulated_batch_size", "has_reset", "_update_count", "_forward_cache")
_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
# `ModelCheckpoint.state_dict` leaves out what tells it that it has saved.
_OF_CHECKPOINTS = ("dirpath", "_last_global_step_saved", "_last_checkpoint_saved", "current_score")


def capture(trainer: pl.Trainer, point: Point) -> State:
    """Return copies of the counters, callbacks, schedules and metrics, and the gradients."""
    module, epoch_loop = trainer.lightning_module, trainer.fit_loop.epoch_loop
    is_accumulating = epoch_loop.batch_progress.current.ready % trainer.accumulate_grad_batches
    # Manual optimization may accumulate in any way, and SWA's extra epoch applies the last ones.
    swa = package_of(trainer).callbacks.StochasticWeightAveraging
    may_reuse = not module.automatic_optimization or any(
        isinstance(callback, swa) for callback in trainer.callbacks
    )
    has_gradients = point != "end" and (is_accumulating or may_reuse)
    state = {
        "point": point,
        "epoch": trainer.current_epoch,
        "should_stop": trainer.should_stop,
        "loop": trainer.fit_loop.state_dict(),
        "loader_epoch": trainer.fit_loop._last_train_dl_reload_epoch,
        "callbacks": {c.state_key: own for c in trainer.callbacks if (own := c.state_dict())},
        "checkpoints": {
            key: {name: vars(callback)[name] for name in _OF_CHECKPOINTS if name in vars(callback)}
            for key, callback in by_kind(trainer.checkpoint_callbacks).items()
        },
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "groups": modules.groups_of(trainer.optimizers, module),
        "modes": modules.modes_of(module),
        "logged": {key: _logged_state(each) for key, each in epoch_loop._results.items()},
        "latest_values": {name: getattr(trainer._logger_connector, name) for name in _LATEST},
    }
    gradients = {n: p.grad for n, p in module.named_parameters() if has_gradients}
    metrics = modules.metric_states(modules.metrics_in(module))
    return {**frozen(state), "gradients": gradients, "metrics": metrics}


def restore_early(trainer: pl.Trainer, state: State) -> None:
    """Bring the fit to the saved epoch's start, for the hooks that run there."""
    _restore_modules(trainer, state)
    _set_counters(trainer, state["epoch_start"] or state["loop"])  # It may have had no epoch.
    if (made_in := state["loader_epoch"]) < trainer.current_epoch:
        # For `reload_dataloaders_every_n_epochs`: a loader may depend on the epoch that made it.
        with replaced(trainer.fit_loop.epoch_progress.current, "processed", made_in):
            trainer.fit_loop.setup_data()


def restore(trainer: pl.Trainer, state: State) -> None:
    """Put all state in place, over whatever those hooks have done to it again."""
    connector, module = trainer._checkpoint_connector, trainer.lightning_module
    weights = dict(module.named_parameters())
    _restore_modules(trainer, state)
    modules.set_groups(trainer.optimizers, module, state["groups"])
    connector.restore_precision_plugin_state()
    connector.restore_optimizers_and_schedulers()
    connector.resume_end()
    for optimizer, groups in zip(trainer.optimizers, state["groups"], strict=True):
        for group, saved in zip(optimizer.param_groups, groups, strict=True):
            group["lr"] = saved["lr"] if isinstance(saved.get("lr"), float) else group.get("lr")
    _set_counters(trainer, state["loop"])
    trainer.should_stop = state["should_stop"]
    for name, gradient in state["gradients"].items():
        weights[name].grad = None if gradient is None else gradient.to(weights[name].device)
    modules.set_metric_states(modules.metrics_in(module), state["metrics"])
    _restore_logged(trainer, state["logged"], dict(module.named_modules()))
    for name, values in state["latest_values"].items():
        getattr(trainer._logger_connector, name).update(values)
    if trainer.fit_loop.epoch_loop.batch_progress.current.ready:
        trainer._logger_connector._first_loop_iter = False  # Or `self.log` would sum anew.


def restore_as_lightning_does(trainer: pl.Trainer) -> None:
    """Load a checkpoint of format 1, whose counters were made for Lightning's own restart."""
    connector = trainer._checkpoint_connector
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_training_state()
    connector.resume_end()


def reuse_own_names(run: Run, trainer: pl.Trainer, checkpoints: Checkpoints) -> None:
    """Let `ModelCheckpoint` replace what a killed run of this fit saved after its last rescue.

    It would take those files for another fit's, and save the best weights under a new name.
    """
    stale = set(checkpoints.earlier_files())

    def exists(original: Function, callback: pl.Callback, path: str, *args: object) -> bool:
        is_recorded = path in callback.best_k_models or path == callback.best_model_path
        if original(callback, path, *args) and (is_recorded or path not in stale):
            return True
        stale.discard(path)
        checkpoints.note_file(path)
        return False

    kind = package_of(trainer).callbacks.ModelCheckpoint
    run.cleanup.enter_context(patch(kind, "file_exists", exists, this_thread=True))


class Window:
    """Where the fit stood before the batches of the update under way, for if one of them fails."""

    def __init__(
        self,
        trainer: pl.Trainer,
        positions: dict[Stream, Mark],
        metrics: dict[str, torchmetrics.Metric],
    ) -> None:
        loop = trainer.fit_loop.epoch_loop
        self.updates = loop.global_step
        self._batches = loop.batch_progress.current.ready, loop.batch_progress.total.ready
        self._positions = positions
        self._metrics = modules.metric_states(metrics) if metrics else {}
        # Lightning replaces these tensors, and never changes them in place.
        self._logged = {key: dict(vars(each)) for key, each in loop._results.items()}

    def rewind_streams(self) -> None:
        for stream, mark in self._positions.items():
            stream.mark = mark

    def rewound(self, state: State) -> State:
        """Return a snapshot as it would have been before these batches."""
        batches = state["loop"][_BATCHES]
        for counts, done in zip((batches["current"], batches["total"]), self._batches, strict=True):
            counts.update(dict.fromkeys(counts, done))
        batches["is_last_batch"] = False
        for key in state["logged"].keys() - self._logged.keys():
            del state["logged"][key]
        for key, each in state["logged"].items():
            each["values"] = {name: self._logged[key][name] for name in each["values"]}
        state["metrics"].update(self._metrics)
        return {**state, "gradients": {}}


def with_step_completed(state: State) -> State:
    """Count a step whose update was made, although a hook after it failed."""
    batches = state["loop"][_BATCHES]
    for counts in (batches["current"], batches["total"]):
        counts.update(dict.fromkeys(counts, counts["ready"]))
    return {**state, "caveats": ["What had failed after that step's update is left out."]}


def _restore_modules(trainer: pl.Trainer, state: State) -> None:
    connector = trainer._checkpoint_connector
    for key, callback in by_kind(trainer.checkpoint_callbacks).items():
        # A logger's folder has another number in each process.
        vars(callback).update(state["checkpoints"].get(key, {}))
    with replaced(connector, "_loaded_checkpoint", dict(connector._loaded_checkpoint)):
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
    modules.set_modes(trainer.lightning_module, state["modes"])


def _set_counters(trainer: pl.Trainer, counters: State) -> None:
    loop = trainer.fit_loop
    loop.load_state_dict(copy.deepcopy(counters))
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()  # To Lightning this is no restart.


def _logged_state(logged: torchmetrics.Metric) -> State:
    """Return what `self.log` has gathered under one name, without the trainer that it refers to."""
    sync = dataclasses.replace(logged.meta.sync, fn=None, _group=None)
    names = (name for name in _LOGGED if name in vars(logged))
    values = {name: vars(logged)[name] for name in names if logged.is_tensor or name != "value"}
    return {
        "meta": dataclasses.replace(logged.meta, _sync=sync),
        "is_synced": logged.meta.sync.fn is not None,
        "values": values,
    }


def _restore_logged(trainer: pl.Trainer, saved: State, parts: State) -> None:
    results = trainer.fit_loop.epoch_loop._results
    kind = importlib.import_module(type(results).__module__)._ResultMetric
    for key, each in saved.items():
        meta, values = each["meta"], each["values"]
        if each["is_synced"]:
            meta.sync = dataclasses.replace(meta.sync, fn=trainer.strategy.reduce)
        if "value" in values or meta.metric_attribute in parts:
            results[key] = logged = kind(meta, "value" in values)
            vars(logged).update({"value": parts.get(meta.metric_attribute), **values})
            logged.to(trainer.strategy.root_device)
