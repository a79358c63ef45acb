"""Renders the model card in each trained model's directory."""

from typing import Any

import yaml

from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pretrain.batching.masked_batches import EVALUATION_MASK_RATE, MIN_EVALUATION_TOKENS
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.task import MAX_CONTRASTIVE_EVALUATION_EXAMPLES, TrainableTask
from stillroom.training.job import StepMetrics

LOADERS = {
    "sentence-similarity": ("sentence_transformers", "SentenceTransformer", "SentenceTransformer("),
    "question-answering": (
        "transformers",
        "AutoModelForQuestionAnswering",
        "AutoModelForQuestionAnswering.from_pretrained(",
    ),
}
"""(library, imported name, start of the call) for each pipeline tag that `transformers.pipeline` does not load."""


def describe_validation_examples(example_count: int, task: TrainableTask) -> str:
    """Return the card's sentence on the `example_count` validation examples of `task`."""
    description = f"On {example_count:,} validation examples, by which this checkpoint was chosen."
    if task.has_contrastive_loss and example_count > MAX_CONTRASTIVE_EVALUATION_EXAMPLES:
        description += f" The losses are on the first {MAX_CONTRASTIVE_EVALUATION_EXAMPLES:,}."
    return description


def describe_cross_validation(dataset: TaskDataset, mean_metrics: StepMetrics) -> str:
    """Return the card's sentence on a model that trained on all of `dataset`, whose folds have `mean_metrics`."""
    description = f"This model trained on all {len(dataset.train):,} examples."
    scores = [
        f"{name} {value:.4f}"
        for key, value in mean_metrics.items()
        if (name := key.removeprefix("eval/")) not in (key, "score", "temperature")
    ]
    if scores:
        description += f" In {dataset.fold_count}-fold cross-validation, the mean was: {', '.join(scores)}."
    return description


def describe_held_out_tokens(index: ShardIndex, max_tokens: int, is_causal: bool) -> str:
    """Return the card's sentence on the held-out splits in `index`, of which `max_tokens` each are evaluated.

    A model that `is_causal` predicts every token, and any other only the masked ones.
    """
    token_counts = {name: source.count_tokens("heldout") for name, source in index.sources.items()}
    sizes = [
        f"{min(count, max(max_tokens, MIN_EVALUATION_TOKENS)):,} tokens of {name}"
        for name, count in token_counts.items()
        if count
    ]
    masking = "" if is_causal else f", of which {EVALUATION_MASK_RATE:.0%} are masked and scored"
    return f"On held-out documents: about {' and '.join(sizes)}{masking}."


def render_model_card(
    origin: str,
    base_model: ModelSource | None,
    dimensions: ModelDimensions,
    pipeline_tag: str,
    settings: dict[str, Any],
    evaluations: tuple[StepMetrics, StepMetrics],
    evaluation_description: str,
) -> str:
    """Return a model card in Markdown. It quotes no training text and no local path.

    Args:
        origin: How the model was produced, such as "Fine-tuned".
        base_model: The model that the run started from. It is named only if it is on the Hub.
        dimensions: The model's dimensions.
        pipeline_tag: The Hugging Face task name.
        settings: The resolved training settings.
        evaluations: The metrics before training and at the saved step.
        evaluation_description: What the metrics were measured on, with the sample size.
    """
    default_loader = ("transformers", "pipeline", f'pipeline("{pipeline_tag}", ')
    library, imported_name, call = LOADERS.get(pipeline_tag, default_loader)
    metadata = {"library_name": library.replace("_", "-"), "pipeline_tag": pipeline_tag, "tags": ["stillroom"]}
    if base_model and base_model.revision:
        metadata["base_model"] = base_model.name
    model_name = f"{dimensions.layers}-layer, {dimensions.hidden}-wide {dimensions.model_type}"
    before, after = evaluations
    score_rows = [
        f"| {key.removeprefix('eval/')} | {before[key]:.4f} | {after[key]:.4f} |"
        for key in after
        if key.startswith("eval/") and key in before
    ]
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(metadata)}---\n",
            f"# A {model_name} model for {pipeline_tag}\n",
            f"{origin} by Stillroom, on {after['train/tokens']:,.0f} tokens in {after['step']:,} steps.\n",
            f'```python\nfrom {library} import {imported_name}\n\nmodel = {call}"path/to/directory")\n```\n',
            "## Held-out results\n",
            f"{evaluation_description}\n",
            *(["| | Before | After |\n|---|---|---|"] if score_rows else []),
            *score_rows,
            f"\n## Settings\n\n```yaml\n{yaml.safe_dump(settings, sort_keys=False)}```\n",
            "## Limits\n\nThe model can repeat what its training text held, so share it only as you would that text.",
            "The licence of any model that it started from applies to it.\n",
        ]
    )
