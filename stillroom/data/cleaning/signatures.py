"""Find the signature of a message: a sign-off or delimiter, a name, and lines that are recognizably contact details."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from stillroom.data.cleaning import mail_phrases as phrases
from stillroom.data.cleaning.redaction.lexicon import WordFlag, get_word_flags
from stillroom.data.cleaning.redaction.word_lists import AMBIGUOUS_NAMES, BRAND_WORDS, NON_NAME_WORDS, NON_PERSON_NOUNS

_SIGN_OFF_WORDS = f"{phrases.FORMAL_SIGN_OFF}|{phrases.INFORMAL_SIGN_OFF}"
PREFILTER_PATTERN = rf"^--[ \xa0]*$|\n[ \xa0]*(?:{_SIGN_OFF_WORDS})(?:,| /|[.!\s\xa0]*$)"
DELIMITER = "-- "
"""The signature delimiter of RFC 3676, with its trailing space."""
MAX_SIGNATURE_LINES = 20
MAX_LINE_LENGTH = 160
MAX_NAME_WORDS = 4

_SIGN_OFF = re.compile(
    rf"(?:(?P<formal>{phrases.FORMAL_SIGN_OFF})|{phrases.INFORMAL_SIGN_OFF})(?: ?[/|] ?(?:{_SIGN_OFF_WORDS}))*"
    r"(?: ?(?P<punctuation>[,.!]*+)$|, (?P<name>.++))",
    re.I,
)
_LIST_ITEM = re.compile("best|br|lg|vg", re.I)
"""Without a comma, these are sign-offs only below a sentence."""
_STATUS_WORD = re.compile(
    r"\b(?:still|not|no|yes|please|now|again|is|works?|working|fixed|solved|done|down|broken|error|fail(?:s|ed|ure)"
    r"|urgent|waiting|missing|update|problem|issue|cancell?ed|declined|denied|blocked|expired|rejected|locked|offline)\b",
    re.I,
)
"""A capitalized line with one of these words is a statement, not a name or a job title."""
_DOMAIN = re.compile(r"[a-z\d-]++(?:\.[a-z]{2,}+)++")
_NAME_AFFIX = re.compile(r"^(?:[-–—~*/ ]++|i\. ?[AV]\. |ppa\. )|\*$| \((?:she|he|they)/\w++\)$")
_NAME_WORD = re.compile(r"[^\W\d_]++(?:['’-][^\W\d_]++)*+|(?:[^\W\d_]\.)++|(?:Dr|Prof|Mrs?|Ms|Jr|Sr|Ing)\.")
_NAME_PARTICLES = {"de", "del", "la", "le", "van", "von", "der", "den", "da", "di", "dos", "du", "y", "bin", "al"}
_NAME_TITLES = {"Dr", "Prof", "Mr", "Mrs", "Ms", "Jr", "Sr", "Ing"}
_NAME_SEPARATOR = re.compile(r" [|•·/–—-] |, | (?=<)")
_CONNECTORS = _NAME_PARTICLES | {"of", "and", "for", "the", "at", "in", "und", "für", "des", "et", "do", "e"}
_SEGMENT_SEPARATOR = re.compile(r" [|•·/–—-] |\|")
_CONTACT_VALUE = re.compile(
    r"(?<![\w.+-])(?:mailto:)?[\w.+-]++@[\w.-]++|(?:https?://|www\.)[\w.-]++/?(?![^\s>)\]])|\[(?:EMAIL|PHONE)\]"
    r"|(?:https?://)?(?:www\.)?(?:linkedin|twitter|xing)\.com/\S++|(?<![\w.])[+(]{1,2}\d[\d ()./-]{6,}+"
    r"|(?<![\w.-])\d{2,5}[ .-]\d{3,4}[ .-]\d{3,4}(?![\d.])"
    rf"|\b(?:{phrases.CONTACT_LABEL})\b[.: ]{{1,4}}+\d[\d ()./-]{{6,}}+",
    re.I,
)
_CONTACT_LABEL_OR_PUNCTUATION = re.compile(rf"\b(?:{phrases.CONTACT_LABEL})\b|\bx?\d{{1,5}}\b|\W", re.I)
_AFFILIATION = re.compile(rf"\b(?:{phrases.JOB_TITLE})\b|\w,? (?:{phrases.COMPANY_SUFFIX})\.?$", re.I)
_REGISTRATION = re.compile(rf"(?:{phrases.COMPANY_REGISTRATION})\b(?:.*\d{{3}}| ?:)", re.I)
_STREET = re.compile(rf"^\d.*\b(?:{phrases.STREET_TYPE})\b|\b(?:{phrases.STREET_TYPE})\b[^\d]{{0,30}}\d", re.I)
_POSTAL_CODE = re.compile(r", [A-Z]{2} \d{5}\b|\b[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}\b|^(?:[A-Z]{1,2}-)?\d{4,5} [^\W\d]")
_POSTSCRIPT = re.compile(rf"[(*]?(?:{phrases.POSTSCRIPT})", re.I)
_NON_PERSON_WORDS = BRAND_WORDS | NON_NAME_WORDS | NON_PERSON_NOUNS
_INTRODUCTION = re.compile(r"(?:[:：]|\b(?:says?|reads?|shows?|(?:should|must) be|(?:ends?|ending) with|instead of))$")
_DECORATION = re.compile(r"[-_=*~ ]++|\[(?:cid|image):[^]]*+\]")


class Signature(NamedTuple):
    """The lines `range(start, end)` of a message, which have the form of a signature."""

    start: int
    end: int
    is_removable: bool
    """False if an informal sign-off is followed by neither a person's name nor contact details."""


def find_signature(raw_lines: Sequence[str]) -> Signature | None:
    """Return the signature among the `raw_lines` of one message, or None.

    The signature stops before the first line that is not recognizably part of one.
    """
    indices = [index for index, line in enumerate(raw_lines) if line.strip()]
    lines = [raw_lines[index].strip() for index in indices]
    for start in range(max(0, len(lines) - MAX_SIGNATURE_LINES), len(lines)):
        previous_line = lines[start - 1] if start else ""
        if _INTRODUCTION.search(
            previous_line[-MAX_LINE_LENGTH:]
        ):  # The sender is showing a signature or starting a list.
            continue
        if _LIST_ITEM.fullmatch(lines[start]) and not previous_line.endswith((".", "!", "?")):
            continue
        if signature := _match_signature(lines[start:], raw_lines[indices[start]] == DELIMITER):
            return Signature(indices[start], indices[start + signature.end - 1] + 1, signature.is_removable)
    return None


def is_postscript(line: str) -> bool:
    """Return whether the stripped `line` starts with "P.S." or another label of an afterthought."""
    return bool(_POSTSCRIPT.match(line))


def is_sign_off(line: str) -> bool:
    """Return whether the stripped `line` is a sign-off, with or without a name."""
    return bool(_SIGN_OFF.match(line)) and not starts_with_message_text([line])


def has_status_word(text: str) -> bool:
    """Return whether `text` has a word such as "still" or "failed", which no name or address contains."""
    return bool(_STATUS_WORD.search(text))


def starts_with_person_name(line: str) -> bool:
    """Return whether the first segment of `line` has a listed given name or an initial, and no other common word."""
    name = _NAME_SEPARATOR.split(_NAME_AFFIX.sub("", line), maxsplit=1)[0]
    words = [word for word in re.findall(r"[^\W\d_]+", name) if word not in _NAME_PARTICLES | _NAME_TITLES]
    keys = [word.lower() for word in words]
    if not keys or keys[0] in _NON_PERSON_WORDS or (len(keys) == 1 and keys[0] in AMBIGUOUS_NAMES):
        return False
    flags = [get_word_flags(key) for key in keys if len(key) > 1]
    if not flags or not NON_PERSON_NOUNS.isdisjoint(keys):
        return False
    name_flags = WordFlag.GIVEN_NAME | WordFlag.SURNAME
    first_flags = name_flags if len(keys[0]) == 1 else WordFlag.GIVEN_NAME
    return bool(flags[0] & first_flags) and all(flag & name_flags or not flag & WordFlag.COMMON for flag in flags)


def is_statement(line: str) -> bool:
    """Return whether the stripped `line` is a sentence, as opposed to a word, a name or a part of a signature."""
    if not starts_with_message_text([line]) or _is_name_line(line):
        return False
    if line.endswith(("。", "！", "？")):
        return True
    return len(line.split()) >= (2 if line.endswith((".", "!", "?")) else 3)


def starts_with_message_text(lines: Sequence[str]) -> bool:
    """Return whether the first non-blank line of the stripped `lines` is text and not the start of a signature."""
    line = next(filter(None, lines), "")
    if not line or _DECORATION.fullmatch(line):
        return False
    sign_off = _SIGN_OFF.match(line)
    return not sign_off or bool(sign_off["name"] and not _is_name(sign_off["name"]))


def _match_signature(lines: list[str], is_standard_delimiter: bool) -> Signature | None:
    """Match a signature that starts at the first of the non-blank `lines`."""
    has_delimiter = lines[0] == "--"
    index = int(has_delimiter)
    sign_off = _SIGN_OFF.match(lines[index]) if index < len(lines) else None
    if not (sign_off or has_delimiter):
        return None
    if is_standard_delimiter and len(lines) == 1:
        return Signature(0, 1, is_removable=True)
    is_unambiguous = is_standard_delimiter or bool(sign_off and (sign_off["formal"] or has_delimiter))
    if sign_off and sign_off["name"]:
        name = sign_off["name"]
    else:
        index += bool(sign_off)
        if sign_off and lines[index : index + 1] == ["--"]:
            index += 1
        name = lines[index] if index < len(lines) else ""
    has_comma = bool(sign_off and (sign_off["name"] or sign_off["punctuation"] == ","))
    is_lowercase_name = name.isalpha() and name.islower() and (has_comma or has_delimiter)
    if _STATUS_WORD.search(name) or not (_is_name_line(name) or (is_unambiguous and is_lowercase_name)):
        return None
    detail_count = _count_detail_lines(lines[index + 1 :])
    end = index + 1 + detail_count
    if lines[end:] == ["--"]:  # An empty signature element follows a typed sign-off.
        end += 1
    if is_unambiguous or (detail_count > 0 and any(map(_CONTACT_VALUE.search, lines[index:end]))):
        return Signature(0, end, is_removable=True)
    # "Thanks" above a capitalized word may be followed by a list. With a comma and nothing below, it is a sign-off.
    is_last = end == len(lines) or is_postscript(lines[end])
    if has_comma and (is_last or detail_count > 0):
        return Signature(0, end, is_removable=starts_with_person_name(name))
    return None


def _is_name_line(line: str) -> bool:
    """Return whether `line` is a name, a job title or contact details, or a name followed by those."""
    if not line or len(line) > MAX_LINE_LENGTH or _SIGN_OFF.match(line):
        return False
    if is_detail_line(line):
        return True
    name, *details = _NAME_SEPARATOR.split(_NAME_AFFIX.sub("", line), maxsplit=1)
    return _is_name(name) and all(map(is_detail_line, details))


def _is_name(text: str) -> bool:
    words = [word for word in text.split() if word not in _NAME_PARTICLES]
    return 0 < len(words) <= MAX_NAME_WORDS and all(word[0].isupper() and _NAME_WORD.fullmatch(word) for word in words)


def _count_detail_lines(lines: Sequence[str]) -> int:
    """Return how many leading `lines` are signature details.

    Capitalized lines such as a company name or a city count only if a recognized line follows them.
    """
    count = 0
    for index, line in enumerate(lines):
        if _STATUS_WORD.search(line) and not _REGISTRATION.match(line):
            break
        if is_detail_line(line):
            count = index + 1
        elif index - count >= 2 or not (
            _DECORATION.fullmatch(line) or _is_name(line.replace(",", "").replace("&", ""))
        ):
            break
    return count


def is_detail_line(line: str) -> bool:
    """Return whether `line` consists of a job title, a company, a postal address or contact details."""
    if len(line) > MAX_LINE_LENGTH:
        return False
    if _REGISTRATION.match(line):
        return True
    segments = [segment.strip(" *") for segment in _SEGMENT_SEPARATOR.split(line)]
    recognized = [_is_detail_segment(segment) for segment in segments]
    return any(recognized) and all(
        is_recognized or _is_name(segment) or _DOMAIN.fullmatch(segment)
        for is_recognized, segment in zip(recognized, segments, strict=True)
    )


def _is_detail_segment(segment: str) -> bool:
    remainder, value_count = _CONTACT_VALUE.subn(" ", segment)
    if value_count:
        return not _CONTACT_LABEL_OR_PUNCTUATION.sub("", remainder)
    if segment.endswith(("?", "!")) or ":" in segment:
        return False
    words = segment.split()
    # Romance job titles capitalize only the first word: "Responsable des achats".
    has_lowercase_word = any(
        word[0].islower() and word not in _CONNECTORS and previous not in ("de", "des", "du", "del")
        for previous, word in pairwise(["", *words])
    )
    if has_lowercase_word:
        return False
    has_digit = any(map(str.isdigit, segment))
    return bool(_STREET.search(segment) or _POSTAL_CODE.search(segment) if has_digit else _AFFILIATION.search(segment))
