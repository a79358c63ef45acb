"""The token shards that the corpus stage writes and training memory-maps.

A shard is an Arrow IPC file with one record batch and one list column. Each row is a sequence: a document, or a part of
a long one, with the model's special tokens ([CLS] ... [SEP]). `tokens/index.json` lists the shards, and holds the
checksums of all files of the corpus.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from stillroom.common.storage import StoragePath
from stillroom.pretrain.batching.checksums import build_corruption_error, compute_checksum, open_verified_file

Split = Literal["train", "heldout"]
INDEX_FILE_NAME = "tokens/index.json"


@dataclass(frozen=True)
class Sequences:
    """Concatenated token sequences: sequence `i` is `ids[offsets[i] : offsets[i + 1]]`."""

    ids: NDArray[np.integer[Any]]
    offsets: NDArray[np.int64]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each sequence."""
        return np.diff(self.offsets)


class Shard(BaseModel):
    """The index entry of one shard file."""

    name: str
    sequences: int
    tokens: int
    longest: int
    token_pairs: int
    """The sum of the squared sequence lengths, which is proportional to the cost of attention."""
    checksum: str | None = None
    """None in a corpus of format 1."""


class SourceShards(BaseModel):
    """The shards of one source of the corpus."""

    weight: float
    """The source's fraction of each step's tokens. The weights of a corpus sum to 1."""
    train: list[Shard]
    heldout: list[Shard]

    def count_tokens(self, split: Split) -> int:
        """Return the number of tokens in `split`."""
        return sum(shard.tokens for shard in getattr(self, split))


class ShardIndex(BaseModel):
    """The content of `tokens/index.json`."""

    model_config = ConfigDict(extra="forbid")  # Otherwise a damaged "checksum" key would pass for format 1.

    max_length: int
    sources: dict[str, SourceShards]
    """`corpus.files` comes first, as `domain`."""
    file_checksums: dict[str, str] = {}
    """The checksums of the documents, the tokenizer and stats.json, by relative path. Empty in format 1."""

    @property
    def epoch_tokens(self) -> int:
        """The number of tokens of all sources that training consumes while it reads the first source once."""
        domain = next(iter(self.sources.values()))
        return round(domain.count_tokens("train") / domain.weight)

    @property
    def max_sequence_length(self) -> int:
        """The length of the longest training sequence."""
        return max(shard.longest for source in self.sources.values() for shard in source.train)

    @property
    def token_weighted_mean_length(self) -> float:
        """The mean, over training tokens, of the length of the sequence that contains the token."""
        return sum(
            source.weight * sum(shard.token_pairs for shard in source.train) / source.count_tokens("train")
            for source in self.sources.values()
        )

    @classmethod
    def load(cls, corpus: StoragePath) -> "ShardIndex":
        """Read the index of `corpus`, and verify its checksum."""
        with open_verified_file(corpus, INDEX_FILE_NAME, checksum=None) as content:
            record = json.loads(content.to_pybytes())
            expected_checksum = record.pop("checksum", None)
            if expected_checksum is not None and expected_checksum != _compute_record_checksum(record):
                problem = "its content does not match its checksum"
                raise build_corruption_error(corpus, INDEX_FILE_NAME, problem, can_rebuild=True)
            return cls.model_validate(record)

    def verify_tokenizer(self, corpus: StoragePath) -> None:
        """Raise `CorruptCorpusError` if a file of the tokenizer in `corpus` does not match its checksum."""
        for name, checksum in self.file_checksums.items():
            if name.startswith("tokenizer/"):
                with open_verified_file(corpus, name, checksum):
                    pass

    def save(self, corpus: StoragePath) -> None:
        """Write the index, with its own checksum, into `corpus`."""
        record = self.model_dump()
        (corpus / INDEX_FILE_NAME).write_json(record | {"checksum": _compute_record_checksum(record)})


def _compute_record_checksum(record: dict[str, Any]) -> str:
    return compute_checksum(json.dumps(record).encode())


def write_shard(corpus: StoragePath, name: str, sequences: Sequences) -> Shard:
    """Write `sequences` as the shard `name` of `corpus`, and return its index entry."""
    ids = sequences.ids.astype(np.uint16 if sequences.ids.max() < 1 << 16 else np.uint32, copy=False)
    batch = pa.record_batch({"ids": pa.LargeListArray.from_arrays(sequences.offsets, ids)})
    with (corpus / f"tokens/{name}.arrow").stage_for_write() as path:
        with pa.ipc.new_file(str(path), batch.schema) as writer:
            writer.write(batch)
        checksum = compute_checksum(path.read_bytes())
    lengths = sequences.lengths
    return Shard(
        name=name,
        sequences=len(lengths),
        tokens=len(ids),
        longest=int(lengths.max()),
        token_pairs=int(lengths @ lengths),
        checksum=checksum,
    )


def map_shard(corpus: StoragePath, shard: Shard) -> Sequences:
    """Memory-map `shard` of `corpus`, and verify its checksum."""
    with open_verified_file(corpus, f"tokens/{shard.name}.arrow", shard.checksum) as content:
        column = pa.ipc.open_file(content).get_batch(0).column(0)
    return Sequences(column.values.to_numpy(), column.offsets.to_numpy())
