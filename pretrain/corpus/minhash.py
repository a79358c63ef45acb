"""Find duplicates: by a hash key that ignores case and whitespace, and for longer texts by MinHash.

Two texts are near duplicates if the Jaccard similarity of their five-word shingles is about 0.75 or more.
Locality-sensitive hashing proposes candidate pairs and a sketch of the full signature confirms each one, so texts that
only share a template are kept.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stillroom.common.writing_systems import UNSPACED_CHARACTERS

SHINGLE_WORDS = 5
BAND_COUNT, ROWS_PER_BAND = 16, 8
HASH_COUNT = BAND_COUNT * ROWS_PER_BAND
SIMILARITY_THRESHOLD = 0.75
MIN_BYTES = 160
"""In a shorter text a single word can change the meaning, so only its key is compared."""
SKETCH_BYTES = HASH_COUNT // 4
BATCH_BYTES = 1 << 18
"""Small enough for the shingles of a batch to fit in the CPU cache."""
MIX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = np.array([xxh3_64_intdigest(bytes([index])) >> 32 | 1 for index in range(HASH_COUNT)], np.uint32)
UNSPACED_CHARACTER = re.compile(f"([{UNSPACED_CHARACTERS}])")

BAND_SCHEMA = pa.schema(
    {"band": pa.uint64(), "key": pa.uint64(), "source": pa.uint16(), "sketch": pa.binary(SKETCH_BYTES)}
)
DUPLICATE_SCHEMA = pa.schema({"key": pa.uint64(), "original": pa.uint64(), "original_source": pa.uint16()})

type HashArray = NDArray[np.uint64]


def compute_keys_and_bands(texts: Sequence[str], source_index: int) -> tuple[HashArray, pa.Table]:
    """Return the key of each of `texts`, and the band rows, labelled with `source_index`, of the long ones."""
    keys = np.empty(len(texts), np.uint64)
    long_indices: list[int] = []
    signatures = [np.empty((0, HASH_COUNT), np.uint32)]
    batch: list[list[bytes]] = []
    batch_bytes = 0
    for index, text in enumerate(texts):
        normalized = " ".join(text.casefold().split()).rstrip(".!? ")
        data = normalized.encode()
        keys[index] = xxh3_64_intdigest(data)
        if len(data) >= MIN_BYTES:
            words = (data if text.isascii() else " ".join(UNSPACED_CHARACTER.split(normalized)).encode()).split()
            if len(words) >= SHINGLE_WORDS:
                long_indices.append(index)
                batch.append(words)
                batch_bytes += len(data)
        if batch and (batch_bytes >= BATCH_BYTES or index == len(texts) - 1):
            signatures.append(_compute_signatures(batch))
            batch, batch_bytes = [], 0
    return keys, _build_band_rows(np.concatenate(signatures), keys[long_indices], source_index)


def _mix_hashes(values: HashArray) -> HashArray:
    values = (values ^ (values >> np.uint64(32))) * MIX_MULTIPLIER
    return values ^ (values >> np.uint64(29))


def _compute_signatures(texts: list[list[bytes]]) -> NDArray[np.uint32]:
    lengths = np.array([len(words) for words in texts])
    hashes = np.concatenate([np.fromiter(map(xxh3_64_intdigest, words), np.uint64, len(words)) for words in texts])
    shingles = hashes.copy()
    for offset in range(1, SHINGLE_WORDS):
        shingles[:-offset] = shingles[:-offset] * MIX_MULTIPLIER + hashes[offset:]
    boundary_crossing_indices = (np.cumsum(lengths)[:, None] - np.arange(1, SHINGLE_WORDS)).ravel()
    values = np.delete(_mix_hashes(shingles).astype(np.uint32), boundary_crossing_indices)
    counts = lengths - (SHINGLE_WORDS - 1)
    starts = np.cumsum(counts) - counts
    return np.stack([np.minimum.reduceat(values * multiplier, starts) for multiplier in MULTIPLIERS], axis=1)


def _build_band_rows(signatures: NDArray[np.uint32], keys: HashArray, source_index: int) -> pa.Table:
    bands = np.tile(np.arange(BAND_COUNT, dtype=np.uint64), (len(keys), 1))
    for row in range(ROWS_PER_BAND):
        bands = _mix_hashes(bands * MIX_MULTIPLIER + signatures[:, row::ROWS_PER_BAND])
    two_bits = ((signatures >> np.uint32(1)) & np.uint32(3)).astype(np.uint8)
    sketches = two_bits[:, 0::4] | two_bits[:, 1::4] << 2 | two_bits[:, 2::4] << 4 | two_bits[:, 3::4] << 6
    buffer = pa.py_buffer(np.repeat(sketches, BAND_COUNT, axis=0).tobytes())
    sketch_column = pa.Array.from_buffers(pa.binary(SKETCH_BYTES), bands.size, [None, buffer])
    columns = [bands.ravel(), np.repeat(keys, BAND_COUNT), np.full(bands.size, source_index, np.uint16), sketch_column]
    return pa.table(columns, schema=BAND_SCHEMA)


def find_near_duplicates(rows: pa.Table) -> pa.Table:
    """Given all `rows` of some bands, return each key that has a higher-ranked near duplicate, with that duplicate.

    Texts are ranked by source and then by a hash, so the result does not depend on the order of reading.
    """
    bands, keys, sources = (rows[name].to_numpy() for name in ("band", "key", "source"))
    order = np.argsort(bands)
    is_run_start = _find_run_starts(bands[order])
    is_alone_in_band = is_run_start & np.roll(is_run_start, -1)
    order = order[~is_alone_in_band]
    # Keep one row per key and band, from the first source. Otherwise two texts could each displace the other.
    order = order[np.lexsort((sources[order], keys[order], bands[order]))]
    order = order[_find_run_starts(bands[order]) | _find_run_starts(keys[order])]
    # Ranking by the key itself would fill the held-out split, which has the low keys, with often-duplicated texts.
    order = order[np.lexsort((_mix_hashes(keys[order]), sources[order], bands[order]))]
    if not len(order):
        return DUPLICATE_SCHEMA.empty_table()
    sketch_column = rows["sketch"].take(order).combine_chunks()
    sketches = np.frombuffer(sketch_column.buffers()[1], np.uint64, len(order) * SKETCH_BYTES // 8).reshape(
        len(order), -1
    )
    positions = np.arange(len(order))
    band_starts = np.maximum.accumulate(np.where(_find_run_starts(bands[order]), positions, 0))
    pairs = []
    for candidates in (band_starts, positions - 1, positions - 2, positions - 3):  # Comparing all pairs is quadratic.
        matches = positions[(candidates >= band_starts) & (candidates < positions)]
        matches = matches[
            _estimate_similarity(sketches[matches], sketches[candidates[matches]]) >= SIMILARITY_THRESHOLD
        ]
        pairs.append(order[np.stack([matches, candidates[matches]])])
    duplicates, originals = np.concatenate(pairs, axis=1)
    table = pa.table([keys[duplicates], keys[originals], sources[originals]], schema=DUPLICATE_SCHEMA)
    return table.group_by(DUPLICATE_SCHEMA.names, use_threads=False).aggregate([])


def _find_run_starts(values: HashArray) -> NDArray[np.bool_]:
    is_run_start = np.ones(len(values), bool)
    is_run_start[1:] = values[1:] != values[:-1]
    return is_run_start


def _estimate_similarity(first: HashArray, second: HashArray) -> NDArray[np.float64]:
    """Estimate Jaccard similarity from two bits of each minimum. Unequal minima differ there with probability 0.75."""
    differing_bits = first ^ second
    unequal_count = np.bitwise_count(
        (differing_bits | differing_bits >> np.uint64(1)) & np.uint64(0x5555555555555555)
    ).sum(axis=1)
    return np.asarray(1 - unequal_count / (0.75 * HASH_COUNT))
