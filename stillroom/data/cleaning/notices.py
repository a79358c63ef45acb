"""Find the sentences that software adds to a mail: gateway banners, virus footers, legal notices, "sent from" lines.

A notice is a run of sentences that starts with a known opening. Every sentence of the run must contain a formulaic
clause, so a sentence that a person wrote next to a notice is never part of it.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from stillroom.data.cleaning import mail_phrases
from stillroom.data.cleaning import notice_phrases as phrases
from stillroom.data.cleaning.prefilter import Prefilter
from stillroom.data.cleaning.removals import TextSpan

PREFILTER_PATTERN = rf"(?:^|[.!?。] ?)[^\pL\pN\n]*(?:{phrases.OPENING}|{mail_phrases.SENT_FROM})"
MAX_SENTENCE_LENGTH = 700
MAX_NOTICE_SENTENCES = 15
WRAPPED_LINE_LENGTHS = range(45, 101)


class _NoticeRule(NamedTuple):
    """A notice needs one `conclusive` clause, or two different `clauses`."""

    conclusive: re.Pattern[str]
    clauses: list[re.Pattern[str]]


def _compile_rule(conclusive: str, clauses: list[str]) -> _NoticeRule:
    return _NoticeRule(re.compile(conclusive, re.I), [re.compile(clause, re.I) for clause in clauses])


_RULES = {
    "gateway banner": _compile_rule(phrases.CONCLUSIVE_BANNER, phrases.BANNER_CLAUSES),
    "virus footer": _compile_rule(phrases.CONCLUSIVE_VIRUS_FOOTER, phrases.VIRUS_FOOTER_CLAUSES),
    "legal notice": _compile_rule(phrases.CONCLUSIVE_LEGAL_NOTICE, phrases.LEGAL_NOTICE_CLAUSES),
}
_PREFILTER = Prefilter([f"(?im){PREFILTER_PATTERN}"])
_OPENING = re.compile(rf"[\W_]*+(?:{phrases.OPENING})", re.I)
_LABEL = re.compile(rf"[\W_]*+(?:(?:{phrases.LABEL})[\W_]*+){{1,3}}", re.I)
_PERSONAL_WORD = re.compile(rf"(?<![\w/.@-])(?:{phrases.PERSONAL_WORD})(?![\w@])|[?？](?!\S)", re.I)
_INTRODUCTION = re.compile(rf"[:：]$|\b(?:{phrases.NOTICE_MENTION})\b", re.I)
_SEPARATOR_OR_URL = re.compile(r"[-_=*#~ ]++|<?(?:https?://|www\.)[\w.-]++(?:/[\w-]*+)?/?>?")
_SENTENCE = re.compile(r"\S(?:[^.!?。]++|[.!?](?=[^\s])|\.(?= [a-z]))*+[.!?。]?")
_ENDS_MID_SENTENCE = re.compile(r"(?:,|\b(?:the|of|and|or|to|by|der|die|das|de[nms]|und|oder|diese[rn]?|Sie))$")
_SENT_FROM = re.compile(
    rf"(?:^|(?<=[.!?] ))[ *_-]*+(?P<line>(?-i:(?![a-hj-z]))(?:{mail_phrases.SENT_FROM})(?P<device>.{{1,150}}+))$",
    re.I | re.M,
)
_DEVICE = re.compile(mail_phrases.DEVICE, re.I)
_SENT_FROM_WORD = re.compile(rf"(?:{mail_phrases.SENT_FROM_WORD}|(?-i:[A-Z\d])[\w'’&.®™-]*+|送信|发送|傳送|보냄)", re.I)
_LINK = re.compile(r"[(<]https?://[^\s>)]*+[)>]")


def find_notices(message: str) -> list[TextSpan]:
    """Return the sorted, disjoint spans of the notices in `message`, each with the name of its rule."""
    if not _PREFILTER.match_patterns(message):
        return []
    spans, position = [], 0
    for start, end, rule in sorted([*_find_formulaic_notices(message), *_find_sent_from_lines(message)]):
        if start >= position:
            spans.append((start, end, rule))
            position = end
    return spans


def _find_formulaic_notices(message: str) -> Iterator[TextSpan]:
    spans = list(_split_sentences(message))
    sentences = [" ".join(message[start:end].split()) for start, end in spans]
    find_clauses = cache(_find_clauses)  # Overlapping candidate runs examine the same sentences.
    index, is_introduced = 0, False
    while index < len(sentences):
        end, rule_name = index, ""
        if _OPENING.match(sentences[index]):
            candidates = sentences[index : index + MAX_NOTICE_SENTENCES]
            length, rule_name = max(
                (_measure_notice(find_clauses(name, sentence) for sentence in candidates), name) for name in _RULES
            )
            end += length
        if end == index:
            if not _SEPARATOR_OR_URL.fullmatch(sentences[index]):
                is_introduced = bool(_INTRODUCTION.search(sentences[index]))
            index += 1
            continue
        is_in_quotation_marks = sentences[index].startswith(('"', "“", "„", "«", "'", ">"))
        if not (is_introduced or is_in_quotation_marks):
            has_rule_above = index > 0 and not sentences[index - 1].strip("-_=*#~ ")
            first_index = index - 1 if has_rule_above else index
            yield spans[first_index][0], spans[end - 1][1], rule_name
        index = end


def _find_clauses(rule_name: str, sentence: str) -> set[int] | None:
    """Return the indices of the rule's clauses in `sentence`, or None if it cannot be part of such a notice.

    A conclusive clause counts as two. A label, a horizontal rule or a home page has none, but may be part of a notice.
    """
    if len(sentence) > MAX_SENTENCE_LENGTH or _PERSONAL_WORD.search(sentence):
        return None
    rule = _RULES[rule_name]
    indices = {index for index, clause in enumerate(rule.clauses) if clause.search(sentence)}
    if rule.conclusive.search(sentence):
        indices |= {-1, -2}
    return indices if indices or _LABEL.fullmatch(sentence) or _SEPARATOR_OR_URL.fullmatch(sentence) else None


def _measure_notice(clauses_by_sentence: Iterable[set[int] | None]) -> int:
    """Return the number of leading sentences that form a notice, which is 0 unless they have two different clauses."""
    clauses: set[int] = set()
    length = 0
    for sentence_clauses in clauses_by_sentence:
        if sentence_clauses is None:
            break
        clauses |= sentence_clauses
        length += 1
    return length if len(clauses) >= 2 else 0


def _split_sentences(message: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each sentence. A line break ends a sentence unless the line is evidently hard-wrapped."""
    lines = message.split("\n")
    block_start = offset = 0
    for line, next_line in pairwise([*lines, ""]):
        offset += len(line) + 1
        line, next_line = line.strip(), next_line.strip()
        is_wrapped = (
            len(line) in WRAPPED_LINE_LENGTHS
            and bool(next_line)
            and (next_line[0].islower() or bool(_ENDS_MID_SENTENCE.search(line)))
        )
        if not is_wrapped:
            yield from (match.span() for match in _SENTENCE.finditer(message, block_start, offset - 1))
            block_start = offset


def _find_sent_from_lines(message: str) -> Iterator[TextSpan]:
    for match in _SENT_FROM.finditer(message):
        words = [word.strip(",.*_()") for word in _LINK.sub("", match["device"]).split()]
        if not _DEVICE.search(match["line"]) or not all(_SENT_FROM_WORD.fullmatch(word) for word in words if word):
            continue
        before = message[max(0, match.start() - 200) : match.start()]
        after = message[match.end() : match.end() + 200]
        is_last_of_paragraph = not after[1:].partition("\n")[0].strip()
        # At the end of the sender's line, "Sent from Outlook." may be a detail of their report.
        is_at_line_start = not before or before.endswith("\n")
        is_complete = is_at_line_start or (words[:1] == ["my"] and not match[0].rstrip().endswith("."))
        is_introduced = before.rstrip().endswith(":") or ":\n" in before.rpartition("\n\n")[2]
        if is_last_of_paragraph and is_complete and not is_introduced:
            yield match.start(), match.end(), "sent-from line"
