"""doccano's CSV, JSON, JSON Lines and fastText exports."""

import re
from collections.abc import Iterable, Iterator

from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record
from stillroom.data.readers.rows import MalformedRow, enumerate_lines
from stillroom.tasks.label_cells import split_cell
from stillroom.tasks.readers.exports.export import AnnotationExport
from stillroom.tasks.readers.lists import parse_structured_cell

ANNOTATION_COLUMNS = ("label", "labels", "entities", "cats", "categories")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def is_doccano_export(sample: list[Record]) -> bool:
    """Return whether the `sample` of records has doccano's list of `Comments`, or the layout of its older releases."""
    fields = sample[0].fields
    if not ("id" in fields and fields.keys() & {"text", "data"} and fields.keys() & ANNOTATION_COLUMNS):
        return False
    has_comment_list = isinstance(parse_structured_cell(fields.get("Comments")), list)
    return has_comment_list or list(fields) == ["id", "data", "label"] or "annotation_approver" in fields


def read_doccano_export(file: InputFile, records: Iterable[Record | MalformedRow]) -> AnnotationExport:
    """Convert the `records` of `file`. In CSV, a text's labels are joined with `#`."""
    export = AnnotationExport(file, list(records), [], has_utf16_offsets=True)
    header = export.header
    export.annotation_columns = [name for name in ANNOTATION_COLUMNS if name in header]
    if "text" not in header:
        export.default_text_column = "data"
    for record in export.records:
        if isinstance(record, Record) and isinstance(cell := record.fields.get("label"), str):
            parsed = parse_structured_cell(cell)
            record.fields["label"] = parsed if isinstance(parsed, list) else split_cell(cell, "#")
    return export


def is_fasttext_file(file: InputFile) -> bool:
    """Return whether `file` is text in which most of the first lines have a `__label__`."""
    lines = [line for line in file.read_prefix(1 << 16).splitlines() if line.strip()]
    return 2 * sum(bool(FASTTEXT_LABEL.search(line)) for line in lines) > len(lines)


def read_fasttext_export(file: InputFile) -> AnnotationExport:
    """Read the fastText `file`, in which each line is a text with its `__label__NAME` tokens."""

    def generate_records() -> Iterator[Record]:
        with file.open_text() as stream:
            for line_number, line in enumerate_lines(file, stream):
                if line.strip():
                    text, labels = FASTTEXT_LABEL.sub("", line).strip(), FASTTEXT_LABEL.findall(line)
                    yield Record(line_number, {"text": text, "label": labels or None})

    return AnnotationExport(file, list(generate_records()), ["label"])
