"""Reads the state and the progress of a run's stages."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum

from pydantic import BaseModel

from stillroom.common.run_layout import FINGERPRINT_FILE, OUTPUT_MARKER, REPORT_JSON_FILE
from stillroom.common.storage import StoragePath
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.job import StepMetrics
from stillroom.training.metrics import BEST_METRICS_FILE, read_recent_metrics
from stillroom.training.tracking.terminal import THROUGHPUT_WINDOW_STEPS, compute_throughput

REPORT_STAGE = "report"
STAGES_OF_VERSION_0_4 = (
    *("corpus", "pretrain", "finetune", "distill", "export"),
    *("baseline-unadapted", "baseline-untaught", "baseline-small"),
)


class StageState(StrEnum):
    """How far a stage has come."""

    PENDING = "pending"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    """It has begun, and no process holds the output. It may have been stopped or have failed."""
    FINISHED = "finished"
    OUTDATED = "outdated"
    """Its results are from settings or inputs other than those of the latest run."""


class StageStatus(BaseModel):
    """The state of the stage `name`. A field is None if it does not apply or is not known yet."""

    name: str
    state: StageState
    step: int | None = None
    total_steps: int | None = None
    checkpoint_step: int | None = None
    """The step from which an unfinished stage resumes."""
    loss: float | None = None
    """The training loss of `step`."""
    validation: dict[str, float] = {}
    """The validation metrics of a finished stage's model, or else the latest ones."""
    tokens_per_second: float | None = None
    remaining_seconds: float | None = None
    update_time: datetime | None = None
    """When the stage finished, or else when it last completed a step."""


def write_stage_plan(output: StoragePath, directories: dict[str, StageDirectory]) -> None:
    """Mark `output` as a run's, and record in the marker the names and identities of the stages in `directories`."""
    contents = json.dumps({"stages": {name: directory.identity for name, directory in directories.items()}}).encode()
    marker = output / OUTPUT_MARKER
    if not marker.exists() or marker.read_bytes() != contents:
        marker.write_bytes(contents)


def read_run_stages(output: StoragePath, is_active: bool) -> list[StageStatus]:
    """Return the stages of the run in `output`, in order. `is_active` is whether a process holds its lock."""
    identities = _read_stage_plan(output)
    directories = {name: StageDirectory.from_stored(output / name) for name in identities}
    statuses = []
    for name, directory in directories.items():
        if directory.stored_fingerprint and identities[name] not in (None, directory.identity):
            statuses.append(StageStatus(name=name, state=StageState.OUTDATED))
        else:
            statuses.append(read_stage_status(directory, is_active))
    # Stages run one at a time, so of several unfinished ones only the most recently active can be running.
    unfinished = [status for status in statuses if status.state == StageState.RUNNING]
    for status in sorted(unfinished, key=lambda status: status.update_time or datetime.now(UTC))[:-1]:
        status.state, status.tokens_per_second, status.remaining_seconds = StageState.INTERRUPTED, None, None
    return [*statuses, _read_report_status(output, statuses, directories)]


def read_stage_status(directory: StageDirectory, is_active: bool) -> StageStatus:
    """Return the state of the stage in `directory`. If it is unfinished, it is running if `is_active`."""
    status = StageStatus(name=directory.path.name, state=StageState.PENDING)
    if directory.stored_fingerprint is None:
        return status
    status.state = StageState.RUNNING if is_active else StageState.INTERRUPTED
    if rows := read_recent_metrics(directory.path):
        status.step, status.loss = int(rows[-1]["step"]), rows[-1]["train/loss"]
        status.total_steps = directory.stored_fingerprint["resolved"].get("steps")
        status.update_time = datetime.fromtimestamp(rows[-1]["time"], UTC)
    evaluation = next((row for row in reversed(rows) if "eval/loss" in row), {})
    if directory.has_manifest:
        status.state = StageState.FINISHED
        status.update_time = datetime.fromtimestamp(directory.read_finish_time(), UTC)
        if (directory.path / BEST_METRICS_FILE).exists():
            evaluation = (directory.path / BEST_METRICS_FILE).read_json()
    elif status.step and status.total_steps:
        with suppress(FileNotFoundError):  # the run may prune a checkpoint during the listing
            checkpoints = CheckpointStore(directory.path).list_complete()
            status.checkpoint_step = checkpoints[-1].step if checkpoints else 0
        if is_active:
            status.tokens_per_second, step_seconds = compute_throughput(rows[-THROUGHPUT_WINDOW_STEPS:])
            status.remaining_seconds = (status.total_steps - status.step) * step_seconds
    status.validation = select_validation_metrics(evaluation)
    return status


def select_validation_metrics(row: StepMetrics) -> dict[str, float]:
    """Return the `eval/` entries of `row`, without that prefix."""
    return {key.removeprefix("eval/"): value for key, value in row.items() if key.startswith("eval/")}


def _read_stage_plan(output: StoragePath) -> dict[str, str | None]:
    """Version 0.4.0 and sweeps leave the marker empty. The stages are then those that have begun."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict((output / OUTPUT_MARKER).read_json()["stages"])
    return dict.fromkeys(name for name in STAGES_OF_VERSION_0_4 if (output / name / FINGERPRINT_FILE).exists())


def _read_report_status(
    output: StoragePath, statuses: list[StageStatus], directories: dict[str, StageDirectory]
) -> StageStatus:
    path, status = output / REPORT_JSON_FILE, StageStatus(name=REPORT_STAGE, state=StageState.PENDING)
    with suppress(OSError, ValueError, KeyError, TypeError):
        dependencies = path.read_json()["made_from"]
        is_current = all(
            stage.state == StageState.FINISHED and directories[stage.name].read_finish_time() in dependencies
            for stage in statuses
        )
        status.state = StageState.FINISHED if is_current else StageState.OUTDATED
        status.update_time = datetime.fromtimestamp(path.get_info().mtime_ns / 1e9, UTC)
    return status
