"""Label Studio's JSON export (a record per task), and its JSON-MIN, CSV and TSV exports (a row per annotation)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from stillroom.data.cells import format_cell, normalize_column_name
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record
from stillroom.data.readers.rows import MalformedRow, SkippedRow
from stillroom.tasks.readers.exports.export import DEFAULT_TEXT_COLUMN, AnnotationExport, select_majority
from stillroom.tasks.readers.lists import parse_structured_cell

METADATA_KEYS = ("id", "annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement", "history")
"""The exporter's own columns, as `normalize_column_name` spells them."""
LABEL_KEYS = ("choices", "taxonomy", "rating", "number")
CHOICES_SUFFIX = ".choices"
"""The record reader flattens a control's {"choices": [...]} to a column with this suffix."""
SPAN_KEYS = ("start", "end", "text", "labels")


def is_task_export(sample: list[Record]) -> bool:
    """Return whether the `sample` of records is from the JSON export."""
    annotations = [_get_annotations(record) for record in sample]
    return (
        any(name.startswith("data.") for record in sample for name in record.fields)
        and all(isinstance(items, list) for items in annotations)
        and all(isinstance(item, dict) and "result" in item for items in annotations for item in items)
    )


def is_flat_export(file: InputFile, header: list[str]) -> bool:
    """Return whether `file` with this `header` is a JSON-MIN, CSV or TSV export."""
    keys = set(map(normalize_column_name, header))
    has_annotator = {"id", "annotator"} <= keys and ("annotationid" in keys or file.format == "json")
    return has_annotator or any(name.endswith(CHOICES_SUFFIX) for name in header)


def read_task_export(file: InputFile, records: Iterable[Record | MalformedRow]) -> AnnotationExport:
    """Convert the task `records` of `file`. Data fields and controls become columns; predictions are ignored."""
    controls: dict[str, None] = {}
    aliases: dict[str, str | None] = {"annotations": None, "completions": None}
    tasks: list[list[Record]] = []
    unannotated: list[Record | MalformedRow] = []
    for record in records:
        if isinstance(record, MalformedRow):
            unannotated.append(record)
            continue
        data = {name.removeprefix("data."): value for name, value in record.fields.items() if name.startswith("data.")}
        aliases |= {f"data.{name}": name for name in data}
        try:
            results = [_group_results(annotation) for annotation in _select_annotations(record)]
        except (KeyError, TypeError, AttributeError):
            unannotated.append(MalformedRow(record.line, "its annotations are not in Label Studio's format"))
            continue
        controls |= dict.fromkeys(name for values in results for name in values)
        if results:
            tasks.append([Record(record.line, data | values) for values in results])
        elif _get_annotations(record):
            unannotated.append(SkippedRow(record.line, "the annotator skipped it"))
        else:
            unannotated.append(Record(record.line, data))

    # A data field with a control's name holds an imported label that no annotator has confirmed.
    for record in unannotated:
        if isinstance(record, Record):
            record.fields.update(dict.fromkeys(controls))
    data_columns = [name for name in aliases.values() if name and name not in controls]
    return AnnotationExport(
        file,
        [*_merge_annotations(tasks, list(controls)), *unannotated],
        list(controls),
        data_columns[0] if len(data_columns) == 1 else DEFAULT_TEXT_COLUMN,
        aliases,
    )


def read_flat_export(file: InputFile, records: Iterable[Record | MalformedRow]) -> AnnotationExport:
    """Convert the annotation `records` of `file`, in which data fields and controls are indistinguishable."""
    columns: dict[str, None] = {}
    tasks: dict[Any, list[Record]] = defaultdict(list)
    unannotated: list[Record | MalformedRow] = []
    for record in records:
        if isinstance(record, MalformedRow):
            unannotated.append(record)
            continue
        fields, metadata = {}, {}
        for name, value in record.fields.items():
            if (key := normalize_column_name(name)) in METADATA_KEYS:
                metadata[key] = format_cell(value)
            elif value not in ("", None):
                fields[name.removesuffix(CHOICES_SUFFIX)] = convert_flat_value(value)
        columns |= dict.fromkeys(fields)
        if metadata.get("annotator") or metadata.get("annotationid"):
            # Ids restart in each project, so a concatenation of exports repeats them.
            longest_text = max((value for value in fields.values() if isinstance(value, str)), key=len, default="")
            tasks[metadata.get("id"), format_cell(fields.get(DEFAULT_TEXT_COLUMN, longest_text))].append(
                Record(record.line, fields)
            )
        else:
            unannotated.append(Record(record.line, fields))
    oldest_first = (annotations[::-1] for annotations in tasks.values())  # The exporter writes the newest first.
    merged = [*_merge_annotations(oldest_first, list(columns)), *unannotated]
    return AnnotationExport(file, merged, list(columns), aliases={name + CHOICES_SUFFIX: name for name in columns})


def _get_annotations(record: Record) -> Any:
    return record.fields.get("annotations", record.fields.get("completions"))  # The name before version 1.0.


def _select_annotations(record: Record) -> list[dict[str, Any]]:
    """Return the ground truth if a task has one, and otherwise its submitted annotations, oldest first."""
    submitted = [item for item in _get_annotations(record) if not (item.get("was_cancelled") or item.get("skipped"))]
    submitted.sort(key=lambda item: str(item.get("updated_at") or item.get("created_at") or ""))
    return [item for item in submitted if item.get("ground_truth")] or submitted


def _group_results(annotation: dict[str, Any]) -> dict[str, list[Any]]:
    """Return each control's labels or spans. Relations, free text and choices that describe a span are omitted."""
    values_by_control: dict[str, list[Any]] = defaultdict(list)
    for result in annotation["result"]:
        if values := _convert_result(result.get("value") or {}):
            values_by_control[result["from_name"]] += values
    return values_by_control


def _convert_result(value: dict[str, Any]) -> list[Any]:
    if "start" in value:
        return [{key: value.get(key) for key in SPAN_KEYS}] if value.get("labels") else []
    if "taxonomy" in value:
        return [" > ".join(map(str, path)) for path in value["taxonomy"] or []]
    if "choices" in value:
        return list(value["choices"] or [])
    return [value[key] for key in ("rating", "number") if value.get(key) is not None]


def convert_flat_value(value: Any) -> Any:
    """Return the labels or spans in `value` if it holds a control's results, and otherwise `value` unchanged."""
    parsed = parse_structured_cell(value)
    results = parsed if isinstance(parsed, list) else [parsed]
    if results and all(isinstance(item, dict) and item.keys() & {"start", *LABEL_KEYS} for item in results):
        return [item for result in results for item in _convert_result(result)]
    return value


def _merge_annotations(tasks: Iterable[list[Record]], controls: list[str]) -> Iterator[Record | MalformedRow]:
    """Yield one record per task. The export omits a control in which the annotator marked nothing."""

    def get_vote(annotation: Record) -> list[Any]:
        values = (annotation.fields[name] for name in controls)
        return [sorted(map(repr, value)) if isinstance(value, list) else value for value in values]

    for annotations in tasks:
        completed = [Record(line, {name: [] for name in controls} | fields) for line, fields in annotations]
        yield from select_majority(completed, get_vote)
