"""Repeat factor sampling (Gupta et al. 2019), which gives a rare label enough gradient steps to be learned."""

import math
from collections import Counter
from collections.abc import Sequence

from stillroom.tasks.examples import Example

MAX_REPEAT_FACTOR = 10


def compute_repeat_factors(examples: Sequence[Example]) -> list[float]:
    """Return for each of `examples` the square root of the mean label count over the count of its rarest label.

    A factor is from 1 to `MAX_REPEAT_FACTOR`. Examples without a label name count as one more label.
    """
    label_sets: list[Sequence[str | None]] = [example.label_names or [None] for example in examples]
    counts = Counter(name for names in label_sets for name in names)
    mean_count = counts.total() / max(len(counts), 1)
    factors = {name: min(max(math.sqrt(mean_count / count), 1), MAX_REPEAT_FACTOR) for name, count in counts.items()}
    return [max(factors[name] for name in names) for names in label_sets]


def repeat_rare_examples(examples: Sequence[Example]) -> list[Example]:
    """Return `examples`, followed by the further copies that their rounded repeat factors ask for."""
    factors = zip(examples, compute_repeat_factors(examples), strict=True)
    return [*examples, *(example for example, factor in factors for _ in range(round(factor) - 1))]
