"""Paths as users give them: with `~`, as URLs, or in a place that takes no files."""

import os
import re
import tempfile

# `Path("gs://bucket")` has one slash left. One letter before the colon is a Windows drive.
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def is_remote(path: str) -> bool:
    return "://" in path


def local_path(path: str | os.PathLike[str], name: str) -> str:
    """Return a local path with `~` expanded and no `file://`. Raise ValueError for a URL."""
    text = os.fsdecode(path).removeprefix("file://")
    if is_remote(text) or _URL.match(text):
        raise ValueError(
            f"{name} must be a path on this machine, such as the folder where a bucket is"
            f" mounted, and not a URL. Received: {path!r}"
        )
    return os.path.expanduser(text)


def nearest_existing(path: str) -> str:
    path = os.path.realpath(path)
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def why_unwritable(folder: str) -> str | None:
    """Return why no file can be made in `folder`, which need not exist yet, or None if one can."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        return error.strerror
    return None
