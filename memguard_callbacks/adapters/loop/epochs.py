"""`MemGuard.epochs`: the time limit and resuming for a loop that the user writes."""

import dis
import functools
import inspect
import io
import logging
import math
import numbers
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from memguard_callbacks.adapters.loop.protected import ProtectedModels
from memguard_callbacks.adapters.torch_resume import modules
from memguard_callbacks.adapters.torch_resume.fit import TorchFit, load
from memguard_callbacks.adapters.torch_resume.loaders import Loaders
from memguard_callbacks.causes.stack import callers
from memguard_callbacks.events import tell
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.nests import leaves
from memguard_callbacks.rescue.fit import Point, SaveCost
from memguard_callbacks.rescue.identity import Identity, data_digest
from memguard_callbacks.rescue.rescue import Rescue
from memguard_callbacks.rescue.state import State
from memguard_callbacks.run import NewRun, Run
from memguard_callbacks.sizes import format_size
from memguard_callbacks.trainer_view import FitLength, Place, TrainerView


class Epochs:
    """The epochs that are left, like a `range`.

    Args:
        caller: The frame of the user's loop, whose data loaders tell this fit from another.
    """

    def __init__(
        self,
        new_run: NewRun,
        protected: ProtectedModels,
        count: int,
        state: tuple[object, ...],
        caller: FrameType,
    ) -> None:
        expected = f"guard.epochs takes a number of epochs, 0 or more. Received: {count!r}"
        if isinstance(count, bool) or not isinstance(count, numbers.Integral):
            raise TypeError(expected)
        if count < 0:
            raise ValueError(expected)
        for each in state:
            _check(each)
        self._new_run: NewRun = new_run
        self._protected: ProtectedModels = protected
        self._count: int = int(count)
        self._given: tuple[tuple[Any, ...], list[DataLoader]] | None = state, _loaders_of(caller)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        if self._given is None:
            raise RuntimeError("These epochs have been used. Call guard.epochs for each loop.")
        given, self._given = self._given, None  # So that a fold's model can go.
        return self._walk(EpochLoop(self._count, *given))

    def _walk(self, loop: "EpochLoop") -> Iterator[int]:
        protected = self._protected
        protected.end_run()
        run = self._new_run(loop, "fit")
        try:
            protected.join(run, loop)
            rescue = loop.attach(run)
            while loop.epoch < self._count and not rescue.at("pause"):
                loop.begin_epoch(run)
                try:
                    yield run.epoch
                except GeneratorExit:
                    if not _is_leaving_by_break():
                        return self._end_by_exception(run)
                    break
                finally:
                    protected.end_run()
                    loop.end_epoch(run)
            rescue.at("end")
        except BaseException as error:
            run.close(error)
            raise
        return run.close()

    def _end_by_exception(self, run: Run) -> None:
        """Close the run after an exception has left the user's loop.

        A generator isn't told which exception, so this uses the one that a protected model saw.
        """
        error, self._protected.error = self._protected.error, None
        run.close(error, status=None if error else "interrupted")


class EpochLoop(TrainerView, TorchFit):
    """The user's loop. An epoch follows a pause, and is one step unless the model is protected."""

    name = "a torch loop"
    framework = "epochs"
    backend = "torch"
    first_epoch_number = 0
    suffixes = (".pt", ".pth", ".ckpt")
    counts_steps = False
    holds_signals = False  # One would have to wait for the epoch's end.

    def __init__(self, count: int, state: tuple[Any, ...], data: list[DataLoader]) -> None:
        self.epoch = 0
        """The next one."""
        self.trains = True
        self._epoch_steps, self._step_at_start = math.inf, 0
        self._count, self._state, self._data = count, state, data
        self._modules = torch.nn.ModuleList(s for s in state if isinstance(s, torch.nn.Module))
        self._optimizers = [each for each in state if hasattr(each, "param_groups")]
        self.model = self._modules[0] if self._modules else self._modules
        if in_process_group() and torch.distributed.get_world_size() > 1:
            self.place = Place(torch.distributed.get_rank(), torch.distributed.get_world_size())

    @property
    def module(self) -> torch.nn.Module:
        return self._modules

    def attach(self, run: Run) -> Rescue:
        """Start the run, and restore the state if there is a checkpoint to go on from."""
        self._attach(run, seams=())
        rescue = self._rescue
        rescue.saves_whole_epochs = run.settings.resume and not run.settings.save_every
        self._follow_attributes(callbacks=(), data=self._data)
        run.start()
        if resumption := rescue.begin(*self._state, *self._data):
            assert resumption.state  # No loop had a checkpoint of format 1.
            self._restore(load(resumption.path, mmap=False), resumption.state)
            rescue.note_restored()
        return rescue

    def begin_epoch(self, run: Run) -> None:
        run.epoch, self._step_at_start = self.epoch, run.step
        run.begin_step(counted=False)
        self.epoch += 1

    def end_epoch(self, run: Run) -> None:
        run.step = max(run.step, self._step_at_start + 1)
        self._epoch_steps = run.step - self._step_at_start
        _log_memory(run)

    def steps_done_in_epoch(self) -> float:
        return self._run.step - self._step_at_start

    def is_training(self) -> bool:
        return self.trains

    def platform(self) -> str | None:
        return next((weight.device.type for weight in self._modules.parameters()), None)

    def parts(self) -> tuple[object, ...]:
        return *self._state, *self._data

    def planned_length(self, steps_done: int) -> FitLength:
        return FitLength(self._epoch_steps, self._count)

    def identity(self) -> Identity:
        return Identity.of(
            modules.weights_digest(self._modules.parameters()),
            modules.seeding(),
            model=modules.describe_module(self._modules),
            optimizer=list(map(modules.describe_optimizer, self._optimizers)),
            state=[type(each).__name__ for each in self._state],
            data=[(data_digest(loader.dataset), loader.batch_size) for loader in self._data],
            length=self._count,
            processes=self.place and self.place.world_size,
        )

    def weights_digest(self) -> str:
        return ""  # An epoch runs in the pause, so nothing may be saved as of the pause's start.

    def snapshot(self, point: Point) -> State:
        return {
            "point": point,
            "epoch": self.epoch,
            "attributes": self._attributes.capture(),
            "loaders": self._loaders.capture(),
            "samplers": [Loaders.sampler_attributes(loader).capture() for loader in self._data],
        }

    def save(self, path: str, notes: State, state: State, alone: bool) -> None:
        values = io.BytesIO()  # Apart, so that they come back on their own devices.
        torch.save([None if modules.has_state_dict(each) else each for each in self._state], values)
        checkpoint = {
            "notes": notes,
            "state_dicts": [
                s.state_dict() if modules.has_state_dict(s) else None for s in self._state
            ],
            "values": values.getvalue(),
            "modes": modules.modes_of(self._modules),
            "groups": modules.groups_of(self._optimizers, self._modules),
            "gradients": [weight.grad for weight in self._modules.parameters()],
        }
        if not (self.place and self.place.rank):
            self._write(path, functools.partial(torch.save, checkpoint))

    def save_cost(self, path: str) -> SaveCost:
        held = [*self._modules.parameters(), *(list(o.state.values()) for o in self._optimizers)]
        sizes = [leaf.nbytes for _, leaf in leaves(held) if isinstance(leaf, torch.Tensor)]
        return SaveCost(sum(sizes), max(sizes, default=0) * (self.platform() != "cpu"))

    def read_notes(self, path: str) -> State | None:
        return load(path).get("notes")

    def any_rank(self, flag: bool) -> bool:
        flags = [flag] * (self.place.world_size if self.place else 1)
        if self.place:
            torch.distributed.all_gather_object(flags, flag)
        return any(flags)

    def _restore(self, checkpoint: State, state: State) -> None:
        values = torch.load(io.BytesIO(checkpoint["values"]), weights_only=False)
        modules.set_modes(self._modules, checkpoint["modes"])
        modules.set_groups(self._optimizers, self._modules, checkpoint["groups"])
        for each, saved, value in zip(self._state, checkpoint["state_dicts"], values, strict=True):
            if modules.has_state_dict(each):
                each.load_state_dict(saved)
            else:
                each.clear()
                (each.update if isinstance(each, dict) else each.extend)(value)
        for weight, saved in zip(self._modules.parameters(), checkpoint["gradients"], strict=True):
            weight.grad = None if saved is None else saved.to(weight.device)
        self._restore_attributes(state["attributes"])
        self._loaders.expect(state["loaders"], (), self._data)
        for loader, saved in zip(self._data, state.get("samplers", ()), strict=False):
            Loaders.sampler_attributes(loader).restore(saved)
        self.epoch = self._count if state["point"] == "end" else state["epoch"]


def _check(thing: object) -> None:
    """Raise TypeError unless this can be restored in place."""
    if modules.has_state_dict(thing):
        return
    if not isinstance(thing, (dict, list)):
        raise TypeError(
            "guard.epochs restores its state in place, so each item must have state_dict and"
            " load_state_dict, or be a dict or list of your own values, such as"
            f' best = {{"score": 0.0}}. Received: an object of type {type(thing).__name__}'
        )
    for inner in (leaf for _, leaf in leaves(thing) if modules.has_state_dict(leaf)):
        raise TypeError(
            f"Give guard.epochs the {type(inner).__name__} itself, and not within a"
            f" {type(thing).__name__}, where it would be replaced by a copy."
        )


def _loaders_of(frame: FrameType) -> list[DataLoader]:
    """Return the loaders that the code from here on uses, and doesn't make itself."""
    later = [each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti]
    made, used = set[str](), list[str]()
    for each in later:
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        if each.opname.startswith("STORE_") and not each.opname.endswith("ATTR"):
            made.update(names[:1])
        elif each.opname.startswith(("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
            used += (name for name in names if name not in made)
    variables = {**frame.f_globals, **frame.f_locals}
    found = (variables.get(name) for name in dict.fromkeys(used))
    return [each for each in found if issubclass(type(each), DataLoader)]


def _is_leaving_by_break() -> bool:
    """Return whether the loop is left by `break` or `return`, and not by an exception.

    A generator is closed in the same way for both. Only the instruction under way differs.
    """
    frames = (f for f in callers(sys._getframe(1)) if not f.f_code.co_flags & inspect.CO_GENERATOR)
    instruction = next((dis.opname[frame.f_code.co_code[frame.f_lasti]] for frame in frames), "")
    return instruction in ("POP_TOP", "POP_ITER")


def _log_memory(run: Run) -> None:
    if run.status == "running":
        sample = run.end_epoch()
        sizes = {"host": sample.host.used} if sample.host else {}
        sizes |= {
            f"device {device.index} peak": device.peak or device.used for device in sample.devices
        }
        figures = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())
        tell(f"after epoch {run.epoch}: {figures}.", logging.INFO)
