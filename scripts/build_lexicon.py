"""Rebuilds the lexicon with which redaction tells names from other words.

python scripts/build_lexicon.py /usr/share/dict/american-english   # from Debian's wamerican package
"""

import argparse
import gzip
import importlib
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from faker.providers import person
from faker.providers.address.en_US import Provider as AddressProvider

from stillroom.data.cleaning.redaction.lexicon import LEXICON_PATH, WordFlag, normalize_word
from stillroom.data.cleaning.redaction.word_lists import split_words

COMMON_WORD_LOCALES = [
    "de_DE",
    "fr_FR",
    "es_ES",
    "it_IT",
    "nl_NL",
    "pl_PL",
    "da_DK",
    "cs_CZ",
    "ru_RU",
    "uk_UA",
    "el_GR",
]
PREDOMINANTLY_NAMES = split_words("""
    al alan anna barry ben benny beth betty billy bob bobby brad carl carol charlie dean dick donna eric erica fanny
    gene glen graham hank harry henry homer jack jake jay jean jeff jenny jerry jess jill jimmy jo joe joey john
    johnny josh ken kelly kim kirk laura lee lewis louis maria marina martin mary matt max mike molly morgan nancy
    nelson nick norma oliver pam patty peter phoebe randy ralph rex rick rob robin rod roger romeo ruth sally sam
    sandy sherry smith sue ted teddy terry tiffany tim timothy toby tom tommy tony troy veronica victor warren
""")
"""The dictionary also lists these as common nouns or verbs, but those senses are rare."""


def iter_faker_names() -> Iterator[tuple[str, WordFlag]]:
    """Yield each word of the given names and surnames in all of Faker's locales."""
    for module in pkgutil.iter_modules(person.__path__):
        provider = importlib.import_module(f"{person.__name__}.{module.name}").Provider
        for attribute, values in vars(provider).items():
            match = re.search(r"(first|last)_(?:romanized_)?names", attribute)
            if match and isinstance(values, tuple | list | dict):
                flag = WordFlag.GIVEN_NAME if match[1] == "first" else WordFlag.SURNAME
                yield from ((word, flag) for name in values if isinstance(name, str) for word in re.split("[ -]", name))


def build_lexicon(dictionary: Path) -> dict[str, int]:
    """Return the flags of each word in the English word list `dictionary` and in Faker's data."""
    flags: dict[str, int] = defaultdict(int)
    for word in dictionary.read_text().split():
        if word.isalpha() and word not in PREDOMINANTLY_NAMES:
            flags[normalize_word(word)] |= WordFlag.COMMON if word.islower() else WordFlag.PROPER_NOUN
    for word, flag in iter_faker_names():
        if word and not (word.isascii() and len(word) < 2):
            flags[normalize_word(word)] |= flag
    for locale in COMMON_WORD_LOCALES:
        for word in importlib.import_module(f"faker.providers.lorem.{locale}").Provider.word_list:
            if word.isalpha() and not flags[normalize_word(word)] & (WordFlag.GIVEN_NAME | WordFlag.SURNAME):
                flags[normalize_word(word)] |= WordFlag.COMMON
    for region in (*AddressProvider.countries, *AddressProvider.states):  # "Georgia" needs as much evidence as "Mark".
        if region.isalpha():
            flags[normalize_word(region)] |= WordFlag.COMMON
    return flags


def main() -> None:
    """Write the lexicon as one line for each combination of flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dictionary", type=Path, help="an English word list in which only proper nouns are capitalized")
    words_by_flags = defaultdict(list)
    for word, flags in sorted(build_lexicon(parser.parse_args().dictionary).items()):
        words_by_flags[int(flags)].append(word)
    lines = [f"{flags} {' '.join(words)}\n" for flags, words in sorted(words_by_flags.items())]
    LEXICON_PATH.write_bytes(gzip.compress("".join(lines).encode(), mtime=0))


if __name__ == "__main__":
    main()
