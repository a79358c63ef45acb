"""Recognize which annotation tool wrote a file."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record
from stillroom.data.readers.rows import MalformedRow
from stillroom.data.readers.tables import TABLE_FORMATS, read_table_columns, read_table_records
from stillroom.tasks.readers.exports import doccano, label_studio, prodigy
from stillroom.tasks.readers.exports.export import AnnotationExport
from stillroom.tasks.settings import ExampleSettings

SAMPLE_RECORD_COUNT = 100
SIGNATURE_COLUMNS = {"annotations", "completions", "answer", "Comments", "data", "annotation_approver"}


def find_export_reader(file: InputFile, settings: ExampleSettings) -> Callable[[], AnnotationExport] | None:
    """Return a function that reads `file` as an annotation export, or None if it is not one under `settings`."""
    if file.format not in TABLE_FORMATS:
        is_fasttext = file.format == "text" and doccano.is_fasttext_file(file)
        return partial(doccano.read_fasttext_export, file) if is_fasttext else None
    header = read_table_columns(file)
    is_flat_export = label_studio.is_flat_export(file, header)
    if SIGNATURE_COLUMNS.isdisjoint(header) and not is_flat_export:
        return None

    def read_records() -> Iterator[Record | MalformedRow]:
        return read_table_records(file, [name for name in header if name.strip() and header.count(name) == 1])

    sample = [record for record in islice(read_records(), SAMPLE_RECORD_COUNT) if isinstance(record, Record)]
    if not sample:
        return None
    if label_studio.is_task_export(sample):
        read_export = label_studio.read_task_export
    elif is_flat_export:
        read_export = label_studio.read_flat_export
    elif prodigy.is_prodigy_export(sample) and settings.label != ["answer"]:
        read_export = prodigy.read_prodigy_export
    elif doccano.is_doccano_export(sample):
        read_export = doccano.read_doccano_export
    else:
        return None
    return lambda: read_export(file, read_records())
