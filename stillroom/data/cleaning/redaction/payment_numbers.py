"""Finds payment card numbers and IBANs."""

import re
import string
from collections.abc import Iterator
from itertools import product

from stdnum import iban, luhn, numdb

from stillroom.data.cleaning.redaction.spans import (
    NUMBER_START,
    RedactionRule,
    Spans,
    extract_digits,
    get_preceding_text,
    has_technical_label,
)

_CARD_SEPARATOR = r"(?:(?P=separator)|[ -]?\n)"
# A lookahead, so that a number immediately before the card number cannot consume its start.
_CARD = re.compile(
    rf"[2-6](?<={NUMBER_START}.)(?=(?P<rest>[0-9]{{11,18}}|[0-9]{{3}}(?:(?P<separator> - |  |[ .-])|\n)"
    rf"(?:[0-9]{{6}}{_CARD_SEPARATOR}[0-9]{{4,5}}"
    rf"|[0-9]{{4}}(?:{_CARD_SEPARATOR}| )[0-9]{{4}}(?:(?:{_CARD_SEPARATOR}"
    rf"| )[0-9]{{1,4}}(?P<last>(?P=separator)[0-9]{{3}})?)?))"
    r"(?![A-Za-z0-9_]|[.-][0-9]))"
)
_ISSUED_RANGE = re.compile(
    r"4\d{12}(?:\d{3}){0,2}|(?:5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}(?:\d\d)?|(?:35|6\d)\d{14}(?:\d{3})?"
)
_CARD_KEYWORD = re.compile(
    r"\b(?:card|visa|mastercard|maestro|amex|\w*karte|kartennummer|carte|tarjeta|cartão|carta|карт\w{1,2})\b"
    r"|卡号|カード|카드|بطاقة",
    re.I,
)


def find_card_numbers(text: str, start: int, end: int) -> Spans:
    """Yield the card numbers in `text[start:end]`, including those wrapped over two lines."""
    for match in _CARD.finditer(text, start, end):
        # A fifth group of three digits may be the security code.
        for number_end in (match.end("rest"), match.start("last")):
            if number_end > 0 and _is_card_number(text, match.start(), number_end):
                yield match.start(), number_end
                break


def _is_card_number(text: str, start: int, end: int) -> bool:
    digits, before = extract_digits(text[start:end]), get_preceding_text(text, start)
    is_grouped, is_issued = len(digits) < end - start, bool(_ISSUED_RANGE.fullmatch(digits))
    if _CARD_KEYWORD.search(before):
        return luhn.is_valid(digits) or (is_issued and is_grouped and len(digits) <= 16)
    if not is_issued or text.count("\n", start, end) > 1:
        return False
    is_integer = not is_grouped and (has_technical_label(text, start) or before.endswith(("-", "_")))
    return not is_integer and luhn.is_valid(digits)


def _iter_iban_lengths() -> Iterator[tuple[str, int]]:
    """Yield each country code in the IBAN registry with the length of its IBANs."""
    registry = numdb.get("iban")
    for country in map("".join, product(string.ascii_uppercase, repeat=2)):
        if structure := registry.info(country)[0][1].get("bban"):
            yield country, 4 + sum(map(int, re.findall(r"\d+", structure)))


_IBAN_LENGTHS = dict(_iter_iban_lengths())
_IBAN_START = re.compile(r"(?:(?<![A-Za-z0-9])|(?<=IBAN))([A-Za-z]{2}) ?[0-9]{2}")


def find_ibans(text: str, start: int, end: int) -> Spans:
    """Yield the IBANs that start in `text[start:end]`. A labelled one need not have valid check digits."""
    for prefix in _IBAN_START.finditer(text, start, end):
        length = _IBAN_LENGTHS.get(prefix[1].upper())
        if length is None:
            continue
        match = re.compile(rf"(?:[ -]?\n?[A-Za-z0-9]){{{length}}}(?![A-Za-z0-9])").match(text, prefix.start())
        if match is None:
            continue
        is_labelled = "IBAN" in get_preceding_text(text, match.start(), 10).upper()
        if is_labelled or iban.is_valid(match[0].replace("\n", ""), check_country=False):
            yield match.span()


RULES = [
    RedactionRule("IBAN", rf"(?i)(?:\b|IBAN)(?:{'|'.join(_IBAN_LENGTHS)}) ?[0-9]{{2}}[ -]?[a-z0-9]{{3}}", find_ibans),
    RedactionRule("CARD", r"[2-6][0-9]{3}(?:[ \n.-]{0,3}[0-9]){8}", find_card_numbers, is_per_line=False),
]
