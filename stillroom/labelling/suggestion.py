"""`stillroom labels suggest`: picks the unlabelled texts that are most worth labelling."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import tee
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from stillroom.common.errors import UserError
from stillroom.common.progress import track_progress
from stillroom.common.run_layout import FINGERPRINT_FILE
from stillroom.common.storage import StoragePath
from stillroom.evaluation.api import list_input_paths
from stillroom.evaluation.quoting import select_cleaner
from stillroom.evaluation.run_examples import find_run_directory
from stillroom.inference.input_files import find_input_files
from stillroom.inference.loading import load_predictor
from stillroom.inference.prediction_rows import ColumnSelection
from stillroom.inference.predictor import Predictor
from stillroom.labelling import selection
from stillroom.labelling.features import compute_embedding_features, compute_lexical_features, load_encoder
from stillroom.labelling.pool import Candidate, TextPool
from stillroom.labelling.suggestion_files import Suggestion, SuggestionWriter
from stillroom.models.source import ModelSource
from stillroom.tasks.task import Array, Prediction, Task, TrainableTask


@dataclass(frozen=True)
class SuggestionRequest:
    """The arguments of `stillroom labels suggest`."""

    model: str
    files: list[str]
    count: int
    output: Path | None = None
    columns: ColumnSelection = field(default_factory=lambda: ColumnSelection(None, None, []))
    excluded_files: list[str] = field(default_factory=list)
    label_column: str | None = None
    encoding: str | None = None
    seed: int = 0

    def list_input_paths(self) -> list[Path]:
        """Return the local files that are read, which no output may replace."""
        return list_input_paths([self.model], find_input_files(self.files + self.excluded_files, self.encoding, None))


def suggest_labels(request: SuggestionRequest) -> dict[str, Any]:
    """Return the suggestions for `request` with the counts of the rows read, and write them to its `output`, if any."""
    if not 1 <= request.count <= selection.MAX_SUGGESTIONS:
        raise UserError(f"-n is {request.count:,}, but it must be from 1 to {selection.MAX_SUGGESTIONS:,}")
    if not request.files:
        raise UserError("Name the files with the unlabelled texts")
    run_directory = find_run_directory(request.model)
    label_column = request.label_column or _read_label_column(run_directory)
    writer = SuggestionWriter(request.output, label_column, request.model)
    writer.check_output(request.list_input_paths())
    model = load_predictor(request.model)
    pool = TextPool(replace(model, cleaner=select_cleaner([model])), request.columns)
    if run_directory:
        pool.exclude_run(run_directory)
    if request.excluded_files:
        pool.exclude_files(find_input_files(request.excluded_files, request.encoding, None))
    rows = pool.read_candidates(find_input_files(request.files, request.encoding, None))
    suggestions = _choose_suggestions(request, replace(model, cleaner=None), rows)
    if not suggestions:
        raise UserError(
            f"There is no text to suggest: of {pool.counts['read']:,} rows, {pool.counts['labelled']:,} are already "
            f"labelled and {pool.counts['unusable']:,} have no usable text"
        )
    return {
        "rows": {key: pool.counts[key] for key in ("read", "unusable", "labelled", "duplicate")},
        "method": "uncertainty and diversity" if _has_uncertainty(model.task) else "diversity",
        **writer.write(suggestions, model.task, request.columns),
    }


def _read_label_column(run_directory: Path | None) -> str:
    """Return the run's `task.label`, so that the labelled file fits the same recipe."""
    if run_directory and (path := StoragePath.parse(str(run_directory / "finetune" / FINGERPRINT_FILE))).exists():
        columns = path.read_json()["given"].get("task.label") or []
        if len(columns) == 1:
            return str(columns[0])
    return "label"


def _has_uncertainty(task: Task) -> bool:
    return "score" in task.prediction_keys


def _choose_suggestions(request: SuggestionRequest, model: Predictor, rows: Iterable[Candidate]) -> list[Suggestion]:
    """Stream `rows` through `model`, keeping only the candidates. The result has the most uncertain first."""
    has_uncertainty, rng = _has_uncertainty(model.task), Random(request.seed)
    scored_rows = _score_uncertainty(model, rows) if has_uncertainty else ((1.0, row) for row in rows)
    candidates = heapq.nlargest(
        selection.count_candidates(request.count, has_uncertainty),
        track_progress(scored_rows, "suggest"),
        key=lambda item: (item[0], rng.random()),
    )
    if len(candidates) > request.count:
        features = _compute_features(request.model, model, [row for _, row in candidates])
        uncertainties = np.array([uncertainty for uncertainty, _ in candidates])
        indices = selection.select_representatives(features, uncertainties, request.count, request.seed)
        candidates = [candidates[index] for index in indices]
    chosen = [row for _, row in candidates]
    if not isinstance(model.task, TrainableTask) or model.task.is_bi_encoder:
        return [Suggestion(row, None) for row in chosen]
    predictions = model.predict_cleaned([row.example for row in chosen])
    return [Suggestion(row, prediction) for row, prediction in zip(chosen, predictions, strict=True)]


def _score_uncertainty(model: Predictor, rows: Iterable[Candidate]) -> Iterator[tuple[float, Candidate]]:
    input_rows, output_rows = tee(rows)
    predictions = model.stream_examples((row.example for row in input_rows), top=2)
    for prediction, row in zip(predictions, output_rows, strict=True):
        yield _compute_uncertainty(model.task, prediction), row


def _compute_uncertainty(task: Task, prediction: Prediction) -> float:
    if task.top_k_key and task.config.label_type == "one":
        return selection.compute_margin_uncertainty(*prediction[task.top_k_key].values())
    return float(1 - prediction["score"])


def _compute_features(model_name: str, model: Predictor, rows: list[Candidate]) -> Array:
    """A classifier's bundle exposes no hidden states, so its candidates are compared by their words."""
    examples = [row.example for row in rows]
    encoder = model if model.task.is_bi_encoder else load_encoder(ModelSource.from_name(model_name))
    return compute_embedding_features(encoder, examples) if encoder else compute_lexical_features(examples)
