"""The input batch of a language model."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class MaskedBatch:
    """Concatenated sequences without padding, and the tokens to predict."""

    input_ids: NDArray[np.int64]
    lengths: NDArray[np.int64]
    target_positions: NDArray[np.int64]
    """The indices into `input_ids` at which `labels` are predicted."""
    labels: NDArray[np.int64]
    token_count: int
    """The number of real tokens; 0 in a dummy batch, which keeps a rank without data in step with the others."""
    seed: int = 0
    """Seeds random choices inside the model, such as LSH rotations. Equal in all micro-batches of a step."""
    token_type_ids: NDArray[np.int64] | None = None
    pair_labels: NDArray[np.int64] | None = None
    target_bits: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    """For each masked token, random bits that depend only on the seed and on its position in the token stream."""
