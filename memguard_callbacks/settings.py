"""The guard's arguments, checked once and then read-only."""

import math
import numbers
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, get_args

from memguard_callbacks.aliases import Array, Batch, Output
from memguard_callbacks.paths import local_path
from memguard_callbacks.sizes import parse_size

SplitOrder = Literal["first", "last", "never"]
_FOR_SPLITTING = ("loss_weight", "count_rows", "take_rows", "join_outputs")
_UNITS = {"d(?:ays?)?": 86400, "h(?:ours?|rs?)?": 3600, "m(?:inutes?|ins?)?": 60}
_UNITS["s(?:econds?|ecs?)?"] = 1
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_WITH_UNITS = re.compile("".join(rf"(?:{_NUMBER}\s*{u}(?:[\s,]|and)*)?" for u in _UNITS))
# As Slurm and Lightning write them: 8:30:00, 1-08:30:00 and 01:08:30:00.
_WITH_COLONS = re.compile(r"(?:(\d+)[-:])?(\d+):([0-5]\d):([0-5]\d)")


@dataclass(frozen=True)
class Settings:
    """See `MemGuard` for what each field means."""

    retry_oom: bool
    split_step: SplitOrder
    min_batch_size: int
    loss_weight: Callable[[Batch], float | Array] | None
    count_rows: Callable[[Batch], int] | None
    take_rows: Callable[[Batch, list[int]], Batch] | None
    join_outputs: Callable[[list[Output]], Output] | None
    host_limit: int | None
    check_disk: bool
    disk_reserve: int
    on_disk_full: str
    spill_dir: str | None
    log_dir: str | None
    rescue_path: str | None
    sample_seconds: float
    verbose: bool
    time_limit: float | None
    resume: bool
    save_every: float | None

    @classmethod
    def checked(cls, arguments: Mapping[str, object]) -> "Settings":
        """Return the settings, or raise TypeError or ValueError with what is allowed.

        Args:
            arguments: Has a value for each field. Other entries are ignored.
        """
        given = {name: arguments[name] for name in _CHECKS}
        if given["split_step"] is None:
            says_how = any(given[name] is not None for name in _FOR_SPLITTING)
            given["split_step"] = "first" if says_how else "never"
        settings = cls(**{name: checked(name, value) for name, value in given.items()})
        if (settings.count_rows is None) != (settings.take_rows is None):
            alone = "count_rows" if settings.count_rows else "take_rows"
            raise ValueError(f"count_rows and take_rows go together. Received only {alone}.")
        has_place = settings.log_dir or settings.rescue_path
        if settings.resume and not has_place:
            raise ValueError("resume=True needs a place to look in: give log_dir or rescue_path.")
        if settings.save_every and not has_place:
            raise ValueError("save_every needs a place to save in: give log_dir or rescue_path.")
        return settings


def checked(name: str, value: object) -> Any:
    """Return one argument of `MemGuard`, in the form in which it is kept."""
    return _CHECKS[name](value, name)


def _flag(value: object, name: str) -> bool:
    plain = _as_python(value)
    if isinstance(plain, int) and plain in (0, 1):
        return bool(plain)
    raise TypeError(f"{name} must be True or False. Received: {value!r}")


def _verbosity(value: object, name: str) -> bool:
    """Accept any `verbose` that Keras does, since people pass theirs on."""
    plain = _as_python(value)
    if isinstance(plain, int) and plain >= 0:
        return plain > 0
    if isinstance(plain, str) and plain == "auto":
        return True
    raise TypeError(f'{name} must be True, False, a level from 0 or "auto". Received: {value!r}')


def _as_python(value: Array) -> object:
    """Return a NumPy scalar as the Python value that it holds."""
    return value.item() if getattr(value, "shape", None) == () else value


def _row_count(value: object, name: str) -> int:
    expected = f"{name} must be a whole number, 1 or more. Received: {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(expected)
    if value < 1:
        raise ValueError(expected)
    return int(value)


def _seconds(value: object, name: str) -> float:
    expected = f"{name} must be a number of seconds above 0. Received: {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(expected)
    if not 0 < float(value) < math.inf:
        raise ValueError(expected)
    return float(value)


def _function(value: object, name: str) -> object:
    if value is None or callable(value):
        return value
    raise TypeError(f"{name} must be a function or None. Received: {value!r}")


def _limit(value: object, name: str) -> int | None:
    if value is None:
        return None
    size = parse_size(value, name)
    if size == 0:
        raise ValueError(f"{name} must be above 0, or None for no limit. Received: {value!r}")
    return size


def _duration(duration: object, name: str) -> float | None:
    """Return the seconds in a number, a `timedelta`, or text such as "8h30m" or "08:30:00"."""
    if duration is None:
        return None
    expected = (
        f'{name} must be a number of seconds above 0, a timedelta, or text such as "8h30m",'
        f' "90 min" or "08:30:00", with a unit for each number. Received: {duration!r}'
    )
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, str):
        seconds = _seconds_in(unicodedata.normalize("NFKC", duration).strip().lower())
    elif isinstance(duration, numbers.Real) and not isinstance(duration, bool):
        # NumPy's timedelta64 passes for an integer, whatever its unit.
        is_numpys = type(duration).__name__ == "timedelta64"
        seconds = math.nan if is_numpys else float(duration)
    else:
        raise TypeError(expected)
    if not 0 < seconds < math.inf:
        raise ValueError(expected)
    return seconds


def _seconds_in(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if match := _WITH_UNITS.fullmatch(text) or _WITH_COLONS.fullmatch(text):
        return sum(float(n or 0) * s for n, s in zip(match.groups(), _UNITS.values(), strict=True))
    return math.nan


def _reserve(value: object, name: str) -> int:
    return 0 if value is None else parse_size(value, name)


def _path(value: object, name: str) -> str | None:
    if value is None:
        return None
    expected = f"{name} must be a path or None. Received: {value!r}"
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(expected)
    path = os.fsdecode(value)
    if not path or "\0" in path:
        raise ValueError(expected)
    return local_path(value, name)


def _disk_full_policy(value: object, name: str) -> object:
    if value not in ("skip", "raise"):
        raise ValueError(f'{name} must be "skip" or "raise". Received: {value!r}')
    return value


def _split_order(value: object, name: str) -> object:
    if not isinstance(value, str) or value not in get_args(SplitOrder):
        raise ValueError(f'{name} must be "last", "first" or "never". Received: {value!r}')
    return str(value)


_CHECKS: dict[str, Callable[[object, str], Any]] = {
    "retry_oom": _flag,
    "split_step": _split_order,
    "min_batch_size": _row_count,
    "loss_weight": _function,
    "count_rows": _function,
    "take_rows": _function,
    "join_outputs": _function,
    "host_limit": _limit,
    "check_disk": _flag,
    "disk_reserve": _reserve,
    "on_disk_full": _disk_full_policy,
    "spill_dir": _path,
    "log_dir": _path,
    "rescue_path": _path,
    "time_limit": _duration,
    "resume": _flag,
    "save_every": _duration,
    "sample_seconds": _seconds,
    "verbose": _verbosity,
}
