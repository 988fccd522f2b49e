"""Reading the small files of proc and sysfs, quickly enough to do it between steps."""

import os

_CHUNK = 1 << 14


def read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = os.read(descriptor, _CHUNK)
        while more := os.read(descriptor, _CHUNK):
            content += more
        return content
    finally:
        os.close(descriptor)


def figure(content: bytes, label: bytes, default: int | None = None) -> int:
    """Return the number after `label` at the start of a line; else `default`, or raise KeyError."""
    start = 0 if content.startswith(label) else content.find(b"\n" + label) + 1 or None
    if start is not None:
        start += len(label)
        return int(content[start : start + 64].split(None, 1)[0])
    if default is None:
        raise KeyError(label)
    return default
