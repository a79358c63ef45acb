"""Detects whether the span labels of a task point at values that redaction would replace."""

from collections import Counter
from collections.abc import Iterable

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import RedactionType
from stillroom.tasks.examples import Example

ENTITY_TYPES: tuple[RedactionType, ...] = ("NAME", "ADDRESS")
"""The types that a model must read to mark them: a rule finds only some, and a label may cover only a part."""
MIN_OVERLAP_FRACTION = 0.005
"""Below this fraction of a label's spans, an overlap is attributed to false positives of the rules."""


def find_labelled_types(cleaner: Cleaner, examples: Iterable[Example]) -> list[RedactionType]:
    """Return the `ENTITY_TYPES` that `cleaner` redacts and that the span labels of `examples` overlap."""
    span_counts: Counter[str] = Counter()
    overlap_counts: Counter[tuple[str, str]] = Counter()
    for example in examples:
        values = cleaner.find_personal_data(example.passage) if example.label else []
        for start, end, label in example.label or ():
            span_counts[label] += 1
            overlap_counts.update(
                {(value_type, label) for left, right, value_type in values if left < end and start < right}
            )
    labelled_types = {
        value_type
        for (value_type, label), count in overlap_counts.items()
        if count >= max(2, MIN_OVERLAP_FRACTION * span_counts[label]) or 2 * count >= span_counts[label]
    }
    return [value_type for value_type in ENTITY_TYPES if value_type in labelled_types]
