"""Cut boilerplate and personal data out of a text, and record what each rule removed."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

EXCERPT_CHARACTERS = 300
MIN_UNSPACED_SENTENCE_LENGTH = 12

type TextSpan = tuple[int, int, str]
"""Start offset, end offset, and the name of the rule or the type of personal data."""

_PLACEHOLDER = re.compile(r"\[[A-Z][\w-]*\][,.]?")
_WORD = re.compile(r"[^\W\d_]+(?:['’\-，、。？！][^\W\d_]*)*[,.:;!?]?")
_REPEATED_ELLIPSIS = re.compile(r"…(?: …)+")
_LEADING_BLANK_LINES = re.compile(r"\A(?:\s*\n| +)")
_COMMON_CAPITALIZED_WORD = re.compile(
    "(?:I|We|You|It|This|That|The|My|Our|If|On|Is|Are|Can|Could|Did|Please|Hi|Hello|Dear|Thanks|Best|Kind|Regards"
    "|From|Sent|Date|To|Subject)[,.:!]?"
)


class Removal(NamedTuple):
    """One application of a cleaning rule to a document."""

    rule: str
    character_count: int
    excerpt: str = ""
    """The start of the removed text, redacted. Empty for markup, junk and redacted values."""


def apply_spans(text: str, boilerplate: Sequence[TextSpan], values: Sequence[TextSpan]) -> tuple[str, list[Removal]]:
    """Return `text` without `boilerplate` and with placeholders for `values`, and a record of each removal.

    Both sequences must be sorted and free of overlaps within themselves.
    """
    removals: list[Removal] = []
    pieces: list[str] = []
    position = 0
    for start, end, rule in [*boilerplate, (len(text), len(text), "")]:
        piece, replaced = _redact_range(text, position, start, values)
        pieces.append(piece)
        removals += replaced
        if rule:
            excerpt, _ = _redact_range(text, start, min(end, start + EXCERPT_CHARACTERS), values)
            removals.append(Removal(rule, end - start, excerpt))
        position = end
    if len(pieces) == 1:
        return pieces[0], removals
    trimmed = (_LEADING_BLANK_LINES.sub("", piece).rstrip() for piece in pieces)
    return "\n\n".join(filter(None, trimmed)), removals


def clip_spans(spans: Sequence[TextSpan], start: int, end: int) -> list[TextSpan]:
    """Return the parts of the sorted `spans` that lie in `range(start, end)`, with offsets relative to `start`."""
    clipped = []
    index = bisect_right(spans, start, key=lambda span: span[1])
    while start < end and index < len(spans) and spans[index][0] < end:
        span_start, span_end, name = spans[index]
        clipped.append((max(span_start, start) - start, min(span_end, end) - start, name))
        index += 1
    return clipped


def _redact_range(text: str, start: int, end: int, values: Sequence[TextSpan]) -> tuple[str, list[Removal]]:
    piece = text[start:end]
    parts, removals, position = [], [], 0
    for value_start, value_end, value_type in clip_spans(values, start, end):
        parts += [piece[position:value_start], f"[{value_type}]"]
        removals.append(Removal(f"redacted {value_type}", value_end - value_start))
        position = value_end
    return "".join(parts) + piece[position:], removals


def mask_excerpt(excerpt: str) -> str:
    """Return `excerpt` on one line, with an ellipsis for everything but placeholders and ordinary words.

    Signatures and headers consist mostly of personal data, so an excerpt must be safe even where redaction misses a
    value. Names, numbers, addresses and one-word lines are masked; a removed sentence remains recognizable.
    """
    masked = [word for line in excerpt.split("\n") for word in _mask_words(line.lstrip("> ").split())]
    return _REPEATED_ELLIPSIS.sub("…", " ".join(masked))


def _mask_words(words: list[str]) -> list[str]:
    masked = []
    for word in words:
        if not _WORD.fullmatch(word):
            is_safe = bool(_PLACEHOLDER.fullmatch(word))
        elif len(words) == 1:
            is_safe = word.lower() == word.upper() and len(word) >= MIN_UNSPACED_SENTENCE_LENGTH
        else:
            is_safe = word == word.lower() or bool(_COMMON_CAPITALIZED_WORD.fullmatch(word))
        masked.append(word if is_safe else "…")
    return masked
