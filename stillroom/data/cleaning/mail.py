"""Find the boilerplate of a mail: quoted history, headers, signatures and notices.

Every removal needs positive evidence. If the sender may have forwarded the mail below their text, answered inside it
or pasted it, that mail is kept.
"""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from stillroom.data.cleaning import company_footer, mail_markers, notices, signatures
from stillroom.data.cleaning import mail_phrases as phrases
from stillroom.data.cleaning.mail_markers import (
    FORWARD_SUBJECT,
    HORIZONTAL_RULE,
    REPLY_SUBJECT,
    Marker,
    MarkerType,
    find_markers,
)
from stillroom.data.cleaning.removals import TextSpan

PREFILTER_PATTERN = (
    f"(?im){mail_markers.PREFILTER_PATTERN}|{signatures.PREFILTER_PATTERN}|{notices.PREFILTER_PATTERN}"
    f"|{company_footer.PREFILTER_PATTERN}"
)
QUOTED_REPLY = "quoted reply"
MAIL_HEADER = "mail header"
MAX_THREAD_CHARACTERS = 500_000
"""A longer document is not treated as mail, which bounds the time that the rules take."""
MAX_COVER_NOTE_WORDS = 30
"""A text of up to this many words may be a mere cover note for the mail below it."""

_SPACES = str.maketrans("\xa0\u202f\u3000\u200e\u200f\u202a\u202b\u202c", " " * 8)
_CODE_FENCE = re.compile(r"```[^`]*+$|~~~\w*+$|\{(?:code|noformat)[^{}]*+\}(?!.*\{(?:code|noformat)\})")
_CODE_MASK_CHARACTER = "\ufffc"
_REFERENCE = re.compile(rf"\b(?:{phrases.REFERENCE_WORD})\b|{phrases.UNSPACED_REFERENCE_WORD}|^\+\w", re.I | re.M)
_HANDOVER_PHRASE = re.compile(rf"\b(?:{phrases.HANDOVER_PHRASE})\b", re.I)
_FIRST_PERSON = re.compile(rf"\b(?:{phrases.FIRST_PERSON})\b", re.I)
_HANDOVER_WORD = re.compile(rf"\b(?:{phrases.HANDOVER_WORD})\b|{phrases.UNSPACED_HANDOVER_WORD}|[?？]", re.I)
_GREETING = re.compile(
    rf"(?:{phrases.GREETING})(?P<addressee>(?: (?:all|team|there|(?-i:[A-Z])[\w.'’-]*+)){{0,4}})", re.I
)
_EMAIL_ADDRESS = re.compile(r"(?<![\w.+-])[\w.+-]++@[\w.-]++")
_GROUP_ADDRESSEES = {"all", "team", "everyone", "support", "helpdesk", "it"}
_INLINE_ANSWER = re.compile(
    r"\[(?!EMAIL|NAME|EXT)[A-Z][\w .]{0,20}\]|(?:[-=]+>|>>|→) ?\w|\*{2,3}+ ?[A-Za-z]"
    r"|(?!P\.?S|TEL|FAX|VAT|RE:|CC|W:)(?:[A-Z]{1,3}|(?i:answer|reply|antwort|réponse|respuesta))"
    r" ?[:>] ?[^\W\d]\w*+(?![@\w])"
    r"|[^?]*+\? ++(?:(?i:yes|no|ja|nein|oui|non|sí)\b|[\d[(–—-])"
)


def find_subject(cells: Sequence[str]) -> str:
    """Return the first of a table row's `cells` that is the subject of a reply or a forward, or ""."""
    lines = (cell for cell in map(str.strip, cells) if "\n" not in cell)
    return next((line for line in lines if FORWARD_SUBJECT.match(line) or REPLY_SUBJECT.match(line)), "")


def find_boilerplate(text: str, subject: str = "") -> list[TextSpan]:
    """Return the sorted, disjoint spans of `text` that are mail boilerplate, each with the name of its rule.

    `subject` is the subject of the mail, if that is stored outside `text`. Its prefix tells a reply from a forward.
    """
    spans = _Thread(text, subject).find_spans() if len(text) <= MAX_THREAD_CHARACTERS else []
    boundaries = [0, *(offset for start, end, _ in spans for offset in (start, end)), len(text)]
    remainder = (text[start:end] for start, end in zip(boundaries[::2], boundaries[1::2], strict=True))
    # A document that consists of nothing else is about that boilerplate.
    return spans if any(part.strip() for part in remainder) else []


class _Thread:
    """A document, seen as messages that markers separate."""

    def __init__(self, text: str, subject: str) -> None:
        self._raw_lines = _mask_code_blocks(text.translate(_SPACES).split("\n"))
        self._lines = [line.strip() for line in self._raw_lines]
        self._offsets = [0, *accumulate(len(line) + 1 for line in self._raw_lines)]
        self._spans: list[TextSpan] = []
        self._has_text = False
        """Whether a message other than a greeting has been seen."""
        self._has_answered_quote = False
        self._recipients = ""
        """The recipients of the newest message, if the document starts with its header."""
        self._should_keep_history = bool(FORWARD_SUBJECT.match(subject))
        self._has_reply_subject = bool(REPLY_SUBJECT.match(subject or text.lstrip()))
        """Whether the newest message has a reply's subject. A quoted subject is no evidence: replies get forwarded."""

    def find_spans(self) -> list[TextSpan]:
        markers = find_markers(self._lines)
        marker, start = next(markers, None), 0
        while marker:
            note = self._clean_message(start, marker.start)
            next_marker = next(markers, None)
            following = self._lines[marker.end : next_marker.start if next_marker else None]
            if marker.type is MarkerType.QUOTE:
                self._process_quote(marker, note, following)
            elif self._is_history(marker, note, following):
                *_, oldest_marker = marker, *filter(None, [next_marker]), *markers
                start = self._find_history_end(oldest_marker.end)
                self._remove_lines(marker.start, start, QUOTED_REPLY)
                break
            else:
                self._process_kept_message(marker, note)
            start = marker.end
            marker = next_marker
        self._clean_message(start, len(self._lines))
        return self._get_sorted_spans()

    def _clean_message(self, start: int, end: int) -> list[str]:
        """Remove the notices and signature from lines `start` to `end`, and return the non-blank lines that remain."""
        lines, notice_spans = self._strip_notices(start, end)
        self._spans += notice_spans
        if signature := signatures.find_signature(lines):
            if signature.is_removable:
                self._remove_lines(start + signature.start, start + signature.end, "signature")
            del lines[signature.start : signature.end]
        remaining = [line for line in map(str.strip, lines) if line and not HORIZONTAL_RULE.match(line)]
        self._has_text = self._has_text or not all(map(_is_salutation, remaining))
        return remaining

    def _strip_notices(self, start: int, end: int) -> tuple[list[str], list[TextSpan]]:
        """Return the lines `range(start, end)` with their notices blanked, and the spans of those notices."""
        message = "\n".join(self._raw_lines[start:end])
        parts, spans, position = [], [], 0
        for span_start, span_end, rule in notices.find_notices(message):
            spans.append((self._offsets[start] + span_start, self._offsets[start] + span_end, rule))
            parts += [message[position:span_start], "\n" * message.count("\n", span_start, span_end)]
            position = span_end
        lines = ("".join(parts) + message[position:]).split("\n")
        for footer in list(company_footer.find_company_footers(lines)):
            spans.append((self._offsets[start + footer.start], self._offsets[start + footer.stop] - 1, "legal notice"))
            lines[footer.start : footer.stop] = [""] * len(footer)
        return lines, spans

    def _find_history_end(self, start: int) -> int:
        """Return the index of the line after the oldest quoted message, whose body begins at line `start`.

        Either sender may have typed a postscript, or a paragraph below that message's signature, so it is not history.
        """
        lines, _ = self._strip_notices(start, len(self._lines))
        signature = signatures.find_signature(lines)
        for index, line in enumerate(map(str.strip, lines)):
            is_paragraph_below_signature = signature and index >= signature.end and not lines[index - 1].strip()
            if signatures.is_postscript(line) or (is_paragraph_below_signature and signatures.is_statement(line)):
                return start + index
        return len(self._lines)

    def _process_quote(self, marker: Marker, note: list[str], following: list[str]) -> None:
        """The `>` prefix separates the quote from the sender's text, so it can go unless it is the subject matter."""
        is_answered = signatures.starts_with_message_text([line for line in following if not line.startswith(">")])
        is_first_line_quoted = marker.quote_start == marker.start
        if _ends_with_colon(note) or marker.is_forward:
            self._should_keep_history = True
        elif not is_answered and not self._has_answered_quote:
            self._should_keep_history |= not self._has_text or _refers_to_mail_below(
                marker, note, self._has_reply_subject
            )
        if not self._should_keep_history:
            self._remove_lines(marker.start, marker.end, QUOTED_REPLY)
            self._has_answered_quote |= is_answered
        elif not is_first_line_quoted and not _ends_with_colon(note):
            self._remove_lines(marker.start, marker.quote_start, MAIL_HEADER)

    def _is_history(self, marker: Marker, note: list[str], following: list[str]) -> bool:
        """Return whether everything from `marker` on is earlier mail that the sender's client appended to a reply."""
        if self._should_keep_history or not self._has_text or marker.is_forward or not marker.is_client_generated:
            return False
        # Nothing marks where the quoted text ends, and replies are often written below it.
        if marker.type is MarkerType.ATTRIBUTION:
            return False
        # Without a message of its own, the note cannot be a reply.
        if not any(signatures.is_statement(line) or _is_bare_greeting(line) for line in note):
            return False
        if not (marker.is_reply or self._has_reply_subject) and _is_addressed_to_third_party(
            marker.sender, following, note, self._recipients
        ):
            return False
        return not (
            _refers_to_mail_below(marker, note, self._has_reply_subject) or _has_inline_answers(following, note)
        )

    def _process_kept_message(self, marker: Marker, note: list[str]) -> None:
        """Remove only the marker, unless the sender may have pasted it. A subject is the sender's own text."""
        is_document_header = not note and not self._has_text
        if is_document_header:
            self._recipients = marker.recipients
        if is_document_header and REPLY_SUBJECT.match(marker.subject):
            self._has_reply_subject = True
        if marker.is_forward or (not is_document_header and marker.type is not MarkerType.HELP_DESK):
            self._should_keep_history = True
        is_introduced = _ends_with_colon(note) and not marker.is_forward
        if not (is_document_header or (marker.is_client_generated and not is_introduced)):
            return
        self._remove_lines(marker.start, marker.end, MAIL_HEADER)
        if marker.subject_position:
            start, end, rule = self._spans.pop()
            index, length = marker.subject_position
            subject_start = self._offsets[index] + len(self._raw_lines[index].rstrip()) - length
            self._spans += [(start, subject_start, rule), (self._offsets[index + 1] - 1, end, rule)]

    def _remove_lines(self, start: int, end: int, rule: str) -> None:
        """Record the lines `range(start, end)`, with a horizontal rule directly above them."""
        above = next((index for index in range(start - 1, max(-1, start - 4), -1) if self._lines[index]), None)
        if above is not None and HORIZONTAL_RULE.match(self._lines[above]):
            start = above
        self._spans.append((self._offsets[start], self._offsets[end] - 1, rule))

    def _get_sorted_spans(self) -> list[TextSpan]:
        disjoint, position = [], 0
        for start, end, rule in sorted(self._spans):
            if end > max(start, position):
                disjoint.append((max(start, position), end, rule))
                position = end
        return disjoint


def _mask_code_blocks(lines: list[str]) -> list[str]:
    """Replace each line of a fenced code block with mask characters of equal length, which no rule matches."""
    masked, is_in_code = [], False
    for line in lines:
        is_fence = bool(_CODE_FENCE.match(line.strip()))
        masked.append(_CODE_MASK_CHARACTER * len(line) if is_in_code or is_fence else line)
        is_in_code ^= is_fence
    return masked


def _is_salutation(line: str) -> bool:
    """Return whether `line` only opens a message, as "Hi Ann," does. A bare "Hello" is a complete message."""
    greeting = _GREETING.fullmatch(line.rstrip(",:!，、. "))
    is_name = line.endswith(",") and len(line.split()) <= 2
    return is_name or bool(greeting and (greeting["addressee"] or line.endswith((",", ":", "，", "、"))))


def _is_bare_greeting(line: str) -> bool:
    return bool(_GREETING.fullmatch(line)) and not _is_salutation(line)


def _ends_with_colon(note: Sequence[str]) -> bool:
    return bool(note) and note[-1].endswith((":", "：")) and not _is_salutation(note[-1])


def _refers_to_mail_below(marker: Marker, note: Sequence[str], has_reply_subject: bool) -> bool:
    """Return whether the sender's `note` suggests that the mail at `marker` is forwarded, annotated or pasted.

    With `has_reply_subject`, a mere question or request is not taken as a cover note.
    """
    text = "\n".join(note)
    if _ends_with_colon(note) or _REFERENCE.search(text) or any(map(FORWARD_SUBJECT.match, note)):
        return True
    if marker.is_reply or _greets_sender(note, marker.sender):
        return False
    if len(text.split()) > MAX_COVER_NOTE_WORDS:
        return False
    if _HANDOVER_PHRASE.search(text):
        return True
    return not has_reply_subject and bool(_HANDOVER_WORD.search(text)) and not _FIRST_PERSON.search(text)


def _greets_sender(note: Sequence[str], sender: str) -> bool:
    greeting = _GREETING.match(note[0]) if note else None
    if not greeting:
        return False
    return not set(greeting["addressee"].casefold().split()).isdisjoint(re.split(r"\W+", sender.casefold()))


def _is_addressed_to_third_party(
    sender: str, quoted_lines: Sequence[str], note: Sequence[str], recipients: str
) -> bool:
    """Return whether the `recipients` or the greeting of `note` exclude the `sender` of `quoted_lines`.

    A reply goes to the quoted sender, and a forward goes to somebody else.
    """
    sender_addresses = set(_EMAIL_ADDRESS.findall(sender.casefold()))
    recipient_addresses = set(_EMAIL_ADDRESS.findall(recipients.casefold()))
    if sender_addresses and recipient_addresses:
        return sender_addresses.isdisjoint(recipient_addresses)
    greeting = next(filter(None, map(_GREETING.match, note[:2])), None)  # A subject may precede the greeting.
    addressees = set(re.findall(r"\w{2,}", greeting["addressee"].casefold())) - {"there"} if greeting else set()
    if not addressees or any(addressee in sender.casefold() for addressee in addressees):
        return False
    if addressees <= _GROUP_ADDRESSEES:
        return signatures.starts_with_person_name(sender)
    # The agent who writes from a shared mailbox is named only in the signature.
    signature = signatures.find_signature(quoted_lines)
    signature_lines = quoted_lines[signature.start : signature.end] if signature else []
    return addressees.isdisjoint(re.findall(r"\w+", " ".join(signature_lines).casefold()))


def _has_inline_answers(quoted_lines: Sequence[str], note: Sequence[str]) -> bool:
    """Return whether the unprefixed `quoted_lines` have a tagged answer or, below a short `note`, any answer."""
    lines = [line for line in quoted_lines if line]
    if any(map(_INLINE_ANSWER.match, lines)):
        return True
    if sum(len(line.split()) for line in note) > MAX_COVER_NOTE_WORDS:
        return False
    return any(
        question.endswith(("?", "？")) and signatures.starts_with_message_text([answer])
        for question, answer in pairwise(lines)
    )
