"""Completes a model's card with its labels, base model, test scores and dates."""

import re
from datetime import date

import yaml
from huggingface_hub import RepoCard

from stillroom.common.errors import UserError
from stillroom.common.version import VERSION
from stillroom.publishing.provenance import ModelScores, Provenance
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.task import TrainableTask
from stillroom.tasks.types import get_task_class

CARD_TAG = "stillroom"
MAX_LISTED_LABELS = 1000
SECTION_START, SECTION_END = "<!-- stillroom publish -->", "<!-- /stillroom publish -->"
SECTION_PATTERN = re.compile(f"^{SECTION_START}$.*?^{SECTION_END}$\n*", re.DOTALL | re.MULTILINE)
FIRST_SUBHEADING_PATTERN = re.compile(r"^## |\Z", re.MULTILINE)


def render_published_card(
    existing_card: str, task: TaskConfig, provenance: Provenance, publish_date: date, repository: str | None
) -> str:
    """Return `existing_card`, whose text and metadata are kept, with a section on the model.

    Args:
        existing_card: The model's README.md, or an empty string.
        task: The model's task, which has its labels.
        provenance: What is known of the model's origin and its scores.
        publish_date: Today.
        repository: The model's name on the Hub, for the loading example. None if it goes elsewhere.
    """
    try:
        card = RepoCard(
            existing_card if existing_card.lstrip().startswith("---") else f"---\n{{}}\n---\n{existing_card}"
        )
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"The metadata at the top of the model's README.md is invalid: {error}") from None
    pipeline_tag = get_task_class(task.kind).pipeline_tag
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), CARD_TAG]))
    card.data["pipeline_tag"] = card.data.get("pipeline_tag") or pipeline_tag
    recorded_base = card.data.get("base_model") or []
    base_models = provenance.base_models or ([recorded_base] if isinstance(recorded_base, str) else recorded_base)
    if base_models:
        card.data["base_model"] = [identity.partition("@")[0] for identity in base_models]

    text = card.text if card.text.strip() else f"\n# A model for {pipeline_tag}\n\n"
    if repository:
        text = text.replace("path/to/directory", repository)
    paragraphs = [*_describe_origin(base_models, provenance, publish_date), *_describe_labels(task.labels)]
    if provenance.scores:
        paragraphs += _describe_scores(provenance.scores)
    elif issubclass(get_task_class(task.kind), TrainableTask):
        paragraphs += ["## Test results", "No test scores were recorded for this model."]
    section = "\n\n".join([SECTION_START, *paragraphs, SECTION_END, ""])
    text = SECTION_PATTERN.sub("", text)
    card.text = FIRST_SUBHEADING_PATTERN.sub(lambda match: f"{section}{match[0]}", text, count=1)
    return str(card)


def _describe_origin(base_models: list[str], provenance: Provenance, publish_date: date) -> list[str]:
    unnamed_base = "none: trained from scratch" if provenance.is_from_scratch else "not on the Hub, or not recorded"
    rows = {
        "Base model": ", ".join(map(_format_code, base_models)) or unnamed_base,
        "Trained": provenance.finish_date,
        "Published": f"{publish_date}, with Stillroom {VERSION}",
    }
    return ["## Origin", "\n".join(f"- {name}: {value}" for name, value in rows.items() if value)]


def _describe_labels(labels: list[str]) -> list[str]:
    if not labels:
        return []
    listed = ", ".join(map(_format_code, labels[:MAX_LISTED_LABELS]))
    if (omitted_count := len(labels) - MAX_LISTED_LABELS) > 0:
        listed += f", and {omitted_count:,} more in `config.json`"
    return ["## Labels", f"{len(labels):,} in all: {listed}"]


def _describe_scores(scores: ModelScores) -> list[str]:
    cells = [f"{value:.4f}" for value in scores.metrics.values()]
    if scores.interval:
        cells[0] += " (95% interval: {:.4f} to {:.4f})".format(*scores.interval)
    rows = [f"| {name} | {cell} | {scores.example_count:,} |" for name, cell in zip(scores.metrics, cells, strict=True)]
    paragraphs = ["## Test results", "\n".join(["| Metric | Score | Test examples |", "|---|---|---|", *rows])]
    if scores.is_cross_validated:
        paragraphs.append("These are cross-validated: each example was scored by a model that was trained without it.")
    if scores.overlap_count:
        paragraphs.append(f"{scores.overlap_count:,} of the test texts also occur in the training data.")
    return paragraphs


def _format_code(text: str) -> str:
    """Return `text` as a Markdown code span on one line, in which neither Markdown nor HTML is interpreted."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
