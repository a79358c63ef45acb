"""NumPy index arithmetic."""

import numpy as np
from numpy.typing import NDArray


def concatenate_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the concatenation of `range(start, start + length)` for each pair in `starts` and `lengths`."""
    offsets: NDArray[np.int64] = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return offsets + np.arange(len(offsets))
