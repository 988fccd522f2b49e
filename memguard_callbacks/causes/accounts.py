"""Accounts for a run's memory: what has grown since its first step, and each part of a step's."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from memguard_callbacks.aliases import Array
from memguard_callbacks.causes import breakdown as parts
from memguard_callbacks.causes.breakdown import Breakdown, Part, gauge_of
from memguard_callbacks.causes.holders import Holder, Survey, name_holders
from memguard_callbacks.frameworks import Buffer
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.probes.heap import idle_heap
from memguard_callbacks.probes.host import own_memory
from memguard_callbacks.probes.sampling import Sample, Sampler
from memguard_callbacks.probes.tensors import ModelMemory, buffers_of, memory_of, size_of
from memguard_callbacks.sizes import MIB
from memguard_callbacks.trainer_view import TrainerView

Device = int | None
"""An accelerator's index, or None for the host."""

_OUTPUTS = "the gathered predictions"
_ALWAYS_LISTED = (parts.WEIGHTS, parts.GRADIENTS, parts.OPTIMIZER, parts.FRAGMENTS, parts.OTHERS)
_LEAST_GROWTH = 16 * MIB
_SLIGHT_SHARE = 1 / 8
# Growth of this much, or of this share of the room, is worth a survey to compare later ones with.
_GROWTH_TO_SURVEY, _SHARE_TO_SURVEY = 256 * MIB, 1 / 8


class Activations(NamedTuple):
    """What an engine has seen of a step's own tensors on one device, had none been evicted.

    Attributes:
        largest: The modules that made most of them, with their bytes.
    """

    size: int = 0
    largest: tuple[tuple[str, int], ...] = ()


class Failure(NamedTuple):
    """A refused allocation.

    Attributes:
        kind: The part that asked, or None if it was made outside a step.
        requested, idle: The bytes asked for, and those reserved but unused, as the error says.
        is_released: What the failed code had allocated has been freed since.
    """

    kind: str | None
    requested: int = 0
    idle: int = 0
    is_released: bool = True


class Use(NamedTuple):
    """How one memory is taken now.

    Attributes:
        own: By this process's tensors; on the host, by all that it holds.
        room: What it could still take, or None if that is unknown.
        beside: The parts that are neither: fragments, workers and other processes.
    """

    own: int
    limit: int | None
    room: int | None
    beside: dict[str, int]

    def with_idle_as_room(self) -> "Use":
        """Return a copy that counts the allocator's idle blocks as free, not as fragments."""
        idle = self.beside.get(parts.FRAGMENTS, 0)
        room = None if self.room is None else self.room + idle
        return self._replace(room=room, beside={**self.beside, parts.FRAGMENTS: 0})

    @classmethod
    def of(cls, sample: Sample, device: Device) -> "Use | None":
        """Read one memory's use from a sample, or return None if it has no figures for it."""
        figures = sample.figures()
        if device is None and (host := sample.host):
            limit, room = figures["host_limit"], figures["host_available"]
            if room < min(host.available, host.limit - figures["host_used"]):
                # A limit of this process's own, towards which others don't count.
                idle = min(idle_heap(), limit - room)
                beside = {parts.FRAGMENTS: idle, parts.OTHERS: 0}
                return cls(limit - room - idle, limit, room, beside)
            others = max(limit - room - figures["host_used"], 0)
            beside = {parts.WORKERS: host.workers.held, parts.OTHERS: others}
            return cls(host.own.held, limit, room, beside)
        for found in (each for each in sample.devices if each.index == device):
            size = gauge_of(device).limit(figures)
            left = size and max(size - found.used - found.idle - found.foreign, 0)
            beside = {parts.FRAGMENTS: found.idle, parts.OTHERS: found.foreign}
            return cls(found.used, size, left, beside)
        return None


class Account(NamedTuple):
    """A breakdown, with the growth in it.

    Attributes:
        growth: The bytes since the first step, if they have taken a quarter of the room; else 0.
        grown: What was seen to grow.
        is_filled: The growth has taken half of the room or more.
    """

    breakdown: Breakdown
    growth: int
    grown: Sequence[Holder]
    is_filled: bool


class _Growth(NamedTuple):
    """How much more is in use than after the first step.

    Attributes:
        unnamed: The part of `size` for which no holder is known.
        unreleased: What the failed code still holds, which is no part of `size`.
    """

    size: int = 0
    unnamed: int = 0
    holders: Sequence[Holder] = ()
    unreleased: int = 0


class Accounts:
    """Measures where one run's memory goes.

    Attributes:
        has_settled: The first step has ended, and with it the loading and compiling.
        optimizer_state: Gives the tensors of optimizers that the model doesn't lead to.
        activations: Gives those of the latest step that an engine has looked into.
        outputs: Gives the predictions that the framework has gathered so far.
    """

    def __init__(self, trainer: TrainerView, sampler: Sampler) -> None:
        self.has_settled = False
        self.optimizer_state: Callable[[], Iterable[Array]] = tuple
        self.activations: Callable[[Device], Activations] = lambda device: Activations()
        self.outputs: Callable[[], object] = tuple
        self._trainer, self._sampler = trainer, sampler
        self._start: dict[Device, int] = {}
        self._between_steps: dict[Device, int] = {}
        self._model_at_start: set[Buffer] | None = None
        self._first: tuple[Survey, dict[Device, int]] | None = None

    def note_start(self, with_model: bool) -> None:
        """Set the baseline for growth. With `with_model`, the model's own growth won't count."""
        self._start = self._between_steps = self._in_use()
        self._model_at_start = self._model().buffers if with_model else None

    @property
    def is_growing(self) -> bool:
        """Return whether the user's objects have been surveyed, which a healthy run never needs."""
        return self._first is not None

    def note_use(self) -> None:
        """Read the use between two steps, and survey once its growth begins to matter."""
        self._between_steps = self._in_use()
        if self.is_growing:
            return
        for device, used in self._between_steps.items():
            growth = used - self._start.get(device, 0)
            if growth <= (_LEAST_GROWTH if device is None else 0) or not (use := self._use(device)):
                continue
            least = min(_GROWTH_TO_SURVEY, _room(use.with_idle_as_room()) * _SHARE_TO_SURVEY)
            if growth >= least:
                if self._growth(device, self._model()) >= least:
                    self.survey()
                return

    def survey(self) -> Survey:
        """Survey what the user's objects hold, beside the model's own memory."""
        trainer, gathered = self._trainer, self.outputs()
        outputs = [(_OUTPUTS, gathered)] if gathered else []
        survey = Survey.of([trainer.model, *trainer.parts()], self._model().buffers, outputs)
        self._first = self._first or (survey, self._in_use())
        return survey

    def grown(self, now: Survey, device: Device) -> list[Holder]:
        """Name what has grown since the run's first survey."""
        assert self._first
        first, in_use = self._first
        since = max(
            self._in_use().get(device, 0) - in_use.get(device, 0),
            now.total(device) - first.total(device),
        )
        if first is now or since <= 0:
            return []
        return name_holders(first.without(_OUTPUTS), now.without(_OUTPUTS), since, device)

    def fullest_device(self) -> Device:
        """Return the accelerator with the least share free, or None if none is in use."""
        devices = [device for device in device_memory(self._trainer.backend) if device.used]
        fullest = max(devices, key=lambda d: (d.used + d.foreign) / (d.limit or 1), default=None)
        return fullest.index if fullest else None

    def measure(
        self,
        step: str,
        device: Device,
        trains: bool,
        failure: Failure | None = None,
        with_survey: bool = True,
    ) -> Account | None:
        """Break the present memory down. Return None if it has no figures.

        Args:
            step: Which step it is, for the title.
            trains: The step needs gradients, whether or not they exist now.
            with_survey: False to leave the user's variables among the rest, which is quicker.
        """
        if (use := self._use(device)) is None:
            return None
        # Releasing a failed step empties torch's cache, but not the heap.
        if failure is None or (failure.is_released and device is None):
            use = use.with_idle_as_room()
        model, activations = self._model(), self.activations(device)
        survey = self.survey() if with_survey else Survey({}, 0)
        own = survey.without(_OUTPUTS)
        variables, outputs = own.total(device), survey.total(device) - own.total(device)
        growth = _Growth()
        if with_survey and self._start:
            growth = self._growth_that_matters(device, model, survey, outputs, use, failure)
        # A first step and a remedy take some memory too, and no object of the user's holds that.
        is_explained = not self.has_settled or growth.size < _SLIGHT_SHARE * activations.size
        if is_explained and not (growth.holders or outputs):
            growth = _Growth(unreleased=growth.unreleased)
        held = _on(device, model.buffers) + outputs + variables + growth.unnamed + growth.unreleased
        sizes = {
            parts.WEIGHTS: _on(device, model.weights),
            parts.GRADIENTS: _on(device, model.trainable if trains else model.gradients),
            parts.OPTIMIZER: _state_for(device, model),
            parts.ACTIVATIONS: activations.size,
            parts.OUTPUTS: outputs,
            parts.VARIABLES: variables,
            parts.GROWTH: growth.unnamed,
            **use.beside,
            parts.REST: max(use.own - held, 0),
        }
        if failure:
            missing = sizes[parts.GRADIENTS] - _on(device, model.gradients)
            # torch asks for one tensor at a time, and one larger than any weight is no gradient.
            largest = max((buffer.size for buffer in model.trainable), default=0)
            if self._trainer.backend == "torch" and failure.requested > 1.1 * largest:
                missing = min(missing, growth.unreleased)
            _add_failure(sizes, failure, use, growth.unreleased - missing)
        # Beside what has grown, a variable that is merely large would look guilty.
        named = growth.holders if growth.size else name_holders(None, own, variables, device)
        names = {
            parts.ACTIVATIONS: activations.largest,
            parts.VARIABLES: tuple((f"`{h.name}`", h.size) for h in named if h.size),
        }
        listed = tuple(
            Part(kind, size, names.get(kind, ()), bool(failure and failure.kind == kind))
            for kind, size in sizes.items()
            if size or kind in _ALWAYS_LISTED
        )
        is_filled = growth.size >= _room(use) + growth.unreleased
        return Account(
            Breakdown(step, device, use.limit, listed), growth.size, growth.holders, is_filled
        )

    def _growth_that_matters(
        self,
        device: Device,
        model: ModelMemory,
        survey: Survey,
        outputs: int,
        use: Use,
        failure: Failure | None,
    ) -> _Growth:
        """Measure the growth since the first step; none if it is too small to be a cause."""
        size, holders = max(self._growth(device, model), 0), self.grown(survey, device)
        named = min(outputs + sum(holder.size or 0 for holder in holders), size)
        # Until they are released, the failed code's own tensors look like growth.
        unreleased = 0
        if failure and not failure.is_released:
            recent = self._in_use().get(device, 0) - self._between_steps.get(device, 0)
            unreleased = min(size - named, max(recent, 0))
        size, room = size - unreleased, _room(use) + unreleased
        least = max(min(_LEAST_GROWTH, (use.limit or math.inf) / 16), room / 3)
        if size < least or (failure and failure.requested > size + room):
            return _Growth(unreleased=unreleased)
        return _Growth(size, size - named, holders, unreleased)

    def _model(self) -> ModelMemory:
        model = memory_of(self._trainer.model)
        model.optimizer_state.update(buffers_of(self.optimizer_state()))
        return model

    def _growth(self, device: Device, model: ModelMemory) -> int:
        growth = self._in_use().get(device, 0) - self._start.get(device, 0)
        if self._model_at_start is not None:
            growth -= _on(device, model.buffers) - _on(device, self._model_at_start)
        return growth

    def _in_use(self) -> dict[Device, int]:
        devices = device_memory(self._trainer.backend)
        return {None: own_memory().held, **{device.index: device.used for device in devices}}

    def _use(self, device: Device) -> Use | None:
        return Use.of(self._sampler.read(quickly=True), device)


def _add_failure(sizes: dict[str, int], failure: Failure, use: Use, taken: int) -> None:
    """Add to `sizes` the least that the failed code needed: `taken`, plus its request."""
    # The error's own figure is from before anything was freed.
    freed = max(failure.idle - sizes.get(parts.FRAGMENTS, 0), 0)
    sizes[parts.FRAGMENTS] = sizes.get(parts.FRAGMENTS, 0) + freed
    if failure.kind == parts.ACTIVATIONS:
        needed = taken + max((use.room or 0) - freed, failure.requested)
        sizes[parts.ACTIVATIONS] = max(sizes[parts.ACTIVATIONS], needed)
    else:
        sizes[parts.ACTIVATIONS] = 0
        sizes[failure.kind or parts.REST] += max(taken, 0) + failure.requested * bool(failure.kind)


def _state_for(device: Device, model: ModelMemory) -> int:
    """Return the bytes of optimizer state for a device's weights, offloaded or not."""
    whole = size_of(model.optimizer_state)
    share = whole * _on(device, model.trainable) // max(size_of(model.trainable), 1)
    return max(share, _on(device, model.optimizer_state))


def _on(device: Device, buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size for buffer in buffers if buffer.device == device and buffer.is_resident)


def _room(use: Use) -> float:
    return math.inf if use.room is None else use.room
