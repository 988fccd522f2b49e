"""Finds the error that matters in a message, a traceback or a whole log."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from memguard_callbacks.diagnosis.explanation import Explanation
from memguard_callbacks.diagnosis.figures import device_cause, idle_bytes, requested_bytes
from memguard_callbacks.diagnosis.matching import Hit, Rule, hits_in
from memguard_callbacks.diagnosis.rules import (
    DEVICE,
    HOST,
    OTHER_READINGS,
    RULES,
    SHARED,
    TIME_LIMIT,
)
from memguard_callbacks.diagnosis.words import TRACEBACK, words_of

_PART = 1 << 19
_OVERLAP = 1 << 13
_NEARBY = 3000
_LONGEST_TRACEBACK = 1 << 16
# A run that printed this many parts after a certain error survived it.
_PARTS_BEFORE_A_LIKELY_ERROR = 8
_OUT_OF_TIME = "The run was stopped at its time limit, not for lack of memory or disk space."

# Errors that only say that something else went wrong first.
_AFTERMATH = (
    rb"childfailed|processexited|calledprocess|distbackend|nccl|brokenpipe|eoferror|systemexit"
    rb"|connection(closed|reset|refused)|exitedunexpectedly|keyboardinterrupt|timedout|cudnn|cublas"
)
_LAST_FRAME = r'File "|-> \d'


class Text(Protocol):
    """A `str`, or a file that is sliced like one."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> str: ...


def read_log(text: Text, frames: str = "") -> tuple[Explanation, Rule | None]:
    """Explain the last certain error in `text`, or else the last likely one.

    Args:
        text: A message, a traceback or a log.
        frames: The traceback of a live exception whose message is `text`.

    Returns:
        The explanation, and the rule that matched.
    """
    likely: tuple[Explanation, Rule | None] = (Explanation(), None)
    superseded, parts_left = False, _PARTS_BEFORE_A_LIKELY_ERROR
    for part, words, own in _parts_from_the_end(text):
        # A worker's or a thread's frames are in the message.
        last_frames = functools.cache(functools.partial(_last_frames, part, frames))
        hits = [hit for hit in hits_in(words, RULES) if hit.start in own]
        hits = [_read_in_context(hit, words, last_frames) for hit in hits]
        if not likely[1] and any(TIME_LIMIT.matches(words)):
            likely = Explanation(evidence=_OUT_OF_TIME), TIME_LIMIT
        if likely[1] is TIME_LIMIT:  # Only a crash or a kill can have left the job hanging.
            hits = [h for h in hits if h.rule.cause == "killed" or _was_raised(words, h)]
        last_traceback = words.rfind(TRACEBACK)
        unrelated = last_traceback >= 0 and not re.search(_AFTERMATH, words[last_traceback:])
        # A warning that the run survived is not why it later died of something else.
        survived_until = len(words) if superseded else last_traceback if unrelated else 0
        hits = [h for h in hits if h.start >= survived_until or _was_raised(words, h)]
        superseded = superseded or unrelated
        named = [hit for hit in hits if hit.rule.resource]
        if certain := [hit for hit in named if hit.rule.certain]:
            return _explain_hit(certain[-1], named, words, last_frames)
        if hits and not likely[1]:
            likely = _explain_hit((named or hits)[-1], named, words, last_frames)
        if likely[1] and not (parts_left := parts_left - 1):
            break
    return likely


def _read_in_context(hit: Hit, words: bytes, frames: Callable[[], str]) -> Hit:
    def failing_call() -> str:
        return "".join(re.split(_LAST_FRAME, frames())[-2:])

    for reading in OTHER_READINGS:
        if reading.applies(words, hit, failing_call):
            return replace(hit, rule=reading.sign, evidence=reading.evidence)
    return hit


def _parts_from_the_end(text: Text) -> Iterator[tuple[str, bytes, range]]:
    """Yield a log's chunks, last first: the text with overlap, its words, and their own range."""
    for start in reversed(range(0, len(text), _PART)):
        end = start + _PART
        before, after = text[max(start - _OVERLAP, 0) : start], text[end : end + _OVERLAP]
        part = before + text[start:end] + after
        words = words_of(part)
        slack = 200  # A cut line may reduce differently from a whole one.
        first, last = len(words_of(before)) - slack, len(words) - len(words_of(after)) + slack
        yield part, words, range(first, last)


def _was_raised(words: bytes, hit: Hit) -> bool:
    start = max(hit.start - _NEARBY, 0)
    return words.find(TRACEBACK, start, hit.start) >= 0


def _explain_hit(
    last: Hit, hits: list[Hit], words: bytes, frames: Callable[[], str]
) -> tuple[Explanation, Rule]:
    resource, cause, evidence = last.rule.resource, last.rule.cause, last.evidence
    # One failure is often told several times over, and only once with its figures.
    tellings = [h for h in hits if h.rule.resource == resource and abs(last.start - h.start) < 1000]
    start, requested = min((h.start for h in tellings), default=0), None
    if resource in (DEVICE, HOST, SHARED) and cause != "killed":
        for telling in sorted(tellings, key=lambda hit: abs(last.start - hit.start)):
            if (
                requested := requested_bytes(words[telling.start : telling.start + 400])
            ) is not None:
                start = telling.start
                break
    figures = words[start : last.end + 1500] if resource == DEVICE else b""
    if resource and cause is None:
        cause, evidence = device_cause(figures, frames(), requested)
    found = Explanation(resource, requested, cause, last.rule.certain, evidence=evidence)
    return replace(found, idle_bytes=idle_bytes(figures)), last.rule


def _last_frames(text: str, otherwise: str) -> str:
    """Cut out the frames of the last traceback that names a resource."""
    headless, *tracebacks = text.split("Traceback (most recent call")
    tracebacks.insert(0, "".join(headless[-_LONGEST_TRACEBACK:].partition("File ")[1:]))
    for traceback in reversed(tracebacks[-20:]):
        traceback = traceback[:_LONGEST_TRACEBACK]
        if hits_in(words_of(traceback), RULES):
            plain = re.sub(r"\x1b\[[0-9;]{0,40}m", "", traceback)
            return re.split(r"Error: ", plain, maxsplit=1)[0]
    return otherwise
