"""Truncating a text or a pair of texts to a model's length."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

TAIL_FRACTIONS = {"end": 0.0, "middle": 0.25}
"""The `TaskConfig.tail_fraction` for each value of `task.truncation`."""


def get_sequence_ids(encoding: Encoding) -> NDArray[np.int64]:
    """Return for each token of `encoding` the index of its text, or -1 for a special token."""
    return np.array([-1 if index is None else index for index in encoding.sequence_ids])


def select_tokens(encoding: Encoding, max_length: int, tail_fraction: float) -> NDArray[np.int64]:
    """Return the indices of the `max_length` tokens of `encoding` that remain when it is truncated.

    `tail_fraction` of a text's remaining tokens come from its end, and the others from its start. As in transformers'
    `longest_first` strategy, the longer text of a pair loses tokens first.
    """
    sequence_ids = get_sequence_ids(encoding)
    special = np.flatnonzero(sequence_ids < 0)
    capacity = max_length - len(special)
    shorter, longer = sorted((np.flatnonzero(sequence_ids == index) for index in (0, 1)), key=len)
    shorter_count = min(len(shorter), capacity // 2)
    kept = [special]
    for indices, count in ((shorter, shorter_count), (longer, capacity - shorter_count)):
        tail_count = int(count * tail_fraction)
        kept += [indices[: count - tail_count], indices[len(indices) - tail_count :]]
    return np.sort(np.concatenate(kept))
