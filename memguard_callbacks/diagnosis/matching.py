"""Reduces text, however it was pasted, to its words, and searches those with a table of rules.

The words are lower-case ASCII without any white space, so a line may have been wrapped anywhere.
Every repeat below is bounded or stops at the end of a line, which keeps the time linear.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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
    rb"\[(?!Errno|Op:|CUDA|HIP)[A-Za-z][\w/:-]{0,30}(?: \d{1,4})?\]:?",  # [rank0]:, [INFO]
    rb"\[\d{1,4}(?:,\d{1,4})?\](?![+-]? {2,9}(?:\d+ )?[Kk]illed)(?:<std\w{3}>)?:?",  # mpirun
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
    rb"(?: {0,8}-{1,6}> | {2,16})\d{1,5} (?!bytes|[KMGT]i?B).*",  # IPython's numbered source
    "│.*".encode(),  # rich
)
_NOISE = (
    rb"\n(?:" + b"|".join(_FRAME_LINES) + rb")",
    # Where the indentation is lost, or behind a prefix that we don't know.
    _PLACE + rb'(?:\n(?!.*(?:[Ee]rror: |Exception: |File "))(?=.*(?:\w\(| = )).*)?',
    rb"raise [\w.]{1,80}\(.*",
    re.escape(MARK.encode()) + rb".*(?:\n  .*){0,40}",
)
# Between two lines of a stream that Kaggle or Docker keeps as one JSON record each.
_BETWEEN_RECORDS = rb'\\n"[^{}]{0,200}\}[\s,]{0,40}\{[^{}]{0,200}?"(?:data|log)": ?"'
# A traceback that has lost its line breaks, and where they stood: never within a string.
_JOINED = rb'(?:Traceback \(most recent call last\)|File "|Cell In ?\[|raise [\w.]{1,80}\().{12,}'
_STRING = rb"""("[^"]{0,600}"|(?<!\w)'[^']{0,600}')"""
_LINE_START = (
    rb"(?<=[\s)\]^>])(?<!except )(?<!raise )(?<!# )"
    rb"(?=[\w.]{0,120}(?:Error|Exception|Exhausted|Interrupt|\.error)(?::|\s*$| Traceback| During)"
    rb"|(?:\w{1,40}\.){1,9}_?[A-Z]\w{1,60}: |Killed\s*$"
    rb"|Traceback \(most|Cell In ?\[|File [~/]|<ipython-input|-{1,6}> \d)"
)
# The shell's notice: alone, glued to a progress bar, in quotes, or after the job's number.
_SHELL_KILLED = (
    rb"Killed(?:(?<![A-Za-z]Killed)(?<![A-Za-z] Killed)|(?<=stepKilled)|(?<=\\[rt]Killed))"
    rb"(?:: 9)?(?=[ \t*`]{0,40}(?:[\n\"']|\\r))",
    rb"[Kk]illed(?:(?<=\d .illed)|(?<=zsh: killed)|(?<=\][+-]  Killed))(?:: 9)?(?=  | python)",
)
_NOT_WORDS = bytes([*range(33), *range(127, 256)])

_SAME_MESSAGE = 400
# Python's exceptions for mistakes. Allocators raise none of them, but for XLA's ValueError.
_MISTAKE = (
    rb"(value|key|type|index|name|attribute|assertion|notimplemented)error:"
    rb"((?!error|exhausted|traceback).){0,80}$"
)
_LAST_MATCHES = 100
# An escape, a set, a count, or a group with none of these inside.
_GROUP = rb"\\.|\[[^\]]*\]|\{[\d,]+\}|\([^()\\\[{]*\)"


def words_of(text: str) -> bytes:
    """Strip colours, prefixes, frames and white space from a text."""
    data = b"\n" + text.encode(errors="ignore").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.replace("\ufeff".encode(), b"").replace("\xa0".encode(), b" ")
    data = data.replace("\u2019".encode(), b"'")
    data = re.sub(_BETWEEN_RECORDS, b"\n", data)
    data = data.replace(b"\\r\\n", b"\n").replace(b"#012", b"\n")  # As JSON and syslog write them
    data = data.replace(b"\\n", b"\n").replace(b'\\"', b'"').replace(b"\\'", b"'") + b"\n"
    if re.search(rb"\[[0-9;?]{0,40}[mKAJhl]", data):
        data = re.sub(_COLOUR, b"", data)
    data = re.sub(rb"\n\n\n+", b"\n\n", data)
    data = re.sub(_PREFIX, b"\n", data)
    if any(start in data for start in (b"Traceback", b'File "', b"Cell In", b"raise ")):
        data = re.sub(_JOINED, _with_line_breaks, data)
    for noise in _NOISE:
        data = re.sub(noise, b"", data)
    if b"illed" in data:
        for notice in _SHELL_KILLED:
            data = re.sub(notice, rb"\g<0>" + KILLED, data)
    return data.translate(None, _NOT_WORDS).lower()


def _with_line_breaks(joined: re.Match[bytes]) -> bytes:
    return re.sub(_STRING + b"|" + _LINE_START, lambda found: found[1] or b"\n", joined[0])


class Rule:
    """The wordings of an error that name one resource and cause.

    Patterns are lower case, with `|` only inside groups. Their spaces are only for reading.

    Args:
        certain: False for words that other faults can produce too. Any certain rule beats them.
        refused: The words are those of an allocator that has refused a request.
        vague: The words only suggest a lack of memory, and yield to an allocator's nearby.
    """

    def __init__(
        self,
        resource: str | None,
        cause: str | None,
        *patterns: str,
        certain: bool = True,
        refused: bool = False,
        vague: bool = False,
    ) -> None:
        self.resource, self.cause, self.refused, self.vague = resource, cause, refused, vague
        self.certain = certain and not vague
        squashed = [pattern.replace(" ", "").encode() for pattern in patterns]
        self._patterns = {pattern: _fixed_words(pattern) for pattern in squashed}

    def matches(self, words: bytes) -> Iterator[re.Match[bytes]]:
        for pattern, needed in self._patterns.items():
            # Much faster than the pattern, which then needs no compiling.
            if all(word in words for word in needed):
                yield from deque(re.finditer(pattern, words), maxlen=_LAST_MATCHES)


def _fixed_words(pattern: bytes) -> list[bytes]:
    """List the stretches of plain text that every match contains, longest first."""
    while re.search(_GROUP, pattern):
        pattern = re.sub(_GROUP, b"\0", pattern)
    words = re.split(rb"[\0.+*?]", re.sub(rb"[^\0]\?", b"\0", pattern))
    return sorted((word for word in words if len(word) > 2), key=len, reverse=True)


@dataclass(frozen=True)
class OtherReading:
    """Something beside an error that gives its words another meaning.

    Attributes:
        of: A pattern for the error's own words, written like a rule's.
        sign: What it then means. Its patterns, if any, are for a line nearby.
        within: How near, in characters without white space.
        call: A pattern for the call that failed, as the traceback's last frames show it.
        evidence: A sentence for the user.
    """

    of: str
    sign: Rule
    within: int = 1500
    call: str | None = None
    evidence: str = ""

    def applies(self, words: bytes, hit: "Hit", frames: Callable[[], str]) -> bool:
        if not re.search(self.of.replace(" ", "").encode(), words[hit.start : hit.end]):
            return False
        nearby = words[max(hit.start - self.within, 0) : hit.end + min(self.within, 1500)]
        return any(self.sign.matches(nearby)) or bool(self.call and re.search(self.call, frames()))


@dataclass(frozen=True)
class Hit:
    rule: Rule
    start: int
    end: int
    evidence: str = ""


def hits_in(words: bytes, rules: Sequence[Rule]) -> list[Hit]:
    """Find every place where `words` name a resource, in order."""
    hits: list[Hit] = []
    taken = bytearray(len(words))
    for rule in rules:
        for match in rule.matches(words):
            hit = Hit(rule, *match.span())
            if taken.find(1, hit.start, hit.end) < 0:
                taken[hit.start : hit.end] = b"\1" * (hit.end - hit.start)
                if rule.resource and not _in_a_mistake(words, hit) and not _yields(hit, hits):
                    hits.append(hit)
    return sorted(hits, key=lambda hit: hit.start)


def _in_a_mistake(words: bytes, hit: Hit) -> bool:
    if not (hit.rule.refused or hit.rule.vague):
        return False
    if words.startswith((b"resource_exhausted", b"memoryerror"), hit.start):
        return False
    return re.search(_MISTAKE, words[max(hit.start - 110, 0) : hit.start]) is not None


def _yields(hit: Hit, others: list[Hit]) -> bool:
    return hit.rule.vague and any(
        other.rule.refused and abs(other.start - hit.start) < _SAME_MESSAGE for other in others
    )
