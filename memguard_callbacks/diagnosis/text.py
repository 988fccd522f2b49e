"""Finds the error that matters in a message, a log or a notebook, in memory or in a file."""

import functools
import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO

from memguard_callbacks.diagnosis.explanation import NOT_KNOWN, Explanation
from memguard_callbacks.diagnosis.figures import device_cause, idle_bytes, requested_bytes
from memguard_callbacks.diagnosis.matching import TRACEBACK, Hit, Rule, hits_in, words_of
from memguard_callbacks.diagnosis.rules import (
    DEVICE,
    HOST,
    OTHER_READINGS,
    RULES,
    SHARED,
    TIME_LIMIT,
)
from memguard_callbacks.sizes import MIB, format_size

MOST_BYTES = 256 * MIB
_KEPT_OF_A_PIPE = 32 * MIB
_SHORT = 1 << 16
# gzip, zip, bzip2, xz and zstd
_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
# A code fence or a heading may come first.
_NOTEBOOK = r'(?m)^\ufeff?[ \t]*(\{)\s*"(cells|metadata|nbformat|nbformat_minor)"\s*:'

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


class _LogFile:
    """The end of a file, which is sliced like a `str` but by bytes, and read only then."""

    def __init__(self, file: BinaryIO, head: bytes) -> None:
        self._file, self._head = file, head[:4]
        size = file.seek(0, io.SEEK_END)
        self._start = max(size - MOST_BYTES, 0) // 4 * 4
        self._length = size - self._start

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> str:
        start, end, _ = span.indices(self._length)
        self._file.seek(self._start + start)
        data = self._file.read(max(end - start, 0))
        # The file's first bytes give the encoding and the byte order.
        return _decoded(self._head + data if self._start + start else data)


def read_text(text: str) -> Explanation:
    """Explain a message, a log or a notebook's JSON."""
    if _is_notebook(text):
        if not (outputs := _outputs_of(text)):
            return Explanation(evidence="The notebook was saved without outputs, so has no error.")
        return read_log(outputs)[0]
    if len(text) < _SHORT and not text.lstrip("\ufeff").strip():
        return Explanation(evidence="The input is empty: there is no error to explain.")
    return read_log(text)[0]


def read_file(file: BinaryIO) -> Explanation:
    """Explain a file or a pipe, with little of a log in memory at a time."""
    head = file.read(MIB)
    if head.startswith(_COMPRESSED):
        raise ValueError("explain reads text, and received a compressed file. Unpack it first.")
    if len(head) < MIB:  # That was all, and a terminal would wait for a second Ctrl-D.
        return read_text(_decoded(head))
    is_notebook = _is_notebook(_decoded(head))
    if not (size := file.seekable() and file.seek(0, io.SEEK_END)):
        file, size = _end_of_stream(head, file, MOST_BYTES if is_notebook else _KEPT_OF_A_PIPE)
    log = _LogFile(file, head)
    if is_notebook:
        if len(log) < size:
            raise too_long("a notebook")
        return read_text(log[:])
    if (found := read_log(log)[0]) == Explanation() and len(log) < size:
        searched = f"Only the last {format_size(len(log))} of the log were searched."
        return Explanation(evidence=f"{NOT_KNOWN} {searched}")
    return found


def too_long(what: str) -> ValueError:
    return ValueError(
        f"explain reads at most {MOST_BYTES // MIB} MiB of {what}, and received more."
        " Pass the part with the error, or give the command `explain` a log file of any size."
    )


def _decoded(data: bytes) -> str:
    # A log that was emptied while it was being written begins with zeros.
    return data.decode(json.detect_encoding(data if any(data[:4]) else b""), "replace")


def _end_of_stream(head: bytes, stream: BinaryIO, keep: int) -> tuple[BinaryIO, int]:
    """Read a stream to its end. Return its last `keep` bytes, and the size of it all."""
    chunks, size = deque([head], maxlen=keep // MIB), len(head)
    while chunk := stream.read(MIB):
        chunks.append(chunk)
        size += len(chunk)
        if size > MOST_BYTES and stream.seekable():  # It may have no end, like /dev/zero.
            raise too_long("a device")
    return io.BytesIO(b"".join(chunks)), size


def _is_notebook(text: str) -> bool:
    opens = re.search(_NOTEBOOK, text[:1000])
    return bool(opens) and ('"cell_type"' in text or '"nbformat"' in text)


def _outputs_of(text: str) -> str:
    """Join what a notebook's cells printed, in the order in which they ran."""
    try:
        start = next(re.finditer(_NOTEBOOK, text)).start(1)
        notebook, _ = json.JSONDecoder().raw_decode(text, start)
        cells = [cell for cell in notebook["cells"] if cell.get("outputs")]
        if all(cell.get("execution_count") for cell in cells):
            cells.sort(key=lambda cell: cell["execution_count"])
        return "".join(shown for cell in cells for shown in _shown(cell["outputs"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"explain received a notebook that is cut off or damaged ({error})."
            " Pass the failed cell's output as text."
        ) from error


def _shown(outputs: list[dict[str, Any]]) -> Iterator[str]:
    for output in outputs:
        if "ename" in output:
            # Not every kernel's traceback has a heading, or ends with the error.
            yield "\nTraceback (most recent call last):\n"
            yield "\n".join(output.get("traceback", ()))
            if output["ename"] not in "".join(output.get("traceback", ())[-1:]):
                yield f"\n{output['ename']}: {output.get('evalue', '')}"
        else:  # Either is a string or a list of lines.
            yield "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
        yield "\n"


def read_log(text: str | _LogFile, frames: str = "") -> tuple[Explanation, Rule | None]:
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


def _parts_from_the_end(text: str | _LogFile) -> Iterator[tuple[str, bytes, range]]:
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
            requested = requested_bytes(words[telling.start : telling.start + 400])
            if requested is not None:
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
