"""The configuration of the GPU fast path, which the training loop chooses and the models apply."""

import math
from dataclasses import dataclass

TOKEN_MULTIPLE = 128
"""Every capacity is a multiple of this, which is also the attention kernel's largest block."""
CAPACITY_RATIO = 0.8
MAX_COMPILED_CAPACITIES = 3
MAX_UNCOMPILED_CAPACITIES = 8


@dataclass(frozen=True)
class FastPathConfig:
    """How micro-batches of up to `max_token_count` tokens are padded and executed."""

    max_token_count: int
    should_compile: bool
    should_use_cuda_graphs: bool

    def get_capacity(self, token_count: int) -> int:
        """Return the static size to which a micro-batch of `token_count` tokens is padded.

        Capacities fall geometrically from `max_token_count`. Each one costs a compilation or a graph capture.
        """
        capacity_count = MAX_COMPILED_CAPACITIES if self.should_compile else MAX_UNCOMPILED_CAPACITIES
        index = min(math.floor(math.log(token_count / self.max_token_count, CAPACITY_RATIO)), capacity_count - 1)
        capacity = max(token_count, self.max_token_count * CAPACITY_RATIO**index)
        return math.ceil(capacity / TOKEN_MULTIPLE) * TOKEN_MULTIPLE
