"""From an error to the resource that ran out."""

import re
from dataclasses import dataclass

_RULES = (
    ("disk", r"No space left on device|Disk quota exceeded"),
    ("open_files", r"Too many open files"),
    (
        "host_memory",
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
        r"|OOM when allocating tensor.*device:CPU",
    ),
    (
        "device_memory",
        r"(CUDA|HIP|XPU|MPS backend) out of memory|CUDA error: out of memory|_ALLOC_FAILED"
        r"|OOM when allocating tensor|RESOURCE_EXHAUSTED: Out of memory"
        r"|Out of memory (allocating|while trying to allocate) \d",
    ),
)


@dataclass(frozen=True)
class Explanation:
    resource: str | None
    requested_bytes: int | None = None


def explain(error: BaseException | str) -> Explanation:
    if isinstance(error, MemoryError):
        return Explanation("host_memory")
    text = str(error)
    return Explanation(next((name for name, rule in _RULES if re.search(rule, text)), None))
