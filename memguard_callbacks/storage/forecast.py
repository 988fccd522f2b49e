"""The planner of saves: from each adapter's plans, it finds the epoch that fills the disk."""

import bisect
import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from memguard_callbacks.events import log_errors
from memguard_callbacks.paths import is_remote
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import format_size
from memguard_callbacks.storage.files import is_real_file
from memguard_callbacks.storage.space import Room, room_at

_FAR_EPOCHS = 10**6
_MAX_EPOCHS_LOOKED_UP = 1000


@dataclass(frozen=True)
class SavePlan:
    """What one checkpoint callback is going to write.

    Attributes:
        series: Whose saves these are.
        size: An estimate of one save in bytes, or None while there is none.
        keeps: How many files it keeps.
        has: How many of those are there already.
        rotates: An old file goes only once the new one is written under another name.
        per_epoch: Its saves in an epoch. Infinite while that depends on an unknown length.
        advice: The setting that makes it keep fewer, if there is one.
        if_improving: It saves only when a score improves, so the forecast is the worst case.
        overwrites: Lists the files already there that it will overwrite in an epoch, from 0.
        reused: Their bytes in the epochs to come. The planner fills this in.
    """

    series: Hashable
    folder: str
    size: int | None
    keeps: float
    has: int = 0
    rotates: bool = False
    per_epoch: float = 1
    advice: str = ""
    if_improving: bool = False
    overwrites: Callable[[int], list[str]] | None = None
    reused: int = 0

    def growth(self, start: float, end: float) -> int:
        """Return the bytes added between two points of the run, counted in epochs from 0."""
        saves = math.floor(self.per_epoch * end + 1e-6) - math.floor(self.per_epoch * start + 1e-6)
        return int((self.size or 0) * max(min(saves, self.keeps + self.rotates - self.has), 0))


def estimated(size: Callable[[], int]) -> int | None:
    """Return a checkpoint's estimated size, or None if estimating fails: no save depends on it."""
    with log_errors("estimating a checkpoint's size"):
        return size()
    return None


def needed_bytes(plans: Sequence[SavePlan], now: float, end: float) -> int:
    end = min(end, now + _FAR_EPOCHS)
    return sum(max(plan.growth(now, end) - plan.reused, 0) for plan in plans)


def filling_epoch(plans: Sequence[SavePlan], now: float, end: float, free: float) -> int | None:
    """Return the first epoch, from 0, with a save that doesn't fit; None if they all do."""
    epochs = range(math.floor(now), math.ceil(min(end, now + _FAR_EPOCHS)))
    at = bisect.bisect_right(epochs, free, key=lambda e: needed_bytes(plans, now, min(e + 1, end)))
    return epochs[at] if at < len(epochs) else None


def advice_for_space(run: Run) -> str:
    """Return advice for a full disk, whatever the callback."""
    if run.settings.spill_dir:
        return "free some space"
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return (
            'pass MemGuard(spill_dir="/tmp/spill") to use Kaggle\'s larger scratch disk, which is'
            " not saved with the notebook's output"
        )
    return "free some space, or pass MemGuard(spill_dir=...) with a folder on another disk"


class SavePlanner:
    """Forecasts before the first step, at each new epoch, and when a save's size is news."""

    feature = "the forecast of disk space"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._plans: Callable[[float], Sequence[SavePlan]] = lambda epoch_steps: ()
        self._sizes: dict[Hashable, int] = {}
        self._earlier_bytes: dict[Hashable, dict[int, int]] = {}  # By series and epoch.
        self._warned: dict[int | None, int] = {}  # The epoch that was forecast, by device.
        self._forecast_in_epoch: int | None = None
        self._first_epoch: int | None = None

    def follow(self, plans: Callable[[float], Sequence[SavePlan]]) -> None:
        """Start forecasting. `plans` takes the steps in an epoch, or infinity if unknown."""
        self._plans = plans
        self._run.on_step.append(self._before_step)
        self._run.cleanup.callback(delattr, self, "_plans")  # Its owner holds this, and the model.

    def _before_step(self) -> None:
        run = self._run
        if self._forecast_in_epoch != run.epoch and run.trainer.is_training():
            self._forecast_in_epoch = run.epoch  # First, so that a fault isn't repeated.
            if not self._forecast():
                self._forecast_in_epoch = None

    def note_save(self, series: Hashable, path: str, size: int | None) -> None:
        """Take a save's real size in place of the estimate, and check the room that is left."""
        if size and abs(size - self._sizes.get(series, 0)) > size / 100:
            self._sizes[series] = size
            self._forecast_in_epoch = None
        if not is_remote(path):
            self._check_reserve(os.path.dirname(os.path.abspath(path)), room_at(path))

    def _forecast(self) -> bool:
        """Warn if the planned saves don't fit. Return False to be run again at the next step."""
        run = self._run
        steps, end, _ = run.trainer.planned_length(run.step)
        now = run.epoch + min(run.trainer.steps_done_in_epoch() / steps, 0.999)
        self._first_epoch = run.epoch if self._first_epoch is None else self._first_epoch
        if math.isfinite(steps):
            end = min(end, now + run.steps_left() / steps)
        elif run.epoch > self._first_epoch:
            steps = run.step / (run.epoch - self._first_epoch)
        plans = [
            replace(plan, size=self._sizes.get(plan.series, plan.size), reused=self._reused(plan))
            for plan in self._plans(steps)
            if math.isfinite(plan.per_epoch)
        ]
        rooms = {p.folder: room_at(p.folder) for p in plans if not is_remote(p.folder)}
        for device, (folder, room) in {r.device: (f, r) for f, r in rooms.items()}.items():
            here = [p for p in plans if p.folder in rooms and rooms[p.folder].device == device]
            self._forecast_filesystem(here, now, end, room)
            self._check_reserve(folder, room)
        # The first step builds the model and the optimizer's state.
        return self._run.step > 0 or all(plan.size for plan in plans)

    def _reused(self, plan: SavePlan) -> int:
        """Return the size of an earlier run's files that the epochs to come will overwrite."""
        if plan.overwrites is None:
            return 0
        now, end = self._run.epoch, self._run.trainer.planned_length(self._run.step).epochs
        if plan.series not in self._earlier_bytes:
            self._earlier_bytes[plan.series] = {
                epoch: sum(map(os.path.getsize, filter(is_real_file, plan.overwrites(epoch))))
                for epoch in range(now, int(min(end, now + _MAX_EPOCHS_LOOKED_UP)))
            }
        return sum(size for epoch, size in self._earlier_bytes[plan.series].items() if epoch >= now)

    def _forecast_filesystem(
        self, plans: list[SavePlan], now: float, end: float, room: Room
    ) -> None:
        epoch, said = filling_epoch(plans, now, end, room.free), self._warned.get(room.device)
        if epoch is None:
            if said is not None and said > now and all(plan.size for plan in plans):
                del self._warned[room.device]
                message = f"the checkpoints planned for {plans[0].folder} now fit."
                self._run.log.record("disk_ok", message, path=plans[0].folder)
            return
        # From the forecast epoch on, each save that fails reports itself.
        if said is not None and (said <= now or abs(epoch - said) <= (said - now) / 10):
            return
        self._warned[room.device] = epoch
        ranked = sorted(plans, key=lambda plan: -needed_bytes([plan], now, end))
        worst = ranked[0]
        shown = epoch + self._run.trainer.first_epoch_number
        needed = needed_bytes(plans, now, end)
        total = f"{format_size(needed)} in all" if math.isfinite(end) else "without end"
        setting = next((plan.advice for plan in ranked if plan.advice), "")
        advice = ", or ".join(filter(None, [setting, advice_for_space(self._run)]))
        self._run.log.record(
            "disk_low",
            f"the disk holding {worst.folder} fills at epoch {shown}"
            f"{' if every epoch improves' if worst.if_improving else ''}: checkpoints take"
            f" {format_size(worst.size or 0)} each, {total}, and {format_size(room.free)} is free."
            f" To avoid that, {advice}.",
            quiet=said is not None and epoch > said,
            path=worst.folder,
            epoch=shown,
            checkpoint_bytes=worst.size,
            needed_bytes=needed,
            free_bytes=int(room.free),
        )

    def _check_reserve(self, folder: str, room: Room) -> None:
        reserve = self._run.settings.disk_reserve
        if room.free < reserve and room.device not in self._warned:
            self._run.record_once(
                room.device,
                "disk_low",
                f"{format_size(room.free)} is free on the disk holding {folder}, less than"
                f" disk_reserve ({format_size(reserve)}).",
                path=folder,
                free_bytes=int(room.free),
            )
