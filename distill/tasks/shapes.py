"""The joint search of a task student's depth, attention heads, MLP neurons and hidden size for a latency budget."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product

from stillroom.distill.speed import CANDIDATE_HIDDEN_SIZES
from stillroom.models.architectures import PACKED_ARCHITECTURES
from stillroom.models.dimensions import ModelDimensions

NEURON_FRACTIONS = (1, 3 / 4, 5 / 8, 1 / 2, 5 / 12, 1 / 3, 1 / 4, 5 / 24, 1 / 6, 1 / 8, 1 / 12)
PRUNING_COSTS = {"layers": (1.3, 1.0), "attention_width": (0, 0.3), "intermediate": (0, 0.15), "hidden": (1.0, 2.0)}
"""Linear and quadratic weights of each dimension's log reduction. Reconstruction restores most of what the first pruned
heads and neurons did, but not what a layer or a channel did."""


def select_pruned_dimensions(
    source: ModelDimensions, max_latency: float, estimate_latency: Callable[[ModelDimensions], float]
) -> ModelDimensions:
    """Return the best pruning of `source` whose `estimate_latency` is at most `max_latency`, or else the fastest."""
    candidates = _list_candidates(source)
    feasible = (candidate for candidate in candidates if estimate_latency(candidate) <= max_latency)
    return next(feasible, None) or min(candidates, key=estimate_latency)


def estimate_pruning_loss(candidate: ModelDimensions, source: ModelDimensions) -> float:
    """Rank prunings of `source`; lower is better. The loss is convex, so it spreads the pruning over the dimensions."""
    reductions = {name: math.log(getattr(source, name) / getattr(candidate, name)) for name in PRUNING_COSTS}
    return sum(
        (linear + quadratic * reductions[name]) * reductions[name]
        for name, (linear, quadratic) in PRUNING_COSTS.items()
    )


@cache
def _list_candidates(source: ModelDimensions) -> list[ModelDimensions]:
    """Return the prunings that the architecture of `source` allows, best first. The head size never changes."""
    candidates = [replace(source, layers=layers) for layers in range(1, source.layers + 1)]
    if source.model_type in PACKED_ARCHITECTURES:
        head_size = source.hidden // source.heads
        hidden_sizes = [size for size in CANDIDATE_HIDDEN_SIZES if size < source.hidden and size % head_size == 0]
        neuron_counts = sorted({math.ceil(source.intermediate * fraction) for fraction in NEURON_FRACTIONS})
        candidates = [
            replace(base, hidden=hidden, heads=hidden // head_size, active_heads=active_heads, intermediate=neurons)
            for base, hidden, neurons in product(candidates, [source.hidden, *hidden_sizes], neuron_counts)
            for active_heads in [None, *range(1, hidden // head_size if source.architecture.can_remove_heads else 0)]
        ]
    return sorted(candidates, key=lambda candidate: estimate_pruning_loss(candidate, source))
