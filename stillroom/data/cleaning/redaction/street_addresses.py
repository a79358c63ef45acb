"""Finds street addresses, together with the unit, city and postal code that follow them."""

import re
from http import HTTPStatus

from stillroom.data.cleaning.redaction.lexicon import WordFlag, get_word_flags
from stillroom.data.cleaning.redaction.spans import (
    PREFILTER_UPPERCASE,
    SPACED_LETTERS,
    UPPERCASE_LETTERS,
    RedactionRule,
    Spans,
    get_preceding_text,
)
from stillroom.data.cleaning.redaction.street_types import (
    AMBIGUOUS_STREET_TYPES,
    ENGLISH_HOMOGRAPHS,
    FRENCH_STREET_TYPES,
    GERMAN_LANDMARKS,
    GERMAN_LEADING_TYPES,
    GERMAN_PREPOSITIONS,
    LEADING_STREET_TYPES,
    STREET_SUFFIXES,
    STREET_TYPES,
    TECHNICAL_MODIFIERS,
    TECHNICAL_STREET_TYPES,
)
from stillroom.data.cleaning.redaction.word_lists import BRAND_WORDS, FUNCTION_WORDS, split_words

_LETTER = f"[{SPACED_LETTERS}]"
_START = rf"(?<![{SPACED_LETTERS}0-9_])"
_END = rf"(?![{SPACED_LETTERS}0-9_])"
_WORD = rf"(?:[dl]')?[{UPPERCASE_LETTERS}][{SPACED_LETTERS}'-]{{0,40}}+"
_PARTICLE = (
    r"(?:de|del|della|delle|dei|degli|di|du|des|da|do|dos|das|la|le|les|los|las|el|der|den|van|von|am|an|im|y|e"
    r"|upon|sur|dem|vor|zum|zur|aux?|et)"
)
_ABBREVIATION_PERIOD = r"(?:(?<=\b[A-Z])|(?<=\b(?:St|Dr|Mt|Ft|Jr|Sr))|(?<=\b(?:Sta|Sto|Sra|Ste|Gen))|(?<=\bNtra))\."
_NEXT_WORD = rf"(?:{_ABBREVIATION_PERIOD})?[ -](?:{_PARTICLE} ){{0,2}}{_WORD}"
_NAME = rf"{_WORD}(?:{_NEXT_WORD}){{0,3}}"
_DATE_IN_NAME = rf"(?:(?<=\b[Dd][ue])| d[ue]) [0-9]{{1,2}} (?:de )?{_WORD}(?: 1[89][0-9]{{2}}\b)?"
_STREET_NAME = rf"{_WORD}(?:{_NEXT_WORD}|{_DATE_IN_NAME}){{0,7}}"
"""A name that follows its street type. It may be long, or contain a date as in "Rue Du 8 Mai 1945"."""
_HOUSE_NUMBER = r"[0-9]{1,5}(?: ?[A-Za-z](?![A-Za-z']| [a-z]))?(?:[/-][0-9]{1,5}[A-Za-z]?){0,2}"
_NUMBER_START = rf"{_START}(?<![0-9][.,:])(?<![$€£/-])"
_NUMBER_END = rf"{_END}(?![.,:][0-9]|%)"

_POSTAL_CODE = (
    r"(?:[A-Z]{1,2}[0-9][A-Z0-9]? ?[0-9][A-Z]{2}|[A-Z][0-9][A-Z] ?[0-9][A-Z][0-9]|[0-9]{4} ?[A-Z]{2}"
    r"|(?:[A-Z]{1,2}-)?[0-9]{4,6}(?:-[0-9]{3,4})?|[0-9]{2}-[0-9]{3}|[0-9]{3} [0-9]{2})" + _NUMBER_END
)
_UNIT = (
    r"(?:(?i:apt|apartment|suite|ste|unit|flat|floor|fl|room|studio|building|bldg|piso|puerta|apto|appartamento|piano"
    r"|кв|корп|стр|оф)\.? ?#?|#)(?:[0-9]{1,5}[A-Za-z]?|[A-Z][0-9]{0,3})" + _END
)
_SEPARATOR = r"(?:,? {1,2}|,? ?\n|,| - )"
_POSTAL_LOCALITY = (
    rf"(?:{_SEPARATOR}(?:in )?{_NAME}){{1,3}}?{_SEPARATOR}{_POSTAL_CODE}|{_SEPARATOR}(?:in "
    rf"|à )?{_POSTAL_CODE},? {_NAME}"
    rf"|{_SEPARATOR}(?=[A-Z]){_POSTAL_CODE}"
)
_UNITS = re.compile(rf"(?: (?:[NS][EW]?|[EW]|North|South|East|West){_END}(?!'))?(?:\.?{_SEPARATOR}{_UNIT}){{0,2}}")
_POSTAL_TAIL = re.compile(rf"\.?(?:{_POSTAL_LOCALITY})")
_CITY_TAIL = re.compile(rf", {_NAME}(?:, [A-Z]{{2}})?(?=[.,;)\n]|\Z)")
_LEADING_UNIT = re.compile(rf"{_START}{_UNIT}{_SEPARATOR}\Z")

_ADDRESS_CUE = re.compile(
    r"(?:(?<!ip )(?<!mac )(?<!mail )(?<!memory )\b(?:\w*a[dn]{1,2}res+e?|anschrift|dirección|domicilio"
    r"|endereço|indirizzo"
    r"|street|адрес\w?)(?: (?:is|was|to|ist|lautet|est|es|é|è|now|should be|on file|line|has changed|changed)){0,3}"
    r"|\b(?:ship|deliver|send|sent|post|mail|mov|relocat|forward)\w*(?: \w+){0,3} to"
    r"|\b(?:liv|resid|stay|locat|based)\w* (?:at|on|in)|wohne(?: jetzt)? (?:in|am|im)(?: der)?|habite(?: au)?|vivo en"
    r"|moro n[ao]|abito in|woon (?:op|aan))[ \t:=\"'|]*\n?\Z",
    re.I,
)

_ORDINAL = r"[0-9]{1,3}(?:st|nd|rd|th)"
_NUMBER_FIRST = re.compile(
    rf"(?=[0-9]){_NUMBER_START}(?P<number>{_HOUSE_NUMBER}),? (?P<name>(?:[NSEW]\.? )?(?:(?:{_WORD}"
    rf"|{_ORDINAL})(?:(?<=\b[A-Z])\.|(?<=\bSt)\.)? ){{0,4}})"
    rf"(?P<last>{_WORD})(?![0-9])"
)
_LOWERCASE_NUMBER_FIRST = re.compile(
    rf"(?=[0-9]){_NUMBER_START}{_HOUSE_NUMBER},? (?P<name>(?:(?:{_LETTER}{{2,20}}"
    rf"|{_ORDINAL}) ){{1,3}}?)(?P<type>{STREET_TYPES}){_END}"
)
_STREET_TYPE = re.compile(
    rf"(?<= )(?:(?P<common>{STREET_TYPES})|(?P<technical>{TECHNICAL_STREET_TYPES})s?"
    rf"|(?:{AMBIGUOUS_STREET_TYPES}|{STREET_TYPES})s?){_END}",
    re.I,
)
_HTTP_STATUS_LINES = tuple(f"{status.value} {status.phrase}" for status in HTTPStatus)
_NUMBER_LABEL = re.compile(r"(?:\b[A-Z]\w*|\b(?:port|error|line|version|the|a|an|all|of|with)|#) \Z")
_YEAR = re.compile(r"(?:19|20)[0-9]{2}")
_ADDRESS_PREPOSITION = re.compile(r"\b(?:at|to|from|is|outside|on) \Z|: \Z")
_DEVICE_WORDS = {"hard", "usb", "flash", "disk", "ssd", "dvd", "cd", "thumb", "network", "shared", "wheel", "gb", "tb"}


def _extend_address(text: str, start: int, end: int) -> tuple[tuple[int, int], bool]:
    """Return the street at `text[start:end]` with its unit and locality, and whether it has a postal code or unit."""
    leading_unit = _LEADING_UNIT.search(text, max(0, start - 24), start)
    units = _UNITS.match(text, end)
    units_end = units.end() if units else end
    postal_tail = _POSTAL_TAIL.match(text, units_end)
    tail = postal_tail or _CITY_TAIL.match(text, units_end)
    span = (leading_unit.start() if leading_unit else start, tail.end() if tail else units_end)
    return span, bool(postal_tail or leading_unit or units_end > end + 6)


def _has_address_cue(text: str, offset: int) -> bool:
    return bool(_ADDRESS_CUE.search(get_preceding_text(text, offset, 50)))


def find_number_first_addresses(text: str, start: int, end: int) -> Spans:
    """Yield addresses such as "14 Vexmoor Lane" in `text[start:end]`."""
    for match in _NUMBER_FIRST.finditer(text, start, end):
        first_word = (match["name"] or match["last"]).split()[0].lower()
        if first_word in _DEVICE_WORDS:
            continue
        street_types = list(_STREET_TYPE.finditer(text, match.start("name") + bool(match["name"]), match.end()))
        street_type = street_types[-1] if street_types else None
        if street_type and not match["name"] and not (street_type["common"] and match["number"][-2:-1] == " "):
            street_type = None  # A type without a name, unless the name is a letter as in "12 C Street".
        is_common_type = street_type and street_type["common"]
        if not is_common_type and (first_word in _MONTHS or match[0].endswith(_HTTP_STATUS_LINES)):
            continue
        address_end = street_type.end() if street_type else match.end()
        span, has_details = _extend_address(text, match.start(), address_end)
        if street_type and is_common_type:
            is_address = first_word not in BRAND_WORDS or street_type[0].lower() != "drive" or has_details
        elif street_type:
            is_address = has_details or _is_ambiguous_street(match, street_type)
        else:
            is_address = has_details and bool(_FULL_LOCALITY.search(text, match.end(), span[1]))
        if (
            is_address
            or match["last"] == "Broadway"
            or (not match["last"].isupper() and _has_address_cue(text, span[0]))
        ):
            yield span


def _is_ambiguous_street(match: re.Match[str], street_type: re.Match[str]) -> bool:
    """Return whether the `_NUMBER_FIRST` `match` is an address although `street_type` has other meanings."""
    words, before = match["name"].split(), get_preceding_text(match.string, match.start(), 12)
    if words[0].lower() in BRAND_WORDS or words[0].isupper():
        return False
    if get_word_flags(words[0]) != WordFlag.COMMON:
        return True
    if street_type["technical"]:
        # "3 Access Points" and "100 Serial Ports" are quantities.
        is_quantity = street_type[0].endswith("s") and street_type[0] != street_type["technical"]
        if is_quantity or TECHNICAL_MODIFIERS.intersection(map(str.lower, words)):
            return False
    if _ADDRESS_PREPOSITION.search(before):
        return True
    is_plausible_number = not street_type["technical"] or len(match["number"]) > 1
    return is_plausible_number and not (_NUMBER_LABEL.search(before) or _YEAR.fullmatch(match["number"]))


_UNIT_PREFIX = r"(?:Flat|Apartment|Apt\.?|Studio) [0-9]{1,3}[A-Za-z]?"
_UNIT_FIRST = re.compile(
    rf"{_START}{_UNIT_PREFIX}(?:,? |,? ?\n)(?:{_WORD} ){{1,3}}(?i:(?:{STREET_TYPES}|{AMBIGUOUS_STREET_TYPES})s?){_END}"
)


def find_unit_first_addresses(text: str, start: int, end: int) -> Spans:
    """Yield addresses with a unit but no house number, such as "Flat 4, Vexmoor Court", in `text[start:end]`."""
    for match in _UNIT_FIRST.finditer(text, start, min(len(text), end + 80)):  # The street may be on the next line.
        is_product = match[0].startswith("Studio") and re.search(
            r"[A-Z]\w* \Z", get_preceding_text(text, match.start())
        )
        if match[0].split()[-1].istitle() and not is_product:
            yield _extend_address(text, *match.span())[0]


_MONTHS = split_words("""
    january february march april may june july august september october november december jan feb mar apr jun jul aug
    sep sept oct nov dec am pm utc gmt
""")
_FULL_LOCALITY = re.compile(r"[a-z],? [A-Z]{2,3} [0-9]{4,5}\b|[A-Z][0-9][A-Z0-9]? [0-9][A-Z][A-Z0-9]\b")


def find_lowercase_addresses(text: str, start: int, end: int) -> Spans:
    """Yield addresses such as "14 vexmoor lane" in `text[start:end]`."""
    for match in _LOWERCASE_NUMBER_FIRST.finditer(text, start, end):
        words = match["name"].lower().split()
        if _DEVICE_WORDS.intersection(words) or FUNCTION_WORDS.intersection(words):
            continue
        is_unambiguous = match["type"] in ("street", "avenue", "boulevard", "road", "lane", "crescent", "ave", "blvd")
        has_proper_noun = any(not get_word_flags(word) & WordFlag.COMMON for word in words)
        follows_preposition = get_preceding_text(text, match.start(), 4) in (" at ", " to ", " is ")
        if _has_address_cue(text, match.start()) or sum([is_unambiguous, has_proper_noun, follows_preposition]) >= 2:
            yield _extend_address(text, *match.span())[0]


_TYPE_FIRST = re.compile(
    rf"{_START}(?P<number>{_HOUSE_NUMBER}(?: (?:bis|ter))?,? )?(?:(?P<type>(?i:{LEADING_STREET_TYPES}))"
    r"(?:\.? |\.)|[Cc]/ ?|(?P<initial>C\. )|(?<=[0-9] )Sainte?[ -])"  # Quebec omits the type: "936 Saint-Denis".
    rf"(?:{_PARTICLE} ){{0,2}}(?:[0-9]{{1,2}} (?:de )?)?(?P<name>{_STREET_NAME})"
    rf"(?P<trailing_number>,? (?:(?:n[o°]?|núm|nr|No|д|дом)\.? ?|# ?)?{_HOUSE_NUMBER}{_NUMBER_END})?"
)
_LOWERCASE_FRENCH = re.compile(
    rf"{_NUMBER_START}[0-9]{{1,4}},? (?:rue|impasse|allée|chemin|quai) "
    rf"(?:{_PARTICLE} ){{0,2}}[{SPACED_LETTERS}'-]{{3,40}}"
)
_LOWERCASE_IBERIAN = re.compile(
    rf"{_START}(?i:calle|avenida|r[uú]a|paseo|travessa) (?:[{SPACED_LETTERS}'-]{{1,20}}+\.? ){{0,5}}"
    rf"[{SPACED_LETTERS}'-]{{2,20}}+, {_HOUSE_NUMBER}{_NUMBER_END}(?= ?[,.;)\n]|\Z| [^a-zà-ÿ])"
    rf"|{_START}(?:Calle|Avenida|R[uú]a|Paseo|Travessa) (?:[{SPACED_LETTERS}'-]{{1,20}}+\.? ){{0,5}}"
    rf"[{SPACED_LETTERS}'-]{{2,20}}+, {_HOUSE_NUMBER}{_NUMBER_END}"
)


def _has_type_first_form(match: re.Match[str]) -> bool:
    """Return whether the `_TYPE_FIRST` `match` has the house number or proper name that its street type requires."""
    words = match["name"].split()
    has_proper_name = words[0].lower() not in BRAND_WORDS and any(
        word.istitle() and get_word_flags(word) & (WordFlag.GIVEN_NAME | WordFlag.SURNAME) for word in words[:2]
    )
    if match["initial"]:  # "C." abbreviates "Calle", but is also an initial and a list marker.
        is_full_name = has_proper_name and len(words) > 1 and not get_word_flags(words[0]) & WordFlag.COMMON
        return bool(is_full_name and match["trailing_number"] and not _YEAR.search(match["trailing_number"]))
    if match["number"] or match["trailing_number"]:
        return True
    return has_proper_name and match["type"] in FRENCH_STREET_TYPES.split("|")


def find_type_first_addresses(text: str, start: int, end: int) -> Spans:
    """Yield addresses such as "12 rue de la Paix" and "Calle Mayor 5" in `text[start:end]`."""
    for match in _TYPE_FIRST.finditer(text, start, end):
        if not _has_type_first_form(match):
            continue
        span, has_details = _extend_address(text, *match.span())
        street_type, first_word = match["type"] or "", match["name"].split()[0]
        if street_type.lower() in ENGLISH_HOMOGRAPHS and not (has_details or _has_address_cue(text, span[0])):
            is_name = first_word.partition("'")[0].istitle() and first_word.lower() not in BRAND_WORDS
            if not is_name or (street_type in ("via", "al", "route") and not match["number"]) or street_type == "via":
                continue
        yield span
    for pattern in (_LOWERCASE_FRENCH, _LOWERCASE_IBERIAN):
        yield from (_extend_address(text, *match.span())[0] for match in pattern.finditer(text, start, end))


_TRAILING_NUMBER = rf",? ?(?:N[or][.:] ?)?(?P<number>{_HOUSE_NUMBER}){_NUMBER_END}"
_TYPE_LAST = re.compile(
    rf"{_START}(?:(?P<preposition>{GERMAN_PREPOSITIONS}) (?:[a-zäöü]{{2,12}}en )?)?"
    rf"(?:(?:Alte[rn]?|Neue[rn]?|Große[rn]?|Kleine[rn]?|Van|[{UPPERCASE_LETTERS}]{_LETTER}+er) "
    rf"|(?(preposition){_WORD} |(?!)))?"
    rf"(?P<street>(?:{_WORD} (?=[a-zú]|Cad|Sok|Bul|Stra(?:ß|ss)e|Weg|Allee|Platz|Gasse))?"
    rf"[{SPACED_LETTERS}][{SPACED_LETTERS}-]{{0,50}}+\.?){_TRAILING_NUMBER}"
)
_GERMAN_TYPE_FIRST = re.compile(
    rf"{_START}(?:{GERMAN_LEADING_TYPES}) (?:(?:{_PARTICLE} ){{0,2}}{_STREET_NAME}|[0-9]{{1,3}}[a-z]?(?= ))"
    + _TRAILING_NUMBER
)
_PRECEDING_WORD = re.compile(rf"{_START}({_WORD})(?:(?<=\bSt)\.)?[ -]\Z")
_NAME_MODIFIER = re.compile(r"Sint|St|Sankt|Korte|Lange|Oude|Nieuwe|(?:Ober|Unter|Hinter|Vorder|Recht|Link)e[rn]?")
_LANDMARK = re.compile(rf"(?:{GERMAN_LANDMARKS})\Z", re.I)
_POSTAL_CODE_AND_CITY = re.compile(rf",? ?\n?[0-9]{{4,5}} (?:[A-Z]{{2}} )?{_WORD}(?<=[a-z])")
_SUFFIXED_STREET = re.compile(rf"(?:{STREET_SUFFIXES})\Z", re.I)


def find_number_last_addresses(text: str, start: int, end: int) -> Spans:
    """Yield addresses such as "Hauptstraße 5" and "Am Markt 3, 12345 Berlin" in `text[start:end]`."""
    for match in _GERMAN_TYPE_FIRST.finditer(text, start, end):
        yield _extend_address(text, *match.span())[0]
    for match in _TYPE_LAST.finditer(text, start, end):
        street = match["street"]
        if _has_street_form(match):
            yield _extend_address(text, _find_name_start(text, match.start()), match.end())[0]
        elif street.istitle() and not (get_word_flags(street) & WordFlag.COMMON and _is_single_word(match)):
            span, _ = _extend_address(text, *match.span())
            if _POSTAL_CODE_AND_CITY.match(text, match.end(), span[1]) or _has_address_cue(text, span[0]):
                yield span


def _find_name_start(text: str, start: int) -> int:
    """Return the start of a street name whose last word is at `start`, such as "Sint Jansstraat", in `text`."""
    for _ in range(2):
        word = _PRECEDING_WORD.search(text, max(0, start - 30), start)
        if word is None or word[1].lower() in FUNCTION_WORDS or word[1].lower() in BRAND_WORDS:
            break
        flags = get_word_flags(word[1])
        if flags & WordFlag.COMMON and not (flags & WordFlag.GIVEN_NAME or _NAME_MODIFIER.fullmatch(word[1])):
            break
        start = word.start()
    return start


def _is_single_word(match: re.Match[str]) -> bool:
    return match.start("street") == match.start()


def _has_street_form(match: re.Match[str]) -> bool:
    """Return whether the name in the `_TYPE_LAST` `match` is a street regardless of its context."""
    street, flags = match["street"], get_word_flags(match["street"])
    if suffix := _SUFFIXED_STREET.search(street):
        is_noun = _is_single_word(match) and (flags & WordFlag.COMMON or suffix.start() == 0)  # "Zeile 140" is a line.
        is_gerund = street.endswith("ring") and (
            (len(street) <= 8 and flags) or not street.istitle() or street.endswith("String")
        )
        is_identifier = match[0][0].islower() and street.endswith(("str", "str."))
        is_line_number = street == "Zeile" and bool(match["preposition"])
        if len(match[0]) > 8 and not (is_noun or is_gerund or is_identifier or is_line_number):
            return True
    if not street.istitle():
        return False
    if landmark := _LANDMARK.search(street):
        has_house_number = match.start("number") > match.end("street") and not _YEAR.fullmatch(match["number"])
        is_compound = landmark.start() >= 4 and not flags and has_house_number
        if is_compound or (match["preposition"] and landmark.start() == 0):
            return True
    return not flags and match["preposition"] in ("Am", "An der", "An den", "Auf dem", "Zum")


_HAN = r"(?:(?![以的在是了为这们])[\u4e00-\u9fff々ヶ])"
"""A character of a Japanese place name, which excludes Chinese function words."""
_OTHER_ADDRESS = re.compile(
    rf"{_START}(?i:p\.? ?o\.? box|post office box|postfach|postbus|boîte postale|apartado(?: de correos)?|caixa postal)"
    rf" #?[0-9]{{1,6}}(?: [0-9]{{2}}){{0,2}}"
    # Chinese: district, street, number, building and room
    rf"|(?:(?![是在到往址寄住至为])[\u4e00-\u9fff]){{2,24}}(?:路|街|大道|巷|弄|胡同)"
    r"(?!的)[\u4e00-\u9fffA-Z]{0,3}?"
    r"(?:[0-9一二三四五六七八九十]{1,5}[号號段巷弄座])+(?:[\u4e00-\u9fff]{0,8}?[0-9A-Z]{1,5}(?:号楼|单元"
    r"|[栋幢室楼樓层座]))*"
    # Japanese: postal code, prefecture, municipality and block numbers
    rf"|(?:〒 ?[0-9]{{3}}-?[0-9]{{4}}\s?)?{_HAN}{{1,10}}[市区町村郡](?:{_HAN}|[ァ-ー]|[がのつ](?={_HAN})){{0,14}} ?"
    r"(?:[0-9一二三四五六七八九十]{1,3}丁目(?:[0-9]{1,4}(?:番地?|号|-)?){0,3}"
    r"|[0-9]{1,4}(?:-[0-9]{1,4}){1,3}|[0-9]{1,4}番地?(?:[0-9]{1,4}号?)?)"
    # Korean: province, district, road and building number
    r"|(?:[가-힣]{1,8}[시도구군읍면] ){1,4}[가-힣0-9]{1,12}[로길가동] ?[0-9]{1,5}(?:번?길 ?[0-9]{1,4})?(?:-[0-9]{1,4})?"
    r"(?:,? [0-9]{1,4}[동호층]){0,2}"
    # Arabic and Hebrew
    r"|[0-9]{1,4},? (?:شارع|طريق)(?: [\u0621-\u064a]{2,15}){1,3}"
    r"|(?:شارع|طريق|خیابان|רחוב)(?: [\u05d0-\u05ea\u0621-\u06cc]{2,15}){1,4},? (?:رقم |مبنى |پلاک )?[0-9]{1,4}"
)
_LABELLED_ADDRESS = re.compile(
    r"(?:(?:^|(?<=[\n,;.|\"] )|(?<=[\n\"]))(?:(?:home|postal|mailing|billing|shipping|delivery|street|new"
    r"|old|my)[ _]?)?"
    r"(?:address|adresse|anschrift|dirección|endereço|indirizzo|adres|адрес)|地址|住所|주소|العنوان|כתובת|पता|ที่อยู่)"
    r"\"? ?[:\t]\s{0,4}\"?(?P<value>[^\n\"|;。\0]{6,120})",
    re.I,
)


def find_other_addresses(text: str, start: int, end: int) -> Spans:
    """Yield post office boxes, and East Asian, Arabic and Hebrew addresses, in `text[start:end]`."""
    return (_extend_address(text, *match.span())[0] for match in _OTHER_ADDRESS.finditer(text, start, end))


def find_labelled_addresses(text: str, start: int, end: int) -> Spans:
    """Yield the value of each "Address:" field in `text[start:end]` that has words and a house number."""
    for match in _LABELLED_ADDRESS.finditer(text, start, min(len(text), end + 124)):
        value = re.split(r"(?<=[\w]{4})\. |[,.] \w+:|(?<=[号室]),", match["value"], maxsplit=1)[0].rstrip(" .,")
        is_technical = re.search(r"[@=<>\\_]|://|0x|[0-9]\.[0-9]|[0-9A-Fa-f]:[0-9A-Fa-f]|\w\.[a-z]{2}", value)
        has_words = len(re.findall(r"[^\W\d]{2,}", value)) >= 2 or not value.isascii()
        if has_words and re.search("[0-9]", value) and not is_technical and len(value.split()) <= 14:
            yield match.start("value"), match.start("value") + len(value)


RULES = [
    RedactionRule("ADDRESS", rf"[0-9](?:[A-Za-z]|st|nd|rd|th)?,? {PREFILTER_UPPERCASE}", find_number_first_addresses),
    RedactionRule("ADDRESS", _UNIT_PREFIX, find_unit_first_addresses),
    RedactionRule("ADDRESS", rf" (?:{STREET_TYPES})\b", find_lowercase_addresses),
    RedactionRule(
        "ADDRESS",
        rf"(?:^|[^A-Za-z])(?:(?i:{LEADING_STREET_TYPES.replace(r'\w', '.')})(?:\.? |\.)"
        rf"|[Cc]/ ?|C\. |Sainte?[ -])(?:[a-z0-9]+[ '])?(?:[a-z]+[ '])?(?:[a-z]')?{PREFILTER_UPPERCASE}"
        r"|[0-9],? (?:rue|impasse|allée|chemin|quai) |(?i:\b(?:calle|avenida|r[uú]a|paseo|travessa) )",
        find_type_first_addresses,
    ),
    RedactionRule(
        "ADDRESS",
        rf"(?i:{STREET_SUFFIXES}|{GERMAN_LANDMARKS}),? ?(?:N[or][.:] ?)?[0-9]"
        rf"|[0-9] ?[a-z]?,? [0-9]{{4,5}} {PREFILTER_UPPERCASE}|(?i:adres|anschrift|wohne|woon)"
        rf"|(?:Am|An de[rn]|Auf dem|Zum) (?:\S+en )?{PREFILTER_UPPERCASE}|(?:{GERMAN_LEADING_TYPES}) ",
        find_number_last_addresses,
    ),
    RedactionRule(
        "ADDRESS",
        r"(?i)(?:o\.? box|office box|postfach|postbus|postale?|apartado|correos) #?[0-9]"
        r"|[路街道巷弄同市区町村郡로길동가]|شارع|طريق|خیابان|רחוב",
        find_other_addresses,
    ),
    RedactionRule(
        "ADDRESS",
        r"(?i)(?:address|adresse|anschrift|dirección|endereço|indirizzo|adres|адрес|地址|住所|주소|العنوان"
        r"|כתובת|पता|ที่อยู่)\"? ?[:\t]",
        find_labelled_addresses,
    ),
]
