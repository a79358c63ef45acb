"""Select the documents to keep and to hold out, one partition of the hash range at a time.

The held-out documents of a source are its unique documents with the lowest keys. The split therefore needs no seed, and
a document stays in its split when the corpus grows.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stillroom.pretrain.corpus.minhash import find_near_duplicates
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.pretrain.corpus.workspace import Workspace

DEFAULT_HELDOUT_FRACTION = 0.03
MAX_DEFAULT_HELDOUT_BYTES = 8_000_000


class UniqueDocuments(NamedTuple):
    """A summary of the documents of one source that are not duplicates."""

    source_index: int
    document_count: int
    byte_count: int
    min_key: int
    max_key: int

    @classmethod
    def merge_all(cls, parts: Iterable["UniqueDocuments"]) -> "UniqueDocuments":
        """Combine the summaries in `parts`, which all describe the same source."""
        source_indices, document_counts, byte_counts, min_keys, max_keys = zip(*parts, strict=True)
        return cls(source_indices[0], sum(document_counts), sum(byte_counts), min(min_keys), max(max_keys))

    def compute_heldout_limit(self, fraction: float | None) -> int:
        """Return the highest key to hold out for `fraction` (None: the default), leaving a document in each split."""
        if fraction is None:
            fraction = min(DEFAULT_HELDOUT_FRACTION, MAX_DEFAULT_HELDOUT_BYTES / self.byte_count)
        return min(max(int(fraction * 2**64), self.min_key), self.max_key - 1)


class Selection(NamedTuple):
    """The kept documents of a partition, and how many were dropped."""

    documents: pa.Table
    """The columns `source`, `text` and `heldout`, in hash order."""
    drop_counts: defaultdict[int, Counter[str]]
    """By source index and reason."""


class _Partition(NamedTuple):
    rows: pa.Table
    keys: NDArray[np.uint64]
    source_indices: NDArray[np.uint16]
    is_exact_duplicate: NDArray[np.bool_]
    """Whether each row has the same text as the row before it."""
    first_row_of_key: NDArray[np.int64]
    near_duplicates: pa.Table

    def get_unique_mask(self) -> NDArray[np.bool_]:
        is_first_of_key = self.first_row_of_key == np.arange(len(self.keys))
        return np.asarray(is_first_of_key & ~np.isin(self.keys, self.near_duplicates["key"].to_numpy()))


def match_bands(workspace: Workspace, chunk_names: Sequence[str], buckets: range) -> str:
    """Write the near duplicates among the `buckets` of `chunk_names` to `workspace`, and return the file's name."""
    name = str(buckets.start)
    workspace.near_duplicates.write_rows(name, find_near_duplicates(workspace.bands.read_buckets(chunk_names, buckets)))
    return name


@dataclass(frozen=True)
class DocumentSelector:
    """Applies deduplication and the held-out split to the shuffled documents in `workspace`."""

    settings: CorpusSettings
    workspace: Workspace
    chunk_names: list[str]
    match_names: list[str]

    def count_unique_documents(self, buckets: range) -> list[UniqueDocuments]:
        """Return a summary for each source that has unique documents in `buckets`."""
        partition = self._load_partition(buckets)
        is_unique = partition.get_unique_mask()
        byte_counts = pc.binary_length(partition.rows["text"]).to_numpy()
        summaries = []
        for source_index in np.unique(partition.source_indices[is_unique]).tolist():
            is_counted = is_unique & (partition.source_indices == source_index)
            keys, byte_count = partition.keys[is_counted], int(byte_counts[is_counted].sum())
            summaries.append(UniqueDocuments(source_index, len(keys), byte_count, int(keys[0]), int(keys[-1])))
        return summaries

    def select_documents(self, buckets: range, heldout_limits: Sequence[int]) -> Selection:
        """Select among the documents in `buckets`. `heldout_limits` has the highest held-out key of each source."""
        partition, limits = self._load_partition(buckets), np.array(heldout_limits, np.uint64)
        is_unique, read_counts = partition.get_unique_mask(), partition.rows["count"].to_numpy()
        is_heldout = is_unique & (partition.keys <= limits[partition.source_indices])
        distinct_counts = (~partition.is_exact_duplicate).astype(np.int64)
        if self.settings.deduplicate == "near":
            kept_counts = is_unique.astype(np.int64)
            dropped = {"duplicate": read_counts - distinct_counts, "near duplicate": distinct_counts - kept_counts}
        else:
            requested_counts = distinct_counts if self.settings.deduplicate else read_counts
            keys, original_keys, original_sources = (column.to_numpy() for column in partition.near_duplicates.columns)
            near_heldout_keys = keys[original_keys <= limits[original_sources]]
            matches_heldout = is_heldout[partition.first_row_of_key] | np.isin(partition.keys, near_heldout_keys)
            kept_counts = np.where(matches_heldout, is_heldout, requested_counts)
            dropped = {
                "duplicate": read_counts - requested_counts,
                "copy of a held-out document": requested_counts - kept_counts,
            }
        drop_counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for reason, row_counts in dropped.items():
            for source_index, count in enumerate(np.bincount(partition.source_indices, row_counts)):
                drop_counts[source_index][reason] = int(count)
        documents = partition.rows.select(["source", "text"]).append_column("heldout", pa.array(is_heldout))
        return Selection(documents.take(np.repeat(np.arange(len(kept_counts)), kept_counts)), drop_counts)

    def _load_partition(self, buckets: range) -> _Partition:
        rows = self.workspace.documents.read_buckets(self.chunk_names, buckets).combine_chunks()
        rows = rows.sort_by([(name, "ascending") for name in ("key", "source", "text")])
        keys, texts = rows["key"].to_numpy(), rows["text"]
        is_exact_duplicate = np.zeros(len(keys), bool)
        is_exact_duplicate[1:] = pc.equal(texts[1:], texts[:-1]).to_numpy()
        near_duplicates = self.workspace.near_duplicates.read_buckets(self.match_names, buckets)
        first_row_of_key = np.searchsorted(keys, keys)
        return _Partition(rows, keys, rows["source"].to_numpy(), is_exact_duplicate, first_row_of_key, near_duplicates)
