"""A latency model, and the selection of student dimensions for a target speedup."""

import math
from collections.abc import Iterator
from dataclasses import replace

from stillroom.common.errors import UserError
from stillroom.models.dimensions import ModelDimensions, choose_head_count

# Fitted to ONNX Runtime's fp32 latency for one text on 2 cores. The unit is one weight applied to one token.
CALL_COST = 6e6
TOKEN_COST = 2e5
LAYER_COST = 3e6
CACHE_READ_COST_PER_WEIGHT = 5
MEMORY_READ_COST_PER_WEIGHT = 23
MAX_CACHED_WEIGHTS = 4e6

CANDIDATE_HIDDEN_SIZES = (64, 128, 192, 256, 384, 512, 768, 1024)
CANDIDATE_MLP_FRACTIONS = (1, 0.75, 0.5)


def estimate_latency(dimensions: ModelDimensions, length: float, is_classifier: bool) -> float:
    """Estimate the cost of one text of `length` tokens for a model with `dimensions`.

    If `is_classifier`, the head reads only the first token, so most of the last layer runs on that token alone.
    """
    weight_count = dimensions.layer_parameter_count
    compute_cost = weight_count * (length + CACHE_READ_COST_PER_WEIGHT)
    if is_classifier and not dimensions.architecture.has_rotary_positions:
        key_value_weight_count = 2 * dimensions.hidden * dimensions.attention_width
        compute_cost -= (weight_count / dimensions.layers - key_value_weight_count) * (length - 1)
    memory_cost = weight_count * MEMORY_READ_COST_PER_WEIGHT if weight_count > MAX_CACHED_WEIGHTS else 0
    activation_cost = length * (4 * length * dimensions.attention_width + 200 * dimensions.hidden)
    overhead = CALL_COST + TOKEN_COST * length + dimensions.layers * (LAYER_COST + activation_cost)
    return max(compute_cost, memory_cost) + overhead


def select_dimensions_for_speedup(
    speedup: float, teacher: ModelDimensions, source: ModelDimensions, length: float, is_classifier: bool
) -> ModelDimensions:
    """Return the best pruning of `source` whose estimated speedup over `teacher` is at least `speedup`.

    `length` and `is_classifier` are as for `estimate_latency`.
    """
    teacher_latency = estimate_latency(teacher, length, is_classifier)
    speedups = {
        candidate: teacher_latency / estimate_latency(candidate, length, is_classifier)
        for candidate in _generate_candidates(source)
    }
    if speedup > (max_speedup := max(speedups.values())):
        raise UserError(f"distill.student.speedup: no student of this teacher is over {max_speedup:.0f}x faster")
    feasible = [candidate for candidate, estimate in speedups.items() if estimate >= speedup]
    return max(feasible, key=lambda candidate: _estimate_quality(candidate, source))


def _generate_candidates(source: ModelDimensions) -> Iterator[ModelDimensions]:
    for hidden in sorted({source.hidden, *(size for size in CANDIDATE_HIDDEN_SIZES if size < source.hidden)}):
        heads = choose_head_count(hidden, source.hidden // source.heads, source.architecture.has_rotary_positions)
        for layers in range(1, source.layers + 1):
            for mlp_fraction in CANDIDATE_MLP_FRACTIONS:
                intermediate = max(1, round(source.intermediate * hidden / source.hidden * mlp_fraction))
                yield replace(source, layers=layers, hidden=hidden, heads=heads, intermediate=intermediate)


def _estimate_quality(candidate: ModelDimensions, source: ModelDimensions) -> float:
    """Rank candidates by size. One layer underfits, and an unpruned hidden size preserves more of `source`."""
    quality = candidate.layer_parameter_count * math.sqrt(candidate.hidden) * math.pow(candidate.layers, 0.1)
    if candidate.layers == 1:
        quality *= 0.02
    if candidate.hidden == source.hidden:
        quality *= 2
    return quality
