"""Checksums that detect accidental damage to the files of a corpus."""

from collections.abc import Buffer, Iterator
from contextlib import contextmanager

import pyarrow as pa
import xxhash

from stillroom.common.errors import NonRetryableError
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath


class CorruptCorpusError(NonRetryableError):
    """A file of a finished corpus is missing or differs from what was written. The message names the file."""


def compute_checksum(data: Buffer) -> str:
    """Return the XXH3-128 digest of `data` in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(memoryview(data))


def build_corruption_error(corpus: StoragePath, name: str, problem: str, can_rebuild: bool) -> CorruptCorpusError:
    """Return the error for the `problem` with the file `name` of `corpus`.

    `can_rebuild` is false for a corpus of format 1, which today's cleaning would not reproduce.
    """
    remedy = f"delete {corpus} and run the recipe again to rebuild it" if can_rebuild else "start a new run"
    cache_hint = "" if corpus.is_local else " If only this node's copy is damaged, empty its STILLROOM_CACHE directory."
    return CorruptCorpusError(f"{corpus / name} is damaged: {problem}. Restore it, or {remedy}.{cache_hint}")


@contextmanager
def open_verified_file(corpus: StoragePath, name: str, checksum: str | None) -> Iterator[pa.Buffer]:
    """Memory-map the file `name` of `corpus`, verify it against `checksum`, and yield its content.

    `checksum` is None in a corpus of format 1. A `ValueError` from parsing inside the block is reported as damage too.
    """
    can_rebuild = checksum is not None
    try:
        with open_local_copy(corpus / name) as path:
            content = pa.memory_map(str(path)).read_buffer()
    except FileNotFoundError:
        raise build_corruption_error(corpus, name, "the file is missing", can_rebuild) from None
    if checksum is not None and (actual := compute_checksum(content)) != checksum:
        raise build_corruption_error(corpus, name, f"its checksum is {actual}, expected {checksum}", can_rebuild)
    try:
        yield content
    except (ValueError, OSError) as error:  # Arrow raises both for a malformed file.
        raise build_corruption_error(corpus, name, f"it cannot be parsed ({error})", can_rebuild) from None
