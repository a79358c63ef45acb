"""`Example`, and redacting one so that its character offsets remain valid."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, NamedTuple

from stillroom.data.cleaning.cleaner import Cleaner

Span = tuple[int, int]


class Location(NamedTuple):
    """Where an example starts: a 1-based line, or a row number in a format without lines."""

    file: str
    line: int
    position: int = 0
    """The number of examples that start before it on the same line, as in compact JSON."""


class Example(NamedTuple):
    """One input of a task, with its label if it has one."""

    text: str
    pair: str | None = None
    """A second text. In question answering, `text` is the question and this is the passage."""
    label: Any = None
    """None if unlabelled. Otherwise a string, strings, a number, or (start, end, name) spans of the passage."""
    words: Sequence[Sequence[int]] | None = None
    """The start and end offset of each word, if the text was given as words."""
    prompt_name: str | None = None
    """The prompt that an embedding model puts before `text`, instead of its default. It is not stored."""
    location: Location | None = None
    """Set by the file readers. It is not stored, and a `TaskDataset` does not keep it."""
    unchecked_labels: Sequence[str] = ()
    """The labels that an update added after this example was labelled, so that their absence means nothing."""

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Example":
        """Return an unlabelled example of one or two `texts`."""
        text, *others = texts
        return cls(text, others[0] if others else None)

    @property
    def passage(self) -> str:
        """The text that spans refer to."""
        return self.text if self.pair is None else self.pair

    @property
    def texts(self) -> tuple[str, ...]:
        """`text`, and `pair` if there is one."""
        return (self.text,) if self.pair is None else (self.text, self.pair)

    @property
    def label_names(self) -> list[str]:
        """The distinct names in `label`. A number and a group index have none."""
        if isinstance(self.label, list):
            return list(dict.fromkeys(item if isinstance(item, str) else item[2] for item in self.label))
        return [self.label] if isinstance(self.label, str) else []

    def with_passage(self, passage: str) -> "Example":
        """Return a copy whose passage is `passage`."""
        return self._replace(text=passage) if self.pair is None else self._replace(pair=passage)


class RedactedText:
    """`original` with the personal data that `cleaner` finds replaced, and a mapping of spans in both directions."""

    def __init__(self, cleaner: Cleaner, original: str) -> None:
        self._original_spans: list[Span] = []
        self._redacted_spans: list[Span] = []
        parts, position, length = [], 0, 0
        for start, end, category in cleaner.find_personal_data(original):
            placeholder = f"[{category}]"
            parts += [original[position:start], placeholder]
            length += start - position + len(placeholder)
            self._original_spans.append((start, end))
            self._redacted_spans.append((length - len(placeholder), length))
            position = end
        self.text = "".join(parts) + original[position:]

    def to_redacted_span(self, start: int, end: int) -> Span:
        """Map the offsets `start` and `end` in the original text to the redacted text."""
        return _map_span(start, end, self._original_spans, self._redacted_spans)

    def to_original_span(self, start: int, end: int) -> Span:
        """Map the offsets `start` and `end` in the redacted text to the original text."""
        return _map_span(start, end, self._redacted_spans, self._original_spans)

    def invert(self) -> "RedactedText":
        """Return a copy whose two span mappings are exchanged."""
        inverse = copy(self)
        inverse._original_spans, inverse._redacted_spans = self._redacted_spans, self._original_spans
        return inverse


def _map_span(start: int, end: int, source: list[Span], target: list[Span]) -> Span:
    """A span that partly overlaps a replaced value is extended to cover all of it."""
    if (index := bisect_right(source, start, key=lambda span: span[0]) - 1) >= 0:
        start = target[index][0] if start < source[index][1] else start - source[index][1] + target[index][1]
    if (index := bisect_left(source, end, key=lambda span: span[0]) - 1) >= 0:
        end = target[index][1] + max(0, end - source[index][1])
    return start, end


def redact_example(cleaner: Cleaner, example: Example) -> tuple[Example, RedactedText]:
    """Redact `example` with `cleaner`, and move its spans and word offsets. Also return the passage's span mapping."""
    redacted = RedactedText(cleaner, example.passage)
    if example.pair is not None:
        example = example._replace(text=RedactedText(cleaner, example.text).text)
    if redacted.text == example.passage:
        return example, redacted
    label, words = example.label, example.words
    if isinstance(label, list):
        label = [(*redacted.to_redacted_span(start, end), name) for start, end, name in label]
    if words:
        words = list(dict.fromkeys(redacted.to_redacted_span(*word) for word in words))
    return example.with_passage(redacted.text)._replace(label=label, words=words), redacted
