"""The tool-independent form of an annotation export."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from stillroom.common.errors import UserError
from stillroom.data.readers.header_detection import has_columns
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record
from stillroom.data.readers.rows import MalformedRow, SkippedRow, format_column_names, match_column_name
from stillroom.tasks.readers.spans import is_span_list

DEFAULT_TEXT_COLUMN = "text"


@dataclass
class AnnotationExport:
    """One record per annotated input, without the annotations that must not be trained on.

    An annotation column holds a list of label names or of spans. An empty list means that the annotator marked
    nothing, and None that the input is not annotated.
    """

    file: InputFile
    records: list[Record | MalformedRow]
    annotation_columns: list[str]
    """The columns that can be the default for `label`, in order of preference."""
    default_text_column: str = DEFAULT_TEXT_COLUMN
    aliases: dict[str, str | None] = field(default_factory=dict)
    """Other names that a user may give a column. None stands for the default label column."""
    has_utf16_offsets: bool = False

    @property
    def header(self) -> list[str]:
        """The names of all columns."""
        records = (record for record in self.records if isinstance(record, Record))
        return list(dict.fromkeys(name for record in records for name in record.fields))

    def resolve_columns(self, names: Sequence[str]) -> list[str]:
        """Return `names` as the records spell them, or raise UserError."""
        header = self.header
        return [match_column_name(self.file, header, self.aliases.get(name) or name) for name in names]

    def resolve_text_columns(self, explicit_columns: list[str] | None) -> list[str]:
        """Return `explicit_columns` as the records spell them, or the default text column."""
        if not explicit_columns and not has_columns(self.header, [self.default_text_column]):
            columns = format_column_names(self.header)
            raise UserError(f"Set `text` to the column of {self.file.name} that holds the text: {columns}")
        return self.resolve_columns(explicit_columns or [self.default_text_column])

    def resolve_label_columns(
        self, explicit_columns: list[str] | None, text_columns: Sequence[str], has_spans: bool
    ) -> list[str]:
        """Return `explicit_columns`, or the annotation column besides `text_columns` that `has_spans` or has not.

        The result is empty if nothing is annotated.
        """
        if explicit_columns and self.aliases.get(explicit_columns[0], "") is not None:
            return self.resolve_columns(explicit_columns)
        candidates = [name for name in self.annotation_columns if name not in text_columns]
        candidates = [name for name in candidates if self._has_spans(name) in (has_spans, None)]
        candidates = [name for name in candidates if self._has_spans(name) is not None] or candidates[:1]
        if len(candidates) > 1:
            candidates = [name for name in candidates if name.strip().lower() in ("label", "labels")][:1] or candidates
        if len(candidates) > 1:
            columns = format_column_names(candidates)
            raise UserError(f"Set `label` to the column of {self.file.name} that holds the label: {columns}")
        return candidates

    def _has_spans(self, column: str) -> bool | None:
        """Return None if the column has no values."""
        values = (record.fields.get(column) for record in self.records if isinstance(record, Record))
        first_value = next(filter(None, values), None)
        return None if first_value is None else is_span_list(first_value)


def select_majority(annotations: list[Record], get_vote: Callable[[Record], Any]) -> Iterator[Record | SkippedRow]:
    """Yield the one of an input's `annotations` whose `get_vote` is most frequent, and the last one in a tie.

    Each annotation that disagrees with it is reported.
    """
    votes = [repr(get_vote(annotation)) for annotation in annotations]
    counts = Counter(votes)
    majority_index = max(range(len(votes)), key=lambda index: (counts[votes[index]], index))
    yield annotations[majority_index]
    for annotation, vote in zip(annotations, votes, strict=True):
        if vote != votes[majority_index]:
            yield SkippedRow(annotation.line, "it disagrees with the majority or latest annotation of the same text")
