"""Looks up whether a word is a common word, a proper noun, a given name or a surname.

scripts/build_lexicon.py builds the data file. lexicon.LICENSE names its sources.
"""

import gzip
import re
import unicodedata
from enum import IntEnum
from functools import cache
from pathlib import Path

LEXICON_PATH = Path(__file__).with_name("lexicon.txt.gz")


class WordFlag(IntEnum):
    """The bits of a lexicon entry. A word that is not in the lexicon has none."""

    COMMON = 1
    PROPER_NOUN = 2
    GIVEN_NAME = 4
    SURNAME = 8


def normalize_word(word: str) -> str:
    """Return the lexicon key of `word`: lowercase, and without accents."""
    if word.isascii():
        return word.lower()
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word.casefold())))


def get_word_flags(word: str) -> int:
    """Return the `WordFlag` bits of `word`."""
    return load_lexicon().get(normalize_word(word), 0)


@cache
def load_lexicon() -> dict[str, int]:
    """Return the `WordFlag` bits of every lexicon key."""
    lexicon: dict[str, int] = {}
    for line in gzip.decompress(LEXICON_PATH.read_bytes()).decode().splitlines():
        flags, *words = line.split(" ")
        lexicon |= dict.fromkeys(words, int(flags))
    return lexicon
