"""Reranking: a cross-encoder reads a query and a passage together, and scores the passage's relevance."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, override

import numpy as np

from stillroom.common.errors import UserError
from stillroom.tasks.dataset_builder import DatasetBuilder, Splits
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, EvaluationResult, Prediction
from stillroom.tasks.types.regression import CrossEncoderTask

if TYPE_CHECKING:
    from stillroom.data.readers.input_file import InputFile
    from stillroom.data.readers.rows import MalformedRow
    from stillroom.tasks.labels import LabelParser

TRAINING_NEGATIVE_COUNT = 3
EVALUATION_NEGATIVE_COUNT = 9
NDCG_CUTOFF = 10
METRIC_NAMES = (f"ndcg@{NDCG_CUTOFF}", "mrr", "recall@1")


class RerankingDatasetBuilder(DatasetBuilder):
    """Reads (query, passage) rows with an optional relevance, and mines negatives for the queries that have none."""

    setting_keys = ("pair", "truncation", "hard_negatives")

    @override
    def read_file(self, file: "InputFile") -> "Iterable[Example | MalformedRow]":
        from stillroom.tasks.readers.tables import read_table_examples

        if not self.settings.pair:
            raise UserError("task.pair is missing: name the column of the passage that `text` should find")
        return read_table_examples(file, self.settings, self.cleaner, requires_labels=False)

    @override
    def create_label_parser(self) -> "LabelParser":
        from stillroom.tasks.table_labels import TableLabelParser

        return TableLabelParser(self.settings.model_copy(update={"label_type": "number"}), None, self.notes)

    @override
    def separate_unlabelled(self, name: str, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        """Without any label, every pair of `examples` is relevant. Grades in the split `name` are scaled to 0 to 1."""
        if all(example.label is None for example in examples):
            return [example._replace(label=1.0) for example in examples], []
        labelled, unlabelled = super().separate_unlabelled(name, examples)
        lowest, highest = min(example.label for example in labelled), max(example.label for example in labelled)
        if lowest < 0 or highest <= 0:
            raise UserError(
                f"The labels of task.{name} range from {lowest:g} to {highest:g}. A relevance is 0 for a wrong passage "
                "and above 0 for a right one, and some must be right"
            )
        return [example._replace(label=example.label / max(highest, 1)) for example in labelled], unlabelled

    @override
    def finalize_splits(self, splits: Splits) -> Splits:
        training_count = self.settings.hard_negatives
        counts = {"train": TRAINING_NEGATIVE_COUNT if training_count is None else training_count}
        counts |= dict.fromkeys(("validation", "test"), EVALUATION_NEGATIVE_COUNT)
        negatives = {name: _mine_missing_negatives(splits[name], count) for name, count in counts.items()}
        splits = splits | {name: splits[name] + examples for name, examples in negatives.items()}
        if self.settings.finetune and len({example.label for example in splits["train"]}) < 2:
            raise UserError(
                "task.train has no wrong passage to learn from. Add rows with the label 0, or give different queries "
                "different passages and leave task.hard_negatives above 0"
            )
        if mined := ", ".join(f"{len(examples):,} {name}" for name, examples in negatives.items() if examples):
            self.notes.append(f"Wrong passages were mined by TF-IDF within each split, and count as examples: {mined}")
        return splits

    @override
    def get_config_fields(self, splits: Splits) -> dict[str, Any]:
        model_labels = self.model_config.labels if self.model_config else []
        if len(model_labels) != 1 and not self.settings.finetune:
            raise UserError(f"task.finetune is false, but the model has {len(model_labels)} outputs. A reranker has 1")
        labels = model_labels if len(model_labels) == 1 else ["relevance"]
        return {"apply_sigmoid": True, "label_type": "number", "labels": labels}


def _group_by_query(examples: Sequence[Example]) -> dict[str, list[int]]:
    indices_by_query = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_query[example.text].append(index)
    return indices_by_query


def _mine_missing_negatives(examples: list[Example], count: int) -> list[Example]:
    """Return up to `count` wrong passages for each query of `examples` whose passages are all equally relevant."""
    from stillroom.tasks.lexical_negatives import mine_negatives

    positives, queries_with_negatives = {}, set()
    for query, indices in _group_by_query(examples).items():
        if passages := [examples[index].passage for index in indices if examples[index].label]:
            positives[query] = passages
        if len({examples[index].label for index in indices}) > 1:
            queries_with_negatives.add(query)
    if not count or positives.keys() <= queries_with_negatives:
        return []
    return [
        Example(query, passage, 0.0)
        for query, passages in mine_negatives(positives, count)
        if query not in queries_with_negatives
        for passage in passages
    ]


class RerankingTask(CrossEncoderTask):
    """Trained with binary cross-entropy on each pair, and scored by the order of each query's passages."""

    variant = "rerank"
    label_type = "number"
    routes = ("/rerank", "/predict")
    has_query_and_passage = True
    dataset_builder = RerankingDatasetBuilder  # type: ignore[assignment]
    base_learning_rate = 2e-5
    default_hard_negatives = TRAINING_NEGATIVE_COUNT

    @override
    def get_default_epochs(self, example_count: float) -> float:
        return float(np.clip(1e5 / example_count, 1, 2))

    @override
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        if not np.isin(targets[np.isfinite(targets)], (0, 1)).all():
            return float("inf")  # the loss of graded labels stays high even for a perfect model
        rate = float(np.clip(np.nanmean(targets), 1e-6, 1 - 1e-6))
        return float(-rate * np.log(rate) - (1 - rate) * np.log1p(-rate))

    @override
    def list_metric_names(self, examples: Sequence[Example]) -> tuple[str, ...]:
        return METRIC_NAMES

    @override
    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> EvaluationResult:
        """Average over the queries of `examples` that have a relevant passage, ranked by `predictions`."""
        relevances = np.array([example.label for example in examples], float)
        scores = np.array([prediction["value"] for prediction in predictions])
        queries = [indices for indices in _group_by_query(examples).values() if relevances[indices].any()]
        rows = [_score_ranking(relevances[indices], scores[indices]) for indices in queries]
        by_query = np.array(rows or [(0.0, 0.0, 0.0)])
        means = dict(zip(METRIC_NAMES, by_query.mean(0).tolist(), strict=True))
        return EvaluationResult(means, by_query[:, 0], first_example_indices=[indices[0] for indices in queries])

    @override
    def predict_baseline(self, train: Sequence[Example], test: Sequence[Example]) -> list[Prediction]:
        from stillroom.tasks.tfidf import predict_embeddings

        relevant = [example for example in train if example.label]
        return [{"value": prediction["similarity"]} for prediction in predict_embeddings(self.config, relevant, test)]


def _score_ranking(relevances: Array, scores: Array) -> tuple[float, float, float]:
    """Return `METRIC_NAMES` for one query. Among equal `scores`, the least relevant passage is ranked first."""
    ranked = relevances[np.lexsort((relevances, -scores))]
    discounts = 1 / np.log2(np.arange(2, 2 + min(len(ranked), NDCG_CUTOFF)))
    ndcg = ranked[:NDCG_CUTOFF] @ discounts / (np.sort(ranked)[::-1][:NDCG_CUTOFF] @ discounts)
    first_rank = int((ranked > 0).argmax()) + 1
    return float(ndcg), 1 / first_rank, float(first_rank == 1)
