"""Prodigy's `db-out` export: a record per annotation, whose `answer` is accept, reject or ignore."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from stillroom.data.cells import format_cell
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record
from stillroom.data.readers.rows import MalformedRow, SkippedRow
from stillroom.tasks.label_cells import normalize_spelling
from stillroom.tasks.readers.exports.export import AnnotationExport, select_majority
from stillroom.tasks.readers.lists import parse_structured_cell

ANSWERS = ("accept", "reject", "ignore")
BINARY_SPAN_INTERFACES = ("ner", "spans", "pos")


def is_prodigy_export(sample: list[Record]) -> bool:
    """Return whether the `sample` of records has Prodigy's answers, and its hashes or one of its annotation keys."""
    names = {name for record in sample for name in record.fields}
    answers = [answer for record in sample if (answer := _get_answer(record))]
    if names & {"_input_hash", "_task_hash"}:
        return any(answer in ANSWERS for answer in answers)
    return bool(answers and names & {"label", "spans", "accept"}) and all(answer in ANSWERS for answer in answers)


def read_prodigy_export(file: InputFile, records: Iterable[Record | MalformedRow]) -> AnnotationExport:
    """Merge the accepted `records` of `file` by input, into the columns `label` and `spans`."""
    records = list(records)
    # If every binary question was about one label, a rejection is a negative example. Otherwise it names no label.
    labels = {format_cell(record.fields.get("label")) for record in records if isinstance(record, Record)}
    sole_label = labels.pop() if len(labels) == 1 else ""
    annotations_by_input: dict[tuple[str, str], list[Record]] = defaultdict(list)
    results: list[Record | MalformedRow] = []
    for record in records:
        if isinstance(record, MalformedRow):
            results.append(record)
            continue
        fields, answer = record.fields, _get_answer(record)
        key = format_cell(fields.get("_input_hash")), format_cell(fields.get("text"))
        if not answer:
            results.append(Record(record.line, fields | {"label": None, "spans": None}))
        elif answer not in ANSWERS:
            results.append(MalformedRow(record.line, "its Prodigy answer is not accept, reject or ignore"))
        elif answer == "reject" and sole_label:
            annotations_by_input[key].append(Record(record.line, fields | {"label": f"not {sole_label}", "spans": []}))
        elif answer != "accept":
            results.append(SkippedRow(record.line, f"its Prodigy answer is {answer}"))
        elif fields.get("_view_id") in BINARY_SPAN_INTERFACES:
            results.append(SkippedRow(record.line, "it confirms one suggested span, and the text may have others"))
        else:
            annotations_by_input[key].append(record)

    merged: list[Record | MalformedRow] = []
    for annotations in annotations_by_input.values():
        # Separate passes over an input ask about different labels, so spans and accepted binary labels accumulate.
        spans = [span for annotation in annotations for span in _get_spans(annotation.fields)]
        if not sole_label and all("accept" not in annotation.fields for annotation in annotations):
            names = [name for annotation in annotations for name in _get_labels(annotation.fields)]
            line, fields = annotations[-1]
            merged.append(Record(line, fields | {"label": list(dict.fromkeys(names)), "spans": spans}))
        else:
            choices = [
                Record(line, fields | {"label": _get_labels(fields), "spans": spans}) for line, fields in annotations
            ]
            merged += select_majority(choices, lambda annotation: sorted(annotation.fields["label"]))
    return AnnotationExport(file, merged + results, ["label", "spans"], aliases={"accept": "label"})


def _get_answer(record: Record) -> str:
    return normalize_spelling(format_cell(record.fields.get("answer")))


def _get_list(fields: dict[str, Any], name: str) -> list[Any]:
    value = parse_structured_cell(fields.get(name))
    if isinstance(value, list):
        return value
    return [] if value in ("", None) else [value]


def _get_labels(fields: dict[str, Any]) -> list[str]:
    """Return a choice's selected options, by text if their ids are numbers, or a binary question's label."""
    if "accept" not in fields:
        return [format_cell(fields["label"])] if fields.get("label") else []
    options = [option for option in _get_list(fields, "options") if isinstance(option, dict)]
    texts = {format_cell(option.get("id")): format_cell(option.get("text")) for option in options}
    option_ids = map(format_cell, _get_list(fields, "accept"))
    return [(texts.get(option_id) or option_id) if option_id.isdecimal() else option_id for option_id in option_ids]


def _get_spans(fields: dict[str, Any]) -> list[Any]:
    spans = _get_list(fields, "spans")
    return [span for span in spans if not isinstance(span, dict) or span.get("answer", "accept") == "accept"]
