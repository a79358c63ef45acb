"""Finds phone numbers by their format, by a label, or by a numbering plan and a nearby keyword."""

import re

import phonenumbers

from stillroom.data.cleaning.prefilter import Prefilter
from stillroom.data.cleaning.redaction.spans import (
    NUMBER_END,
    NUMBER_START,
    RedactionRule,
    Spans,
    extract_digits,
    get_preceding_text,
    has_technical_label,
)

NUMBERING_PLAN_REGIONS = ("US", "GB", "DE", "FR", "ES", "IT", "IN", "CN", "BR", "RU", "PL")
"""A number without a label or a typical format must be valid in one of these regions."""

_DIGIT_RUN = re.compile(r"[0-9(+][0-9 ()./+-]{5,}+")
_TIMESTAMP = re.compile(r"(?:19|20)\d\d([./-])\d\d\1\d\d(?: \d\d)? ?")
_EXTENSION = r"(?:[ ]?(?:x|ext\.?)[ ]?[0-9]{1,5})?"
_INTERNATIONAL_NUMBER = re.compile(
    r"(?=[(+])(?<![0-9+])(?<![0-9][eE])(?P<number>(?:\(\+[1-9][0-9]{0,2}\)|\+ ?[1-9])"
    rf"(?:(?: ?[./-] ?| )?(?:\([0-9]{{1,5}}\) ?)?[0-9]){{5,14}}){_EXTENSION}{NUMBER_END}"
)
_NATIONAL_NUMBER = re.compile(
    rf"""(?=[0-9(]){NUMBER_START}(?<![0-9][:/])(?:
        (?:(?:00)?1[-. ]?)?(?:\([0-9]{{3}}\)[ -]?[0-9]{{3}}(?:[ ]-[ ]|[-. ])?
                             |[0-9]{{3}}(?:[-. /][0-9]{{3}}[-. ]|[ ]-[ ][0-9]{{3}}[ ]-[ ]))[0-9]{{4}}  # USA
      | 0[1-9](?P<gap>[ .-])[0-9]{{2}}(?:(?P=gap)[0-9]{{2}}){{3}}  # France
      | (?P<trunk>(?:\(0[0-9]{{1,5}}\)[ ]?|(?:0|00)[1-9][0-9]{{0,4}}(?:[ ]?[/-][ ]?|[ ](?:\(0\)[ ]?)?))
                  [0-9]{{1,9}}(?:[ -][0-9]{{2,8}}){{0,4}})  # trunk prefix 0, as in most countries
      | (?<!/)(?!0123456789)0[1-9][0-9]{{8,9}} | 01[5-7][0-9]{{9}}  # no separators; padded ids have more zeros
      | [6-9][0-9]{{2}}(?:[ ][0-9]{{2}}){{3}} | [6-9][0-9]{{2}}[ ][0-9]{{3}}[ ](?!000)[0-9]{{3}}  # Spain
      | 9[0-9][ ][0-9]{{3}}(?:[ ][0-9]{{2}}){{2}}
      | 1[3-9][0-9][ -][0-9]{{4}}[ -][0-9]{{4}} | (?<=[\u4e00-\u9fff])1[3-9][0-9]{{9}}  # China
      | \([1-9][0-9]\)[ ][0-9]{{4,5}}[ -][0-9]{{4}}  # Brazil, Mexico
      | 8[ ]?\([0-9]{{3}}\)[ ]?[0-9]{{3}}(?:[ -]?[0-9]{{2}}){{2}}
      | 8[ ][0-9]{{3}}[ ][0-9]{{3}}(?:-[0-9]{{2}}){{2}}  # Russia
    ){_EXTENSION}{NUMBER_END}""",
    re.X,
)
_PHONE_NOUN = (
    r"(?<![a-z])(?:(?:tele|cell|i)?phone|t[eé]l(?:[eé](?:f[oóa]+n[oe]?|phone))?|tfno|tlf|mob(?:ile?|iel)?|m[oó]vil"
    r"|cell?ular?e?|cell|fax|handy|portable|whatsapp|landline|(?:telefoo?n|ruf|handy)nummer|durchwahl|hotline|sms"
    r"|puhelin|тел(?:ефон\w{0,2})?|моб(?:ильный)?|τηλ\w{0,5})(?![a-z])"
    r"|电话|手机|電話|手機|携帯|連絡先|전화|휴대폰|연락처|هاتف|جوال|موبايل|تلفن|טלפון|נייד|फ़?ोन|मोबाइल|โทร"
    r"|เบอร์|điện thoại"
)
_CALL_PHRASE = (
    r"\b(?:dial|ring|(?:my|his|her|contact|callback|new|direct|home|work) (?:number|line)"
    r"|(?:call|text|reach|contact|ring|hold of)(?: (?:me|us|him|her|them|back)){1,2}|call|appelez(?:-moi)?"
    r"|ll[aá]m[ae](?:me)?"
    r"|mi n[uú]mero|mon num[eé]ro|meine nummer|erreichbar|мой номер|رقمي)"
)
_PHONE_LABEL = re.compile(
    rf"(?:(?:{_PHONE_NOUN}|{_CALL_PHRASE}|\bph)"
    r"(?:[ ._-]{0,2}(?:(?:number|no|nr|is|at|on|ist|unter|est|au|le|es|al)\b|号码|號碼|番号|번호"
    r"|[是は는은])| \(\w+\)){0,3}"
    r"|(?<![\w:.-])(?-i:[MTPFC])[:.])[\s.:=\"'#*|\\]{0,16}\Z",
    re.I,
)
_TRAILING_PHONE_LABEL = re.compile(
    rf" ?\((?:{_PHONE_NOUN}|home|work|office|direct|[mhw])\)| (?:is|was) (?:\w+ ){{1,3}}?(?:{_PHONE_NOUN})"
    r"| is (?:my|his|her|our) (?:\w+ )?(?<!order )(?<!case )(?<!ticket )number",
    re.I,
)
_PHONE_KEYWORD = re.compile(
    rf"{_PHONE_NOUN}|{_CALL_PHRASE}|\b(?:call(?:ed|ing|back)|phoned|rang|texted|reach(?:ed|able)?|voicemail|anruf)",
    re.I,
)
# Without its boundary assertions, the pattern is a superset that RE2 can search for.
_PHONE_KEYWORD_PREFILTER = Prefilter(["(?i)" + re.sub(r"\(\?<?!\[a-z\]\)|\\b", "", _PHONE_KEYWORD.pattern)])
_ANY_NUMBER = re.compile(rf"(?=[0-9(]){NUMBER_START}\(?[0-9](?:[ ()./-]{{0,3}}[0-9]){{6,14}}{_EXTENSION}{NUMBER_END}")
_DATE_OR_DECIMAL = re.compile(
    r"\b(?:19|20)\d\d([./-])\d\d?\1\d\d?\b|^\d\d?([./ -])\d\d?\2(?:19|20)\d\d\b"
    r"|^\+? ?\d+\.\d+$|^\d{1,3}(?:\.\d{1,3}){3}(?:[/-]\d{1,3})?$"
)
_UNIT = re.compile(r" ?(?:[%€$£]|(?:bytes|[kKMG]i?B|ms|ns|EUR|USD|rows|records)\b)")


def find_phone_numbers(text: str, start: int, end: int) -> Spans:
    """Yield the phone numbers in `text[start:end]`."""
    for digit_run in _DIGIT_RUN.finditer(text, start, end):
        if not _TIMESTAMP.fullmatch(digit_run[0]):
            # The margin holds an extension, and the characters that `NUMBER_END` inspects.
            yield from _find_in_digit_run(text, digit_run.start(), min(end, digit_run.end() + 16))


def _find_in_digit_run(text: str, start: int, end: int) -> Spans:
    for match in _INTERNATIONAL_NUMBER.finditer(text, start, end):
        if _is_international_number(match["number"]) and not _UNIT.match(text, match.end()):
            yield match.span()
    for match in _NATIONAL_NUMBER.finditer(text, start, end):
        is_table_cell = match[0].replace(" ", "").isdigit() and re.search(
            r"(?:^|\s)[0-9]+ +\Z", get_preceding_text(text, match.start())
        )
        has_invalid_length = match["trunk"] and not 10 <= len(extract_digits(match["trunk"])) <= 15
        if not (is_table_cell or has_invalid_length or _is_other_number(match)):
            yield match.span()
    for match in _ANY_NUMBER.finditer(text, start, end):
        if not _DATE_OR_DECIMAL.search(match[0]) and _has_phone_context(match):
            yield match.span()


def _is_international_number(number: str) -> bool:
    if len(extract_digits(number)) < (10 if number[1:].strip().isdigit() else 8):
        return False
    if number.startswith("+ ") and not re.match(r"\+ \d{1,3}[ (]", number):  # an addition
        return False
    is_ambiguous = _DATE_OR_DECIMAL.search(number) or re.fullmatch(r"\+\d{1,3}([ .])\d{3}(?:\1\d{3})*(?:\1)000", number)
    return not is_ambiguous or _is_valid_number(number, None)


def _is_other_number(match: re.Match[str]) -> bool:
    text = match.string
    return bool(
        has_technical_label(text, match.start()) or _UNIT.match(text, match.end()) or _DATE_OR_DECIMAL.search(match[0])
    )


def _has_phone_context(match: re.Match[str]) -> bool:
    text = match.string
    window_start, window_end = max(0, match.start() - 60), match.end() + 40
    may_have_keyword = _PHONE_KEYWORD_PREFILTER.match_patterns(text[window_start:window_end])
    if not (may_have_keyword and _PHONE_KEYWORD.search(text, window_start, window_end)):
        before = get_preceding_text(text, match.start(), 8)
        return bool(_PHONE_LABEL.search(before) or _TRAILING_PHONE_LABEL.match(text, match.end()))
    if _PHONE_LABEL.search(get_preceding_text(text, match.start(), 40)) or _TRAILING_PHONE_LABEL.match(
        text, match.end()
    ):
        return True
    is_standalone = not re.fullmatch(r"[/=:@\[]", get_preceding_text(text, match.start(), 1))
    if not is_standalone or len(extract_digits(match[0])) < 9 or _is_other_number(match):
        return False
    return any(_is_valid_number(match[0], region) for region in NUMBERING_PLAN_REGIONS)


def _is_valid_number(number: str, region: str | None) -> bool:
    try:
        return phonenumbers.is_valid_number(phonenumbers.parse(number, region))
    except phonenumbers.NumberParseException:
        return False


RULES = [RedactionRule("PHONE", r"(?:[0-9][ ()./-]{0,3}){6}[0-9]", find_phone_numbers)]
