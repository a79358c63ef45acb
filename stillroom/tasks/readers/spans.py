"""Character spans as annotation tools write them, and their conversion to code point offsets.

Tools that run in a browser count UTF-16 code units, so each emoji shifts the offsets after it by one.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from stillroom.common.writing_systems import is_inside_word
from stillroom.data.readers.rows import MalformedRow
from stillroom.tasks.examples import Example, Location
from stillroom.tasks.readers.lists import parse_structured_cell

START_KEYS = ("start", "start_offset", "start_char", "begin")
END_KEYS = ("end", "end_offset", "end_char")
NAME_KEYS = ("label", "labels", "type", "entity_group", "tag")
ASTRAL_CHARACTER = re.compile("[\U00010000-\U0010ffff]")
MIN_UTF16_EVIDENCE_RATIO = 0.1
"""Below this ratio of texts that suggest UTF-16 to texts that suggest code points, the former are coincidences."""


class SpanRecord(NamedTuple):
    """A text and its spans in any supported notation."""

    line: int
    text: Any
    spans: Any
    """None or "" if the text is not annotated."""
    question: str | None = None


class _Span(NamedTuple):
    start: int
    end: int
    name: str
    quote: str | None
    """The spanned text, if the tool stores it."""


def is_span_list(value: Any) -> bool:
    """Return whether `value`, which may be serialized, is a non-empty list of spans instead of tags or labels."""
    value = parse_structured_cell(value)
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], list | tuple) or (isinstance(value[0], dict) and any(k in value[0] for k in START_KEYS))


def build_span_examples(
    records: Iterable[SpanRecord | MalformedRow], file_name: str, notes: list[str], default_to_utf16: bool = False
) -> Iterator[Example | MalformedRow]:
    """Yield `records` as examples with code point offsets, and append what was converted in `file_name` to `notes`.

    A span's stored text decides its position. Without one, alignment with word boundaries decides between code
    points and UTF-16, first within the text and then over the file. `default_to_utf16` breaks a tie.
    """
    parsed: list[tuple[SpanRecord, list[_Span] | None]] = []
    for record in records:
        if isinstance(record, MalformedRow):
            yield record
        elif not isinstance(record.text, str):
            yield MalformedRow(record.line, "it has no text")
        else:
            try:
                parsed.append((record, _parse_spans(record.spans)))
            except (KeyError, TypeError, ValueError):
                yield MalformedRow(record.line, "a span is neither [start, end, label] nor an object with those keys")

    evidence = [_compute_utf16_evidence(record.text, spans or []) for record, spans in parsed]
    utf16_count, code_point_count = sum(score > 0 for score in evidence), sum(score < 0 for score in evidence)
    is_utf16_file = default_to_utf16 if utf16_count == code_point_count else utf16_count > code_point_count
    is_utf16_plausible = utf16_count >= MIN_UTF16_EVIDENCE_RATIO * code_point_count
    shifted_count = overlap_count = 0
    for (record, spans), score in zip(parsed, evidence, strict=True):
        example = Example(record.text) if record.question is None else Example(record.question, record.text)
        example = example._replace(location=Location(file_name, record.line))
        if spans is None:
            yield example
            continue
        is_utf16 = is_utf16_file if score == 0 else (score > 0 and is_utf16_plausible)
        try:
            located = _locate_spans(record.text, spans, is_utf16)
        except ValueError as error:
            yield MalformedRow(record.line, str(error))
            continue
        labels = sorted({(*_strip_span(record.text, span), span.name) for span in located})
        labels = [(start, end, name) for start, end, name in labels if start < end]
        shifted_count += located != spans
        overlap_count += any(second[0] < first[1] for first, second in pairwise(labels))
        yield example._replace(label=labels)
    if shifted_count:
        notes.append(
            f"{file_name}: span offsets in {shifted_count:,} texts did not count Unicode characters "
            "(browsers count UTF-16 code units), and are corrected"
        )
    if overlap_count:
        notes.append(f"{file_name}: {overlap_count:,} texts have overlapping spans, but a model gives a word one tag")


def _parse_spans(value: Any) -> list[_Span] | None:
    if value is None or value == "":
        return None
    items = parse_structured_cell(value)
    if not isinstance(items, list):
        raise TypeError("spans must be a list")
    spans = []
    for item in items:
        if isinstance(item, dict):
            start, end, names = (_get_first_value(item, keys) for keys in (START_KEYS, END_KEYS, NAME_KEYS))
            quote = item["text"] if isinstance(item.get("text"), str) else None
        elif isinstance(item, list | tuple):
            (start, end, names), quote = item, None
        else:
            raise TypeError("a span must be a list or an object")
        for name in names if isinstance(names, list) else [names]:
            spans.append(_Span(_parse_offset(start), _parse_offset(end), str(name), quote))
    return spans


def _get_first_value(item: dict[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        if item.get(key) is not None:
            return item[key]
    raise KeyError(keys[0])


def _parse_offset(value: Any) -> int:
    if not (offset := float(value)).is_integer():
        raise ValueError("an offset must be an integer")
    return int(offset)


def _convert_from_utf16(text: str, spans: list[_Span]) -> list[_Span]:
    pair_starts = [match.start() + index for index, match in enumerate(ASTRAL_CHARACTER.finditer(text))]

    def convert_offset(offset: int) -> int:
        return offset - bisect_left(pair_starts, offset)

    return [span._replace(start=convert_offset(span.start), end=convert_offset(span.end)) for span in spans]


def _compute_utf16_evidence(text: str, spans: list[_Span]) -> int:
    """Return how many more `spans` are plausible as UTF-16 offsets than as code point offsets."""
    if text.isascii():
        return 0
    plausible_count = sum(_is_plausible(text, span) for span in spans)
    return sum(_is_plausible(text, span) for span in _convert_from_utf16(text, spans)) - plausible_count


def _is_plausible(text: str, span: _Span) -> bool:
    if not 0 <= span.start < span.end <= len(text):
        return False
    if span.quote:
        return _normalize_quote(text[span.start : span.end]) == _normalize_quote(span.quote)
    is_stripped = _strip_span(text, span) == (span.start, span.end)
    return is_stripped and not is_inside_word(text, span.start) and not is_inside_word(text, span.end)


def _normalize_quote(quote: str) -> str:
    return "".join(quote.replace("\\n", "\n").casefold().split())  # Label Studio escapes line breaks twice.


def _locate_spans(text: str, spans: list[_Span], is_utf16: bool) -> list[_Span]:
    """Return `spans` with code point offsets, or raise ValueError with the reason why one is not in `text`."""
    located = []
    for span, converted in zip(spans, _convert_from_utf16(text, spans), strict=True):
        candidates = (converted, span) if is_utf16 else (span, converted)
        if span.quote and span.quote.strip():
            exact = next((candidate for candidate in candidates if _is_plausible(text, candidate)), None)
            start, end = exact[:2] if exact else find_nearest_occurrence(text, span.quote, span.start)
            located.append(span._replace(start=start, end=end))
        elif 0 <= candidates[0].start < candidates[0].end <= len(text):
            located.append(candidates[0])
        else:
            raise ValueError("a span lies outside its text")
    return located


def find_nearest_occurrence(text: str, quote: str, offset: float) -> tuple[int, int]:
    """Return the span of `quote` in `text` that starts nearest to `offset`, or raise ValueError.

    Offsets go stale when line endings or encodings change. Any whitespace in `quote` matches any whitespace.
    """
    words = quote.split() if quote.strip() in text else quote.replace("\\n", "\n").split()
    spans = [match.span() for match in re.finditer(r"\s+".join(map(re.escape, words)), text)]
    if not spans:
        raise ValueError("a span's `text` does not occur in the text")
    return min(spans, key=lambda span: abs(span[0] - offset))


def _strip_span(text: str, span: _Span) -> tuple[int, int]:
    """A mouse selection often includes a space."""
    selection = text[span.start : span.end]
    start = span.end - len(selection.lstrip())
    return start, start + len(selection.strip())
