"""Examples for question answering: SQuAD's nested JSON, a record or row per question, or an annotation export."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from stillroom.common.errors import UserError
from stillroom.data.cells import format_cell, normalize_column_name
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record, read_json_records
from stillroom.data.readers.rows import MalformedRow, match_column_name
from stillroom.data.readers.tables import TABLE_FORMATS, read_table_columns, read_table_records
from stillroom.tasks.examples import Example, Location
from stillroom.tasks.readers.exports.detection import find_export_reader
from stillroom.tasks.readers.lists import parse_structured_cell
from stillroom.tasks.readers.spans import find_nearest_occurrence
from stillroom.tasks.readers.tagged import read_export_spans
from stillroom.tasks.settings import ExampleSettings

REQUIRED_COLUMNS = ("question", "context")
ANSWER_COLUMNS = ("answer", "answer_start", "answers", "answers.text", "answers.answer_start")
INVALID_LAYOUT_REASON = "a question needs `question`, `context` and `answers` with `text` and `answer_start`"


def read_labelled_questions(
    file: InputFile, settings: ExampleSettings, notes: list[str]
) -> Iterator[Example | MalformedRow]:
    """Yield the questions in `file` with their answers. An annotation export uses `settings` and adds to `notes`."""
    if read_export := find_export_reader(file, settings):
        export = read_export()
        default_passage = ["context"] if "context" in export.header else None
        [passage_column, *_] = export.resolve_text_columns(settings.text or default_passage)
        [question_column] = export.resolve_columns(["question"])
        return read_export_spans(export, settings.label, passage_column, notes, question_column)
    return read_questions(file)


def read_questions(file: InputFile, with_answers: bool = True) -> Iterator[Example | MalformedRow]:
    """Yield the questions in `file`. If `with_answers`, the label is the list of the answers' spans.

    The list is empty for an unanswerable question. The label is None if the file gives no answers.
    """
    for record in _read_records(file):
        if isinstance(record, MalformedRow):
            yield record
            continue
        line, fields = record
        try:
            paragraphs = fields.get("paragraphs") or [{"context": fields["context"], "qas": [fields]}]
            questions = [(paragraph["context"], item) for paragraph in paragraphs for item in paragraph["qas"]]
        except (KeyError, TypeError):
            yield MalformedRow(line, INVALID_LAYOUT_REASON)
            continue
        for passage, question in questions:
            try:
                yield _build_example(Location(file.name, line), passage, question, with_answers)
            except (KeyError, TypeError, ValueError, AttributeError):
                yield MalformedRow(line, INVALID_LAYOUT_REASON)


def read_question_cells(file: InputFile, column: str, header: list[str]) -> Iterator[tuple[int, str]]:
    """Yield for each question in the SQuAD `file` its line, and its article's `column`, which is one of `header`."""
    name = match_column_name(file, header, column)
    for record in read_json_records(file):
        with suppress(AttributeError, KeyError, TypeError):  # `read_questions` reports a malformed article
            fields = cast(Record, record).fields
            question_count = sum(len(paragraph["qas"]) for paragraph in fields["paragraphs"])
            yield from [(record.line, format_cell(fields.get(name)))] * question_count


def _read_records(file: InputFile) -> Iterator[Record | MalformedRow]:
    if file.format in ("json", "jsonl"):
        yield from read_json_records(file)
        return
    if file.format not in TABLE_FORMATS:
        raise UserError(f"{file.name} is neither SQuAD JSON nor a table. If it is one of them, set `format`")
    if not (header := read_table_columns(file, REQUIRED_COLUMNS)):
        return
    keys = set(map(normalize_column_name, header))
    names = [*REQUIRED_COLUMNS, *(name for name in ANSWER_COLUMNS if normalize_column_name(name) in keys)]
    columns = {name: match_column_name(file, header, name) for name in names}
    for record in read_table_records(file, list(columns.values())):
        if isinstance(record, MalformedRow):
            yield record
        else:
            yield Record(record.line, {name: record.fields[column] for name, column in columns.items()})


def _get_answers(question: dict[str, Any]) -> list[tuple[str, Any]] | None:
    """Return each answer's text and approximate offset, or None if `question` has no answer field."""
    if "answers" in question:
        answers = parse_structured_cell(question["answers"]) or []
        if isinstance(answers, dict):
            return _zip_answers(answers["text"], answers.get("answer_start"))
        if isinstance(answers, str):
            return [(answers, None)]
        return [(item, None) if isinstance(item, str) else (item["text"], item.get("answer_start")) for item in answers]
    if "answers.text" in question:
        return _zip_answers(question["answers.text"], question.get("answers.answer_start"))
    return [(question["answer"] or "", question.get("answer_start"))] if "answer" in question else None


def _zip_answers(texts: Any, offsets: Any) -> list[tuple[str, Any]]:
    texts, offsets = parse_structured_cell(texts) or [], parse_structured_cell(offsets)
    if not isinstance(texts, list):
        texts = [texts]
    if not isinstance(offsets, list):
        offsets = [offsets] * len(texts)
    return list(zip(texts, offsets or [None] * len(texts), strict=True))


def _build_example(
    location: Location, passage: Any, question: dict[str, Any], with_answers: bool
) -> Example | MalformedRow:
    if not isinstance(passage, str):
        return MalformedRow(location.line, INVALID_LAYOUT_REASON)
    example = Example(question["question"].strip(), passage, location=location)
    answers = _get_answers(question) if with_answers else None
    if answers is None:
        return example
    quotes = [(str(text), float(offset or 0)) for text, offset in answers if str(text).strip()]
    try:
        return example._replace(label=[(*find_nearest_occurrence(passage, *quote), "") for quote in quotes])
    except ValueError:
        return MalformedRow(location.line, "an answer does not occur in its passage")
