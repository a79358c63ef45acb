"""The state of an output directory, as a value and as text."""

from datetime import UTC, datetime, timedelta

from pydantic import BaseModel
from rich.console import Console

from stillroom.common.errors import UserError
from stillroom.common.lock import is_output_locked
from stillroom.common.lock_holder import LockHolder, read_lock_holder
from stillroom.common.run_layout import LOCK_HOLDER_FILE, OUTPUT_MARKER
from stillroom.common.storage import StoragePath
from stillroom.common.terminal import print_table
from stillroom.pipeline.status.stages import StageState, StageStatus, read_run_stages
from stillroom.pipeline.sweep.results import SweepResult, TrialState, print_sweep
from stillroom.report.table import format_metric
from stillroom.training.tracking.terminal import DISPLAYED_METRICS


class OutputStatus(BaseModel):
    """The return value of `stillroom.get_status`, and what `--json` writes."""

    output: str
    """The directory of the run or the sweep."""
    is_running: bool
    """Whether a live process holds the output."""
    holder: LockHolder | None
    """The process that holds the output or, unless `is_running`, the one that was killed while holding it."""
    stages: list[StageStatus]
    """Each stage's state and progress, in order."""
    sweep: SweepResult | None
    """The trials so far, if the output is a sweep."""
    log: str | None
    """The latest log. In a bucket, a log appears only when its run has ended."""


def read_output_status(name: str) -> OutputStatus:
    """Return the state of the run or the sweep whose `output` is `name`."""
    output = StoragePath.parse(name)
    if not any((output / file_name).get_info().is_file for file_name in (OUTPUT_MARKER, LOCK_HOLDER_FILE)):
        if (output.parent / OUTPUT_MARKER).get_info().is_file and output.exists():
            raise UserError(f"{name} is a part of a run. Name its `output`: {output.parent}")
        raise UserError(
            f"{name} is not the `output` of a run or a sweep" if output.exists() else f"{name} does not exist"
        )
    is_running, sweep = is_output_locked(output), SweepResult.read(output)
    holder = read_lock_holder(output)
    is_sweeping = is_running and holder is not None and holder.command == "sweep"
    for trial in sweep.trials if sweep and not is_sweeping else ():
        if trial.state == TrialState.RUNNING:
            trial.state = TrialState.INTERRUPTED
    stages = read_run_stages(output, is_running and not is_sweeping)
    logs = (output / "logs").list_children()
    return OutputStatus(
        output=output.uri,
        is_running=is_running,
        holder=holder,
        stages=stages if len(stages) > 1 else [],  # not only the report
        sweep=sweep,
        log=logs[-1].uri if logs else None,
    )


def print_status(status: OutputStatus, console: Console) -> None:
    """Print `status` on `console`."""
    console.print(f"{status.output}: {_describe_activity(status)}")
    if status.stages:
        header = ["stage", "state", "step", "loss", "validation", "updated", ""]
        print_table([header, *map(_format_stage, status.stages)], console)
    if status.sweep:
        print_sweep(status.sweep, console)
    if status.log:
        console.print(f"The latest log is {status.log}")


def _describe_activity(status: OutputStatus) -> str:
    if status.is_running and status.holder:
        return f"running in {status.holder.describe()}, started {_format_age(status.holder.start_time)}"
    if status.is_running:
        return "running"
    if status.holder:
        return f"not running: {status.holder.describe()} was killed. Running the same command resumes"
    are_stages_finished = all(stage.state == StageState.FINISHED for stage in status.stages)
    is_finished = status.sweep.best_output if status.sweep else status.stages
    return "finished" if is_finished and are_stages_finished else "not running, and not finished"


def _format_stage(stage: StageStatus) -> list[str]:
    metric = next((name for name in (*DISPLAYED_METRICS, "loss") if name in stage.validation), None)
    note = ""
    if stage.tokens_per_second and stage.remaining_seconds is not None:
        note = f"{stage.tokens_per_second:,.0f} tokens/s, {timedelta(seconds=round(stage.remaining_seconds))} left"
    elif stage.state == StageState.INTERRUPTED:
        note = f"resumes after step {stage.checkpoint_step:,}" if stage.checkpoint_step else "no checkpoint"
    return [
        stage.name,
        stage.state,
        f"{stage.step:,}/{stage.total_steps:,}" if stage.step and stage.total_steps else "",
        format_metric("loss", stage.loss),
        f"{metric} {format_metric(metric, stage.validation[metric])}" if metric else "",
        _format_age(stage.update_time) if stage.update_time else "",
        note,
    ]


def _format_age(time: datetime) -> str:
    return f"{timedelta(seconds=max(0, round((datetime.now(UTC) - time).total_seconds())))} ago"
