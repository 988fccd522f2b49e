"""Explains text, in memory or in a file: a message, a log or a notebook."""

import io
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

from memguard_callbacks.diagnosis.explanation import NOT_KNOWN, Explanation
from memguard_callbacks.diagnosis.logs import read_log
from memguard_callbacks.sizes import MIB, format_size

MOST_BYTES = 256 * MIB
_KEPT_OF_A_PIPE = 32 * MIB
_SHORT = 1 << 16
# gzip, zip, bzip2, xz and zstd
_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
# A code fence or a heading may come first.
_NOTEBOOK = r'(?m)^\ufeff?[ \t]*(\{)\s*"(cells|metadata|nbformat|nbformat_minor)"\s*:'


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
