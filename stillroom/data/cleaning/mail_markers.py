"""Find the lines with which a mail client introduces another message: headers, attributions and `>` quotes.

This module only recognizes them. `mail.py` decides what may be removed.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from stillroom.data.cleaning import mail_phrases as phrases
from stillroom.data.cleaning.signatures import is_sign_off

PREFILTER_PATTERN = (
    rf"(?:{phrases.WROTE})[^\n]*(?:[:：]|---)[\s\xa0]*$|@[^\s@]+>[^\n]*[:：]\s*$|{phrases.REPLY_ABOVE}"
    rf"|{phrases.FORWARDED_MESSAGE}|^[>*\s]*(?:{phrases.SENDER_FIELD}|{phrases.TICKET_ID_FIELD})[*\s\xa0]*[:：]"
)
MAX_MARKER_LENGTH = 400
"""A longer line is never an attribution or a separator, which bounds the work per line."""
MAX_HEADER_LINES = 100

HORIZONTAL_RULE = re.compile(r"[-_=*]{2,}+$")
_SEPARATOR = re.compile(
    rf"(?:[-_=* ]{{2,}}+)?(?:(?P<forward>{phrases.FORWARDED_MESSAGE}|forwarded by .*(?=---))"
    rf"|{phrases.ORIGINAL_MESSAGE}) ?(?:[-_=*]{{2,}}+|[:：])$",
    re.I,
)
_REPLY_ABOVE = re.compile(rf"[-#=_*]{{2}}.{{0,80}}(?:{phrases.REPLY_ABOVE}).{{0,80}}$", re.I)
_COMMENT_STAMP = re.compile(r"[^,]{1,80}+, [\w. ]{3,20}+, (?:\d{4},? )?\d\d?:\d\d(?: [\w+:-]{2,9}+){0,2}$")
_FIELD = re.compile(
    rf"\**+(?:(?P<sender>{phrases.SENDER_FIELD})|(?P<sent>{phrases.SENT_FIELD})|(?P<date>{phrases.DATE_FIELD})"
    rf"|(?P<subject>{phrases.SUBJECT_FIELD})|(?P<other>{phrases.OTHER_FIELD})|(?P<transport>{phrases.TRANSPORT_FIELD})"
    rf"|(?P<ticket_id>{phrases.TICKET_ID_FIELD})|(?P<ticket>{phrases.TICKET_FIELD}))\**+ ?[:：]\**+ *+",
    re.I,
)
_SUBJECT_TAGS = r"(?:\[[^]]{0,80}+\] ?){0,3}"
REPLY_SUBJECT = re.compile(rf"{_SUBJECT_TAGS}(?:{phrases.REPLY_PREFIX}) ?[:：]", re.I)
FORWARD_SUBJECT = re.compile(rf"{_SUBJECT_TAGS}(?:{phrases.FORWARD_PREFIX}) ?[:：]", re.I)
_PREFIXED_SUBJECT = re.compile(
    rf"{_SUBJECT_TAGS}(?:{phrases.REPLY_PREFIX}|{phrases.FORWARD_PREFIX}|{phrases.AMBIGUOUS_PREFIX}) ?[:：]", re.I
)
_WROTE = re.compile(phrases.WROTE)
_ON_DATE = re.compile(rf"-*+ ?(?:{phrases.ON_DATE}) |\d{{1,4}}[./年년-] ?\d")
_SOFTWARE_WROTE = re.compile(
    r"\b(?:(?:the|our|my|a|der|das|die|le|la|el) [a-zé]+|it) (?:wrote|writes|a écrit|escribió)"
)
_ADDRESS = re.compile(r"\w@[\w-]++\.\w|\[EMAIL\]")
_TIME = re.compile(r"(?<!\d)\d\d?[:h]\d\d|(?<![\d.])\d\d?\.\d\d(?![.\d])")
_DATE = re.compile(r"(?<!\d)(?:(?:199|20\d)\d|\d\d?[./-]\d\d?[./-]\d\d)(?!\d)")
_INTRODUCES_OUTPUT = re.compile(r"(?:[:：]|\b(?:is|was|says?|reads?|shows?|gives?|prints?|ran|run|get|got|typed))$")
_MENTIONS_OUTPUT = re.compile(
    r"\b(?:errors?|warnings?|messages?|output|logs?|trace\w*|prompt|dialog|pop-?up|command|this|following|here"
    r"|\w*meldung|fehler|erreur|mensaje)\b",
    re.I,
)
_PROGRAM_OUTPUT = re.compile(
    r"\b(?:ERR(?:OR)?|WARN(?:ING)?|FATAL|CRITICAL|DEBUG|INFO|FAIL(?:ED)?|Traceback)\b|\w(?:Error|Exception)\b"
    r"|(?i:error|fatal|warning)(?::| [A-Z]{0,4}\d)|\d:\d\d:\d\d|\b0x[\da-fA-F]|^[> ]++(?:[$#] |at \S+\()"
)
_FAREWELL = re.compile(r"> ?(?:good)?bye[.!]?$", re.I)
_CORRESPONDENCE = re.compile(
    rf"[?？]$|^> ?>|^> ?(?:{phrases.GREETING})\b|\b(?:{phrases.FIRST_PERSON}|me|(?:can|could) you)\b", re.I
)


class MarkerType(Enum):
    """What a marker introduces."""

    HEADER = auto()
    """A From/Date/Subject block. The message that follows has no quote prefix."""
    ATTRIBUTION = auto()
    """An "On Monday, Ann wrote:" line. The message that follows has no quote prefix."""
    QUOTE = auto()
    """Lines with a `>` prefix that an attribution or a header identifies as mail."""
    HELP_DESK = auto()
    """A help desk's "reply above this line", or the author and time of a comment below it."""


@dataclass(frozen=True)
class Marker:
    """The lines `range(start, end)` of a document."""

    type: MarkerType
    start: int
    end: int
    quote_start: int = 0
    """The first line of a `QUOTE` that has the `>` prefix."""
    is_forward: bool = False
    is_reply: bool = False
    """Mail clients write this marker only when replying, never when forwarding."""
    is_client_generated: bool = True
    """False for a header that a person may have typed or pasted."""
    sender: str = ""
    recipients: str = ""
    subject: str = ""
    subject_position: tuple[int, int] | None = None
    """The index of the subject's line, and the length of the value that ends that line."""


class _Field(NamedTuple):
    line_index: int
    value: str


def find_markers(lines: Sequence[str]) -> Iterator[Marker]:
    """Yield the markers among the stripped `lines`, in order and without overlaps."""
    index, previous_line = 0, ""
    has_quote = has_help_desk_marker = is_below_quote = False
    while index < len(lines):
        line, end = lines[index], index + 1
        marker = None
        if line.startswith(">"):
            end = _find_quote_end(lines, index)
            marker = _match_quote(lines, index, end)
            if not marker and has_quote and _is_quote_continuation(lines[index:end], previous_line, is_below_quote):
                marker = Marker(MarkerType.QUOTE, index, end, quote_start=index, is_reply=True)
        elif line:
            is_below_rule = bool(HORIZONTAL_RULE.match(previous_line))
            is_comment = has_help_desk_marker and is_below_rule and _COMMENT_STAMP.match(line)
            if is_comment or _REPLY_ABOVE.match(line):
                marker = Marker(MarkerType.HELP_DESK, index, end, is_reply=True)
            else:
                marker = _match_attribution(lines, index)
                is_inside_field_block = index > 0 and _FIELD.match(lines[index - 1])
                if not marker and not is_inside_field_block:
                    marker = _match_header(lines, index, is_below_rule)
        if marker:
            has_quote |= marker.type is MarkerType.QUOTE
            has_help_desk_marker |= marker.type is MarkerType.HELP_DESK
            end = marker.end
            yield marker
        if line:
            is_below_quote = marker is not None and marker.type is MarkerType.QUOTE
        previous_line = lines[end - 1][-MAX_MARKER_LENGTH:] or previous_line
        index = end


def skip_blank_lines(lines: Sequence[str], index: int) -> int:
    """Return the index of the first non-blank line at or after `index`, or `len(lines)`."""
    while index < len(lines) and not lines[index]:
        index += 1
    return index


def _find_quote_end(lines: Sequence[str], index: int) -> int:
    while index < len(lines) and lines[index].startswith(">"):
        index += 1
    return index


def _is_quote_continuation(block: Sequence[str], previous_line: str, is_below_quote: bool) -> bool:
    """Return whether the `>` lines of `block` continue an earlier quote.

    A ">" also marks pasted output, a shell prompt and a line of a diff, so below an answer the block must read as mail.
    """
    lines = [line[:MAX_MARKER_LENGTH] for line in block]
    if (
        lines[0].startswith(">>>")
        or _INTRODUCES_OUTPUT.search(previous_line)
        or any(map(_PROGRAM_OUTPUT.search, lines))
    ):
        return False
    if is_below_quote or any(_FAREWELL.match(line) or is_sign_off(line.lstrip("> ")) for line in lines):
        return True
    return not _MENTIONS_OUTPUT.search(previous_line) and any(map(_CORRESPONDENCE.search, lines))


def _match_quote(lines: Sequence[str], start: int, end: int) -> Marker | None:
    """Match a quote whose attribution or header is itself quoted, as Apple Mail and Hotmail write it."""
    unquoted = [line[1:].strip() for line in lines[start : min(end, start + MAX_HEADER_LINES)]]
    index = skip_blank_lines(unquoted, 0)
    if index == len(unquoted):
        return None
    inner = _match_attribution(unquoted, index) or _match_header(unquoted, index)
    if not inner or not inner.is_client_generated:
        return None
    return replace(inner, type=MarkerType.QUOTE, start=start, end=end, quote_start=start, subject_position=None)


def _match_attribution(lines: Sequence[str], start: int) -> Marker | None:
    end = _find_attribution_end(lines, start)
    if end is None:
        return None
    text = " ".join(lines[start:end])
    if len(text) > MAX_MARKER_LENGTH or _SOFTWARE_WROTE.search(text):
        return None
    has_address, has_date, has_time = (bool(pattern.search(text)) for pattern in (_ADDRESS, _DATE, _TIME))
    has_verb = bool(_WROTE.search(text))
    quote_start = skip_blank_lines(lines, end)
    if quote_start < len(lines) and lines[quote_start].startswith(">"):
        if has_verb:
            is_attribution = has_address or has_time or (has_date and bool(_ON_DATE.match(text)))
        else:
            is_attribution = has_address and has_date and has_time and "<" in text
        if is_attribution:
            quote_end = _find_quote_end(lines, quote_start)
            return Marker(MarkerType.QUOTE, start, quote_end, quote_start=quote_start, is_reply=True)
    elif has_verb and has_address and (has_date or has_time) and "<" in text:
        return Marker(MarkerType.ATTRIBUTION, start, end, is_reply=True)
    return None


def _find_attribution_end(lines: Sequence[str], start: int) -> int | None:
    """An attribution ends with a colon. One that starts with a date may be wrapped over three lines."""
    max_line_count = 3 if _ON_DATE.match(lines[start]) and _DATE.search(lines[start], 0, MAX_MARKER_LENGTH) else 1
    for index, line in enumerate(lines[start : start + max_line_count], start):
        if not line or line.startswith(">") or (index > start and _ON_DATE.match(line)):
            return None
        if line.endswith((":", "：", "---")):
            return index + 1
        if line.endswith((".", "!", "?")) or not (_TIME.search(line, 0, MAX_MARKER_LENGTH) or _ADDRESS.search(line)):
            return None
    return None


def _match_header(lines: Sequence[str], start: int, is_below_rule: bool = False) -> Marker | None:
    separator = _SEPARATOR.match(lines[start]) if len(lines[start]) <= MAX_MARKER_LENGTH else None
    is_forward = bool(separator and separator["forward"])
    first_field = skip_blank_lines(lines, start + 1) if separator else start
    fields, end = _read_fields(lines, first_field)
    if not (fields or separator):
        return None
    values = {field_type: field.value[:MAX_MARKER_LENGTH] for field_type, field in fields.items()}
    subject = values.get("subject", "")
    subject_position = (fields["subject"].line_index, len(fields["subject"].value)) if subject else None
    if "ticket_id" in fields and "ticket" in fields and end - first_field >= 3 and "sender" not in fields:
        return Marker(MarkerType.HEADER, start, end, is_client_generated=False, subject_position=subject_position)
    if "sender" not in fields:
        return Marker(MarkerType.HEADER, start, start + 1, is_forward=True) if is_forward else None

    sender = values["sender"]
    timestamp = values.get("sent") or values.get("date", "")
    has_address = bool(_ADDRESS.search(sender))
    has_timestamp = bool(_TIME.search(timestamp) or _DATE.search(timestamp))
    # Outlook omits the address of a sender in the same organization. Its field order identifies it instead.
    has_outlook_layout = list(fields)[:3] == ["sender", "sent", "other"] and ("subject" in fields or is_below_rule)
    has_subject_prefix = bool(_PREFIXED_SUBJECT.match(subject))
    has_full_name = " " in sender and not sender[0].islower()
    is_outlook_header = has_outlook_layout and (has_address or has_subject_prefix or (has_timestamp and has_full_name))
    if not (separator or is_outlook_header or (has_address and len(fields) >= 3)):
        return None
    is_followed_by_blank_line = end == len(lines) or not lines[end]
    is_complete = is_outlook_header or (has_timestamp and ("subject" in fields or "sent" in fields))
    return Marker(
        MarkerType.HEADER,
        start,
        end,
        is_forward=is_forward or bool(FORWARD_SUBJECT.match(subject)),
        # No client quotes transport fields, so their presence means that somebody pasted the header.
        is_client_generated="transport" not in fields and is_followed_by_blank_line and bool(separator or is_complete),
        sender=sender,
        recipients=values.get("other", ""),
        subject=subject,
        subject_position=subject_position,
    )


def _read_fields(lines: Sequence[str], start: int) -> tuple[dict[str, _Field], int]:
    """Return the first value of each type of field in the block at `start`, and the index after its last line."""
    fields: dict[str, _Field] = {}
    end = start
    if start == len(lines) or not _FIELD.match(lines[start]):
        return fields, end
    for index, line in enumerate(lines[start : start + MAX_HEADER_LINES], start):
        if match := _FIELD.match(line):
            field_type = str(match.lastgroup)
            if field_type in ("sender", "subject") and field_type in fields:
                break
            fields.setdefault(field_type, _Field(index, line[match.end() :]))
            end = index + 1
        elif index > end:
            break
        elif not line:  # HTML mail can have a blank line after every field.
            is_double_spaced = list(fields) == ["sender"] if index == start + 1 else not lines[index - 2]
            if not is_double_spaced or ("subject" in fields and len(fields) > 2):
                break
        elif _is_continuation(lines, index, "transport" in fields):
            end = index + 1
        else:
            break
    return fields, end


def _is_continuation(lines: Sequence[str], index: int, has_transport_fields: bool) -> bool:
    """Return whether line `index` continues a wrapped recipient list or transport field."""
    line = lines[index]
    if has_transport_fields and line.startswith(("by ", "for ", "with ", "id ", "(", "boundary=", "charset=")):
        return True
    is_followed_by_field = any(_FIELD.match(later) for later in lines[index + 1 : index + 4])
    return is_followed_by_field and (";" in line or "<" in line or lines[index - 1].endswith((";", ",", "<")))
