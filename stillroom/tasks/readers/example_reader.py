"""Reading the examples of a split from its files, with the reader of any task type."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from stillroom.common.errors import UserError
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import (
    INVALID_TEXT_REASON,
    MalformedRow,
    SkippedRow,
    check_malformed_fraction,
    format_location,
    has_invalid_characters,
)
from stillroom.data.readers.settings import InputSettings
from stillroom.tasks.examples import Example, Location
from stillroom.tasks.labels import format_truncated_list
from stillroom.tasks.readers.exports.detection import find_export_reader
from stillroom.tasks.readers.tables import resolve_label_columns
from stillroom.tasks.settings import TaskSettings

MAX_EXAMPLES = 10_000_000


def read_examples(
    source: InputSettings,
    read_file: Callable[[InputFile], Iterable[Example | MalformedRow]],
    keep_locations: bool = False,
) -> tuple[list[Example], list[str]]:
    """Apply `read_file` to each file of `source`. Return the examples, and notes on what was left out and why.

    The examples have a `location` only with `keep_locations`.
    """
    examples, malformed = [], []
    skipped_locations: dict[str, list[str]] = defaultdict(list)
    line_counts: Counter[Location] = Counter()

    def locate_row(location: Location | None) -> Location | None:
        if location is None:
            return None
        line_counts[location] += 1
        return location._replace(position=line_counts[location] - 1)

    matches = find_source_files(source)
    for file in matches.files:
        for row in read_file(file):
            if isinstance(row, SkippedRow):
                skipped_locations[row.reason].append(format_location(file, row.line))
            elif isinstance(row, MalformedRow):
                malformed.append(f"{format_location(file, row.line)}: {row.reason}")
            elif has_invalid_characters(f"{row.text}{row.pair}{row.label!s}"):
                malformed.append(f"{file.name}: {INVALID_TEXT_REASON}")
            else:
                examples.append(row._replace(location=locate_row(row.location) if keep_locations else None))
            if len(examples) > MAX_EXAMPLES:
                raise UserError(f"A task may have {MAX_EXAMPLES:,} examples at most")

    notes = []
    for reason, locations in skipped_locations.items():
        count = f" ({len(locations):,} rows)" if len(locations) > 1 else ""
        notes.append(f"Left out{count}, from {locations[0]}: {reason}")
    if malformed:
        check_malformed_fraction(len(malformed), len(malformed) + len(examples), malformed[0])
        notes.insert(0, f"{len(malformed):,} broken rows are left out: {format_truncated_list(malformed, 5)}")
    if not examples:
        raise UserError(". ".join([f"There are no examples in {', '.join(source.files)}", *notes[:3]]))
    if matches.skipped:
        notes.append(f"Files that are not read: {format_truncated_list(matches.skipped, 5)}")
    return examples, notes


def resolve_label_column(settings: TaskSettings) -> TaskSettings:
    """Return `settings` with `label` set from the training tables, so that every split must have that column."""
    if settings.label or not (settings.train and settings.finetune):
        return settings
    files = find_source_files(settings.to_input_settings(settings.train)).files
    if any(find_export_reader(file, settings) for file in files):  # An export marks its label column itself.
        return settings
    columns = (resolve_label_columns(file, settings, requires_labels=True) for file in files)
    return settings.model_copy(update={"label": next(filter(None, columns), None)})
