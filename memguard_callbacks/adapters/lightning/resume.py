"""Saves a Lightning fit at the rescue's points, and brings a new process to the same point.

Lightning's own restart guesses from its counters where a checkpoint was made. Here the fit begins
the saved epoch as it would any other, so that each hook runs, and all state is then put in place.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from memguard_callbacks.adapters.lightning import fit_state
from memguard_callbacks.adapters.lightning.checkpoints.plans import (
    checkpoint_size,
    trained_checkpoint_size,
)
from memguard_callbacks.adapters.lightning.private_names import PRIVATE_NAMES
from memguard_callbacks.adapters.lightning.view import package_of
from memguard_callbacks.adapters.torch_resume import modules
from memguard_callbacks.adapters.torch_resume.fit import TorchFit, load
from memguard_callbacks.aliases import Nest
from memguard_callbacks.causes.stack import callers
from memguard_callbacks.patching import Around, Function, patch, replaced
from memguard_callbacks.rescue.attributes import Values
from memguard_callbacks.rescue.fit import Backup, Point, SaveCost
from memguard_callbacks.rescue.identity import Identity, data_digest, settings_in
from memguard_callbacks.rescue.rescue import Rescue
from memguard_callbacks.rescue.state import Generators, State
from memguard_callbacks.rescue.streams import Pass, Stream
from memguard_callbacks.run import Run

if TYPE_CHECKING:
    import pytorch_lightning as pl

T = TypeVar("T")
_NOTES = "memguard_rescue"


class _Stop(Exception):
    """Leaves an epoch without ending it."""


class LightningFit(TorchFit):
    """One call of `Trainer.fit`."""

    suffixes = (".ckpt", ".pt", ".pth")

    def __init__(self, run: Run, trainer: pl.Trainer) -> None:
        PRIVATE_NAMES.check("rescue", trainer=trainer)
        self._trainer = trainer
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._epoch_start: State = {}
        """The loop's counters as this epoch began."""
        self._numbers: Values = {}
        """The numbers among the user's attributes then."""
        self._window: fit_state.Window | None = None
        self._metrics: State = {}
        self._optimizers: list[object] = []
        self._whole = Stream(run, Generators())
        """For data that isn't made of `DataLoader`s."""
        seams: list[tuple[object, str, Around]] = [
            (trainer._checkpoint_connector, "restore_training_state", self._note_optimizers),
            (self._loop, "reset", self._begin),
            (self._loop, "on_advance_start", self._begin_epoch),
            (self._loop, "advance", self._run_epoch),
            (self._loop, "on_run_end", self._end),
            (self._epoch_loop, "on_run_start", self._begin_batches),
            (self._epoch_loop, "advance", self._before_step),
            (self._epoch_loop, "on_advance_end", self._after_step),
            (package_of(trainer).utilities.CombinedLoader, "__iter__", self._iter),
        ]
        self._attach(run, seams, trainer.accumulate_grad_batches)
        # As the script made them, before a checkpoint of its own is loaded.
        self._start = self.weights_digest() if self._rescue.has_place else ""
        self._seeding = modules.seeding()

    @property
    def module(self) -> pl.LightningModule:
        return self._trainer.lightning_module

    # What the fit is

    def identity(self) -> Identity:
        trainer, module = self._trainer, self.module
        data = [getattr(each, "dataset", each) for each in self._sources()]
        hyperparameters = [getattr(o, "hparams_initial", {}) for o in (module, trainer.datamodule)]
        has_begun = bool(self._epoch_start)
        return Identity.of(
            self.weights_digest() if has_begun else self._start,
            self._seeding,
            model=modules.describe_module(module),
            hyperparameters=settings_in(hyperparameters),
            optimizer=[self._optimizers, trainer.gradient_clip_val],
            data=list(map(data_digest, data)),
            batches=[trainer.num_training_batches, trainer.accumulate_grad_batches],
            length=[trainer.max_epochs, trainer.max_steps, trainer.fast_dev_run],
            processes=trainer.world_size,
        )

    def layout(self) -> State:
        layout = [f"the class {type(self.module).__name__}"]
        for name, part in modules.parts_of(self.module):
            weights = dict(part.named_parameters(prefix=name, recurse=False))
            layout += (f"`{key}` of shape {modules.shape_of(w)}" for key, w in weights.items())
            if not (weights or list(part.buffers()) or list(part.children())):
                layout.append(f"the {type(part).__name__} `{name}`")
        return {"model": layout, "optimizer": [type(o).__name__ for o in self._trainer.optimizers]}

    def _note_optimizers(self, original: Function) -> None:
        with self._run.feature(Rescue.feature):
            self._optimizers = [*map(modules.describe_optimizer, self._trainer.optimizers)]
            self._optimizers += (
                type(c.scheduler).__name__ for c in self._trainer.lr_scheduler_configs
            )
        original()

    # The data

    def _sources(self) -> list[object]:
        return _loaders_of(self._loop)

    def _streams(self) -> list[Stream]:
        return [self._whole, *self._loaders.streams.values()]

    def _has_plain_loaders(self) -> bool:
        return all(isinstance(each, torch.utils.data.DataLoader) for each in self._sources())

    def _keeps_own_state(self) -> bool:
        return all(hasattr(each, "load_state_dict") for each in self._sources())

    def _place_in_training(self, loader: object) -> int | None:
        homes = (frame.f_globals.get("__name__", "") for frame in callers(sys._getframe()))
        is_for_a_step = any(home.endswith(".combined_loader") for home in homes)
        is_for_a_step = is_for_a_step and self._trainer.training
        if not (is_for_a_step and self._has_plain_loaders()) or self._keeps_own_state():
            return None
        return next((at for at, each in enumerate(self._sources()) if each is loader), None)

    def _iter(self, original: Function, combined: Any) -> Iterator[object]:
        is_training_data = combined is self._loop._combined_loader
        if not is_training_data or self._has_plain_loaders() or self._keeps_own_state():
            return original(combined)
        self._whole.generators = Generators(*self._sources())
        # Not the loader itself, which is its own iterator and would start over at each `iter`.
        return self._whole.follow(lambda: map(next, itertools.repeat(original(combined))))

    def _note_position(self, fetcher: Any) -> None:
        ahead = fetcher.fetched - self._epoch_loop.batch_progress.current.ready
        for stream in self._streams():
            stream.note_position(stream.fetched - ahead)

    # The points

    def _begin(self, original: Function) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        held_out = self._epoch_loop.val_loop._data_source.instance
        data = *self._sources(), held_out, trainer.datamodule
        resumption = self._rescue.begin(trainer.lightning_module, *data, *trainer.callbacks)
        package = package_of(trainer)
        internals = vars(package.LightningModule()) | vars(package.LightningDataModule())
        several = held_out if isinstance(held_out, (list, tuple)) else ()
        self._follow_attributes(trainer.callbacks, (*data, *several), internals)
        if self._run.settings.resume and (checkpoints := self._rescue.checkpoints):
            with self._run.feature("reusing this fit's checkpoint names"):
                fit_state.reuse_own_names(self._run, trainer, checkpoints)
        if resumption:
            # `weights_only` would refuse most hyperparameters.
            with patch(torch, "load", _load_all, this_thread=True):
                connector.resume_start(resumption.path)
            if resumption.state:
                self._epoch_start = resumption.state["epoch_start"]
                self._numbers = resumption.state["numbers"]
                self._attributes.restore_early(resumption.state["attributes"], self._numbers)
                fit_state.restore_early(trainer, resumption.state)
            else:
                fit_state.restore_as_lightning_does(trainer)
        original()

    def _begin_epoch(self, original: Function) -> None:
        self._rescue.begin_epoch()
        if self._rescue.has_place and not self._rescue.saved:
            with self._run.feature(Rescue.feature):
                self._epoch_start = self._loop.state_dict()
                self._numbers = self._attributes.plain.numbers()
        original()

    def _begin_batches(self, original: Function, fetcher: Any) -> None:
        """Put a resumed fit's state in place, now that the epoch's first hooks have run."""
        original(fetcher)
        if not self._rescue.resumption:
            return
        state, progress = self._rescue.saved or {}, self._epoch_loop.batch_progress
        if state:
            self._restore(state)
        loaders, own = state.get("loaders", {}), state.get("own_loaders")
        if own:
            self._loop._combined_loader._load_state_dicts(own)
        elif not loaders:  # Only the number of batches done is known.
            done = progress.current.ready
            loaders = {place: {"pass": Pass(done)} for place in range(len(self._sources()) or 1)}
            loaders["whole"] = Pass(done)
        self._loaders.expect(loaders, self._sources(), _loaders_of(self._epoch_loop.val_loop))
        self._whole.expected = loaders.get("whole")
        if state or not self._keeps_own_state():
            for stream in self._streams():
                stream.on_new_order = progress.reset_on_run
            iter(fetcher)
            fetcher.fetched += progress.current.ready
        self._rescue.note_restored()
        if state.get("point") == "pause":
            self._epoch_loop.on_advance_end(fetcher)

    def _before_step(self, original: Function, fetcher: Any) -> None:
        trainer = self._trainer
        done = self._epoch_loop.batch_progress.current.ready
        starts_update = done % trainer.accumulate_grad_batches == 0
        self._note_position(fetcher)
        self._at("step", starts_update)
        if starts_update and self._rescue.has_place:
            marks = {stream: stream.mark for stream in self._streams()}
            self._window = fit_state.Window(trainer, marks, self._metrics)
        elif self._window:
            self._window.rewind_streams()  # So that they keep what a failed step would need.
        original(fetcher)

    def _after_step(self, original: Function, fetcher: Any) -> None:
        loop = self._epoch_loop
        ends_epoch = loop._is_training_done or self._trainer.should_stop
        if ends_epoch or loop._should_check_val_fx(fetcher):
            self._note_position(fetcher)
            self._at("pause", not loop._should_accumulate())
        original(fetcher)

    def _at(self, point: Point, starts_update: bool) -> None:
        trainer = self._trainer
        if self._rescue.at(point, starts_update):
            raise _Stop
        if self._rescue.signal_passed and trainer.received_sigterm:
            # Lightning would first run another step, or end the epoch.
            error = package_of(trainer).utilities.exceptions.SIGTERMException
            raise error

    def _run_epoch(self, original: Function) -> None:
        if (self._rescue.saved or {}).get("point") == "end":
            raise StopIteration  # Its last epoch has begun, since `on_train_end` may rely on that.
        try:
            return original()
        except _Stop:
            self._trainer.should_stop = True
        for callback in self._trainer.checkpoint_callbacks:
            self._run.cleanup.enter_context(replaced(callback, "save_last", False))
        raise StopIteration

    def _end(self, original: Function) -> None:
        if state := self._rescue.saved:  # The fit had finished.
            self._restore(state)
        self._rescue.note_restored()
        self._rescue.at("end")
        original()

    def _restore(self, state: State) -> None:
        fit_state.restore(self._trainer, state)
        self._restore_attributes(state["attributes"])

    # The save

    def backups(self) -> list[Backup]:
        self._metrics = modules.metrics_in(self.module)  # `Window` keeps their states.
        return super().backups()

    def snapshot(self, point: Point) -> State:
        state = fit_state.capture(self._trainer, point)
        state["epoch_start"], state["loaders"] = self._epoch_start, self._loaders.capture()
        state["attributes"], state["numbers"] = self._attributes.capture(), self._numbers
        if whole := self._whole.capture():
            state["loaders"]["whole"] = whole
        if self._keeps_own_state():
            state["own_loaders"] = self._loop._combined_loader._state_dicts()
        return state

    def snapshot_after(self, error: BaseException) -> State | None:
        if self._window is None or modules.has_failed_in_update(error, self._trainer.optimizers):
            return None
        if self._trainer.global_step != self._window.updates:
            self._note_position(self._loop._data_fetcher)
            batches = self._epoch_loop.batch_progress.current
            if batches.completed < batches.ready:  # Callbacks have not yet got what it logged.
                self._trainer._logger_connector.on_batch_end()
            return fit_state.with_step_completed(self.snapshot("pause"))
        self._rescue.rewind()
        self._window.rewind_streams()
        return self._window.rewound(self.snapshot("step"))

    def save(self, path: str, notes: State, state: State, alone: bool) -> None:
        trainer = self._trainer

        def complete(checkpoint: Nest) -> None:
            checkpoint["loops"]["fit_loop"] = state["loop"]
            checkpoint.update(epoch=state["epoch"], lr_schedulers=state["schedulers"])
            checkpoint["callbacks"] = {**checkpoint["callbacks"], **state["callbacks"]}
            checkpoint[_NOTES] = json.dumps(notes)

        def completing(original: Function, checkpoint: Nest, *args: Any, **kwargs: Any) -> None:
            complete(checkpoint)
            original(checkpoint, *args, **kwargs)

        if not _writes_one_plain_file(trainer):
            if alone and trainer.world_size > 1:
                raise RuntimeError("all ranks must save together, which they do with resume=True")
            with patch(trainer.strategy, "save_checkpoint", completing):
                return trainer.save_checkpoint(path)
        # Not through the plugin, which may build the file in memory or write it later.
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        if trainer.is_global_zero:
            complete(checkpoint)
            self._write(
                path, functools.partial(torch.save, checkpoint), checkpoint_size(checkpoint)
            )
        return None

    def save_cost(self, path: str) -> SaveCost:
        trainer = self._trainer
        module, states = self.module, [o.state for o in trainer.optimizers]
        tensors = [*module.parameters(), *module.buffers()]
        file = trained_checkpoint_size(module, trainer.optimizers)
        file = file or checkpoint_size([tensors, states])
        if not _writes_one_plain_file(trainer):
            return SaveCost(file, file)
        # Tensors on a device come to the host one at a time.
        return SaveCost(file, max((t.nbytes for t in tensors if not t.is_cpu), default=0))

    def read_notes(self, path: str) -> State | None:
        file = os.path.join(path, "meta.pt") if os.path.isdir(path) else path  # A sharded one.
        return json.loads(load(file).get(_NOTES, "null"))

    def own_checkpoints(self, state: State) -> Iterator[str]:
        for each in state["callbacks"].values():
            if isinstance(each, dict) and "best_k_models" in each:
                yield from filter(None, (*each["best_k_models"], each["best_model_path"]))

    def has_later_checkpoint(self, path: str, notes: State) -> bool:
        own = self._trainer.ckpt_path
        return bool(own) and os.path.exists(own) and os.path.getmtime(own) > os.path.getmtime(path)

    def any_rank(self, flag: bool) -> bool:
        return self._trainer.strategy.reduce_boolean_decision(flag, all=False)

    def from_rank_zero(self, value: T) -> T:
        return self._trainer.strategy.broadcast(value)


def _loaders_of(loop: Any) -> list[object]:
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def _load_all(original: Function, *args: object, **kwargs: object) -> object:
    return original(*args, **{**kwargs, "weights_only": False})


def _writes_one_plain_file(trainer: pl.Trainer) -> bool:
    """Return whether a save is one `torch.save`, and so needs no other rank."""
    plugin = trainer.strategy.checkpoint_io
    while inner := getattr(plugin, "checkpoint_io", None):
        plugin = inner
    saves = type(trainer.strategy).save_checkpoint, type(plugin).save_checkpoint
    is_stock = [save.__qualname__ for save in saves] == [
        "Strategy.save_checkpoint",
        "TorchCheckpointIO.save_checkpoint",
    ]
    return is_stock and not any(hasattr(o, "consolidate_state_dict") for o in trainer.optimizers)
