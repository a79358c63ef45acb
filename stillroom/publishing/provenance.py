"""What the run that produced a model recorded about it."""

from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Self

from pydantic import BaseModel

from stillroom.common.errors import UserError
from stillroom.common.run_layout import FINGERPRINT_FILE, REPORT_JSON_FILE
from stillroom.common.storage import StoragePath
from stillroom.pipeline.earlier_run import BASE_MODEL_KEY
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.pipeline.task_report import BASELINE_STAGES, MODEL_STAGES

DERIVATION_ORDER = ("pretrain", "finetune", "distill", "export")
BASE_MODEL_KEYS = ("distill.student", "distill.student.start", "model", BASE_MODEL_KEY)


class ModelScores(BaseModel):
    """A model's `metrics`, the primary one first, on `example_count` examples that it was not trained on."""

    metrics: dict[str, float]
    example_count: int
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of the primary metric."""
    is_cross_validated: bool = False
    """Whether each example was scored by a model that was trained on the other folds."""
    overlap_count: int = 0
    """The number of those examples whose text also occurs in training."""


@dataclass
class Provenance:
    """Every field is empty for a model outside a run's output."""

    base_models: list[str] = field(default_factory=list)
    """The Hub models that it derives from, as `NAME@COMMIT`."""
    is_from_scratch: bool = False
    finish_date: date | None = None
    scores: ModelScores | None = None

    @classmethod
    def from_model_directory(cls, model_directory: StoragePath) -> Self:
        """Read the run that contains `model_directory`. Raise `UserError` if its stage has not finished."""
        stage_path = model_directory.parent if model_directory.name == "model" else model_directory
        if not (stage_path / FINGERPRINT_FILE).exists():
            return cls()
        stage = StageDirectory.from_stored(stage_path)
        if not stage.has_manifest:
            raise UserError(f"{stage_path} has not finished, so its model is not final. Finish the run first")
        settings = {key: value for directory in _list_lineage(stage) for key, value in directory.given.items()}
        identities = [str(settings[key]) for key in BASE_MODEL_KEYS if key in settings]
        return cls(
            base_models=list(dict.fromkeys(identity for identity in identities if "@" in identity)),
            is_from_scratch=not identities and any(key.startswith("model.") for key in settings),
            finish_date=datetime.fromtimestamp(stage.read_finish_time(), UTC).date(),
            scores=_read_test_scores(stage),
        )


def _list_lineage(stage: StageDirectory) -> list[StageDirectory]:
    """Return the sibling stages that `stage` derives from, followed by `stage`."""
    lineage = [stage]
    for name in reversed(DERIVATION_ORDER):
        sibling = StageDirectory.from_stored(stage.path.parent / name)
        if sibling.stored_fingerprint and sibling.identity in lineage[0].given.values():
            lineage.insert(0, sibling)
    return lineage


def _read_test_scores(stage: StageDirectory) -> ModelScores | None:
    """A report that was made before `stage` finished describes an earlier model, and is ignored."""
    path = stage.path.parent / REPORT_JSON_FILE
    report = path.read_json() if path.exists() else {}
    if "task" not in report or stage.read_finish_time() not in report["made_from"]:
        return None
    roles = {name: role for role, name in (MODEL_STAGES | BASELINE_STAGES).items()}
    entry = (report["models"] | report["baselines"]).get(roles.get(stage.path.name), {})
    if not entry.get("metrics"):
        return None
    return ModelScores(
        metrics=entry["metrics"],
        example_count=report["task"].get("scored_examples", report["task"]["sizes"]["test"]),
        is_cross_validated=not report["task"]["sizes"]["test"],
        interval=entry.get("interval"),
        overlap_count=report["task"]["overlap"]["training"],
    )
