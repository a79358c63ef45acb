"""Read a file of any supported format as documents."""

from collections.abc import Iterator

from stillroom.common.errors import UserError
from stillroom.data.cells import normalize_column_name
from stillroom.data.readers.fasta import read_fasta
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.mail import read_mail
from stillroom.data.readers.plain import infer_document_unit, read_plain_text
from stillroom.data.readers.rows import (
    MalformedRow,
    Row,
    find_column_indices,
    format_column_names,
    validate_rows,
)
from stillroom.data.readers.settings import InputSettings
from stillroom.data.readers.tables import TABLE_FORMATS, read_table, read_table_columns

BINARY_FORMATS = ("excel", "parquet", "arrow", "eml", "mbox")


def resolve_text_columns(file: InputFile, explicit_columns: list[str] | None) -> list[str]:
    """Return `explicit_columns`, validated, or the default text column of the table `file`; [] if it is empty."""
    header = read_table_columns(file, explicit_columns or [])
    if not header:
        return []
    if explicit_columns:
        for name in explicit_columns:
            find_column_indices(file, header, name)
        return explicit_columns
    names = [name for name in header if name.strip()]
    if len(names) > 1:
        names = [name for name in names if normalize_column_name(name) == "text"]
    if not names:
        raise UserError(f"Set `text` to the column of {file.name} that holds the text: {format_column_names(header)}")
    return names[:1]


def read_documents(
    file: InputFile,
    source: InputSettings,
    *,
    max_length: int = 0,
    keep_all_rows: bool = False,
    split_short_files: bool = False,
) -> tuple[str, Iterator[Row | MalformedRow]]:
    """Return a short description of how `file` is read, and its documents, with a cell for each of `source.text`.

    `max_length` is the model's, and sizes the chunks of a FASTA sequence. With `keep_all_rows`, blank lines and rows,
    repeated headers and totals are documents too. With `split_short_files`, a text file defaults to lines or
    paragraphs, however short it is.
    """
    description: str = file.format
    if file.format in TABLE_FORMATS:
        columns = source.text or resolve_text_columns(file, None)
        rows = read_table(file, columns, keep_all_rows) if columns else iter(())
    elif file.format in ("eml", "mbox"):
        rows = validate_rows(file, read_mail(file))
    elif file.format == "fasta":
        rows = validate_rows(file, read_fasta(file, max_length))
    else:
        explicit_unit = None if file.format == "html" else source.document
        unit = explicit_unit or infer_document_unit(file, split_short_files)
        description += f" by {unit}"
        rows = validate_rows(file, read_plain_text(file, unit, keep_all_rows))
    if file.format not in BINARY_FORMATS and not file.encoding.startswith("utf"):
        description += f" in {file.encoding}"
    return description, map(_normalize_newlines, rows)


def _normalize_newlines(row: Row | MalformedRow) -> Row | MalformedRow:
    if isinstance(row, MalformedRow) or "\r" not in "".join(row.cells):
        return row
    return Row(row.line, [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in row.cells])
