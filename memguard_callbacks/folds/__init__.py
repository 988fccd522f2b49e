"""A clean start for each fold of a cross-validation."""

import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from memguard_callbacks.events import EventLog, log_errors
from memguard_callbacks.folds import advice
from memguard_callbacks.folds.holders import Leftover, Leftovers, describe, held_bytes
from memguard_callbacks.folds.reset import (
    release_objects,
    restart_tpu,
    return_memory,
)
from memguard_callbacks.frameworks.memory import device_memory_in_use
from memguard_callbacks.interrupts import interrupts_kept
from memguard_callbacks.probes.heap import trim_heap
from memguard_callbacks.probes.host import HostProbe
from memguard_callbacks.rescue.deadline import deadline_of
from memguard_callbacks.run import Clock, Run
from memguard_callbacks.sizes import format_size

T = TypeVar("T")


@dataclass(eq=False)
class _Series:
    """The folds of one loop, or those begun by hand."""

    fold: int | None = None
    leftovers: Leftovers = field(default_factory=Leftovers)


class Folds:
    """Counts one guard's folds, and resets the frameworks between them.

    Attributes:
        on_change: Called as a fold begins or ends.
    """

    def __init__(self, log: EventLog, time_limit: float | None, clock: Clock) -> None:
        self._log = log
        self._clock = clock
        self._time_limit = time_limit
        self.on_change: list[Callable[[], None]] = []
        self._by_hand = _Series()
        self._loops: list[_Series] = []
        self._has_fitted = False
        self._trained: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._tpu_resolver: object | None = None
        self._warned_of: set[str | None] = set()

    @property
    def fold(self) -> int | None:
        """Return the number of the fold under way, from 1, or None outside one."""
        return self._series.fold

    def attach(self, run: Run) -> None:
        """Give a run its fold's number. Of a fit, remember the model and the TPU."""
        run.fold = self._series.fold
        if run.task != "fit":
            return
        self._has_fitted = True
        if run.fold is not None:  # A fold goes on to predict, without training's scratch memory.
            run.cleanup.callback(trim_heap)
        model, platform = run.trainer.model, run.trainer.platform()
        self._tpu_resolver = run.trainer.tpu_resolver()
        self._trained[id(model)] = model

        def advise() -> None:
            # At the first step, when the journal is listening.
            run.on_step.remove(waiting.pop())
            advice.advisor.warn_if_on_cpu(self._log, platform)
            run.causes.left_behind = left = advice.advisor.left_behind(model)
            advice.advisor.suggest_folds(self._log, platform, left)

        # Not by its own name, since that circle would keep the model until the collector runs.
        waiting = [advise] * run.is_main_process
        run.on_step += waiting
        run.cleanup.callback(waiting.clear)

    def has_deadline_stopped_work(self) -> bool:
        return bool(
            self._time_limit and deadline_of(self._time_limit, os.getpid()).has_stopped_work
        )

    def over(self, iterable: Iterable[T]) -> Iterable[T]:
        """Wrap an iterable so that a reset comes between its items."""
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(
                "guard.folds takes an iterable, such as range(5) or KFold(5).split(x). "
                f"Received: {iterable!r}"
            )
        return (SizedFoldLoop if isinstance(iterable, Sized) else FoldLoop)(iterable, self._walk)

    def reset(self) -> None:
        """Begin a fold by hand."""
        if not self._loops:  # Within a loop, only the loop counts.
            self._by_hand.fold = (self._by_hand.fold or int(self._has_fitted)) + 1
        self._begin_fold(self._series)

    @property
    def _series(self) -> _Series:
        return self._loops[-1] if self._loops else self._by_hand

    def _walk(self, iterable: Iterable[T]) -> Iterator[T]:
        advice.advisor.knows_folds = True
        series = _Series()
        with interrupts_kept(), log_errors("noting what exists before the folds"):
            series.leftovers.note_start_of_loop()
        try:
            for item in iterable:
                if series.fold and self._is_out_of_time(series.fold + 1):
                    return
                # An inner loop that was left by `break` may still be held by a variable.
                outer = itertools.takewhile(lambda loop: loop is not series, self._loops)
                self._loops = [*outer, series]
                series.fold = (series.fold or 0) + 1
                if series.fold > 1:
                    self._begin_fold(series)
                else:
                    self._tell_of_change()
                yield item
        finally:
            self._tell_of_change()
            self._loops = [loop for loop in self._loops if loop is not series]

    def _tell_of_change(self) -> None:
        for listener in self.on_change:
            listener()

    def _is_out_of_time(self, fold: int) -> bool:
        """Return whether the time limit ends the loop before `fold`, and record that.

        The fold is not begun, since its untrained scores would mix with the others'.
        """
        deadline = deadline_of(self._time_limit, os.getpid()) if self._time_limit else None
        if not deadline or not deadline.is_within(0, self._clock):
            return False
        deadline.has_stopped_work = True
        message = f"The fold loop ends before fold {fold}, since the time limit is reached."
        self._log.record("out_of_time", message, fold=fold)
        return True

    @interrupts_kept()
    def _begin_fold(self, series: _Series) -> None:
        advice.advisor.knows_folds = True
        self._tell_of_change()
        before = _memory_in_use()
        failures = release_objects()
        tpu_restarted, about_tpu = restart_tpu(self._tpu_resolver)
        holders: list[Leftover] = []
        lasting: list[Leftover] = []
        with log_errors("finding what is still alive"):
            holders, lasting = series.leftovers.find(list(self._trained.values()))
        failures += return_memory()
        after = _memory_in_use()

        details: dict[str, Any] = {}
        sentences = [f"Fold {series.fold} begins."]
        for memory in (name for name in before if name in after):
            details |= {f"{memory}_before": before[memory], f"{memory}_after": after[memory]}
            change = f"{format_size(before[memory])} -> {format_size(after[memory])}"
            sentences.append(f"{memory.capitalize()} memory: {change}.")
        sentences += [about_tpu, describe(holders)]
        sentences += [f"The reset failed at {failure}." for failure in failures]
        self._log.record(
            "fold",
            " ".join(filter(None, sentences)),
            fold=series.fold,
            **details,
            tpu_restarted=tpu_restarted,
            held_bytes=held_bytes(holders),
            holders=[
                {"variable": h.variable, "models": len(h.models), "bytes": h.size} for h in holders
            ],
            failures=failures,
        )
        for holder in lasting:
            if holder.variable not in self._warned_of:
                self._warned_of.add(holder.variable)
                message = f"Memory is kept from fold to fold by {holder}. {holder.remedy()}"
                self._log.record("leak", message, variable=holder.variable, bytes=holder.size)


def _memory_in_use() -> dict[str, int]:
    used = {}
    with log_errors("reading host memory"):
        used["host"] = HostProbe().read().used
    with log_errors("reading device memory"):
        if (device := device_memory_in_use()) is not None:
            used["device"] = device
    return used


class FoldLoop(Generic[T]):
    """The result of `guard.folds`, which can be iterated as often as its iterable can."""

    def __init__(self, iterable: Iterable[T], walk: Callable[[Iterable[T]], Iterator[T]]) -> None:
        self._iterable = iterable
        self._walk = walk

    def __iter__(self) -> Iterator[T]:
        return self._walk(self._iterable)


class SizedFoldLoop(FoldLoop[T]):
    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]
