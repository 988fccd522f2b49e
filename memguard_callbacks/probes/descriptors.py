"""This process's file descriptors, against its limit."""

import errno
import os
import sys
from typing import NamedTuple


class OpenFiles(NamedTuple):
    used: int
    limit: int


def open_files() -> OpenFiles | None:
    """Return the open descriptors and their limit, or None on Windows or without a limit."""
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    try:
        return OpenFiles(len(os.listdir("/dev/fd")) - 1, limit)  # The listing takes one itself.
    except OSError as error:
        return OpenFiles(limit, limit) if error.errno == errno.EMFILE else None
