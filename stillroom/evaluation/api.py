"""Loads the models of an evaluation, scores them, and assembles its report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillroom.common.errors import UserError
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.settings import InputSettings
from stillroom.evaluation.columns import resolve_columns
from stillroom.evaluation.groups import score_groups
from stillroom.evaluation.result import Evaluation
from stillroom.evaluation.run_examples import find_run_directory, hash_run_examples, hash_texts
from stillroom.evaluation.scoring import ScoredModels, score_labelled_examples, score_plain_texts
from stillroom.evaluation.settings import DataOptions
from stillroom.inference.loading import load_predictor
from stillroom.inference.predictor import Predictor
from stillroom.report import analysis
from stillroom.report.comparison import compare_results
from stillroom.report.comparison_findings import build_paired_findings
from stillroom.report.findings import Finding, Severity, format_count, join_first_names, quote_label, serialize_findings
from stillroom.tasks.examples import Example
from stillroom.tasks.metrics import compute_label_metrics
from stillroom.tasks.task import EvaluationResult, Task, TrainableTask
from stillroom.tasks.types import create_task, get_task_class

FORMAT_VERSION = 1
MODEL_DESCRIPTIONS = {1: ["the model"], 2: ["the old model", "the new model"]}
MAX_TRAINING_OVERLAP_FRACTION = 0.05


def find_data_files(options: DataOptions) -> list[InputFile]:
    """Return the files that `options` name, or raise `UserError`."""
    if not options.files:
        raise UserError("Name the file to score on with --data")
    return find_source_files(InputSettings(files=options.files, encoding=options.encoding)).files


def evaluate_models(model_names: Sequence[str], options: DataOptions, kind: str | None = None) -> Evaluation:
    """Score the one or two models `model_names` on the files of `options`. The second is compared with the first.

    `kind` is a variant of the models' task type to score them as. By default it is the variant that either has.
    """
    files = find_data_files(options)
    predictors = [load_predictor(name) for name in model_names]
    _check_same_task(model_names, [predictor.task for predictor in predictors])
    if kind := kind or predictors[-1].task.config.variant or predictors[0].task.config.variant:
        predictors = [replace(predictor, task=_specialize_task(predictor.task, kind)) for predictor in predictors]
    tasks = [predictor.task for predictor in predictors]
    resolved_options = resolve_columns(files[0], options, tasks)
    if isinstance(tasks[-1], TrainableTask):
        scored = score_labelled_examples(predictors, files, resolved_options, has_explicit_text=bool(options.text))
    else:
        scored = score_plain_texts(predictors, files, resolved_options)
    return Evaluation(_build_report(model_names, predictors, options, scored))


def list_input_paths(model_names: Sequence[str], files: Sequence[InputFile]) -> list[Path]:
    """Return the local paths of `files` and of the files of `model_names`, which no output may replace."""
    from stillroom.models.source import list_model_files

    model_files = [path for name in model_names for path in list_model_files(Path(name).expanduser())]
    return [*model_files, *(Path(file.location.uri) for file in files if file.location.is_local)]


def _check_same_task(model_names: Sequence[str], tasks: Sequence[Task]) -> None:
    descriptions = [
        f"`{task.config.kind}`" + (f" with label_type `{task.config.label_type}`" if task.has_label_names else "")
        for task in tasks
    ]
    if descriptions[0] != descriptions[-1]:
        raise UserError(
            f"Only models for the same task can be compared. {model_names[0]} is for {descriptions[0]}, "
            f"and {model_names[1]} is for {descriptions[1]}"
        )


def _specialize_task(task: Task, kind: str) -> Task:
    task_class = get_task_class(kind)
    if task_class.kind != task.config.kind:
        raise UserError(f"--kind is {kind}, but the model is for `{task.config.kind}`")
    return create_task(task.config.model_copy(update={"variant": task_class.variant}), task.tokenizer)


def _build_report(
    model_names: Sequence[str], predictors: Sequence[Predictor], options: DataOptions, scored: ScoredModels
) -> dict[str, Any]:
    tasks = [predictor.task for predictor in predictors]
    label_lists = [task.scored_labels if isinstance(task, TrainableTask) else [] for task in tasks]
    models = [_describe_model(*arguments) for arguments in zip(model_names, label_lists, scored.results, strict=True)]
    for model, predictor, inputs in zip(models, predictors, scored.inputs, strict=True):
        model["training_overlap"] = _count_training_examples(model["name"], predictor, inputs)
    comparison = None
    findings: list[Finding] = []
    if len(models) == 2:
        comparison = compare_results(scored.results[0], scored.results[1], label_lists[1]) | {"changes": scored.changes}
        findings += build_paired_findings(comparison, *MODEL_DESCRIPTIONS[2])
    for description, model in zip(MODEL_DESCRIPTIONS[len(models)], models, strict=True):
        findings += _describe_caveats(description, model, len(scored.inputs[0]))
    return {
        "format_version": FORMAT_VERSION,
        "data": options.files,
        "kind": tasks[-1].config.kind,
        "metric": scored.results[-1].metric_name,
        "examples": len(scored.results[-1].per_example_statistics),
        "models": models,
        "comparison": comparison,
        "groups": {column: score_groups(values, scored.results) for column, values in scored.group_values.items()},
        "findings": serialize_findings(findings),
        "notes": scored.notes,
    }


def _describe_model(name: str, model_labels: list[str], result: EvaluationResult) -> dict[str, Any]:
    known_labels = {None, *model_labels}
    label_rows = [{"label": label, **scores} for label, scores in compute_label_metrics(result.label_pairs).items()]
    return {
        "name": name,
        "metrics": result.metrics,
        "interval": analysis.compute_confidence_interval(analysis.bootstrap_primary_metric(result)),
        "unknown_labels": dict(
            Counter(true for true, _ in result.label_pairs if true not in known_labels).most_common()
        ),
        "labels": sorted(label_rows, key=lambda row: row["f1"]),
        "confusions": analysis.find_top_confusions(result),
    }


def _count_training_examples(model_name: str, predictor: Predictor, inputs: list[Example]) -> int | None:
    """Return None if the model's training examples are unknown."""
    if not (training_keys := hash_run_examples(find_run_directory(model_name), ["train"], predictor.task)):
        return None
    text_count = 2 if predictor.task.reads_pairs else 1
    return sum(
        hash_texts(example.texts[:text_count]) in training_keys for example in predictor.clean_examples(inputs)[0]
    )


def _describe_caveats(description: str, model: dict[str, Any], example_count: int) -> Iterator[Finding]:
    if counts := model["unknown_labels"]:
        names = (f"{quote_label(label)} ({count:,})" for label, count in counts.items())
        text = (
            f"{description} does not know {format_count(len(counts), 'label')} of the data, "
            f"which counts as {format_count(sum(counts.values()), 'error')}."
        )
        yield Finding(Severity.CAVEAT, text, f"Unknown: {join_first_names(names, len(counts))}.")
    if (overlap_count := model["training_overlap"] or 0) > MAX_TRAINING_OVERLAP_FRACTION * example_count:
        text = (
            f"{description} was trained on {overlap_count:,} of the {example_count:,} texts, which inflates its score."
        )
        yield Finding(Severity.DEFECT, text)
