"""What became of a run whose journal has no end."""

import time

from memguard_callbacks.journal.history import History, Record
from memguard_callbacks.journal.trends import Growth
from memguard_callbacks.probes.gauges import HOST
from memguard_callbacks.probes.identity import kernel_memory_kills, process_table, start_time
from memguard_callbacks.sizes import format_size

_SILENCE_SECONDS = 120
_SILENT_SAMPLES = 6


def can_see_process(start: Record) -> bool:
    return start.get("process_table") == process_table()


def is_alive(start: Record, last_heard: float) -> bool:
    """Return whether a run's process lives. One that can't be seen is judged by its silence."""
    if can_see_process(start):
        began = start_time(start["pid"])
        return began is not None and began == start.get("process_start")
    interval = start.get("sample_seconds")
    patience = _SILENT_SAMPLES * interval if isinstance(interval, (int, float)) else 0
    return time.time() - last_heard < max(patience, _SILENCE_SECONDS)


def kill_cause(history: History, growth: Growth | None) -> tuple[str, str]:
    """Return one of "memory_limit", "other" and "unknown", and the reasoning."""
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
