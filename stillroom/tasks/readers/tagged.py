"""Examples for token classification: CoNLL, records with words and tags, and texts with character spans."""

from collections.abc import Iterator, Sequence

from stillroom.common.errors import UserError
from stillroom.data.cells import normalize_column_name
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record
from stillroom.data.readers.rows import MalformedRow, format_column_names, match_column_name
from stillroom.data.readers.tables import TABLE_FORMATS, read_table, read_table_columns, read_table_records
from stillroom.tasks.examples import Example, Location
from stillroom.tasks.readers.conll import join_words, read_conll
from stillroom.tasks.readers.exports.detection import find_export_reader
from stillroom.tasks.readers.exports.export import AnnotationExport
from stillroom.tasks.readers.lists import is_list_literal, parse_list_literal, parse_structured_cell
from stillroom.tasks.readers.spans import SpanRecord, build_span_examples, is_span_list
from stillroom.tasks.settings import ExampleSettings

WORD_COLUMNS = ("tokens", "words")
TAG_COLUMNS = ("ner_tags", "tags", "labels", "ner", "upos", "pos_tags", "label")
SPAN_COLUMNS = ("entities", "spans", "label", "labels", "annotations")


def read_tagged_examples(
    file: InputFile, settings: ExampleSettings, notes: list[str]
) -> Iterator[Example | MalformedRow]:
    """Yield the examples in `file`, from the columns in `settings`, and append messages about them to `notes`.

    The label of an example that has `words` is a tag for each. Any other has spans.
    """
    tag_column = settings.label[0] if settings.label else None
    if file.format not in TABLE_FORMATS:
        return read_conll(file, tag_column)
    if read_export := find_export_reader(file, settings):
        export = read_export()
        return read_export_spans(export, settings.label, export.resolve_text_columns(settings.text)[0], notes)
    header = read_table_columns(file)
    text_column = _find_column(header, settings.text or ["text"])
    span_column = _find_column(header, settings.label or SPAN_COLUMNS)
    if text_column and span_column and _has_spans(file, span_column):
        records = (
            _make_span_record(record, text_column, span_column)
            for record in read_table_records(file, [text_column, span_column])
        )
        return build_span_examples(records, file.name, notes)
    if word_column := settings.text[0] if settings.text else _find_column(header, WORD_COLUMNS):
        if not (tag_column := tag_column or _find_column(header, TAG_COLUMNS)):
            columns = format_column_names(header)
            raise UserError(f"Set `label` to the column of {file.name} that holds the tags: {columns}")
        return _read_word_lists(file, word_column, tag_column)
    if header and file.format != "csv":
        if tag_column:
            match_column_name(file, header, tag_column)
        columns = format_column_names(header)
        raise UserError(f"{file.name} needs `tokens` and `tags`, or `text` and `entities`: {columns}")
    return read_conll(file, tag_column)


def read_export_spans(
    export: AnnotationExport,
    label_columns: list[str] | None,
    text_column: str,
    notes: list[str],
    question_column: str | None = None,
) -> Iterator[Example | MalformedRow]:
    """Yield the spans of `export` in `text_column`, from `label_columns` or the default, and append to `notes`.

    With `question_column`, an example is that question paired with the text.
    """
    span_columns = export.resolve_label_columns(label_columns, [text_column], has_spans=True)
    if not span_columns:
        raise UserError(f"{export.file.name} has no span annotations. For labels of entire texts, use `kind: classify`")
    records = (_make_span_record(record, text_column, span_columns[0], question_column) for record in export.records)
    return build_span_examples(records, export.file.name, notes, export.has_utf16_offsets)


def _make_span_record(
    record: Record | MalformedRow, text_column: str, span_column: str, question_column: str | None = None
) -> SpanRecord | MalformedRow:
    if isinstance(record, MalformedRow):
        return record
    question = str(record.fields.get(question_column) or "").strip() if question_column else None
    return SpanRecord(record.line, record.fields.get(text_column), record.fields.get(span_column), question)


def _find_column(header: list[str], candidates: Sequence[str]) -> str | None:
    columns_by_key = {normalize_column_name(name): name for name in header}
    return next((columns_by_key[key] for key in map(normalize_column_name, candidates) if key in columns_by_key), None)


def _has_spans(file: InputFile, column: str) -> bool:
    """Return whether the first non-empty value of `column` is a list of objects or lists, or there is none."""
    for record in read_table_records(file, [column]):
        if isinstance(record, Record) and (value := parse_structured_cell(record.fields.get(column))):
            return is_span_list(value) or (isinstance(value, list) and isinstance(value[0], dict))
    return True


def _read_word_lists(file: InputFile, word_column: str, tag_column: str) -> Iterator[Example | MalformedRow]:
    for row in read_table(file, [word_column, tag_column]):
        if isinstance(row, MalformedRow):
            yield row
            continue
        words, tags = map(_split_items, row.cells)
        if tags and len(words) != len(tags):
            yield MalformedRow(row.line, f"it has {len(words)} words and {len(tags)} tags")
        else:
            yield join_words(words, tags or None)._replace(location=Location(file.name, row.line))


def _split_items(cell: str) -> list[str]:
    if is_list_literal(cell.strip()):
        return parse_list_literal(cell)
    return cell.split("\n") if "\n" in cell else cell.split()
