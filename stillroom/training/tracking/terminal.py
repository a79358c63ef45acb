"""Displays training progress: a live progress bar in a terminal, and periodic lines in any other stream."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from stillroom.common.logs import create_console
from stillroom.training.job import StepMetrics, TrainingStarted

PLAIN_LINE_INTERVAL_SECONDS = 10
THROUGHPUT_WINDOW_STEPS = 20
DISPLAYED_METRICS = ("f1", "micro_f1", "accuracy", "exact_match", "recall@1", "pearson", "spearman")


class Terminal:
    """Writes progress to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self.console = create_console(stream)

    @contextmanager
    def track_training(
        self, stage_name: str, total_steps: int
    ) -> Iterator[Callable[[TrainingStarted | StepMetrics], None]]:
        """Yield a function that displays each event of the stage `stage_name`, which trains for `total_steps`."""
        is_terminal = self.console.is_terminal
        progress = Progress(
            TextColumn(stage_name),
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=self.console,
            refresh_per_second=2,
            transient=True,
            disable=not is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task_id = progress.add_task("starting the workers", total=total_steps)
        recent_metrics: deque[StepMetrics] = deque(maxlen=THROUGHPUT_WINDOW_STEPS)
        last_print_time = 0.0

        def display_event(event: TrainingStarted | StepMetrics) -> None:
            nonlocal last_print_time
            if isinstance(event, TrainingStarted):
                recent_metrics.clear()
                progress.update(task_id, completed=event.step, description="")
                self.console.print(f"{stage_name}: {_describe_start(event)}")
                return
            step = int(event["step"])
            if "train/loss" in event:
                recent_metrics.append(event)
                status = _format_status(recent_metrics, total_steps - step)
                progress.update(task_id, completed=step, description=status)
                is_line_due = step == total_steps or time.monotonic() > last_print_time + PLAIN_LINE_INTERVAL_SECONDS
                if is_line_due and not is_terminal:
                    self.console.print(f"{stage_name}: step {step}/{total_steps}  {status}")
                    last_print_time = time.monotonic()
            if "eval/loss" in event:
                self.console.print(f"{stage_name}: step {step}  {_format_evaluation(event)}")

        with progress:
            yield display_event


def compute_throughput(rows: Collection[StepMetrics]) -> tuple[float, float]:
    """Return the tokens per second and the mean seconds per step over `rows`."""
    seconds = sum(row["speed/step_seconds"] for row in rows)
    token_count = sum(row["speed/tokens_per_second"] * row["speed/step_seconds"] for row in rows)
    return token_count / seconds, seconds / len(rows)


def _describe_start(event: TrainingStarted) -> str:
    plan = event.plan
    device_name = "GPU" if plan.device == "cuda" else "CPU"
    worker_noun = "worker" if plan.world_size == 1 else "workers"
    precision = "bf16" if plan.bf16 else "fp32"
    description = (
        f"{plan.world_size} {device_name} {worker_noun}, ZeRO {plan.zero_stage}, {precision}, "
        f"{plan.accumulation_steps} x {plan.micro_batch_tokens:,} tokens per worker"
    )
    return f"{description}; resuming after step {event.step}" if event.step else description


def _format_status(recent_metrics: deque[StepMetrics], remaining_steps: int) -> str:
    tokens_per_second, step_seconds = compute_throughput(recent_metrics)
    remaining_time = timedelta(seconds=round(remaining_steps * step_seconds))
    return f"loss {recent_metrics[-1]['train/loss']:.3f}  {tokens_per_second:,.0f} tokens/s  {remaining_time} left"


def _format_evaluation(metrics: StepMetrics) -> str:
    parts = [f"held-out loss {metrics['eval/loss']:.3f}"]
    parts += [f"{name} {metrics[f'eval/{name}']:.1%}" for name in DISPLAYED_METRICS if f"eval/{name}" in metrics]
    for key, value in metrics.items():
        match key.split("/"):
            case [_, source_name, "loss"]:
                parts.append(f"{source_name} loss {value:.3f}")
    return "  ".join(parts)
