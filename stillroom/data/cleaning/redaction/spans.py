"""The interface of a redaction rule, and helpers that rules share."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stillroom.data.cleaning.settings import RedactionType

type Spans = Iterator[tuple[int, int]]

MASK_CHARACTER = "\x00"
"""Stands in for each character of an existing placeholder, so that no rule reads it as a keyword or a value."""

# `\b` cannot be used: in scripts without spaces, a letter is adjacent to the value.
NUMBER_START = r"(?<![A-Za-z0-9_])(?<![0-9][.])(?<![A-Za-z0-9_]-)"
NUMBER_END = r"(?![A-Za-z0-9_]|[.:-][0-9])"

SPACED_LETTERS = "A-Za-zÀ-ÖØ-öø-ɏ\u0300-\u052f\u1e00-\u1eff"
"""The contents of a character class for Latin, Greek and Cyrillic letters, with combining marks."""
UPPERCASE_LETTERS = "".join(
    character for character in map(chr, [*range(0x530), *range(0x1E00, 0x1F00)]) if character.isupper()
)
PREFILTER_UPPERCASE = r"[A-ZÀ-ÞĀ-\x{52f}\x{1e00}-\x{1eff}]"
"""A superset of `UPPERCASE_LETTERS` for RE2, where `\\p{Lu}` needs a much larger automaton."""

_TECHNICAL_NUMBER_LABEL = re.compile(
    r"(?:\b(?:order|ticket|case|invoice|build|version|serial|id|ref(?:erence)?|tracking|sku|part|isbn|offset|size"
    r"|length|seed|bug|issue|commande|pedido)(?: ?(?:number|no\.?|nr\.?|id|is))?"
    r"|(?-i:[a-z]I[Dd]|_id))[ \t:=#\"']*\Z|[#$€£]\Z",
    re.I,
)


class RedactionRule(NamedTuple):
    """One way of finding values of `value_type`."""

    value_type: RedactionType
    prefilter_pattern: str
    """An RE2 pattern that matches in every range in which `find_spans` finds a value."""
    find_spans: Callable[[str, int, int], Spans]
    """Takes a text and the start and end of the range to search. It may read context outside that range."""
    is_per_line: bool = True
    """Whether the range is each line that matches `prefilter_pattern`, instead of the full text."""


def get_preceding_text(text: str, offset: int, max_length: int = 30) -> str:
    """Return up to `max_length` characters of `text` that end at `offset`."""
    return text[max(0, offset - max_length) : offset]


def extract_digits(text: str) -> str:
    """Return the ASCII digits of `text`."""
    return re.sub(r"[^0-9]", "", text)


def has_technical_label(text: str, offset: int) -> bool:
    """Return whether the number at `offset` in `text` is labelled as an order, a build, an amount or similar."""
    return bool(_TECHNICAL_NUMBER_LABEL.search(get_preceding_text(text, offset)))
