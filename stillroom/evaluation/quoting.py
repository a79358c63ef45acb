"""Quotes the examples of an evaluation, which are read unredacted, without their personal data."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.inference.predictor import Predictor
from stillroom.report.changed_predictions import MAX_LISTED_CHANGES
from stillroom.report.disagreements import MAX_QUOTED_CHARACTERS, format_quoted_row
from stillroom.report.table import format_metric
from stillroom.tasks.examples import Example
from stillroom.tasks.labelled_names import ENTITY_TYPES
from stillroom.tasks.task import EvaluationResult, Prediction, TrainableTask


def select_cleaner(predictors: Sequence[Predictor]) -> Cleaner:
    """Return the cleaner of the last of `predictors` that has one, or else a default one."""
    if cleaners := [predictor.cleaner for predictor in predictors if predictor.cleaner]:
        return cleaners[-1]
    marks_spans = predictors[-1].task.output_level == "token"
    return Cleaner(CleaningSettings().with_kept_types(ENTITY_TYPES if marks_spans else ()))


@dataclass
class RedactingFormatter:
    """A `RowFormatter` that quotes each text as `predictor` cleans it."""

    predictor: Predictor

    def __call__(self, task: TrainableTask, example: Example, predictions: dict[str, Prediction]) -> dict[str, Any]:
        """Return the location of `example`, and its text, label and `predictions` after redaction."""
        [cleaned], redactions = self.predictor.clean_examples([example])
        if redactions:
            predictions = deepcopy(predictions)
            for prediction in predictions.values():
                task.restore_offsets(prediction, cleaned.passage, redactions[0].invert())
        else:
            cleaned = cleaned._replace(label=example.label)
        return _format_location(example) | format_quoted_row(task, cleaned, predictions)


def find_changed_scores(examples: Sequence[Example], old: EvaluationResult, new: EvaluationResult) -> dict[str, Any]:
    """Return the cleaned `examples` whose own score differs most from `old` to `new`, as changed predictions."""
    scores = np.array(
        [[result.compute_score(np.array([index])) for result in (old, new)] for index in range(len(examples))]
    )
    changed_indices = np.flatnonzero(~np.isclose(scores[:, 0], scores[:, 1], rtol=1e-3))
    distances = np.abs(scores[changed_indices, 0] - scores[changed_indices, 1])
    rows = [
        {"effect": "changed", **_format_location(examples[index]), "text": examples[index].text[:MAX_QUOTED_CHARACTERS]}
        | {"label": "", "old": format_metric(new.metric_name, scores[index, 0])}
        | {"new": format_metric(new.metric_name, scores[index, 1])}
        for index in changed_indices[np.argsort(-distances, kind="stable")[:MAX_LISTED_CHANGES]].tolist()
    ]
    return {"count": len(changed_indices), "broken": 0, "fixed": 0, "examples": rows}


def _format_location(example: Example) -> dict[str, Any]:
    return {"file": example.location.file, "line": example.location.line} if example.location else {}
