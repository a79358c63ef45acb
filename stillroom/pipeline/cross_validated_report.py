"""The report on a task without test examples, whose final models have trained on every label."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from stillroom.export.settings import ExportSettings
from stillroom.export.validation import select_quantization
from stillroom.inference.loading import load_predictor
from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.inference.predictor import Predictor
from stillroom.pipeline.artifacts import RunArtifacts
from stillroom.pipeline.folds import COMPARISON_STAGES, get_fold_stage_name
from stillroom.pipeline.task_report import BASELINE_STAGES, MODEL_STAGES, TaskReportBuilder
from stillroom.report import analysis
from stillroom.report.findings import Finding, Severity
from stillroom.report.measurement import load_or_compute_predictions
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.task import Prediction

MAX_QUANTIZATION_EXAMPLES = 128


@dataclass(kw_only=True)
class CrossValidatedReportBuilder(TaskReportBuilder):
    """Scores each role by the folds' models, on the examples that they held out. Sizes are the final models'."""

    full_dataset: TaskDataset
    scored_fold_count: int
    """Models are compared on the same examples: those of the first fold, if any model exists only in that fold."""

    @classmethod
    def from_dataset(cls, artifacts: RunArtifacts, dataset: TaskDataset) -> Self:
        """Return the builder for the run of `artifacts`, which cross-validated `dataset`."""
        first_fold_names = {get_fold_stage_name(0, name) for name in ("distill", *COMPARISON_STAGES)}
        fold_count = 1 if first_fold_names & artifacts.stage_directories.keys() else dataset.fold_count
        test = [example for index in range(fold_count) for example in dataset.select_fold(index).test]
        # An automation threshold that is chosen for the final model cannot be tested on the folds' models.
        scored_dataset = replace(dataset, validation=[], test=test)
        return cls(artifacts, scored_dataset, full_dataset=dataset, scored_fold_count=fold_count)

    def build_report(self) -> dict[str, Any]:
        """Also state how the scores were estimated, and give the teacher's score on all folds."""
        report = super().build_report()
        report["task"] |= {"sizes": self.full_dataset.split_sizes, "cross_validation": self._cross_validation}
        return report

    @cached_property
    def _folds(self) -> list[TaskDataset]:
        return [self.full_dataset.select_fold(index) for index in range(self.full_dataset.fold_count)]

    @cached_property
    def _cross_validation(self) -> dict[str, Any]:
        examples = [example for fold in self._folds for example in fold.test]
        predictions = [row for index in range(len(self._folds)) for row in self._predict_fold("finetune", index)]
        result = self._task.compute_metrics(examples, predictions)
        return {
            "folds": len(self._folds),
            "scored_folds": self.scored_fold_count,
            "examples": len(examples),
            "teacher": {
                "metrics": result.metrics,
                "interval": analysis.compute_confidence_interval(analysis.bootstrap_primary_metric(result)),
            },
        }

    @cached_property
    def _stage_names(self) -> dict[str, str]:
        """A baseline that has no final model is represented by that of the first fold."""
        return {
            role: candidate
            for role, name in (MODEL_STAGES | BASELINE_STAGES).items()
            for candidate in (get_fold_stage_name(0, name), name)
            if candidate in self.artifacts.stage_directories
        }

    def _describe_dataset(self) -> list[str]:
        return self.full_dataset.describe()

    def _predict_test_examples(self, role: str, predictor: Predictor) -> list[Prediction]:
        indices = range(self.scored_fold_count)
        if role == "exported":
            return [row for index in indices for row in self._predict_quantized_fold(index)]
        return [row for index in indices for row in self._predict_fold((MODEL_STAGES | BASELINE_STAGES)[role], index)]

    def _predict_fold(self, stage_name: str, fold_index: int) -> list[Prediction]:
        directory = self.artifacts.stage_directories[get_fold_stage_name(fold_index, stage_name)]
        return load_or_compute_predictions(
            load_predictor((directory.path / "model").uri),
            self._folds[fold_index].test,
            directory.path / "test-predictions.json",
            directory.read_finish_time(),
        )

    def _predict_quantized_fold(self, fold_index: int) -> list[Prediction]:
        """Export the fold's model as the bundle's was, with a parity check on some of its training texts."""
        recipe, fold = self.artifacts.recipe, self._folds[fold_index]
        directory = self.artifacts.stage_directories[
            get_fold_stage_name(fold_index, "distill" if recipe.distill else "finetune")
        ]
        model = load_predictor((directory.path / "model").uri)
        sample = fold.train[:: len(fold.train) // MAX_QUANTIZATION_EXAMPLES + 1]
        sample = [example._replace(label=None) for example in sample]
        graph, _ = select_quantization(model, sample, [], sample, recipe.export or ExportSettings())
        return Predictor(model.task, OnnxBackend(graph, model.task)).predict_cleaned(fold.test)

    def _predict_baseline(self) -> list[Prediction] | None:
        folds = self._folds[: self.scored_fold_count]
        return [row for fold in folds for row in self._task.predict_baseline(fold.train, fold.test) or ()]

    def _check_training_overlap(self) -> int:
        """Duplicates share a fold, so no model has seen its examples. Only the estimate's method needs a caveat."""
        summary = self._cross_validation
        text = (
            f"the scores are cross-validated: they are those of models that trained without 1 of {summary['folds']} "
            f"folds. The final models trained on all {len(self.full_dataset.train):,} examples, and are usually better."
        )
        if self.scored_fold_count < summary["folds"]:
            (metric, score), (low, high) = (
                next(iter(summary["teacher"]["metrics"].items())),
                summary["teacher"]["interval"],
            )
            text += (
                f" The comparisons use the {len(self.dataset.test):,} examples of the first fold. On all folds, the "
                f"teacher's {metric} is {score:.1%} (95%: {100 * low:.1f} to {100 * high:.1f})."
            )
        self._findings.append(Finding(Severity.CAVEAT, text))
        return 0

    def _describe_corpus_overlap(self, overlap_count: int) -> str:
        return (
            f"the corpus has {overlap_count:,} of the scored texts, so the teacher has read them, without their labels."
        )
