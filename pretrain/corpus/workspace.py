"""The intermediate files between passes. They hold only cleaned text, and are deleted when the corpus is finished."""

from dataclasses import dataclass

import pyarrow as pa

from stillroom.common.storage import StoragePath
from stillroom.pretrain.corpus.minhash import BAND_SCHEMA, DUPLICATE_SCHEMA
from stillroom.pretrain.corpus.shuffle import HashShuffle

DOCUMENT_SCHEMA = pa.schema({"key": pa.uint64(), "source": pa.uint16(), "text": pa.large_string(), "count": pa.int64()})


@dataclass(frozen=True)
class Workspace:
    """The shuffles under `directory`."""

    directory: StoragePath

    @property
    def documents(self) -> HashShuffle:
        """Cleaned documents, by key."""
        return HashShuffle(self.directory / "documents", DOCUMENT_SCHEMA)

    @property
    def bands(self) -> HashShuffle:
        """MinHash band rows, by band hash."""
        return HashShuffle(self.directory / "bands", BAND_SCHEMA)

    @property
    def near_duplicates(self) -> HashShuffle:
        """Pairs of a near duplicate and its original, by the duplicate's key."""
        return HashShuffle(self.directory / "duplicates", DUPLICATE_SCHEMA)
