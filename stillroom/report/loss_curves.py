"""Extracts a training curve and a held-out curve of the same loss from a stage's metrics."""

from typing import NamedTuple

import numpy as np

from stillroom.training.job import StepMetrics

MAX_CURVE_POINTS = 100
COMPARABLE_LOSSES = (
    ("train/logits", "eval/logits", "divergence from the teacher"),
    ("train/detection", "eval/loss", "detection loss"),
    ("train/mlm", "eval/loss", "token cross-entropy"),
    ("train/loss", "eval/loss", "loss"),
)
"""(training key, held-out key, name); the first that a stage logs is plotted.

Where an objective has several terms, `train/loss` is their weighted sum, and `eval/loss` does not include them all.
"""


class LossCurves(NamedTuple):
    """[step, loss] points."""

    loss_name: str
    training: list[list[float]]
    held_out: list[list[float]]


def extract_loss_curves(rows: list[StepMetrics]) -> LossCurves:
    """Return the curves in `rows`, the contents of a metrics.jsonl. The training curve is averaged over intervals."""
    logged_keys = {key for row in rows for key in row}
    training_key, held_out_key, loss_name = next(
        (loss for loss in COMPARABLE_LOSSES if logged_keys.issuperset(loss[:2])), COMPARABLE_LOSSES[-1]
    )
    # The row of step 0, if there is one, holds the evaluation before training.
    points = np.array([[row["step"], row[training_key]] for row in rows if row["step"] and training_key in row])
    intervals = np.array_split(points, min(MAX_CURVE_POINTS, len(points))) if len(points) else []
    held_out = [[row["step"], row[held_out_key]] for row in rows if held_out_key in row]
    return LossCurves(loss_name, [interval.mean(0).tolist() for interval in intervals], held_out)
