"""Telling the user of a watched step: where its memory goes, and which remedies it has needed."""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from memguard_callbacks.aliases import Phase
from memguard_callbacks.causes import breakdown
from memguard_callbacks.causes.accounts import Account, Activations, Device
from memguard_callbacks.events import log_errors
from memguard_callbacks.probes.holdings import package_of
from memguard_callbacks.recovery.announcements import (
    Announcer,
    Applied,
    Outlook,
    fitting_rows,
    listed,
)
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.risk import USABLE_SHARE
from memguard_callbacks.sizes import MIB, format_size
from memguard_callbacks.torch_engine.offload import HOST_MEMORY
from memguard_callbacks.torch_engine.policy import Remedies, forward_cost
from memguard_callbacks.torch_engine.tape import Tape, Value
from memguard_callbacks.torch_engine.trainer import TorchTrainer

Module: TypeAlias = torch.nn.Module | None
"""None stands for the step's own code."""

_OWN_CODE = "the step's own code"
_REDREW = (
    "A dropout mask was too large for its own kernel, so it may be another draw than the unlimited"
    " run's, and as valid."
)
_WORK_OF_TRAINING = 3  # Backward does twice the forward pass's.
_ADAMS_MOMENTS = 2


class _Maker(NamedTuple):
    """What has made some of a step's tensors, and where. It keeps no module alive.

    Attributes:
        each: For those made outside any module, their size, which tells gradients apart.
    """

    device: Device
    module: Callable[[], Module] | None
    each: int


@dataclass
class _Step:
    """What has been seen of a watched step.

    Attributes:
        sizes, fullest: Its own live tensors when they were seen to take the most, and their total.
        peak: The most that they took on each device.
        forward: Values that its forward pass has led to. They hold no memory.
    """

    phase: Phase = "training"
    rows: int | None = None
    sizes: Counter[_Maker] = field(default_factory=Counter)
    fullest: int = 0
    peak: dict[torch.device, int] = field(default_factory=dict)
    forward: list[Value] = field(default_factory=list)


class Reporter:
    """Follows the watched steps of one run, between their operators."""

    def __init__(self, trainer: TorchTrainer, attempts: Attempts) -> None:
        self._trainer, self._attempts, self._run = trainer, attempts, attempts.run
        self._step = self._latest = self._before = _Step()
        self._most_numel: Counter[Phase] = Counter()
        self._numel = 0
        self._run.causes.accounts.activations = self._activations

    def begin(self, phase: Phase, rows: int | None, numel: int) -> None:
        """Start following a step, or the optimizer's update if `rows` is None."""
        self._step, self._numel = _Step(phase, rows), numel
        if rows:
            self._before, self._latest = self._latest, self._step
            largest = self._most_numel[phase]
            self._run.causes.relative_size = largest and numel / largest

    def forget(self) -> None:
        """Discard the latest step's figures, since the step under way was not watched."""
        self._latest, self._run.causes.relative_size = _Step(), 0

    def note_failure(self, tape: Tape, error: BaseException) -> None:
        with log_errors("reporting a recovery"):
            self._announcer(error).announce_start()
            values = self._note_values(tape)
            if self._step.phase != "training":
                self._step.forward += values

    def note_backward(self, tape: Tape) -> None:
        self._step.forward += self._note_values(tape)

    def finish(self, tape: Tape, remedies: Remedies, error: BaseException | None) -> None:
        """End a step that has fitted, and announce any remedy that is new in this run."""
        step = self._step
        step.peak, self._run.causes.relative_size = dict(tape.peak), 0
        forward, step.forward = step.forward, []
        if step.rows:
            self._most_numel[step.phase] = max(self._most_numel[step.phase], self._numel)
        if error is None or not (remedies or remedies.error):
            return
        announcer = self._announcer(error)
        if not remedies:
            announcer.announce_no_remedy()
        elif applied := self._new_remedies(remedies):
            outlook = Outlook()
            if announcer.is_news:
                forward += tape.own_values() * (step.phase != "training")
                outlook = self._outlook(remedies, error, forward)
            remarks = ["Your code sees the whole batch."] * (applied[0].kind == "split")
            announcer.announce_fit(applied, outlook, remarks + [_REDREW] * remedies.redrew)

    def _note_values(self, tape: Tape) -> list[Value]:
        step, values, size = self._step, tape.own_values(), sum(tape.made.values())
        if size == self._before.fullest > step.fullest:  # Most steps are like the last.
            step.sizes, step.fullest = self._before.sizes, size
        elif size > step.fullest:
            step.sizes, step.fullest = Counter(), size
            for value in values:
                module = None if value.module is None else weakref.ref(value.module)
                each = 0 if module else value.nbytes
                step.sizes[_Maker(_index(value.device), module, each)] += value.nbytes
        return values

    def _announcer(self, error: BaseException) -> Announcer:
        resource, step = self._attempts.oom_resource(error) or "device_memory", self._step
        return Announcer(self._run, step.phase, step.rows, resource, is_update=not step.rows)

    def _new_remedies(self, remedies: Remedies) -> list[Applied]:
        step, applied = self._step, []

        def is_new(*kind: object) -> bool:
            return self._run.is_first((*kind, step.phase, bool(step.rows)))

        if remedies.split and is_new("split", remedies.redrew):
            (names, paths), rows = self._names(remedies.split), step.rows or 1
            each = -(-rows // remedies.chunks)
            chunks = f"{remedies.chunks} chunks" if remedies.chunks > 1 else "chunks"
            details = {"scope": "network", "rows": rows, "piece_rows": each, "replicas": 1}
            clause = f"the operators of {listed(names, 2)} run in {chunks}"
            applied.append(Applied("split", clause, {**details, "modules": paths}))
        if remedies.recomputed and is_new("recompute"):
            names, paths = self._names(remedies.recomputed)
            clause = f"the results of {listed(names, 2)} recomputed"
            applied.append(Applied("recompute", clause, {"modules": paths}))
        # An update that follows a recovered step may make room without having run out.
        is_beside_others = (
            remedies.split or remedies.recomputed or not (step.rows or remedies.error)
        )
        is_slight = is_beside_others and remedies.offloaded < MIB
        if remedies.offloaded and not is_slight and is_new("offload"):
            size, place = remedies.offloaded, remedies.place
            where = place if place == HOST_MEMORY else f"a file in {place}"
            clause = f"{format_size(size)} offloaded to {where}"
            applied.append(Applied("offload", clause, {"bytes": size, "place": place}))
        return applied

    def _outlook(self, remedies: Remedies, error: BaseException, forward: list[Value]) -> Outlook:
        step = self._step
        with log_errors("measuring a recovery"):
            account = self._run.causes.account_for_recovery(step.phase, error)
            if not step.rows:
                return Outlook(account=account)
            work = forward_cost(forward)
            work *= _WORK_OF_TRAINING if step.phase == "training" else 1
            slowdown = round(1 + max(remedies.extra_work, 0) / work, 1) if work else None
            return Outlook(slowdown, self._fitting_rows(account) if account else 0, account)
        return Outlook()

    def _fitting_rows(self, account: Account) -> int:
        parts, step = account.breakdown, self._step
        activations = parts.size_of(breakdown.ACTIVATIONS)
        if not (parts.limit and activations and step.rows):
            return 0
        room = parts.limit - (parts.total - activations)
        optimizers = self._trainer.optimizers
        is_plain = optimizers and all(o.defaults.get("momentum") == 0 for o in optimizers)
        has_updated = any(o.state for o in optimizers) or self._trainer.updates_after(1) is not None
        if step.phase == "training" and not (is_plain or has_updated):
            room -= _ADAMS_MOMENTS * parts.size_of(breakdown.GRADIENTS)
        return fitting_rows(step.rows, USABLE_SHARE * room / activations)

    def _activations(self, device: Device) -> Activations:
        """Add up the latest step's own tensors, but for gradients and the optimizer's state."""
        step, parameters = self._latest, list(self._trainer.module.parameters())
        like_weights = {parameter.nbytes for parameter in parameters}
        sizes: Counter[Module] = Counter()
        for maker, size in step.sizes.items():
            if maker.device == device and (maker.module or maker.each not in like_weights):
                sizes[maker.module() if maker.module else None] += size
        # The peak may have come later, when it had made the gradients and the optimizer's state.
        made = [p for p in parameters if p.requires_grad and step.phase == "training"]
        made += self._trainer.optimizer_state() if self._trainer.updates_after(1) else ()
        peak = sum(size for each, size in step.peak.items() if _index(each) == device)
        size = max(sizes.total(), peak - sum(tensor.nbytes for tensor in made))
        largest = [(self._names([module])[0][0], size) for module, size in sizes.most_common(3)]
        return Activations(size, tuple(largest))

    def _names(self, modules: Iterable[Module]) -> tuple[list[str], list[str]]:
        """Name modules for people, the largest first, and by their paths for programs."""
        trainer, sizes = self._trainer, Counter[Module]()
        for maker, size in self._step.sizes.items():
            sizes[maker.module() if maker.module else None] += size
        paths = {module: path for path, module in trainer.module.named_modules()}
        names = {}
        for module in sorted(modules, key=lambda module: (module is None, -sizes[module])):
            if module is None:
                names["the step outside its modules"] = _OWN_CODE
                continue
            kind, path = type(module).__name__, paths.get(module, "")
            shown = own = trainer.name_of(module, path)
            if path.endswith(own):  # Keras's layers have names instead.
                shown = _as_written(trainer.module, path) if path else kind
            names[f"`{shown}`" + f" ({kind})" * (kind != shown)] = own or kind
        return list(names), list(names.values())


def _as_written(root: torch.nn.Module, path: str) -> str:
    """Turn a module's path into what the user would type, prefixing a short one's class."""
    steps = path.split(".")
    # The guard puts several models in a list, and `torch.compile` and FSDP add private wrappers.
    while steps and (_is_a_list(root) or steps[0].startswith("_")):
        root = dict(root.named_children())[steps.pop(0)]
    steps = [step for step in steps if not step.startswith("_")]
    if len(steps) < 3 or steps[0].isdigit():
        steps.insert(0, type(root).__name__)
    return re.sub(r"\.(\d+)\b", r"[\1]", ".".join(steps))


def _is_a_list(module: torch.nn.Module) -> bool:
    return type(module) is torch.nn.ModuleList or package_of(type(module)) == "memguard_callbacks"


def _index(device: torch.device) -> Device:
    return None if device.type == "cpu" else device.index or 0
