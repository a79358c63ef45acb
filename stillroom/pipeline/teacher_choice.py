"""The record of whether the adapted or the unadapted model became the teacher."""

from dataclasses import asdict, dataclass
from typing import Self

from stillroom.common.storage import StoragePath
from stillroom.training.job import StepMetrics
from stillroom.training.metrics import SELECTION_METRIC_KEY

CHOICE_FILE = "teacher-choice.json"


@dataclass(frozen=True)
class TeacherChoice:
    """The outcome, and each model's best value of the metric that selects checkpoints on the validation examples."""

    is_adapted: bool
    adapted_score: float
    unadapted_score: float

    @classmethod
    def from_best_metrics(cls, adapted: StepMetrics, unadapted: StepMetrics) -> Self:
        """Compare the contents of best.json of the `adapted` and the `unadapted` model. The loss breaks a tie."""
        adapted_rank, unadapted_rank = ((row[SELECTION_METRIC_KEY], -row["eval/loss"]) for row in (adapted, unadapted))
        return cls(adapted_rank >= unadapted_rank, adapted_rank[0], unadapted_rank[0])

    @classmethod
    def load(cls, stage_directory: StoragePath) -> Self | None:
        """Return the choice that `save` wrote into `stage_directory`, if there is one."""
        path = stage_directory / CHOICE_FILE
        return cls(**path.read_json()) if path.exists() else None

    def save(self, stage_directory: StoragePath) -> None:
        """Write the choice into `stage_directory`."""
        (stage_directory / CHOICE_FILE).write_json(asdict(self))

    def describe(self) -> str:
        """Return a sentence for the log and the report."""
        scores = f"{abs(self.adapted_score):.4g} adapted, {abs(self.unadapted_score):.4g} unadapted"
        if self.adapted_score == self.unadapted_score:
            scores += ", so the loss decided"
        if self.is_adapted:
            return f"the teacher is the adapted model, which is not worse on the validation examples ({scores})."
        return f"adaptation did not help on the validation examples ({scores}), so the teacher is the unadapted model."
