"""The report's section on a task: every model and baseline, scored on the test examples."""

import logging
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import compress
from random import Random
from typing import Any, cast

from stillroom.inference.loading import load_predictor
from stillroom.inference.predictor import Predictor
from stillroom.pipeline.artifacts import RunArtifacts, read_bundle_metadata
from stillroom.pipeline.fingerprints import EARLIER_STUDENT_KEY
from stillroom.pipeline.folds import get_fold_stage_name
from stillroom.pipeline.student_report import build_shared_space_finding, evaluate_students
from stillroom.pipeline.teacher_choice import TeacherChoice
from stillroom.pipeline.update_report import build_continued_student_findings, build_update_findings, compare_update
from stillroom.pretrain.corpus.ingestion import TEST_OVERLAP_REASON
from stillroom.pretrain.corpus.texts import read_corpus_statistics, read_corpus_texts
from stillroom.report import analysis
from stillroom.report.disagreements import find_disagreements
from stillroom.report.findings import (
    Finding,
    Severity,
    build_comparison_findings,
    build_label_findings,
    build_selective_prediction_finding,
    serialize_findings,
)
from stillroom.report.measurement import load_or_compute_predictions, measure_model_cost
from stillroom.report.selective_prediction import evaluate_selective_prediction
from stillroom.tasks.dataset import TaskDataset, load_examples
from stillroom.tasks.examples import Example
from stillroom.tasks.task import EvaluationResult, Prediction, TrainableTask
from stillroom.training.divergence import FRESH_STARTS_FILE

logger = logging.getLogger(__name__)

MODEL_STAGES = {"base": "baseline-unadapted", "teacher": "finetune", "student": "distill", "exported": "export"}
BASELINE_STAGES = {"untaught": "baseline-untaught", "small": "baseline-small"}
DEPLOYABLE_ROLES = ("teacher", "student", "exported")
"""The last of these that a run has is its deployed model."""
MAX_UNLABELLED_EXAMPLES = 500
MAX_TRAINING_OVERLAP_FRACTION = 0.05


@dataclass
class TaskReportBuilder:
    """Evaluates the models in `artifacts` on `dataset`. An instance builds one report."""

    artifacts: RunArtifacts
    dataset: TaskDataset
    _entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    _predictions: dict[str, list[Prediction]] = field(default_factory=dict)
    _results: dict[str, EvaluationResult] = field(default_factory=dict)
    _findings: list[Finding] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    def build_report(self) -> dict[str, Any]:
        """Return the `models`, `baselines` and `task` entries of report.json."""
        self._notes += self._describe_dataset()
        self._evaluate_models()
        metric = next(iter(self._entries["teacher"]["metrics"]), None)
        if metric:
            self._compare_models(metric)
        section = {
            "kind": self._task.config.kind,
            "metric": metric,
            "sizes": self.dataset.split_sizes,
            "scored_examples": len(self.dataset.test),
            "deployed": self._deployed_role,
            "update": (update := self._compare_with_deployed()),
            "adaptation": self._describe_teacher_choice(),
            "students": self._evaluate_students(),
            **self._analyze_labels(),
            "automation": self._evaluate_selective_prediction(),
            "departures": self._find_disagreements(),
            "overlap": {"training": self._check_training_overlap(), **self._check_corpus_overlap()},
        }
        self._check_restarts()
        findings = serialize_findings(self._findings)
        if update:
            findings[:0] = [row for finding in build_update_findings(update) for row in serialize_findings([finding])]
        return {
            "models": {role: self._entries[role] for role in MODEL_STAGES if role in self._entries},
            "baselines": {role: entry for role, entry in self._entries.items() if role not in MODEL_STAGES},
            "task": section | {"findings": findings, "notes": self._notes},
        }

    def _describe_dataset(self) -> list[str]:
        return self.dataset.describe()

    @cached_property
    def _stage_names(self) -> dict[str, str]:
        """The stage of each role that the run has."""
        stage_names = MODEL_STAGES | BASELINE_STAGES
        return {role: name for role, name in stage_names.items() if name in self.artifacts.stage_directories}

    @cached_property
    def _deployed_role(self) -> str:
        return next(role for role in reversed(DEPLOYABLE_ROLES) if role in self._stage_names)

    @cached_property
    def _deployed_model(self) -> Predictor:
        return self._load_model(self._deployed_role)

    @property
    def _task(self) -> TrainableTask:
        return cast(TrainableTask, self._deployed_model.task)

    @cached_property
    def _examples(self) -> list[Example]:
        """Without test examples, the models are still timed and compared with each other on unlabelled ones."""
        if self.dataset.test:
            return self.dataset.test
        if self.artifacts.recipe.distill:
            return load_examples(self.artifacts.output / "distill/input/validation.jsonl")
        return self.dataset.unlabelled[:MAX_UNLABELLED_EXAMPLES]

    def _load_model(self, role: str) -> Predictor:
        directory = self.artifacts.output / self._stage_names[role]
        return load_predictor(directory.uri if role == "exported" else (directory / "model").uri)

    def _evaluate_models(self) -> None:
        dataset = self.dataset
        for role in self._stage_names:
            self._evaluate_model(role)
        if self._earlier_model and dataset.test:
            self._record_predictions("deployed", self._earlier_model.predict_cleaned(dataset.test))
            self._entries["deployed"] |= self._measure_earlier_model(self._earlier_model)
        if dataset.test and dataset.train and (predictions := self._predict_baseline()):
            self._record_predictions("tfidf", predictions)

    def _predict_baseline(self) -> list[Prediction] | None:
        return self._task.predict_baseline(self.dataset.train, self.dataset.test)

    @cached_property
    def _earlier_model(self) -> Predictor | None:
        """The model that the run in `update_from` deployed."""
        earlier_run = self.artifacts.inputs.earlier_run
        return load_predictor(earlier_run.deployed_model.uri) if earlier_run else None

    def _measure_earlier_model(self, model: Predictor) -> dict[str, Any]:
        cost, earlier_run = measure_model_cost(model, self._examples), self.artifacts.inputs.earlier_run
        return (
            cost | read_bundle_metadata(earlier_run.deployed_model) if earlier_run and model.bundle_metadata else cost
        )

    def _compare_with_deployed(self) -> dict[str, Any] | None:
        if not self._earlier_model:
            return None
        if not self.dataset.test:
            text = "the update is not scored, because the deployed model trained on all its texts. Set task.test."
            self._findings.append(Finding(Severity.CAVEAT, text))
            return None
        if "student" in self._results and EARLIER_STUDENT_KEY in self.artifacts.stage_directories["distill"].given:
            scores = (self._results[role].score for role in ("teacher", "student"))
            self._findings += build_continued_student_findings(*scores)
        predictions = (self._predictions["deployed"], self._predictions[self._deployed_role])
        deployed_labels = cast(TrainableTask, self._earlier_model.task).scored_labels
        earlier_count = self.dataset.earlier_sizes["test"]
        return compare_update(self._task, self.dataset.test, earlier_count, predictions, deployed_labels)

    def _evaluate_model(self, role: str) -> None:
        stage_name = self._stage_names[role]
        logger.info(f"evaluating the model of {stage_name}")
        predictor = self._deployed_model if role == self._deployed_role else self._load_model(role)
        self._entries[role] = {"metrics": {}}
        if self.dataset.test:
            self._record_predictions(role, self._predict_test_examples(role, predictor))
        elif self._examples:
            self._record_predictions(role, predictor.predict_cleaned(self._examples))
        timed_examples = self._examples or [predictor.task.make_unlabelled_example("a", Random(0))]
        self._entries[role] |= measure_model_cost(predictor, timed_examples)
        if role == "exported":
            self._entries[role] |= self.artifacts.read_bundle_metadata()

    def _predict_test_examples(self, role: str, predictor: Predictor) -> list[Prediction]:
        if role == "exported":
            return predictor.predict_cleaned(self.dataset.test)
        directory = self.artifacts.stage_directories[self._stage_names[role]]
        cache_path = directory.path / "test-predictions.json"
        return load_or_compute_predictions(predictor, self.dataset.test, cache_path, directory.read_finish_time())

    def _record_predictions(self, role: str, predictions: list[Prediction]) -> None:
        self._predictions[role] = predictions
        if self.dataset.test:
            self._results[role] = self._task.compute_metrics(self.dataset.test, predictions)
            self._entries.setdefault(role, {})["metrics"] = self._results[role].metrics
            if role != "tfidf" and self._results[role].confidence is not None:
                self._entries[role]["calibration_error"] = analysis.compute_calibration_error(self._results[role])

    def _compare_models(self, metric: str) -> None:
        samples = {role: analysis.bootstrap_primary_metric(result) for role, result in self._results.items()}
        for role in samples:
            self._entries[role]["interval"] = analysis.compute_confidence_interval(samples[role])
        if self._teacher_choice and not self._teacher_choice.is_adapted:
            samples.pop("base", None)  # it is the teacher
        self._findings += build_comparison_findings(self._entries, samples, metric)

    @cached_property
    def _teacher_choice(self) -> TeacherChoice | None:
        return TeacherChoice.load(self.artifacts.stage_directories["finetune"].path)

    def _describe_teacher_choice(self) -> dict[str, Any] | None:
        if (choice := self._teacher_choice) is None:
            return None
        self._findings.append(
            Finding(Severity.INFORMATION if choice.is_adapted else Severity.REGRESSION, choice.describe())
        )
        return asdict(choice)

    def _evaluate_students(self) -> list[dict[str, Any]]:
        if "student" not in self._entries:
            return []
        directories, predictions = self.artifacts.stage_directories, self._predictions
        # With cross-validation, the first fold chooses the student.
        directory = directories.get(get_fold_stage_name(0, "distill"), directories["distill"])
        if "student" in self._results and (directory.stored_fingerprint or {})["resolved"].get("shared_space"):
            finding = build_shared_space_finding(
                self._task, self._examples, predictions["student"], predictions["teacher"]
            )
            self._findings.append(finding)
        entries, findings = evaluate_students(directory.path, self._entries["student"], self._task, self._examples)
        self._findings += findings
        return entries

    def _analyze_labels(self) -> dict[str, Any]:
        result = self._results.get(self._deployed_role)
        if result is None:
            return {"labels": [], "confusions": [], "unpredicted_labels": {}}
        unpredicted_labels = analysis.find_unpredicted_labels(result, self._task.config.labels)
        self._findings += build_label_findings(self._deployed_role, unpredicted_labels)
        results = {role: self._results[role] for role in DEPLOYABLE_ROLES if role in self._results}
        return {
            "labels": analysis.compute_label_scores(results),
            "confusions": analysis.find_top_confusions(result),
            "unpredicted_labels": unpredicted_labels,
        }

    def _evaluate_selective_prediction(self) -> dict[str, Any] | None:
        validation, test_result = self.dataset.validation, self._results.get(self._deployed_role)
        if not validation or test_result is None or test_result.confidence is None:
            return None
        validation_result = self._task.compute_metrics(validation, self._deployed_model.predict_cleaned(validation))
        selective_result = evaluate_selective_prediction(
            validation_result, test_result, self.artifacts.recipe.report.precision
        )
        if selective_result:
            self._findings.append(build_selective_prediction_finding(self._deployed_role, selective_result))
        return selective_result

    def _find_disagreements(self) -> dict[str, Any] | None:
        if "student" not in self._predictions:
            return None
        return find_disagreements(
            self._task, self._examples, self._predictions["teacher"], self._predictions["student"]
        )

    def _check_training_overlap(self) -> int:
        """Return the number of test texts that also occur in training."""
        dataset, role = self.dataset, self._deployed_role
        overlap_count = sum(dataset.is_in_training)
        is_unseen = [not is_seen for is_seen in dataset.is_in_training]
        if overlap_count and any(is_unseen):
            examples, predictions = compress(dataset.test, is_unseen), compress(self._predictions[role], is_unseen)
            score = self._task.compute_metrics(list(examples), list(predictions)).score
            self._notes.append(
                f"On the {sum(is_unseen):,} test texts unseen in training, the {role} model scores {score:.1%}"
            )
        if overlap_count > MAX_TRAINING_OVERLAP_FRACTION * len(dataset.test):
            text = f"{overlap_count:,} test texts also occur in training, which inflates every score."
            self._findings.append(Finding(Severity.CAVEAT, text))
        return overlap_count

    def _check_corpus_overlap(self) -> dict[str, int]:
        """Return the number of test texts in the corpus, and of documents that were excluded for containing one."""
        if not self.artifacts.recipe.corpus:
            return {"corpus": 0, "kept_out_of_corpus": 0}
        test_texts, corpus_directory = self.dataset.build_text_set(self.dataset.test), self.artifacts.output / "corpus"
        documents = read_corpus_texts(corpus_directory, source=None)
        overlap_count = len({key for document in documents for key in test_texts.find_matches(document)})
        excluded_count = read_corpus_statistics(corpus_directory)["dropped"].get(TEST_OVERLAP_REASON, 0)
        self._notes.append(
            f"{excluded_count:,} documents were excluded from the corpus because they contain a test text"
        )
        if overlap_count and self.artifacts.recipe.pretrain:
            self._findings.append(Finding(Severity.CAVEAT, self._describe_corpus_overlap(overlap_count)))
        return {"corpus": overlap_count, "kept_out_of_corpus": excluded_count}

    def _describe_corpus_overlap(self, overlap_count: int) -> str:
        return (
            f"The corpus was built before the task was added, so the teacher has read {overlap_count:,} test "
            "texts, without their labels. Distillation excluded them."
        )

    def _check_restarts(self) -> None:
        restarts_path = self.artifacts.output / "finetune" / FRESH_STARTS_FILE
        if restarts_path.exists():
            text = f"Fine-tuning failed to learn and was restarted: {'; '.join(restarts_path.read_json())}."
            self._findings.append(Finding(Severity.CAVEAT, text))
