"""Examples for classification and embedding: one for each row of a table or input of an annotation export."""

from collections.abc import Iterator

from stillroom.common.errors import UserError
from stillroom.data.cells import format_cell, normalize_column_name
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.readers.documents import read_documents, resolve_text_columns
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MalformedRow, Row, format_column_names, validate_rows
from stillroom.data.readers.tables import TABLE_FORMATS, read_table_columns
from stillroom.data.row_blocks import clean_block, group_rows
from stillroom.tasks.examples import Example, Location
from stillroom.tasks.readers.exports.detection import find_export_reader
from stillroom.tasks.readers.exports.export import AnnotationExport
from stillroom.tasks.readers.exports.label_studio import convert_flat_value
from stillroom.tasks.settings import ExampleSettings

DEFAULT_LABEL_COLUMNS = ("label", "labels")


def resolve_label_columns(file: InputFile, settings: ExampleSettings, requires_labels: bool) -> list[str]:
    """Return `settings.label`, or the column `label` of `file`, or, if it `requires_labels`, its only other column."""
    if settings.label:
        return settings.label
    if file.format not in TABLE_FORMATS:
        if requires_labels:
            raise UserError(
                f"{file.name} is read as {file.format}, which has no labels. If it is a table, set `format`"
            )
        return []
    text_columns = [*resolve_text_columns(file, settings.text), *(settings.pair or [])]
    text_keys, header = set(map(normalize_column_name, text_columns)), read_table_columns(file, text_columns)
    others = [name for name in dict.fromkeys(header) if name.strip() and normalize_column_name(name) not in text_keys]
    defaults = [name for name in others if normalize_column_name(name) in DEFAULT_LABEL_COLUMNS]
    if defaults or not requires_labels or not header:
        return defaults[:1]
    if len(others) != 1:
        raise UserError(f"Set `label` to the column of {file.name} that holds the label: {format_column_names(header)}")
    return others


def read_table_examples(
    file: InputFile, settings: ExampleSettings, cleaner: Cleaner, requires_labels: bool
) -> Iterator[Example | MalformedRow]:
    """Yield the examples in `file`, from the columns that `settings` and `requires_labels` select.

    `cleaner` cleans each text column before they are joined. A label is the list of its unparsed cells.
    """
    if read_export := find_export_reader(file, settings):
        export = read_export()
        text_columns = export.resolve_text_columns(settings.text)
        rows = validate_rows(file, _select_export_cells(export, text_columns, settings, requires_labels))
    else:
        text_columns = resolve_text_columns(file, settings.text) if file.format in TABLE_FORMATS else ["text"]
        other_columns = [*(settings.pair or []), *resolve_label_columns(file, settings, requires_labels)]
        if other_columns and file.format not in TABLE_FORMATS:
            raise UserError(
                f"{file.name} is read as {file.format}, which has no columns. If it is a table, set `format`"
            )
        source = settings.to_input_settings([file.name]).model_copy(update={"text": text_columns + other_columns})
        _, rows = read_documents(file, source, split_short_files=True)
        if file.format not in TABLE_FORMATS:
            yield from _clean_plain_documents(file, list(rows), cleaner)
            return
    pair_start = len(text_columns)
    label_start = pair_start + len(settings.pair or [])
    for row in rows:
        if isinstance(row, MalformedRow):
            yield row
        else:
            pair = cleaner.clean_and_join(row.cells[pair_start:label_start]) if settings.pair else None
            # A Label Studio export whose metadata columns were deleted still has its notation in the cells.
            label_cells = [format_cell(convert_flat_value(cell)) for cell in row.cells[label_start:]]
            yield Example(
                cleaner.clean_and_join(row.cells[:pair_start]),
                pair,
                label_cells or None,
                location=Location(file.name, row.line),
            )


def _clean_plain_documents(
    file: InputFile, rows: list[Row | MalformedRow], cleaner: Cleaner
) -> Iterator[Example | MalformedRow]:
    """Clean in blocks, so that a secret that spans several lines is redacted."""
    yield from (row for row in rows if isinstance(row, MalformedRow))
    for block in group_rows(file, (row for row in rows if isinstance(row, Row))):
        for row, document in zip(block.rows, clean_block(cleaner, block), strict=True):
            yield Example(document.text, location=Location(file.name, row.line))


def _select_export_cells(
    export: AnnotationExport, text_columns: list[str], settings: ExampleSettings, requires_labels: bool
) -> Iterator[Row | MalformedRow]:
    """A record that is not annotated gets no label cells."""
    input_columns = text_columns + export.resolve_columns(settings.pair or [])
    label_columns = export.resolve_label_columns(settings.label, input_columns, has_spans=False)
    if requires_labels and not label_columns:
        raise UserError(f"{export.file.name} has no annotations that label an entire text. For spans, use `kind: tag`")
    for record in export.records:
        if isinstance(record, MalformedRow):
            yield record
            continue
        is_annotated = any(record.fields.get(name) is not None for name in label_columns)
        columns = input_columns + label_columns if is_annotated else input_columns
        yield Row(record.line, [format_cell(record.fields.get(name)) for name in columns])
