"""Stateless random numbers: a key gives the same bits on any rank, at any time, with any NumPy version."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_key(*parts: int | str) -> int:
    """Return a 64-bit key that depends only on `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def generate_random_bits(key: int, counters: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return the outputs of SplitMix64, seeded with `key`, at the positions `counters`."""
    bits: NDArray[np.uint64] = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def generate_permutation(key: int, size: int) -> NDArray[np.int64]:
    """Return the permutation of `range(size)` that `key` determines."""
    return np.argsort(generate_random_bits(key, np.arange(size)))
