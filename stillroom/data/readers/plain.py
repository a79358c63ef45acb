"""Split plain text, Markdown, HTML and source files into documents."""

import re
from collections.abc import Iterator
from itertools import pairwise

from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MAX_DOCUMENT_CHARACTERS, Row, enumerate_lines, make_size_error
from stillroom.data.readers.settings import DocumentUnit

MAX_SINGLE_DOCUMENT_CHARACTERS = 60_000
MAX_PARAGRAPH_LINES = 15
MAX_NOTE_LINES = 9
MAX_MESSAGE_LINES = 50
MAX_ARTICLE_LINES = 100
MESSAGE_LINE = re.compile(
    r"^(?:>|-- ?$|(?:From|Subject|Sent|Von|Betreff|De|Objet|Asunto) ?: |.{0,200} wrote:$"
    r"|(?:Hi|Hello|Hey|Dear|Hallo|Bonjour|Hola)(?: \S+){0,3},$|(?:\w+ )?(?:[Rr]egards|Sincerely|Cheers|Grüße),?$)",
    re.MULTILINE,
)
"""A greeting, sign-off, mail header or quotation."""
SIZE_HINT = "Set `document` to `paragraph` or `line`, or split it up"


def infer_document_unit(file: InputFile, split_short_files: bool) -> DocumentUnit:
    """Return what one document of `file` is, from its content alone.

    Unless `split_short_files`, a short file is one note, message or article. Other files consist of paragraphs if
    blank lines recur at short intervals, and otherwise of lines.
    """
    if file.format in ("html", "code"):
        return "file"
    sample = file.read_prefix(MAX_SINGLE_DOCUMENT_CHARACTERS + 1)
    is_filled = [bool(line.strip()) for line in sample.strip().split("\n")]
    line_count = sum(is_filled)
    paragraph_count = 1 + sum(previous and not current for previous, current in pairwise(is_filled))
    has_paragraphs = paragraph_count > 1 and line_count <= MAX_PARAGRAPH_LINES * paragraph_count
    is_message = bool(MESSAGE_LINE.search(sample))
    unit: DocumentUnit
    if file.format == "markdown":
        unit, is_one_document = "paragraph", True
    elif has_paragraphs:
        unit, is_one_document = "paragraph", is_message or line_count <= MAX_ARTICLE_LINES
    else:
        unit, is_one_document = "line", line_count <= (MAX_MESSAGE_LINES if is_message else MAX_NOTE_LINES)
    is_short = len(sample) <= MAX_SINGLE_DOCUMENT_CHARACTERS
    return "file" if is_one_document and is_short and not split_short_files else unit


def read_plain_text(file: InputFile, unit: DocumentUnit, keep_blank_lines: bool = False) -> Iterator[Row]:
    """Yield each `unit` of `file` as a row with one cell. With `keep_blank_lines`, a blank line is a `line` too."""
    if unit == "file":
        text = file.read_prefix(MAX_DOCUMENT_CHARACTERS + 1)
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise make_size_error(file, 1, SIZE_HINT)
        yield Row(1, [text])
        return
    with file.open_text() as stream:
        lines = enumerate_lines(file, stream)
        if unit == "paragraph":
            yield from _group_paragraphs(file, lines)
            return
        for line_number, line in lines:
            if keep_blank_lines or not line.isspace():
                yield Row(line_number, [line.removesuffix("\n")])


def _group_paragraphs(file: InputFile, lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
    for start_line, first_line in lines:
        if first_line.isspace():
            continue
        paragraph, character_count = [first_line], len(first_line)
        for _, line in lines:
            if line.isspace():
                break
            paragraph.append(line)
            character_count += len(line)
            if character_count > MAX_DOCUMENT_CHARACTERS:
                raise make_size_error(file, start_line, SIZE_HINT)
        yield Row(start_line, ["".join(paragraph).removesuffix("\n")])
