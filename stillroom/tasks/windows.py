"""`WindowDataset`: tokenized examples, the validation windows before the training windows. Workers memory-map it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from stillroom.common.arrays import concatenate_ranges
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, TrainableTask, Window

EXAMPLE_CHUNK_SIZE = 2048
FILE_NAMES = {
    "ids": "ids.npy",
    "offsets": "offsets.npy",
    "pair_starts": "seconds.npy",
    "targets": "targets.npy",
    "held_out": "held_out.npy",
}
"""The stored file of each field of `WindowDataset`."""


class _EncodedChunk(NamedTuple):
    ids: Array
    lengths: Array
    pair_starts: Array
    targets: Array
    long_example_count: int


@dataclass(frozen=True)
class WindowDataset:
    """The windows of a stage as flat arrays."""

    ids: Array
    """The token ids of all windows, concatenated."""
    offsets: Array
    """The start of each window in `ids`, followed by the end of the last."""
    pair_starts: Array
    targets: Array
    held_out: Array
    """A scalar: the number of validation windows."""

    @classmethod
    def from_examples(
        cls, task: TrainableTask, validation: Sequence[Example], train: Sequence[Example]
    ) -> tuple["WindowDataset", int]:
        """Encode the `validation` and `train` examples for `task`. Also return how many exceed its `max_length`."""
        validation_chunks = list(_encode_chunks(task, validation))
        chunks = [*validation_chunks, *_encode_chunks(task, train)]
        width = max(chunk.targets.shape[1] for chunk in chunks)
        targets = [
            np.pad(chunk.targets, [(0, 0), (0, width - chunk.targets.shape[1])], constant_values=-1) for chunk in chunks
        ]
        dataset = cls(
            ids=np.concatenate([chunk.ids for chunk in chunks]),
            offsets=np.cumsum(np.concatenate([[0], *(chunk.lengths for chunk in chunks)])),
            pair_starts=np.concatenate([chunk.pair_starts for chunk in chunks]),
            targets=np.concatenate(targets),
            held_out=np.array(sum(len(chunk.lengths) for chunk in validation_chunks)),
        )
        return dataset, sum(chunk.long_example_count for chunk in chunks)

    @classmethod
    def load(cls, directory: StoragePath) -> "WindowDataset":
        """Memory-map the arrays that `save` wrote into `directory`."""
        with open_local_copy(directory) as path:
            return cls(**{name: np.asarray(np.load(path / file, mmap_mode="r")) for name, file in FILE_NAMES.items()})

    def save(self, directory: StoragePath) -> None:
        """Write each array to a NumPy file in `directory`."""
        with directory.stage_for_write() as path:
            path.mkdir()
            for name, file in FILE_NAMES.items():
                np.save(path / file, getattr(self, name))

    @property
    def lengths(self) -> Array:
        """The number of tokens in each window."""
        return np.diff(self.offsets)

    @property
    def training_lengths(self) -> Array:
        """The number of tokens in each training window."""
        return self.lengths[int(self.held_out) :]

    def find_used_token_ids(self) -> Array:
        """Return the sorted distinct token ids."""
        is_used = np.zeros(self.ids.max() + 1, bool)
        is_used[self.ids] = True
        return np.flatnonzero(is_used)


def _encode_chunks(task: TrainableTask, examples: Sequence[Example]) -> Iterator[_EncodedChunk]:
    for start in range(0, len(examples), EXAMPLE_CHUNK_SIZE):
        chunk = examples[start : start + EXAMPLE_CHUNK_SIZE]
        windows_by_example = task.encode(chunk)
        long_example_count = sum(
            len(windows) > task.windows_per_example or any(window.is_truncated for window in windows)
            for windows in windows_by_example
        )
        targets = task.build_targets(chunk, windows_by_example).astype(np.float32)
        yield _EncodedChunk(*flatten_windows([*chain.from_iterable(windows_by_example)]), targets, long_example_count)


def flatten_windows(windows: Sequence[Window]) -> tuple[Array, Array, Array]:
    """Return the concatenated token ids, the lengths and the pair starts of `windows`."""
    ids = np.fromiter(chain.from_iterable(window.ids for window in windows), np.int32)
    lengths = np.array([len(window.ids) for window in windows])
    return ids, lengths, np.array([window.pair_start for window in windows])


def build_token_type_ids(lengths: Array, pair_starts: Array) -> Array:
    """Return the concatenated token type ids of windows of `lengths`: 1 from `pair_starts` on, and 0 before."""
    return (concatenate_ranges(-pair_starts, lengths) >= 0).astype(np.int64)


def group_by_length(lengths: Array, token_count: int) -> list[Array]:
    """Return the indices of `lengths` in ascending order of length, in groups of about `token_count` tokens."""
    order = np.argsort(lengths, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(np.cumsum(lengths[order]) // token_count)) + 1)
