"""What one run's history comes to: its status, peaks, trend and advice."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from memguard_callbacks.causes.breakdown import Breakdown
from memguard_callbacks.journal.files import can_see_process, is_alive
from memguard_callbacks.journal.history import History, Record, trainer_name
from memguard_callbacks.journal.trends import Growth, recent_growth
from memguard_callbacks.probes.identity import kernel_memory_kills
from memguard_callbacks.probes.sampling import HOST, Gauge, gauges_in
from memguard_callbacks.report.wording import (
    GATHERED_OUTPUTS,
    duration,
    growth_phrase,
    leak_remedy,
    position,
)
from memguard_callbacks.sizes import format_size

_NEAR = 0.9
_NEAR_LIMIT_ADVICE = {
    "host": "Host memory came close to its limit: use fewer loader workers or load less at once.",
    "device": "A device came close to its limit: one longer batch may not fit.",
    "shm": "/dev/shm was nearly full: enlarge it (--shm-size) or use fewer loader workers.",
    "files": "Nearly all file descriptors were in use: raise the limit with ulimit -n.",
}
_DISK_ADVICE = "Free some disk space, keep fewer checkpoints, or save them to a larger disk."
_RESCUE_ADVICE = "Set MemGuard(rescue_path=...) to save and stop before the limit."
_RESUME_ADVICE = "Run the script again with MemGuard(resume=True) to go on from its checkpoint."
_STOPS = {
    "host_memory": ", before host memory ran out",
    "time_limit": ", for the time limit",
    "sigterm": ", by SIGTERM",
    "interrupt": ", by Ctrl-C",
}


class Peak(NamedTuple):
    gauge: Gauge
    used: int
    limit: int | None

    @property
    def share(self) -> float:
        return self.used / self.limit if self.limit else 0.0

    def __str__(self) -> str:
        used, show = self.gauge.show(self.used), self.gauge.show
        return f"{used} of {show(self.limit)} ({self.share:.0%})" if self.limit else used


class RunSummary:
    """One run, read from its history."""

    def __init__(self, history: History) -> None:
        self.history = history
        start, samples = history.start, history.samples
        unstarted = {"time": start["time"], "epoch": 0, "step": 0}
        self.last: Record = history.end or (samples[-1] if samples else unstarted)
        if history.end:
            self.status = history.end["status"]
        else:
            self.status = "running" if is_alive(start, self.last["time"]) else "killed"
        rescues = [event["details"] for event in history.events if event["kind"] == "rescue"]
        self.stopped_for: str | None = self.last.get("stopped_for")
        if self.status == "finished" and rescues and "stops" not in rescues[-1]:  # From 0.2.1.
            self.status, self.stopped_for = "stopped", "host_memory"
        self._saved = next((rescue for rescue in reversed(rescues) if rescue.get("path")), None)
        self.error: Record | None = self.last.get("error")
        self.breakdown = Breakdown.from_record(history.memory or {})
        self.split_steps: dict[str, int] = self.last.get("split_steps", {})
        self.peaks = [self._peak(gauge) for gauge in gauges_in(dict(history.peaks))]
        watched = [peak.gauge for peak in self.peaks if peak.gauge.kind != "gpu"]
        # By the time of the last sample of a run that ended, its workers are gone.
        lasting = samples[:-1] if history.end else samples
        self.growths = [g for gauge in watched if (g := recent_growth(lasting, gauge))]
        self.host_growth = next((g for g in self.growths if g.gauge == HOST), None)
        self.memory_growing = any(g.gauge.kind in ("host", "device") for g in self.growths)
        self.kill_cause: str | None = None
        if self.status == "killed":
            self.kill_cause, self._kill_reasoning = _kill_cause(history, self.host_growth)
        # A leak can be too quick to show as steady.
        leaks = [event["details"] for event in history.events if event["kind"] == "leak"]
        self._advice_on_leaks = {
            str(d.get("resource")): str(d["advice"]) for d in leaks if "advice" in d
        }
        is_out = self.kill_cause == "memory_limit" or self.stopped_for == "host_memory"
        self.memory_growing |= is_out and HOST.resource in self._advice_on_leaks

    @property
    def started(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.history.start["time"]))

    @property
    def seconds(self) -> float:
        return self.last["time"] - self.history.start["time"]

    @property
    def rank(self) -> int | None:
        rank = self.history.start.get("rank")
        return rank if isinstance(rank, int) else None

    @property
    def title(self) -> str:
        return self.title_with(None if self.rank is None else f"rank {self.rank}")

    def title_with(self, ranks: str | None) -> str:
        start = self.history.start
        fold = None if start.get("fold") is None else f"fold {start['fold']}"
        return ", ".join(filter(None, (start["task"], fold, ranks, trainer_name(start))))

    @property
    def is_uneventful(self) -> bool:
        return self.status == "finished" and not (self.history.events or self.advice)

    @property
    def checkpoint(self) -> str | None:
        """Return the path of the rescue checkpoint that an unfinished run left, or None."""
        return str(self._saved["path"]) if self._saved and self.status != "finished" else None

    @property
    def story(self) -> list[str]:
        """Return sentences that say how far the run got and how it ended."""
        where = f"{position(self.last, self.history.start['task'])}, {duration(self.seconds)} in"
        opening = {
            "running": f"Last heard of at {where}.",
            "killed": f"It never ended, and was last heard of at {where}.",
            "stopped": f"Stopped unfinished at {where}{_STOPS.get(str(self.stopped_for), '')}.",
        }
        sentences = [opening.get(self.status, f"Ended at {where}.")]
        if not self.history.end and not can_see_process(self.history.start):
            sentences.append("Its process can't be seen from here, so this goes by that time.")
        if self.checkpoint:
            sentences.append(f"It was saved to {self.checkpoint}.")
        elif self._saved:
            sentences.append("Its rescue checkpoint was not needed.")
        elif self.status == "stopped":
            sentences.append("It was not saved.")
        if self.error and self.status != "stopped":
            first_line = str(self.error.get("message", "")).partition("\n")[0][:300]
            sentences.append(f"{self.error.get('type')}: {first_line}".removesuffix(": "))
            sentences += [str(self.error["summary"])] if "summary" in self.error else []
        sentences += [f"{g.gauge.label}: {growth_phrase(g)}." for g in self.growths]
        if self.status == "killed":
            if not self.memory_growing:
                if len(self.history.samples) >= 6:
                    sentences.append("Memory was not growing steadily.")
                else:
                    sentences.append("Too few samples for a trend.")
            sentences.append(self._kill_reasoning)
        return sentences

    @property
    def counts(self) -> list[tuple[str, str]]:
        rows = []
        if self.split_steps:
            phases = (f"{count:,} in {phase}" for phase, count in self.split_steps.items())
            rows.append(("Recovered steps", ", ".join(phases)))
        if skipped := self.history.event_counts["save_skipped"]:
            rows.append(("Skipped saves", f"{skipped:,}"))
        return rows

    @property
    def advice(self) -> list[str]:
        """List what to change, without repeats."""
        error, counts = self.error or {}, self.history.event_counts
        remedies = error.get("remedies")
        advice = list(map(str, remedies)) if isinstance(remedies, list) else []
        disk = [_DISK_ADVICE] if counts["save_skipped"] or counts["disk_low"] else []
        resuming = [_RESUME_ADVICE] if self.checkpoint and self.status != "running" else []
        if error.get("causes"):  # Then peaks, trends and recoveries are only its symptoms.
            return advice + disk + resuming
        advice += [*self._advice_on_memory(), *resuming, *self._advice_on_recoveries(), *disk]
        return list(dict.fromkeys(advice))

    def _advice_on_memory(self) -> Iterator[str]:
        task, named = self.history.start["task"], self._advice_on_leaks
        yield from named.values()
        if task == "fit" or self.history.event_counts["leak"]:  # Predictions pile up by design.
            yield from (leak_remedy(g, task) for g in self.growths if g.gauge.resource not in named)
        if task == "predict" and self.kill_cause in ("memory_limit", "unknown"):
            yield GATHERED_OUTPUTS
        near = [p.gauge.kind for p in self.peaks if p.share >= _NEAR and p.gauge.kind != "gpu"]
        if self.split_steps:  # The failed attempt made that peak, and has advice of its own.
            near = [kind for kind in near if kind not in ("host", "device")]
        if self.kill_cause == "memory_limit":
            near.insert(0, "host")
        leaking = {growth.gauge.kind for growth in self.growths}
        leaking |= {peak.gauge.kind for peak in self.peaks if peak.gauge.resource in named}
        yield from (_NEAR_LIMIT_ADVICE[kind] for kind in near if kind not in leaking)
        is_unsaved = self.kill_cause == "memory_limit" and task == "fit" and not self.checkpoint
        if is_unsaved and self.host_growth:
            yield _RESCUE_ADVICE

    def _advice_on_recoveries(self) -> Iterator[str]:
        sizes: dict[str, int] = {}
        for details in (event["details"] for event in self.history.events):
            # Where the step itself was split, a batch as small as its microbatches fits.
            rows = details.get("piece_rows") if details.get("scope", "step") == "step" else None
            if type(rows := rows or details.get("fitting_rows")) is int:
                phase = str(details.get("phase", "training"))
                sizes[phase] = min(rows, sizes.get(phase, rows))
        for phase, rows in sizes.items():
            how = ", with gradient accumulation," if phase.startswith("train") else ""
            yield f"A batch of {rows:,} in {phase}{how} would fit whole, and need no recovery."

    def to_dict(self) -> dict[str, Any]:
        start = self.history.start
        described = ("framework", "backend", "task", "fold", "rank", "host", "pid")
        return {
            "status": self.status,
            "memory_growing": self.memory_growing,
            "kill_cause": self.kill_cause,
            "stopped_for": self.stopped_for,
            "checkpoint": self.checkpoint,
            **{key: start.get(key) for key in described},
            "file": self.history.path,
            "start_time": start["time"],
            "seconds": self.seconds,
            "epoch": self.last["epoch"],
            "step": self.last["step"],
            "story": " ".join(self.story),
            "error": self.error,
            "peaks": {p.gauge.name: {"used": p.used, "limit": p.limit} for p in self.peaks},
            "memory": self.breakdown and self.breakdown.to_record(),
            "growth": {
                g.gauge.name: {
                    "per_step": g.per_step,
                    "per_second": g.per_second,
                    "in_workers": g.in_workers,
                }
                for g in self.growths
            },
            "split_steps": self.split_steps,
            "event_counts": dict(self.history.event_counts),
            "events": self.history.events,
            "advice": self.advice,
        }

    def _peak(self, gauge: Gauge) -> Peak:
        peaks, samples = self.history.peaks, self.history.samples
        used = max(peaks[f"{gauge.name}_used"], peaks.get(f"{gauge.name}_peak", 0))
        limit = next(filter(None, map(gauge.limit, reversed(samples))), None)
        return Peak(gauge, used, limit)


def _kill_cause(history: History, growth: Growth | None) -> tuple[str, str]:
    """Judge what killed a run: "memory_limit", "other" or "unknown". Add the reasoning."""
    last = next((s for s in reversed(history.samples) if "host_available" in s), None)
    if last is None or not (limit := HOST.limit(last)):
        return "unknown", "The journal has no figures to say why."
    room = last["host_available"]
    figures = f"{format_size(room)} of {format_size(limit)} was left"
    # Samples follow a fast rise closely, so a second or two of it is all they can have missed.
    rescues = (event["details"] for event in history.events if event["kind"] == "rescue")
    was_short = [d.get("host_available") for d in rescues if d.get("reason") == "host_memory"]
    is_still_short = any(isinstance(then, int) and room <= 1.1 * then for then in was_short)
    if is_still_short or room <= limit / 10 or (growth and room <= 2 * growth.per_second):
        return "memory_limit", f"The figures point to the memory limit: {figures}."
    before, now = history.start.get("kernel_memory_kills"), kernel_memory_kills()
    is_counted = can_see_process(history.start) and isinstance(before, int) and now is not None
    if is_counted and now != before:
        return "unknown", (
            f"{figures}, but the kernel has killed some process for memory since the run began:"
            " one large allocation may have done it. dmesg says which process."
        )
    other = "a time limit, pre-emption, a signal or a crash"
    if is_counted:
        figures += ", and the kernel has killed nothing for memory"
    else:
        other += ", unless one allocation took it all at once"
    return "other", f"The figures point to something else than memory: {figures}. Suspect {other}."
