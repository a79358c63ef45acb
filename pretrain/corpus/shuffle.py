"""A hash shuffle through storage, so that no task needs more than its partition in memory.

Each writer produces one file: a table of offsets, then its rows in buckets by the top bits of their first column. A
reader fetches the same range of buckets from every file, with two ranged reads per file.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stillroom.common.storage import StoragePath

BUCKET_BITS = 10
BUCKET_COUNT = 1 << BUCKET_BITS
HEADER_BYTES = 8 * (BUCKET_COUNT + 1)
READ_THREAD_COUNT = 16


def split_bucket_ranges(count: int) -> list[range]:
    """Split the buckets into `count` contiguous ranges, at least one and at most `BUCKET_COUNT`."""
    count = min(max(count, 1), BUCKET_COUNT)
    return [range(BUCKET_COUNT * index // count, BUCKET_COUNT * (index + 1) // count) for index in range(count)]


@dataclass(frozen=True)
class HashShuffle:
    """The shuffle files of one table."""

    directory: StoragePath
    schema: pa.Schema
    """The first column must be a uniformly distributed uint64."""

    def write_rows(self, name: str, rows: pa.Table) -> None:
        """Write `rows` as the file `name`. An existing file is replaced, so a task can be retried."""
        buckets = (rows.column(0).to_numpy() >> np.uint64(64 - BUCKET_BITS)).astype(np.uint16)
        counts = np.bincount(buckets, minlength=BUCKET_COUNT)
        batches = rows.cast(self.schema).take(np.argsort(buckets, kind="stable")).combine_chunks().to_batches()
        spans = zip((np.cumsum(counts) - counts).tolist(), counts.tolist(), strict=True)
        parts = [batches[0].slice(start, count).serialize() if count else b"" for start, count in spans]
        offsets = np.cumsum([HEADER_BYTES, *map(len, parts)], dtype="<i8")
        with (self.directory / name).stage_for_write() as path, path.open("wb") as file:
            file.writelines([offsets.tobytes(), *parts])

    def read_buckets(self, names: Sequence[str], buckets: range) -> pa.Table:
        """Return the rows in `buckets` from all the files `names`."""

        def read_file(name: str) -> pa.Table:
            location = self.directory / name
            with location.filesystem.open_input_file(location.path) as file:
                offsets = np.frombuffer(file.read_at(8 * (len(buckets) + 1), 8 * buckets.start), "<i8")
                data = file.read_at(int(offsets[-1] - offsets[0]), int(offsets[0]))
            messages = pa.ipc.MessageReader.open_stream(data)
            batches = [pa.ipc.read_record_batch(message, self.schema) for message in messages]
            return pa.Table.from_batches(batches, self.schema).combine_chunks()

        with ThreadPoolExecutor(1 if self.directory.is_local else READ_THREAD_COUNT) as pool:
            return pa.concat_tables([self.schema.empty_table(), *pool.map(read_file, names)])
