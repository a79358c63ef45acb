"""The last pass: write the kept documents of a partition as Parquet and as token shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stillroom.common.storage import StoragePath
from stillroom.pretrain.batching.checksums import compute_checksum
from stillroom.pretrain.batching.shards import Sequences, Shard, Split, write_shard
from stillroom.pretrain.corpus.document_tokenizer import DocumentTokenizer
from stillroom.pretrain.corpus.selection import DocumentSelector
from stillroom.pretrain.corpus.stats import CorpusStatistics

MAX_SHARD_TOKENS = 16_000_000

_get_document_tokenizer = lru_cache(maxsize=1)(DocumentTokenizer)


@dataclass(frozen=True)
class PartitionResult:
    """What was written for one partition."""

    statistics: dict[str, CorpusStatistics]
    """By source name."""
    shards: dict[tuple[str, Split], list[Shard]]
    """By source name and split."""
    documents_file_name: str
    documents_checksum: str


@dataclass(frozen=True)
class PartitionWriter:
    """Writes partitions into the corpus `directory`, which already has its tokenizer."""

    directory: StoragePath
    selector: DocumentSelector
    heldout_limits: list[int]
    max_length: int

    def write_partition(self, buckets: range) -> PartitionResult:
        """Write the documents whose hashes fall into `buckets`."""
        end_token = (self.directory / "tokenizer/tokenizer_config.json").read_json().get("eos_token")
        tokenizer_json = (self.directory / "tokenizer/tokenizer.json").read_bytes().decode()
        tokenizer = _get_document_tokenizer(tokenizer_json, end_token)
        documents, drop_counts = self.selector.select_documents(buckets, self.heldout_limits)
        statistics, shards, tables = {}, {}, []
        for source_index, source in enumerate(self.selector.settings.get_sources()):
            statistics[source] = CorpusStatistics(drop_counts=drop_counts[source_index])
            for split in get_args(Split):
                is_selected = (pc.field("source") == source_index) & (pc.field("heldout") == (split == "heldout"))
                texts = documents.filter(is_selected)["text"].combine_chunks()
                tokens = tokenizer.encode_texts(texts)
                self._count_tokens(statistics[source], split, tokens, tokenizer.special_token_count)
                parts = _split_into_shards(tokenizer.build_sequences(tokens, self.max_length))
                shards[source, split] = [
                    write_shard(self.directory, f"{source}-{split}-{buckets.start:04}-{index:02}", part)
                    for index, part in enumerate(parts)
                ]
                texts = texts.filter(tokens.lengths > 0)
                labels = {"source": pa.repeat(source, len(texts)), "split": pa.repeat(split, len(texts))}
                tables.append(pa.table({"text": texts, **labels}))
        file_name = f"documents/{buckets.start:04}.parquet"
        with (self.directory / file_name).stage_for_write() as path:
            table = pa.concat_tables(tables)
            pq.write_table(table, path, compression="zstd", use_dictionary=["source", "split"], write_statistics=False)
            checksum = compute_checksum(path.read_bytes())
        return PartitionResult(statistics, shards, file_name, checksum)

    def _count_tokens(
        self, statistics: CorpusStatistics, split: Split, tokens: Sequences, special_token_count: int
    ) -> None:
        lengths = tokens.lengths[tokens.lengths > 0]
        statistics.drop_counts["no tokens"] += len(tokens.lengths) - len(lengths)
        statistics.add_kept_documents(split, lengths + special_token_count, self.max_length)
        statistics.counts["text tokens"] += len(tokens.ids)


def _split_into_shards(sequences: Sequences) -> Iterator[Sequences]:
    shard_count = len(sequences.ids) // MAX_SHARD_TOKENS + 1
    target_offsets = np.linspace(0, len(sequences.ids), shard_count + 1)
    for first, last in pairwise(np.unique(np.searchsorted(sequences.offsets, target_offsets))):
        offsets = sequences.offsets[first : last + 1]
        yield Sequences(sequences.ids[offsets[0] : offsets[-1]], offsets - offsets[0])
