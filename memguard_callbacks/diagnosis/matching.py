"""A rule, and how the words of a text (see `words`) are searched with a table of them."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

_SAME_MESSAGE = 400
# Python's exceptions for mistakes. Allocators raise none of them, but for XLA's ValueError.
_MISTAKE = (
    rb"(value|key|type|index|name|attribute|assertion|notimplemented)error:"
    rb"((?!error|exhausted|traceback).){0,80}$"
)
_LAST_MATCHES = 100
# An escape, a set, a count, or a group with none of these inside.
_GROUP = rb"\\.|\[[^\]]*\]|\{[\d,]+\}|\([^()\\\[{]*\)"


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
