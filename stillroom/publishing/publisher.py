"""Checks a model, selects its files, renders its card and uploads them."""

import logging
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

from stillroom.common.errors import UserError
from stillroom.common.node_cache import open_local_copy
from stillroom.common.run_layout import FINGERPRINT_FILE, OUTPUT_MARKER
from stillroom.common.storage import StoragePath
from stillroom.evaluation.api import evaluate_models
from stillroom.evaluation.settings import DataOptions
from stillroom.inference.loading import load_predictor
from stillroom.models.source import list_model_files
from stillroom.pipeline.stage_directory import MANIFEST_FILE
from stillroom.publishing.card import render_published_card
from stillroom.publishing.destinations import HubDestination, parse_destination
from stillroom.publishing.provenance import DERIVATION_ORDER, ModelScores, Provenance

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
LICENCE_PATTERNS = ("LICEN[CS]E*", "NOTICE*")
MAX_LISTED_FILES = 8


class Publication(BaseModel):
    """The return value of `stillroom.publish`, and what `--json` writes."""

    url: str | None = None
    """None after a dry run."""
    reference: str | None = None
    """The published version: `OWNER/NAME@COMMIT` on the Hub, `ENTITY/PROJECT/NAME:vN` in W&B."""
    is_public: bool | None
    """None for a W&B artifact, which has the visibility of its project."""
    files: dict[str, int]
    """The size of each uploaded file, in bytes."""
    scores: ModelScores | None
    """The test scores in the card, with their sample sizes."""
    card: str
    """The model card, in Markdown."""


def publish_model(
    model: str, destination_name: str, data_files: list[str], is_public: bool, overwrite: bool, is_dry_run: bool
) -> Publication:
    """Upload the model directory or bundle `model` to `destination_name`. `model` itself is not modified.

    Args:
        model: A local directory, or one in a bucket.
        destination_name: `OWNER/NAME`, `hf://OWNER/NAME` or `wandb://[ENTITY/]PROJECT/NAME[:ALIAS]`.
        data_files: Labelled files on which to compute the test scores. If empty, those of the run's report are used.
        is_public: Whether the Hub repository is public.
        overwrite: Whether to replace a model on the Hub that Stillroom did not publish.
        is_dry_run: Whether to return the files and the card without contacting the destination.
    """
    destination = parse_destination(destination_name, is_public, overwrite)
    repository = destination.repository if isinstance(destination, HubDestination) else None
    model_directory = _find_model_directory(model)
    provenance = Provenance.from_model_directory(model_directory)
    if data_files:
        provenance.scores = _compute_scores(model, data_files)
    with open_local_copy(model_directory) as directory, tempfile.TemporaryDirectory() as card_directory:
        task = load_predictor(directory).task.config  # a model that does not load is not published
        existing_card = (directory / CARD_FILE).read_text("utf-8") if (directory / CARD_FILE).is_file() else ""
        card = render_published_card(existing_card, task, provenance, datetime.now(UTC).date(), repository)
        Path(card_directory, CARD_FILE).write_text(card, "utf-8")
        files = _select_files(directory) | {CARD_FILE: Path(card_directory, CARD_FILE)}
        sizes = {name: path.stat().st_size for name, path in files.items()}
        publication = Publication(
            is_public=is_public if repository else None, files=sizes, scores=provenance.scores, card=card
        )
        if not is_dry_run:
            logger.info(f"Uploading {len(files)} files, {sum(sizes.values()) / 1e6:,.1f} MB, to {destination_name}")
            metadata = {
                "base_models": provenance.base_models,
                **publication.model_dump(mode="json", include={"scores"}),
            }
            publication.url, publication.reference = destination.upload_files(files, metadata)
    return publication


def _compute_scores(model: str, data_files: list[str]) -> ModelScores:
    report = evaluate_models([model], DataOptions(data_files)).report
    [entry] = report["models"]
    return ModelScores(
        metrics=entry["metrics"],
        example_count=report["examples"],
        interval=entry["interval"],
        overlap_count=entry["training_overlap"] or 0,
    )


def _find_model_directory(model: str) -> StoragePath:
    directory = StoragePath.parse(model)
    if (directory / "config.json").get_info().is_file:
        return directory
    candidates = [directory / "model"]
    if (directory / OUTPUT_MARKER).get_info().is_file:
        candidates = [directory / name / child for name in DERIVATION_ORDER for child in ("model", "")]
    names = [path.uri.rstrip("/") for path in candidates if (path / "config.json").get_info().is_file]
    advice = f" Name one of {', '.join(names)}" if names else ""
    raise UserError(f"{model} is not a model directory or a bundle: it has no config.json.{advice}")


def _select_files(directory: Path) -> dict[str, Path]:
    """Only known model files are uploaded, because a user may keep data or credentials beside them."""
    licences = [path for pattern in LICENCE_PATTERNS for path in directory.glob(pattern) if path.is_file()]
    files = {str(path.relative_to(directory)): path for path in [*list_model_files(directory), *licences]}
    known_names = {name.partition("/")[0] for name in files} | {CARD_FILE, FINGERPRINT_FILE, MANIFEST_FILE}
    if skipped_names := sorted(child.name for child in directory.iterdir() if child.name not in known_names):
        ellipsis = ", ..." if len(skipped_names) > MAX_LISTED_FILES else ""
        logger.info(f"Not part of the model, so not uploaded: {', '.join(skipped_names[:MAX_LISTED_FILES])}{ellipsis}")
    return files
