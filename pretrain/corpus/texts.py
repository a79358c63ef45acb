"""Read the documents and statistics of a finished corpus, verifying their checksums."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stillroom.common.storage import StoragePath
from stillroom.pretrain.batching.checksums import open_verified_file
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.corpus.settings import DOMAIN_SOURCE

STATISTICS_FILE_NAME = "stats.json"


def read_corpus_texts(
    corpus: StoragePath, source: str | None = DOMAIN_SOURCE, split: str | None = None
) -> Iterator[str]:
    """Yield the documents of `corpus` that belong to `source` and `split`; None selects all.

    Documents are stored in hash order, so any prefix is a random sample.
    """
    checksums = ShardIndex.load(corpus).file_checksums
    # Format 1 has no list of its files.
    names = checksums or [f"documents/{path.name}" for path in (corpus / "documents").list_children()]
    filters = [(column, "=", value) for column, value in (("source", source), ("split", split)) if value]
    for name in sorted(name for name in names if name.endswith(".parquet")):
        with open_verified_file(corpus, name, checksums.get(name)) as content:
            table = pq.read_table(pa.BufferReader(content), columns=["text"], filters=filters or None)
        for batch in table.to_batches(max_chunksize=1000):
            yield from batch["text"].to_pylist()


def read_corpus_statistics(corpus: StoragePath) -> dict[str, Any]:
    """Return the content of stats.json in `corpus`."""
    checksum = ShardIndex.load(corpus).file_checksums.get(STATISTICS_FILE_NAME)
    with open_verified_file(corpus, STATISTICS_FILE_NAME, checksum) as content:
        return dict(json.loads(content.to_pybytes()))
