"""Patterns that match words in writing systems with and without spaces."""

import regex

UNSPACED_LETTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Myanmar, Khmer, kana and Han."""
HANGUL_LETTERS = "\u1100-\u11ff\u3130-\u318f\uac00-\ud7a3"
"""Korean syllables, and the jamo into which a normalizer may decompose them."""
TERM_BOUNDARY_LETTERS = UNSPACED_LETTERS + HANGUL_LETTERS + "\u3005\uff66-\uff9f"
"""Letters that adjoin a foreign word without a space. They include Korean particles and half-width katakana."""
UNSPACED_CHARACTERS = UNSPACED_LETTERS + "\u3000-\u303f\uff00-\uffef"
"""`UNSPACED_LETTERS`, CJK punctuation and the full-width forms."""
LETTER = regex.compile(rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_CHARACTERS}]]", regex.V1)
"""A letter, mark or digit of a writing system with spaces."""
WORD = regex.compile(rf"{LETTER.pattern}+|\S", regex.V1)
"""A run of letters and digits, or any one other character."""
SPACED_WORD = regex.compile(rf"\s*(?:[^\s{UNSPACED_CHARACTERS}]+|\S)")
"""A word with its punctuation and leading whitespace, so that concatenating the matches restores the text."""


def is_inside_word(text: str, offset: int) -> bool:
    """Return whether `text` has a letter on both sides of `offset`."""
    return len(LETTER.findall(text[max(offset - 1, 0) : offset + 1])) == 2
