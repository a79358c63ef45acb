"""The examples that an update trains on: the new ones several times, and a sample of the earlier ones."""

from collections.abc import Sequence

import numpy as np

from stillroom.tasks.balancing import compute_repeat_factors
from stillroom.tasks.examples import Example
from stillroom.tasks.settings import TaskSettings
from stillroom.tasks.task import Array

DEFAULT_REPLAY_RATIO = 3
MIN_REPLAYED_EXAMPLES = 2000
"""Replaying a few earlier examples many times would overfit them and forget the others."""


def mix_update_examples(
    examples: Sequence[Example], earlier_count: int, epochs: float, settings: TaskSettings, seed: int
) -> list[Example]:
    """Return every pass that an update makes over `examples`, of which the first `earlier_count` are not new.

    A new example occurs as often as it would in retraining for `epochs`. `settings` has `balance` and `replay`, and
    `seed` selects the earlier examples.
    """
    factors = np.array(compute_repeat_factors(examples) if settings.balance else [1.0] * len(examples))
    rng, earlier, new = np.random.default_rng(seed), examples[:earlier_count], examples[earlier_count:]
    new_count = max(round(epochs * factors[earlier_count:].sum()), len(new))
    if settings.replay is None:
        replay_count = min(DEFAULT_REPLAY_RATIO * new_count, max(earlier_count, new_count))
        replay_count = min(max(replay_count, MIN_REPLAYED_EXAMPLES), round(epochs * factors[:earlier_count].sum()))
    else:
        replay_count = round(settings.replay * new_count) if new else earlier_count
    return [
        *_sample_by_label(new, factors[earlier_count:], new_count, rng),
        *_sample_by_label(earlier, factors[:earlier_count], replay_count, rng),
    ]


def _sample_by_label(
    examples: Sequence[Example], weights: Array, count: int, rng: np.random.Generator
) -> list[Example]:
    """Systematic sampling: each example, and each label, occurs within one of its expected number of times."""
    if not (examples and count):
        return []
    order = sorted(rng.permutation(len(examples)).tolist(), key=lambda index: examples[index].label_names)
    ends = np.cumsum(weights[order])
    positions = np.searchsorted(ends, (np.arange(count) + 0.5) * ends[-1] / count)
    return [examples[order[position]] for position in positions.tolist()]
