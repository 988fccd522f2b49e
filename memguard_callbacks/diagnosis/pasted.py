"""Reduces text, however it was pasted, to the words of its messages.

What is left is lower-case ASCII without any white space, so a line may have been wrapped anywhere.
Every repeat below is bounded or stops at the end of a line, which keeps the time linear.
"""

import re

from memguard_callbacks.reasons import MARK

TRACEBACK = b"traceback(mostrecentcall"
KILLED = b"<killedbysignal9>"

# Patterns are compiled on first use, to keep the package's import quick.
_COLOUR = rb"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|#033)\[[0-9;?]{0,40}[A-Za-z]|\[[0-9;]{1,20}m"
_CLOCK = rb"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_MOMENT = rb"(?:\d{2,4}[-/]\d\d[-/]\d{2,4}[T ])?" + _CLOCK
_PREFIXES = (
    _MOMENT + rb"(?: - [\w.]{1,40}(?= - )){0,2}(?::| -| \|)?",
    rb"[A-Z][a-z]{2} [ \d]\d " + _CLOCK + rb" \S{1,60} \S{1,60}:",  # syslog
    rb"\[" + _MOMENT + rb"[^\]\n]{0,60}\]:?",
    rb"\[(?!Errno|Op:)[A-Za-z][\w/:-]{0,30}(?: \d{1,4})?\]:?",  # [rank0]:, [INFO]
    rb"\[\d{1,4}(?:,\d{1,4})?\](?:<std\w{3}>)?:?",  # mpirun
    rb"\([\w .]{0,40}pid=\d{1,9}[^)\n]{0,40}\)",  # Ray
    rb" {0,3}\d{1,4}:(?= |\n)",  # srun
    rb"(?:rank|worker|node)[ -]?\d{1,4}:",
    rb"\d{1,7}\.\ds[ \t]\d{1,7}",  # Kaggle
    rb"[IWEF]\d{4} " + _CLOCK + rb"[^\]\n]{0,80}\]",  # glog
    rb"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)(?::| -| \||(?= ))",
    rb"[\w.-]{1,40}[-_]\d{1,3} {1,20}\|",  # docker compose
    rb">(?= |\n)|E(?=  )",  # a quotation, pytest
)
_PREFIX = rb"\n(?:(?:" + b"|".join(_PREFIXES) + rb")[ \t]?){1,6}"
_PLACE = rb'File\s"[^"]{0,600}",\s{1,9}line(?:\s\d+,\sin\s)?.*'
_FRAME_LINES = (
    # Python: the place, then the source, which is indented further.
    rb"(?P<indent>[ \t|]{0,40})" + _PLACE + rb"(?:\n(?P=indent)[ \t](?!.*File ).*){1,40}",
    rb" {0,40}(?:File \S.{0,300}:\d+|Cell In ?\[|frame #\d|except |assert ).*",
    rb"[/~<]\S{1,300}(?:\.py|>) in (?:<|\w+\().*",  # older IPython
    rb"(?:-{1,6}> | {2,8})\d{1,5} (?!bytes|[KMGT]i?B).*",  # IPython's numbered source
    "│.*".encode(),  # rich
)
_NOISE = (
    rb"\n(?:" + b"|".join(_FRAME_LINES) + rb")",
    # Where the indentation is lost, or behind a prefix that we don't know.
    _PLACE + rb'(?:\n(?!.*(?:Error: |Exception: |File "))(?=.*(?:\w\(| = )).*)?',
    rb"raise [\w.]{1,80}\(.*",
    re.escape(MARK.encode()) + rb".*(?:\n  .*){0,20}",
)
_SHELL_KILLED = rb"\n(?:.{0,200}: line \d{1,6}: {1,9}\d{1,9} Killed .*|Killed ?(?=\n))"
_NOT_WORDS = bytes([*range(33), *range(127, 256)])


def words_of(text: str) -> bytes:
    data = b"\n" + text.encode(errors="ignore").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.replace("\ufeff".encode(), b"").replace("\xa0".encode(), b" ")
    data = data.replace("\u2019".encode(), b"'")
    data = data.replace(b"\\n", b"\n").replace(b'\\"', b'"') + b"\n"  # A log kept as JSON
    if re.search(rb"\[[0-9;?]{0,40}[mKAJhl]", data):
        data = re.sub(_COLOUR, b"", data)
    data = re.sub(rb"\n\n\n+", b"\n\n", data)
    data = re.sub(_PREFIX, b"\n", data)
    for noise in _NOISE:
        data = re.sub(noise, b"", data)
    if b"Killed" in data:
        data = re.sub(_SHELL_KILLED, KILLED, data)
    return data.translate(None, _NOT_WORDS).lower()
