"""Parsing durations such as "8h30m"."""

import math
import numbers
import re
import unicodedata
from datetime import timedelta

_UNITS = {"d(?:ays?)?": 86400, "h(?:ours?|rs?)?": 3600, "m(?:inutes?|ins?)?": 60}
_UNITS["s(?:econds?|ecs?)?"] = 1
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_WITH_UNITS = re.compile("".join(rf"(?:{_NUMBER}\s*{u}(?:[\s,]|and)*)?" for u in _UNITS))
# As Slurm and Lightning write them: 8:30:00, 1-08:30:00 and 01:08:30:00.
_WITH_COLONS = re.compile(r"(?:(\d+)[-:])?(\d+):([0-5]\d):([0-5]\d)")


def parse_duration(duration: object, name: str) -> float:
    """Return the seconds in a number, a `timedelta`, or text such as "8h30m" or "08:30:00"."""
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
