"""Recall on values planted in held-out sentence patterns, and what is redacted in public data.

python -m benchmarks.redaction DATA [--show]

Names and addresses come from Mimesis, which is independent of the lexicon's sources, from Faker (addresses
only), or from random syllables.
"""

import argparse
import random
import re
import string
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from faker import Faker
from mimesis import Address, Person
from mimesis.locales import Locale

from benchmarks import redaction_patterns as patterns
from benchmarks.cleaning import load_real_texts
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings

LOCALES = [Locale.EN, Locale.EN_GB, Locale.DE, Locale.FR, Locale.ES]
OTHER_LOCALES = [Locale.EN_AU, Locale.EN_CA, Locale.DE_AT, Locale.DE_CH, Locale.IT, Locale.NL, Locale.PT_BR]
SAMPLE_COUNT = 1000
FULL_WIDTH_DIGITS = str.maketrans(string.digits, "０１２３４５６７８９")


def build_value_generators(seed: int) -> dict[str, tuple[Callable[[], str], list[str]]]:
    """Return a value generator and its sentence patterns for each row of the report, seeded with `seed`."""
    rng, fake = random.Random(seed), Faker(["en_US", "en_GB", "de_DE", "fr_FR", "es_ES"])
    Faker.seed(seed)
    people = [Person(locale, seed=seed) for locale in LOCALES]
    addresses = [Address(locale, seed=seed) for locale in LOCALES]
    other_addresses = [Address(locale, seed=seed) for locale in OTHER_LOCALES]

    def invent_word() -> str:
        syllables = (
            rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") + rng.choice(["", "l", "n", "r"]) for _ in "123"
        )
        return "".join(syllables).title()

    def generate_digits(template: str) -> str:
        value = re.sub("#", lambda _: rng.choice(string.digits), template)
        return value.translate(FULL_WIDTH_DIGITS) if rng.random() < 0.2 else value

    def generate_address() -> str:
        provider = rng.choice(addresses)
        address = provider.address()
        has_no_street_type = provider.get_current_locale() == "es" and not address.startswith("Calle")
        return f"Calle {address}" if has_no_street_type else address

    def invent_address() -> str:
        return f"{rng.randint(1, 999)} {invent_word()} {rng.choice(['Road', 'Street', 'Close', 'Ave', 'Drive'])}"

    id_templates = ["###-##-####", "#########", "X########", "#### #### ####", "QQ ## ## ## C"]
    return {
        "name, Mimesis": (lambda: rng.choice(people).full_name(), patterns.NAME),
        "name, invented": (lambda: f"{invent_word()} {invent_word()}", patterns.NAME),
        "address, Mimesis": (generate_address, patterns.ADDRESS),
        "address, Faker": (lambda: fake.street_address(), patterns.ADDRESS),
        "address, other locales": (lambda: rng.choice(other_addresses).address(), patterns.ADDRESS),
        "address, invented": (invent_address, patterns.ADDRESS),
        "id or account": (lambda: generate_digits(rng.choice(id_templates)), patterns.ID),
        "PIN or code": (lambda: generate_digits("#" * rng.choice([4, 6])), patterns.CODE),
        "password": (lambda: fake.password(rng.randint(8, 16)), patterns.PASSWORD),
        "cookie, link, token": (
            lambda: "".join(rng.choices(string.ascii_letters + string.digits, k=32)),
            patterns.TOKEN,
        ),
        "phone": (lambda: fake.phone_number(), patterns.PHONE),
        "e-mail": (lambda: fake.email(safe=False), patterns.UNLABELLED),
        "card": (lambda: fake.credit_card_number(rng.choice(["visa16", "mastercard", "amex"])), patterns.UNLABELLED),
        "IBAN": (lambda: fake.iban(), patterns.UNLABELLED),
        "IP": (lambda: rng.choice([fake.ipv4, fake.ipv6])(), patterns.UNLABELLED),
    }


def find_misses(cleaner: Cleaner, generate_value: Callable[[], str], sentence_patterns: list[str]) -> list[str]:
    """Return the sentences in which `cleaner` leaves any letter or digit of the value from `generate_value`."""
    misses = []
    for index in range(SAMPLE_COUNT):
        pattern, value = sentence_patterns[index % len(sentence_patterns)], generate_value()
        text, start = pattern.format(value), pattern.format("\0").index("\0")
        redacted = {offset for left, right, _ in cleaner.find_personal_data(text) for offset in range(left, right)}
        if any(text[offset].isalnum() and offset not in redacted for offset in range(start, start + len(value))):
            misses.append(cleaner.clean_text(text).text)
    return misses


def main() -> None:
    """Print recall by value type, the technical sentences that changed, and the redactions in each public data set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with gitbugs, banking77, ubuntu_irc and wikitext2_raw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print some of the misses")
    arguments = parser.parse_args()
    cleaner = Cleaner(CleaningSettings())
    for name, (generate_value, sentence_patterns) in build_value_generators(arguments.seed).items():
        misses = find_misses(cleaner, generate_value, sentence_patterns)
        examples = misses[:: len(misses) // 14 + 1] if arguments.show else []
        print(f"{name:24}recall {1 - len(misses) / SAMPLE_COUNT:.1%}", *map(repr, examples), sep="\n    ")
    changed = [text for text in patterns.TECHNICAL_TEXTS if cleaner.find_personal_data(text)]
    print(f"{len(changed)} of {len(patterns.TECHNICAL_TEXTS)} technical sentences changed", *changed, sep="\n    ")
    for name, texts in load_real_texts(arguments.data).items():
        sample = texts[1 :: max(2, len(texts) // 20_000 * 2)]
        counts = Counter(
            value_type
            for text in sample
            for value_type in {value_type for *_, value_type in cleaner.find_personal_data(text)}
        )
        print(f"{name}: of {len(sample):,} documents, the number with each type is {dict(counts)}")


if __name__ == "__main__":
    main()
