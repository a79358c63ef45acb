"""FASTA files of DNA, RNA or proteins. A record's sequence is a document; its header line is omitted."""

import re
from collections.abc import Iterator

from stillroom.common.errors import UserError
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MAX_DOCUMENT_CHARACTERS, MalformedRow, Row, format_location

CHUNK_LETTERS = 27_720
"""A long sequence is split into documents so that part of it can be held out. Every k-mer length divides this."""
READ_SIZE = 1 << 20
FORMATTING = re.compile(r"[\s\d\ufeff]+")  # Some programs write line numbers and group the letters.
INVALID_LETTER = re.compile(r"[^A-Za-z*.-]")


def read_fasta(file: InputFile, max_length: int) -> Iterator[Row | MalformedRow]:
    """Yield the sequences in `file`, in chunks that are several times as long as the model's `max_length`."""
    chunk_size = CHUNK_LETTERS * min(1 + 4 * max_length // CHUNK_LETTERS, MAX_DOCUMENT_CHARACTERS // CHUNK_LETTERS)
    parts: list[str] = []
    start_line, letter_count, has_header = 0, 0, False
    for line_number, line in _read_lines(file):
        if line.startswith(">"):
            if letter_count:
                yield _make_row(start_line, "".join(parts))
            parts, start_line, letter_count, has_header = [], line_number, 0, True
        elif letters := FORMATTING.sub("", line):
            if not has_header:
                location = format_location(file, line_number)
                raise UserError(f"{location}: a FASTA file starts with a `>` line that names a sequence")
            parts.append(letters)
            letter_count += len(letters)
            if letter_count >= chunk_size:
                sequence, remainder = "".join(parts), letter_count % chunk_size
                for start in range(0, letter_count - remainder, chunk_size):
                    yield _make_row(start_line, sequence[start : start + chunk_size])
                parts, start_line, letter_count = [sequence[letter_count - remainder :]], line_number, remainder
    if letter_count:
        yield _make_row(start_line, "".join(parts))


def _read_lines(file: InputFile) -> Iterator[tuple[int, str]]:
    """Yield numbered lines without comments. One line can hold a chromosome, so long lines come in several parts."""
    line_number = 1
    with file.open_text() as stream:
        while part := stream.readline(READ_SIZE):
            content = part.lstrip("\ufeff \t")
            if not content.startswith((";", "#")):
                if not content.startswith(">"):  # Header lines are discarded, whatever their bytes.
                    file.check_decoded(content, line_number)
                yield line_number, content
            if part.endswith("\n"):
                line_number += 1


def _make_row(line: int, sequence: str) -> Row | MalformedRow:
    if INVALID_LETTER.search(sequence):
        return MalformedRow(line, "its sequence has characters that are not letters")
    return Row(line, [sequence])
