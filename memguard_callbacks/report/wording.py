"""Phrases that warnings and reports share."""

import itertools

from memguard_callbacks.journal.history import Record
from memguard_callbacks.journal.trends import Growth

GATHERED_OUTPUTS = (
    "A prediction keeps every batch's outputs until its end: predict slice by slice, and reduce"
    " each slice's outputs or write them to disk."
)
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_LEAK_REMEDIES = {
    "host": "Look for a list that keeps tensors or losses; keep loss.item() or .detach() instead.",
    "workers": (
        "A worker copies each Python object that it touches: hold the data set in NumPy or Arrow"
        " arrays and not in lists or dicts, or use fewer workers."
    ),
    "device": "Look for outputs or losses kept on the device; keep .item() or .detach().cpu().",
    "shm": "Look for batches kept from a loader's workers; keep a .clone() instead.",
    "files": "Close files after reading them, and .clone() any tensor you keep from a loader.",
}


def duration(seconds: float) -> str:
    """Format a length of time in at most two units, such as "8 h 30 min"."""
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{max(seconds, 0):.1f} s"
    (large, size), (small, step) = next(
        pair for pair in itertools.pairwise(_UNITS) if seconds >= pair[0][1]
    )
    count, rest = divmod(round(seconds / step) * step, size)
    return f"{count} {large}" + f" {rest // step} {small}" * (rest > 0)


def position(record: Record, task: str) -> str:
    """Format how far a run had got, counting epochs from 1."""
    step = f"step {record['step']:,}"
    return f"epoch {record['epoch'] + 1}, {step}" if task == "fit" else step


def growth_phrase(growth: Growth) -> str:
    """Return a phrase such as "growing by 2.0 MiB a step in the main process"."""
    show = growth.gauge.show
    rate = f"{show(growth.per_second)} a second within one "
    rate += "step" if growth.last.get("in_step") else "validation"
    if growth.per_step:
        rate = f"{show(growth.per_step)} a step"
    if growth.gauge.kind != "host":
        return f"growing by {rate}"
    return f"growing by {rate} in the {'workers' if growth.in_workers else 'main process'}"


def leak_remedy(growth: Growth, task: str) -> str:
    """Advise on growth whose holder is unknown."""
    if task == "predict" and growth.gauge.kind in ("host", "device") and not growth.in_workers:
        return GATHERED_OUTPUTS
    return _LEAK_REMEDIES["workers" if growth.in_workers else growth.gauge.kind]
