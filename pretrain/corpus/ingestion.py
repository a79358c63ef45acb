"""The first pass: read files in chunks, clean and hash each document, and shuffle the documents by hash."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pyarrow as pa

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.overlap import TextIndex
from stillroom.data.readers.documents import read_documents
from stillroom.data.readers.input_file import InputFile, get_format_from_name
from stillroom.data.readers.rows import MalformedRow, Row
from stillroom.data.row_blocks import RowBlock, clean_block, group_rows
from stillroom.pretrain.corpus.minhash import compute_keys_and_bands
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.pretrain.corpus.stats import CorpusStatistics
from stillroom.pretrain.corpus.workspace import DOCUMENT_SCHEMA, Workspace

DOCUMENT_OVERHEAD_BYTES = 32
"""Added to the size of each document, so that a partition of tiny documents is bounded too."""
TEST_OVERLAP_REASON = "test text of the task"
CHUNKS_PER_GROUP = 8
FILE_OVERHEAD_BYTES = 4096
COMPRESSION_RATIO = 4


@dataclass(frozen=True)
class FileGroup:
    """The files that one reading task processes."""

    name: str
    source_index: int
    files: list[InputFile]
    chunk_size: int
    is_only_file: bool
    """A source needs two documents, so its only file is split even if it is short."""


@dataclass
class Chunk:
    """The rows that one cleaning task processes."""

    name: str
    source_index: int
    blocks: list[RowBlock] = field(default_factory=list)
    statistics: CorpusStatistics = field(default_factory=CorpusStatistics)


@dataclass(frozen=True)
class ChunkResult:
    """The statistics of an ingested chunk, and the size of its shuffle files."""

    name: str
    source_index: int
    statistics: CorpusStatistics
    document_bytes: int
    band_bytes: int


def estimate_text_bytes(file: InputFile) -> int:
    """Estimate the cost of reading `file`, in bytes of uncompressed text."""
    is_compressed = file.compression or get_format_from_name(file.name) in ("parquet", "excel")
    return file.size * (COMPRESSION_RATIO if is_compressed else 1) + FILE_OVERHEAD_BYTES


def group_files(files_by_source: Sequence[list[InputFile]], chunk_size: int) -> list[FileGroup]:
    """Split `files_by_source` into groups of about `CHUNKS_PER_GROUP` chunks of `chunk_size` bytes."""
    groups: list[FileGroup] = []
    for source_index, files in enumerate(files_by_source):
        remaining_bytes = 0
        for file in files:
            if remaining_bytes <= 0:
                groups.append(FileGroup(str(len(groups)), source_index, [], chunk_size, is_only_file=len(files) == 1))
                remaining_bytes = CHUNKS_PER_GROUP * chunk_size
            groups[-1].files.append(file)
            remaining_bytes -= estimate_text_bytes(file)
    return groups


def read_chunks(settings: CorpusSettings, group: FileGroup) -> Iterator[Chunk]:
    """Read the files of `group` with the `settings` of their source, and yield their rows in chunks."""
    source = list(settings.get_sources().values())[group.source_index]
    chunk, chunk_size, chunk_index = Chunk(f"{group.name}-0", group.source_index), 0, 0

    def read_valid_rows(file: InputFile) -> Iterator[Row]:
        description, rows = read_documents(
            file, source, max_length=settings.max_length or 0, split_short_files=group.is_only_file
        )
        chunk.statistics.file_counts[description] += 1
        for row in rows:
            if isinstance(row, MalformedRow):
                chunk.statistics.add_malformed_row(file, row)
            else:
                yield row

    for file in group.files:
        for block in group_rows(file, read_valid_rows(file)):
            chunk.blocks.append(block)
            chunk_size += block.size
            if chunk_size >= group.chunk_size:
                yield chunk
                chunk_index += 1
                chunk, chunk_size = Chunk(f"{group.name}-{chunk_index}", group.source_index), 0
    yield chunk


def ingest_chunk(settings: CorpusSettings, workspace: Workspace, test_texts: TextIndex, chunk: Chunk) -> ChunkResult:
    """Clean `chunk` according to `settings`, drop documents that contain `test_texts`, and write to `workspace`."""
    get_cleaner = cache(lambda file_format: Cleaner(settings.adapt_to_format(file_format)))
    statistics = chunk.statistics
    text_counts: Counter[str] = Counter()  # A text that is repeated a million times must not fill one partition.
    for block in chunk.blocks:
        statistics.counts["read"] += len(block.rows)
        for row, document in zip(block.rows, clean_block(get_cleaner(block.file.format), block), strict=True):
            if document.removals or document.drop_reason:
                statistics.add_cleaned_document(document, block.file, row.line)
            if document.drop_reason:
                continue
            if test_texts.find_matches(document.text):
                statistics.drop_counts[TEST_OVERLAP_REASON] += 1
            else:
                text_counts[document.text] += 1
    texts = list(text_counts)
    keys, bands = compute_keys_and_bands(texts, chunk.source_index)
    columns = [keys, np.full(len(texts), chunk.source_index, np.uint16), texts, list(text_counts.values())]
    workspace.documents.write_rows(chunk.name, pa.table(columns, schema=DOCUMENT_SCHEMA))
    workspace.bands.write_rows(chunk.name, bands)
    document_bytes = sum(len(text.encode()) + DOCUMENT_OVERHEAD_BYTES for text in texts)
    return ChunkResult(chunk.name, chunk.source_index, statistics, document_bytes, bands.nbytes)
