"""The results of a sweep: `sweep.json`, and the table."""

from enum import StrEnum
from typing import Literal, Self

from pydantic import BaseModel, ValidationError
from rich.console import Console

from stillroom.common.errors import UserError
from stillroom.common.run_layout import SWEEP_FILE
from stillroom.common.storage import StoragePath
from stillroom.common.terminal import print_table
from stillroom.report.table import format_metric


class TrialState(StrEnum):
    """How far a trial has come. The table lists trials in this order, and then by score."""

    FINISHED = "finished"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    STOPPED = "stopped"
    """It was stopped early, because it was far behind another trial."""
    FAILED = "failed"
    PENDING = "pending"


class TrialResult(BaseModel):
    """The trial with these `values` of the swept keys."""

    values: dict[str, str]
    state: TrialState
    directory: str
    """Holds the trial's last stage."""
    stage: str | None = None
    """The stage that an unfinished trial has reached. The scores and steps are that stage's."""
    score: float | None = None
    metrics: dict[str, float] = {}
    """All validation metrics."""
    step: int | None = None
    total_steps: int | None = None
    model_bytes: int | None = None
    error: str | None = None


class SweepResult(BaseModel):
    """The return value of `stillroom.sweep`, and the contents of `sweep.json`."""

    format_version: Literal[1] = 1
    """The version of this format."""
    output: str
    """The sweep's output directory."""
    stage: str
    """The stage whose models are ranked."""
    metric: str
    """The validation metric by which they are ranked."""
    validation_size: int | None = None
    """The number of labelled examples behind each score."""
    trials: list[TrialResult]
    """Best first."""
    best_output: str | None = None
    """The best trial as a complete run, once all trials have ended."""
    model_revisions: dict[str, str] = {}
    """The `NAME@COMMIT` of each Hub model, which a resumed sweep keeps."""

    @classmethod
    def read(cls, output: StoragePath) -> Self | None:
        """Return the stored results in `output`, if any. Raise `UserError` if another program wrote that file."""
        path = output / SWEEP_FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError:
            raise UserError(f"{path} was not written by this Stillroom. Move it, or choose another `output`.") from None

    def write(self) -> None:
        """Replace `sweep.json` in the sweep's output."""
        (StoragePath(self.output) / SWEEP_FILE).write_bytes(self.model_dump_json(indent=2).encode() + b"\n")


def format_values(values: dict[str, str]) -> str:
    """Return `values` as space-separated `key=value` overrides."""
    return " ".join(f"{key}={value}" for key, value in values.items())


def print_sweep(result: SweepResult, console: Console) -> None:
    """Print the table of `result`, its failures and its best trial on `console`."""
    rows = [["rank", *result.trials[0].values, result.metric, "state", "steps", "size"]]
    for rank, trial in enumerate(result.trials, 1):
        is_finished = trial.state == TrialState.FINISHED
        rows.append(
            [
                str(rank) if is_finished else "",
                *trial.values.values(),
                format_metric(result.metric, trial.score),
                trial.state if trial.stage in (None, result.stage) else f"{trial.state} in {trial.stage}",
                f"{trial.step:,}/{trial.total_steps:,}" if trial.step and trial.total_steps else "",
                f"{trial.model_bytes / 1e6:,.1f} MB" if trial.model_bytes else "",
            ]
        )
    data = f"{result.validation_size:,} validation examples" if result.validation_size else "held-out data"
    console.print(f"\nTrials by the {result.metric} of {result.stage} on {data}:")
    print_table(rows, console)
    for trial in result.trials:
        if trial.error:
            console.print(f"{format_values(trial.values)} failed: {trial.error}")
    if result.best_output:
        console.print(f"The best trial's run is in {result.best_output}")
