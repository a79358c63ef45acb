"""Find a company's statutory footer: a paragraph that states only its register, registration numbers and office."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from stillroom.data.cleaning import mail_phrases as phrases
from stillroom.data.cleaning.signatures import has_status_word, is_detail_line

_REGISTER = (
    r"registered (?:in|office)|sitz der gesellschaft|amtsgericht|registergericht|handelsregister|siège social"
    r"|au capital|registro mercantil|sede legale|statutair gevestigd"
)
PREFILTER_PATTERN = _REGISTER
MAX_FOOTER_CHARACTERS = 600

_REGISTER_FIELD = re.compile(rf"\b(?:{_REGISTER})\b", re.I)
_FIELD = re.compile(
    rf"\b(?:{_REGISTER}|{phrases.COMPANY_REGISTRATION}|(?:registration|registered|reg\.?) (?:no|number)|vat reg\w*"
    r"|(?:no\.?|number)(?=:? ?[A-Z]{0,2}\d{6})|hr[ab]|vorstand|rcs|siren|tva|cif|p\. ?iva|btw)\b",
    re.I,
)
_REGISTRATION_NUMBER = re.compile(r"\d{4}|\d{3} \d{3}")
_FORMULA_WORD = re.compile(
    r"is|an?|and|at|in|of|the|with|under|its|whose|private|public|limited|company|plc|registered|registration|office"
    r"|address|number|no|de[rs]?|und|am|au|du|la|le|rue|avenue|capital|social|euros|siège|inscrita|en|el|legale|te"
    r"|statutair|gevestigd"
)
_SEGMENT_SEPARATOR = re.compile(r" [|•·–—-] |(?<!\b[A-Z])(?<!\b(?:No|Nr|Dr|St))\. (?=[A-Z])|\n")
_COMPANY_DETAILS_MENTION = re.compile(
    r"\b(?:vat|regist\w+|compan(?:y|ies)|details|supplier|vendor|billing|invoices?|footer|signature|imprint|below"
    r"|following|firm\w+|\w*daten|rechnung\w*|impressum|société|coordonnées|factur\w+|empresa|datos)\b|[:：]\s*\Z",
    re.I,
)


def find_company_footers(lines: Sequence[str]) -> Iterator[range]:
    """Yield the indices of each footer among the `lines` of one message.

    Company details are the subject matter if they come first, or if the text above introduces or mentions them.
    """
    if not _REGISTER_FIELD.search("\n".join(lines)):
        return
    has_text_above = False
    for has_text, group in groupby(range(len(lines)), key=lambda index: bool(lines[index].strip())):
        if not has_text:
            continue
        indices = list(group)
        paragraph = "\n".join(lines[index].strip() for index in indices)
        if has_text_above and _is_company_footer(paragraph):
            yield range(indices[0], indices[-1] + 1)
        elif _COMPANY_DETAILS_MENTION.search(paragraph):
            return
        has_text_above = True


def _is_company_footer(paragraph: str) -> bool:
    if len(paragraph) > MAX_FOOTER_CHARACTERS or "?" in paragraph or "!" in paragraph:
        return False
    if not (_REGISTER_FIELD.search(paragraph) and _REGISTRATION_NUMBER.search(paragraph)):
        return False
    segments = [segment for segment in _SEGMENT_SEPARATOR.split(paragraph) if segment.strip("-_=* ")]
    return len(_FIELD.findall(paragraph)) >= 2 and all(map(_is_footer_segment, segments))


def _is_footer_segment(segment: str) -> bool:
    """Return whether `segment` is a registration field without free text, or a company name, address or contact."""
    if not _FIELD.search(segment):
        return is_detail_line(segment) and not has_status_word(segment)
    words = re.findall(r"\w+", segment)
    free_words = [word for word in words if not _FORMULA_WORD.fullmatch(word.lower())]
    return all((word[0].isupper() or word[0].isdigit()) and not has_status_word(word) for word in free_words)
