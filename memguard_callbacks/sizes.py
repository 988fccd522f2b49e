"""Parsing and formatting sizes in bytes."""

import math
import numbers
import re

MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: object, name: str) -> int:
    """Return the bytes in a number, or in text such as "2GiB" (base 1024) or "2GB" (base 1000)."""
    expected = f'{name} must be a number of bytes or text such as "2GiB". Received: {size!r}'
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if not match:
            raise ValueError(expected)
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(float(number) * (1024 if binary else 1000) ** power)
    if isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(expected)
    if not math.isfinite(size) or size < 0:
        raise ValueError(expected)
    return int(float(size))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
