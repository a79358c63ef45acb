"""Maps digits, punctuation and full-width forms to ASCII, so that each rule is written for one spelling."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from functools import lru_cache

_NON_ASCII_RUN = re.compile(r"[^\x00-\x7f]+")
_INVISIBLE = re.compile("[\xad\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_PROLONGED_SOUND_MARK_AS_DASH = re.compile("ー(?<=[0-9]ー)(?=[0-9])")
_PUNCTUATION = dict(zip("\u2010\u2011\u2012\u2013\u2212\u2018\u2019“”„「」、،", '-----\'\'""""",,', strict=True))


class NormalizedText:
    """`original` without invisible characters, and with every other character replaced by exactly one."""

    def __init__(self, original: str) -> None:
        self.text = original
        self._deletion_offsets: list[int] = []
        if original.isascii():
            return
        self._deletion_offsets = [match.start() - index for index, match in enumerate(_INVISIBLE.finditer(original))]
        visible = _INVISIBLE.sub("", original) if self._deletion_offsets else original
        normalized = _NON_ASCII_RUN.sub(lambda match: "".join(map(_normalize_character, match[0])), visible)
        self.text = _PROLONGED_SOUND_MARK_AS_DASH.sub("-", normalized)

    def get_original_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the span of the original text that corresponds to `self.text[start:end]`."""
        return start + bisect_right(self._deletion_offsets, start), end + bisect_left(self._deletion_offsets, end)


@lru_cache(1 << 14)
def _normalize_character(character: str) -> str:
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    normalized = unicodedata.normalize("NFKC", character)
    if len(normalized) != 1:
        return character
    return _PUNCTUATION.get(normalized, normalized)
