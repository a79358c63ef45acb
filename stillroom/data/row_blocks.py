"""Group the rows of an input file into blocks, and clean a block's rows into documents."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from stillroom.data.cleaning.cleaner import Cleaner, CleaningResult
from stillroom.data.cleaning.removals import Removal
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import Row

BLOCK_CHARACTERS = 1 << 18
CONTEXT_CHARACTERS = 1 << 14
"""How much of the adjacent blocks redaction sees. An armoured private key is shorter than this."""
ROW_OVERHEAD_CHARACTERS = 32
"""Added to the size of each row, so that a block of tiny rows is bounded too."""
CONTINUOUS_FORMATS = ("text", "markdown", "code")
"""The rows of these formats are lines or paragraphs of one continuous text."""


@dataclass
class RowBlock:
    """Consecutive rows of one file. Block boundaries depend on that file alone."""

    file: InputFile
    rows: list[Row] = field(default_factory=list)
    size: int = 0
    context_before: list[Row] = field(default_factory=list)
    context_after: list[Row] = field(default_factory=list)


def group_rows(file: InputFile, rows: Iterable[Row]) -> Iterator[RowBlock]:
    """Yield the `rows` of `file` in blocks that can be cleaned independently of each other."""
    previous = None
    for block in _split_blocks(file, rows):
        if previous:
            if file.format in CONTINUOUS_FORMATS:
                previous.context_after = _take_context(block.rows)
                block.context_before = _take_context(reversed(previous.rows))[::-1]
            yield previous
        previous = block
    if previous:
        yield previous


def clean_block(cleaner: Cleaner, block: RowBlock) -> list[CleaningResult]:
    """Return one document, cleaned by `cleaner`, for each row of `block`."""
    rows = [*block.context_before, *block.rows, *block.context_after]
    if block.file.format not in CONTINUOUS_FORMATS or len(rows) == 1:
        is_html = block.file.format == "html"
        return [_clean_cells(cleaner, row.cells, is_html) for row in block.rows]
    parts = []
    for row, next_row in zip(rows, [*rows[1:], rows[-1]], strict=True):
        is_adjacent = next_row.line == row.line + row.cells[0].count("\n") + 1
        parts.append(row.cells[0] + ("\n" if is_adjacent else "\n\n"))
    start = len(block.context_before)
    return cleaner.clean_parts(parts)[start : start + len(block.rows)]


def _split_blocks(file: InputFile, rows: Iterable[Row]) -> Iterator[RowBlock]:
    block = RowBlock(file)
    for row in rows:
        block.rows.append(row)
        block.size += sum(map(len, row.cells)) + ROW_OVERHEAD_CHARACTERS
        if block.size >= BLOCK_CHARACTERS:
            yield block
            block = RowBlock(file)
    if block.rows:
        yield block


def _take_context(rows: Iterable[Row]) -> list[Row]:
    context, size = [], 0
    for row in rows:
        context.append(row)
        size += len(row.cells[0]) + 1
        if size >= CONTEXT_CHARACTERS:
            break
    return context


def _clean_cells(cleaner: Cleaner, cells: Sequence[str], is_html: bool) -> CleaningResult:
    """Return the cleaned `cells` as one document, without the cells that are junk."""
    if len(cells) == 1:
        return cleaner.clean_text(cells[0], is_html)
    results = cleaner.clean_cells(cells)
    text = "\n\n".join(result.text for result in results if not result.drop_reason)
    removals = [removal for result in results for removal in result.removals]
    junk = [result for result in results if result.drop_reason and result.text]
    if not text and junk:
        return CleaningResult("\n\n".join(result.text for result in junk), removals, junk[0].drop_reason)
    removals += [Removal(f"left out a cell: {result.drop_reason}", len(result.text)) for result in junk]
    return CleaningResult(text, removals, None if text else "empty")
