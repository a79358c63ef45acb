"""Decides which trials are hopeless.

ASHA and the median rule stop a fixed fraction of the trials, even if all are within noise of each other. This rule
stops only a trial that learns at less than half the pace of another.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

MIN_PROGRESS = 0.4
REFERENCE_PROGRESS_RATIO = 0.55
"""One half, with a tolerance for evaluation intervals that were rounded up."""
MARGIN_FRACTION = 0.1
"""The margin for noise, as a fraction of the other trial's improvement over its first evaluation."""


class CurvePoint(NamedTuple):
    """An evaluation at the fraction `progress` of a schedule, after `token_count` tokens. Higher scores are better."""

    progress: float
    token_count: float
    score: float


def is_hopeless(curve: Sequence[CurvePoint], other_curves: Iterable[Sequence[CurvePoint]], noise: float = 0) -> bool:
    """Return whether the best score of `curve` is clearly below what one of `other_curves` reached in half as long.

    The other trial may have used at most half as much of its schedule, and no more tokens. A gap of up to `noise` in
    the scores is ignored.
    """
    if not curve or not MIN_PROGRESS <= curve[-1].progress < 1:
        return False
    latest, best_score = curve[-1], max(point.score for point in curve)
    for other_curve in other_curves:
        earlier_scores = [
            point.score
            for point in other_curve
            if point.progress <= REFERENCE_PROGRESS_RATIO * latest.progress and point.token_count <= latest.token_count
        ]
        improvement = max(earlier_scores) - earlier_scores[0] if earlier_scores else 0
        if improvement > 0 and best_score < max(earlier_scores) - max(noise, MARGIN_FRACTION * improvement):
            return True
    return False
