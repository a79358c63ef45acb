"""The time that each training stage of a plan takes, and their total."""

import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from stillroom.cluster.planning import HardwareSpec
from stillroom.pipeline.stages.student_floor import MAX_STUDENTS, FloorDistillStage
from stillroom.pipeline.stages.task_distill import TaskDistillStage
from stillroom.pipeline.stages.training import TrainingStage
from stillroom.training.job import Job


class TimeEstimate(NamedTuple):
    """One part of a run."""

    name: str
    seconds: float
    note: str = ""


def estimate_stage_times(stage: TrainingStage[Any], job: Job, hardware: HardwareSpec) -> Iterator[TimeEstimate]:
    """Yield the time on `hardware` of any teacher's pass that `stage` needs, and of its training `job`."""
    if stage.is_finished:
        yield TimeEstimate(stage.name, 0, "already finished")
        return
    if isinstance(stage, TaskDistillStage):
        lengths = stage.windows.lengths.astype(float)
        flops = lengths.sum() * stage.teacher.dimensions.estimate_forward_flops(0, lengths @ lengths / lengths.sum())
        seconds = flops / hardware.flops_per_second / hardware.worker_count
        yield TimeEstimate(f"{stage.name}: the teacher's pass", seconds, f"over {lengths.sum():,.0f} tokens")
    note = ""
    if isinstance(stage, FloorDistillStage):
        note = f"the first student; the quality floor can add {MAX_STUDENTS - 1} of other sizes"
    elif job.schedule.config.early_stopping_steps:
        note = "less if it stops early"
    seconds = job.schedule.steps * sum(hardware.estimate_step_seconds(job, hardware.plan_execution(job)))
    yield TimeEstimate(stage.name, seconds, note)


def build_time_table(estimates: Sequence[TimeEstimate], hardware: HardwareSpec) -> list[list[str]]:
    """Return a header, and the time and any cost on `hardware` of each of `estimates` and of their total."""
    total = TimeEstimate("total", sum(estimate.seconds for estimate in estimates))
    price = hardware.hourly_price
    rows = [["stage", "time", *([] if price is None else ["cost"]), ""]]
    for name, seconds, note in [*estimates, total]:
        costs = [] if price is None else [f"${seconds / 3600 * hardware.worker_count * price:,.2f}"]
        rows.append([name, str(timedelta(seconds=math.ceil(seconds))), *costs, note])
    return rows
