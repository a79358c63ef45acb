"""Redacts a private key that spans several rows of a text file, in which each line is a separate input."""

from collections.abc import Iterable, Iterator

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.removals import apply_spans, clip_spans
from stillroom.inference.prediction_rows import InputItem

MAX_KEY_LINES = 1000
"""The number of lines that are buffered while the end of a key is awaited."""


def redact_private_keys(items: Iterable[InputItem], cleaner: Cleaner) -> Iterator[InputItem]:
    """Yield `items`, the lines of a file, with the keys that `cleaner` finds replaced in the model input."""
    block: list[InputItem] = []
    for row, example in items:
        line = row["text"] or ""
        if not block and not ("-----BEGIN " in line and "PRIVATE KEY" in line):
            yield row, example
            continue
        block.append((row, example))
        if "-----END " in line or len(block) == MAX_KEY_LINES:
            yield from _redact_block(block, cleaner)
            block = []
    yield from _redact_block(block, cleaner)


def _redact_block(block: list[InputItem], cleaner: Cleaner) -> Iterator[InputItem]:
    lines = [row["text"] or "" for row, _ in block]
    text = "\n".join(lines)
    spans = [(start, end, name) for start, end, name in cleaner.find_personal_data(text) if "\n" in text[start:end]]
    offset = 0
    for line, (row, example) in zip(lines, block, strict=True):
        line_spans = clip_spans(spans, offset, offset + len(line))
        offset += len(line) + 1
        yield row, example._replace(text=apply_spans(line, [], line_spans)[0]) if line_spans else example
