"""`stillroom labels audit`: ranks a recipe's training labels by how likely they are to be wrong."""

import math
from pathlib import Path
from typing import Any, cast

import numpy as np

from stillroom.common.errors import UserError
from stillroom.common.output_file import check_output_path
from stillroom.data.readers.discovery import find_source_files
from stillroom.evaluation.api import list_input_paths
from stillroom.labelling import suspects
from stillroom.labelling.features import (
    compute_embedding_features,
    compute_lexical_features,
    join_features,
    load_encoder,
)
from stillroom.labelling.out_of_fold import FOLD_COUNT
from stillroom.labelling.suspects import Judgement
from stillroom.labelling.tables import check_suffix, write_rows
from stillroom.models.source import ModelSource
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.task_data import TaskData
from stillroom.tasks.dataset_builder import DatasetBuilder
from stillroom.tasks.examples import Example
from stillroom.tasks.splitting import assign_folds, get_single_label
from stillroom.tasks.types import get_trainable_task_class
from stillroom.tasks.update_splits import drop_labels

MIN_EXAMPLES = 20
MAX_LABELS = 2000
MAX_EARLIER_EXAMPLES = 20_000
MIN_RELIABLE_AGREEMENT = 0.6


def list_recipe_paths(recipe: Recipe) -> list[Path]:
    """Return the local files that `recipe` reads, which no output may replace."""
    files = [file for source in recipe.list_sources() for file in find_source_files(source).files]
    return list_input_paths([recipe.model] if isinstance(recipe.model, str) else [], files)


def audit_labels(recipe: Recipe, output: Path | None, count: int | None) -> dict[str, Any]:
    """Return the suspect examples in `task.train` of `recipe`, the most doubtful first, and write them to any `output`.

    They are the first `count`, or by default those whose out-of-fold prediction differs from their label.
    """
    if not (recipe.task and recipe.task.train):
        raise UserError("The recipe has no task.train, so there are no labels to audit")
    if count is not None and count < 1:
        raise UserError(f"-n is {count}, but it must be at least 1")
    if output:
        check_suffix(output)
        check_output_path(output, list_recipe_paths(recipe))
    pipeline = Pipeline.from_recipe(recipe)
    builder, examples = _read_examples(pipeline)
    earlier_examples = _load_earlier_examples(pipeline)
    judgements = _judge_examples(examples + earlier_examples, builder, pipeline.inputs.model)[: len(examples)]
    ranked = [pair for pair in zip(examples, judgements, strict=True) if not math.isnan(pair[1].score)]
    ranked.sort(key=lambda pair: -pair[1].score)
    if not ranked:
        raise UserError("No two labels of task.train have enough examples to learn from. An audit needs 3 of each")
    suspect_count = sum(judgement.score > suspects.SUSPECT_SCORE for _, judgement in ranked)
    rows = [_format_row(*pair) for pair in ranked[: count or suspect_count]]
    if output:
        write_rows(output, _format_row(*ranked[0]), rows)
    agreement = 1 - suspect_count / len(ranked)
    return {
        "examples": len(ranked),
        "folds": FOLD_COUNT,
        "agreement": agreement,
        "notes": builder.notes + _describe_limits(pipeline, len(examples) - len(ranked), agreement),
        "suspects": rows,
    }


def _read_examples(pipeline: Pipeline) -> tuple[DatasetBuilder, list[Example]]:
    task_data = cast(TaskData, pipeline.task_data)
    settings = task_data.settings.model_copy(update={"validation": None, "test": None})
    task_class = get_trainable_task_class(settings.kind)
    builder = task_class.dataset_builder(settings, task_data.cleaner, pipeline.inputs.existing_task)
    builder.label_parser.is_update = pipeline.inputs.earlier_run is not None
    examples = [example for example in builder.read_splits(keep_locations=True)["train"] if example.label is not None]
    if len(examples) < MIN_EXAMPLES:
        raise UserError(f"An audit needs {MIN_EXAMPLES} labelled examples, and task.train has {len(examples)}")
    has_class_labels = task_class.has_label_names or isinstance(examples[0].label, str | float)
    if not has_class_labels:
        raise UserError(f"An audit checks classes, numbers and tags, which a task of the kind `{settings.kind}` lacks")
    label_count = len({name for example in examples for name in example.label_names})
    if label_count > MAX_LABELS:
        raise UserError(f"An audit takes at most {MAX_LABELS:,} labels, and task.train has {label_count:,}")
    return builder, examples


def _load_earlier_examples(pipeline: Pipeline) -> list[Example]:
    """The few new examples of an update are judged together with a sample of those of the earlier run."""
    earlier_run = pipeline.inputs.earlier_run
    if earlier_run is None or not (dataset := earlier_run.load_dataset()).config.labels:
        return []
    examples = drop_labels(dataset.train, cast(TaskData, pipeline.task_data).settings.drop_labels or ())
    return examples[:: len(examples) // MAX_EARLIER_EXAMPLES + 1]


def _judge_examples(examples: list[Example], builder: DatasetBuilder, model: ModelSource | None) -> list[Judgement]:
    folds = np.array(assign_folds(examples, FOLD_COUNT, builder.get_split_key, get_single_label))
    if len(set(folds)) < FOLD_COUNT:
        raise UserError(f"task.train has too few distinct texts for {FOLD_COUNT} folds")
    if builder.has_span_labels:
        return suspects.judge_spans(examples, folds)
    blocks = [compute_lexical_features(examples)]
    if encoder := model and load_encoder(model):
        blocks.append(compute_embedding_features(encoder, examples))
    features, labels = join_features(blocks), [example.label for example in examples]
    if isinstance(labels[0], str):
        return suspects.judge_single_labels(features, labels, folds)
    if isinstance(labels[0], list):
        return suspects.judge_label_lists(features, labels, folds)
    return suspects.judge_numbers(features, labels, folds)


def _format_row(example: Example, judgement: Judgement) -> dict[str, Any]:
    file, line, _ = example.location or (None, None, None)
    texts = dict(zip(("text", "pair"), example.texts, strict=False))
    labels = {"label": judgement.label, "suggested_label": judgement.suggested_label}
    return {"file": file, "line": line, **texts, **labels, "score": round(judgement.score, 6)}


def _describe_limits(pipeline: Pipeline, unjudged_count: int, agreement: float) -> list[str]:
    notes = []
    if unjudged_count:
        notes.append(f"{unjudged_count:,} examples are not ranked, because their labels have too few other examples")
    if agreement < MIN_RELIABLE_AGREEMENT:
        notes.append("The audit's classifier is weak on this task, so many of the listed labels will be correct")
    inputs = pipeline.inputs
    if inputs.existing_task and inputs.existing_task.labels and not inputs.earlier_run:
        notes.append("The recipe's model is already fine-tuned. It may have memorized the labels it was trained on")
    return notes
