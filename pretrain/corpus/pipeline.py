"""Build a corpus: cleaned documents, a tokenizer, token shards and stats.json, from input files.

The passes are:
1. Ingest: read, clean and hash every document, and shuffle the documents by hash.
2. Match: find near duplicates among the documents that share a MinHash band.
3. Count: count each source's unique documents, which determines its held-out split.
4. Write: build the tokenizer, then write the documents and shards of each partition.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow.compute as pc

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.data.input_identity import require_unchanged_inputs
from stillroom.data.overlap import TextIndex
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import check_malformed_fraction
from stillroom.models.source import ModelSource
from stillroom.pretrain.batching.checksums import compute_checksum
from stillroom.pretrain.batching.shards import ShardIndex, SourceShards
from stillroom.pretrain.corpus.ingestion import ChunkResult, estimate_text_bytes, group_files, ingest_chunk, read_chunks
from stillroom.pretrain.corpus.inputs import build_default_cleaner, compute_corpus_identities
from stillroom.pretrain.corpus.output import PartitionWriter
from stillroom.pretrain.corpus.parallel import ParallelExecutor
from stillroom.pretrain.corpus.selection import DocumentSelector, UniqueDocuments, match_bands
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.pretrain.corpus.shuffle import split_bucket_ranges
from stillroom.pretrain.corpus.stats import (
    MALFORMED_ROW_REASON,
    CorpusStatistics,
    describe_malformed_rows,
    describe_statistics,
    format_counts,
    limit_suggested_length,
)
from stillroom.pretrain.corpus.texts import STATISTICS_FILE_NAME
from stillroom.pretrain.corpus.workspace import Workspace
from stillroom.pretrain.tokenization.build import build_tokenizer
from stillroom.pretrain.tokenization.settings import VocabularySettings

logger = logging.getLogger(__name__)

MB = 1 << 20
MAX_INPUT_BYTES = 100_000_000_000
MIN_RAY_INPUT_BYTES = 16 * MB
MIN_RAY_DATA_INPUT_BYTES = 512 * MB
"""Ray Data also reads the files in parallel, but takes about 10 s to start. Below this size the driver reads them."""
CHUNK_BYTES = 4 * MB
PARTITION_BYTES = 16 * MB
MAX_PART_BYTES = 64 * MB
TARGET_PART_COUNT = 256
"""Every partition reads from every chunk, so beyond this count the parts grow in size instead of in number."""
TOKENIZER_SAMPLE_BYTES = 32 * MB
TOKENIZER_SAMPLE_BATCH_SIZE = 1000
PROGRESS_INTERVAL_SECONDS = 10
MAX_LOGGED_SKIPPED_FILES = 5


def build_corpus(
    directory: StoragePath,
    settings: CorpusSettings,
    *,
    input_identities: Mapping[str, str],
    max_length: int,
    base: ModelSource | None,
    architecture: str,
    vocabulary: VocabularySettings | None,
    test_texts: TextIndex | None = None,
    causal: bool = False,
    on_start: Callable[[bool], object] = lambda _: None,
    length_limit: int | None = None,
) -> None:
    """Build the corpus that `settings` describes in `directory`, with sequences of at most `max_length` tokens.

    The input files must still have the `input_identities` that `check_inputs` returned. Documents that contain one of
    `test_texts` are dropped. `base`, `architecture`, `vocabulary` and `causal` are passed to `build_tokenizer`.
    Before any text is read, `on_start` receives whether the passes run on Ray.
    `length_limit` is the longest sequence that the model takes, above which no length is suggested.
    """
    for name in ("work", "documents", "tokens", "tokenizer", STATISTICS_FILE_NAME):
        (directory / name).delete()
    workspace, sources = Workspace(directory / "work"), settings.get_sources().values()
    with require_unchanged_inputs(sources, input_identities, partial(compute_corpus_identities, settings)):
        cleaner = build_default_cleaner(settings)
        matches = [find_source_files(source) for source in sources]
        skipped_files = sorted({name for match in matches for name in match.skipped})
        _log_skipped_files(skipped_files)
        files_by_source = [match.files for match in matches]
        executor, chunks = _ingest_files(settings, workspace, files_by_source, test_texts or TextIndex([]), on_start)
    statistics = _merge_chunk_statistics(settings, chunks)

    chunk_names = sorted(chunk.name for chunk in chunks)
    band_partitions = _plan_partitions(sum(chunk.band_bytes for chunk in chunks))
    match_names = executor.map(partial(match_bands, workspace, chunk_names), band_partitions)
    match_names = _log_progress(match_names, "Finding duplicates", len(band_partitions))
    selector = DocumentSelector(settings, workspace, chunk_names, sorted(match_names))

    partitions = _plan_partitions(sum(chunk.document_bytes for chunk in chunks))
    summaries = [summary for part in executor.map(selector.count_unique_documents, partitions) for summary in part]
    heldout_limits = _compute_heldout_limits(settings, summaries, statistics)

    with (directory / "tokenizer").stage_for_write() as tokenizer_directory:
        tokenizer_directory.mkdir()
        tokenizer_statistics = build_tokenizer(
            tokenizer_directory,
            base=base,
            architecture=architecture,
            settings=vocabulary,
            placeholders=cleaner.placeholders,
            texts=partial(_sample_training_texts, selector, partitions, heldout_limits),
            max_length=max_length,
            causal=causal,
        )
        cleaner.save(tokenizer_directory)

    writer = PartitionWriter(directory, selector, heldout_limits, max_length)
    index = _write_partitions(executor, writer, partitions, statistics)
    stats = _write_statistics(directory, index, statistics, tokenizer_statistics, skipped_files, length_limit)
    for name in (STATISTICS_FILE_NAME, *(f"tokenizer/{name}" for name in (directory / "tokenizer").list_files())):
        index.file_checksums[name] = compute_checksum((directory / name).read_bytes())
    index.save(directory)
    workspace.directory.delete()
    for line in describe_statistics(stats):
        logger.info(line)


def _log_skipped_files(names: list[str]) -> None:
    if names:
        unlisted_count = len(names) - MAX_LOGGED_SKIPPED_FILES
        others = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
        logger.info(f"Not read: {', '.join(names[:MAX_LOGGED_SKIPPED_FILES])}{others}. To read them, use a glob")


def _ingest_files(
    settings: CorpusSettings,
    workspace: Workspace,
    files_by_source: list[list[InputFile]],
    test_texts: TextIndex,
    on_start: Callable[[bool], object],
) -> tuple[ParallelExecutor, list[ChunkResult]]:
    files = [file for source_files in files_by_source for file in source_files]
    stored_bytes = sum(file.size for file in files)
    if stored_bytes > MAX_INPUT_BYTES:
        raise UserError(
            f"The corpus has {stored_bytes / 1e9:,.0f} GB of files; the limit is {MAX_INPUT_BYTES / 1e9:.0f} GB"
        )
    logger.info(f"Reading {stored_bytes / 1e6:,.1f} MB in {len(files):,} {'file' if len(files) == 1 else 'files'}")
    text_bytes = sum(map(estimate_text_bytes, files))
    chunk_size = _compute_part_size(text_bytes, CHUNK_BYTES)
    executor = ParallelExecutor(text_bytes >= MIN_RAY_INPUT_BYTES, text_bytes >= MIN_RAY_DATA_INPUT_BYTES)
    on_start(executor.should_use_ray)
    chunks = executor.map_parts(
        partial(read_chunks, settings),
        partial(ingest_chunk, settings, workspace, test_texts),
        group_files(files_by_source, chunk_size),
    )
    return executor, list(_log_progress(chunks, "Reading and cleaning", math.ceil(text_bytes / chunk_size)))


def _merge_chunk_statistics(settings: CorpusSettings, chunks: list[ChunkResult]) -> dict[str, CorpusStatistics]:
    """Return the statistics by source name, after applying the limit on malformed rows across a source's files."""
    statistics = {
        name: CorpusStatistics.merge_all(chunk.statistics for chunk in chunks if chunk.source_index == source_index)
        for source_index, name in enumerate(settings.get_sources())
    }
    for source in statistics.values():
        if source.malformed_rows:
            _, _, first_message = source.malformed_rows[0]
            check_malformed_fraction(source.drop_counts[MALFORMED_ROW_REASON], source.counts["read"], first_message)
    for line in describe_malformed_rows(CorpusStatistics.merge_all(statistics.values())):
        logger.info(line)
    return statistics


def _compute_part_size(total_bytes: int, min_part_bytes: int) -> int:
    return min(max(min_part_bytes, total_bytes // TARGET_PART_COUNT), MAX_PART_BYTES)


def _plan_partitions(total_bytes: int) -> list[range]:
    """The partition count, and thus the output, depends only on the data. A multiple of 4 balances small machines."""
    count = math.ceil(total_bytes / _compute_part_size(total_bytes, PARTITION_BYTES))
    return split_bucket_ranges(count if count <= 2 else 4 * math.ceil(count / 4))


def _compute_heldout_limits(
    settings: CorpusSettings, summaries: list[UniqueDocuments], statistics: dict[str, CorpusStatistics]
) -> list[int]:
    limits = []
    for source_index, (name, source) in enumerate(settings.get_sources().items()):
        source_summaries = [summary for summary in summaries if summary.source_index == source_index]
        unique_count = sum(summary.document_count for summary in source_summaries)
        if unique_count < 2:
            read_count, drop_counts = statistics[name].counts["read"], statistics[name].drop_counts
            drop_counts = drop_counts + Counter(duplicate=read_count - drop_counts.total() - unique_count)
            dropped = f"; dropped: {format_counts(drop_counts)}" if drop_counts else ""
            problem = "There is only one document" if unique_count else "There is no text"
            raise UserError(
                f"{problem} in {', '.join(source.files)} ({read_count:,} read{dropped}). "
                "A corpus needs at least two different documents, one to train on and one to hold out. "
                "To split a short text file, set `document` to `line` or `paragraph`"
            )
        limits.append(UniqueDocuments.merge_all(source_summaries).compute_heldout_limit(settings.heldout))
    return limits


def _sample_training_texts(
    selector: DocumentSelector, partitions: list[range], heldout_limits: list[int]
) -> Iterator[list[str]]:
    """Hash order is a random order, so the first partitions are a uniform sample."""
    remaining_size = TOKENIZER_SAMPLE_BYTES
    for buckets in partitions:
        texts = selector.select_documents(buckets, heldout_limits).documents.filter(~pc.field("heldout"))["text"]
        for start in range(0, len(texts), TOKENIZER_SAMPLE_BATCH_SIZE):
            batch = texts[start : start + TOKENIZER_SAMPLE_BATCH_SIZE].to_pylist()
            yield batch
            remaining_size -= sum(map(len, batch))
            if remaining_size <= 0:
                return


def _write_partitions(
    executor: ParallelExecutor,
    writer: PartitionWriter,
    partitions: list[range],
    statistics: dict[str, CorpusStatistics],
) -> ShardIndex:
    """Write all `partitions`, add their counts to `statistics`, and return their index."""
    results = list(_log_progress(executor.map(writer.write_partition, partitions), "Tokenizing", len(partitions)))
    results.sort(key=lambda result: result.documents_file_name)
    sources = {}
    for name, weight in writer.selector.settings.get_source_weights().items():
        source = sources[name] = SourceShards(
            weight=weight,
            train=[shard for result in results for shard in result.shards[name, "train"]],
            heldout=[shard for result in results for shard in result.shards[name, "heldout"]],
        )
        if not source.train or not source.heldout:
            raise UserError(f"The source {name} has too few tokens for both a training and a held-out split")
        for result in results:
            statistics[name].merge_from(result.statistics[name])
        statistics[name].counts["train tokens"] = source.count_tokens("train")
        statistics[name].counts["heldout tokens"] = source.count_tokens("heldout")
    checksums = {result.documents_file_name: result.documents_checksum for result in results}
    return ShardIndex(max_length=writer.max_length, sources=sources, file_checksums=checksums)


def _write_statistics(
    directory: StoragePath,
    index: ShardIndex,
    statistics: dict[str, CorpusStatistics],
    tokenizer_statistics: Mapping[str, Any],
    skipped_files: list[str],
    length_limit: int | None,
) -> dict[str, Any]:
    total = CorpusStatistics.merge_all(statistics.values())
    stats = total.to_dict() | {
        "max_length": index.max_length,
        "sources": {
            name: {"weight": index.sources[name].weight, **part.to_dict()} for name, part in statistics.items()
        },
        "tokenizer": tokenizer_statistics,
        "broken_rows": [message for _, _, message in total.malformed_rows],
        "files_not_read": skipped_files,
    }
    stats = limit_suggested_length(stats, length_limit)
    (directory / STATISTICS_FILE_NAME).write_json(stats)
    return stats


def _log_progress[Result](results: Iterable[Result], activity: str, expected_count: int) -> Iterator[Result]:
    last_log_time = time.monotonic()
    for completed_count, result in enumerate(results, 1):
        if time.monotonic() - last_log_time > PROGRESS_INTERVAL_SECONDS and completed_count < expected_count:
            last_log_time = time.monotonic()
            logger.info(f"{activity}: {completed_count / expected_count:.0%}")
        yield result
