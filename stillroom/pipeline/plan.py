"""`stillroom plan`: estimates a recipe's memory, time and cost. It leaves nothing in the output."""

import logging
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.table import Table

from stillroom.cluster.planning import HardwareSpec
from stillroom.common.errors import UserError
from stillroom.common.logs import create_console, log_stage, log_to_console
from stillroom.common.storage import StoragePath
from stillroom.common.terminal import print_table
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.plan_estimates import TimeEstimate, build_time_table, estimate_stage_times
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.runtime import redirect_output_to_log
from stillroom.pipeline.stages.finetune import SupervisedStage
from stillroom.pretrain.corpus.stats import describe_statistics
from stillroom.tasks.windows import WindowDataset
from stillroom.training.job import Job
from stillroom.training.ray_session import connect_to_ray
from stillroom.training.settings import ComputeSettings

logger = logging.getLogger(__name__)

HISTOGRAM_WIDTH = 40


def show_plan(recipe: Recipe, gpu_type: str | None, gpu_count: int | None, hourly_price: float | None) -> None:
    """Validate `recipe` and print what each stage would need.

    Args:
        recipe: The validated recipe.
        gpu_type: The GPU model to plan for. By default the plan is for this machine's CPUs.
        gpu_count: The number of GPUs. Defaults to `compute.workers`.
        hourly_price: Dollars per GPU-hour. Defaults to a list price.
    """
    console = create_console(sys.stdout)
    hardware = _select_hardware(recipe.compute, gpu_type, gpu_count, hourly_price)
    pipeline = Pipeline.from_recipe(recipe)
    try:
        for stage in pipeline.stages.values():
            stage.check_output(overwrite=False)
    except UserError as error:
        console.print(f"`run` would stop: {error}")
    with log_to_console(console):
        for stage in pipeline.stages.values():
            stage.check_inputs()
        with _provide_corpus(pipeline) as pipeline:
            if pipeline.corpus_stage:
                _print_histogram(pipeline.corpus_stage.read_statistics()["histogram"], console)
            teacher = pipeline.training_stages.get("finetune")
            if isinstance(teacher, SupervisedStage):
                _print_long_examples(teacher, console)
            estimates = _print_stages(pipeline, hardware, console)
    if estimates:
        console.print(f"\nOn {hardware.name}:")
        print_table(build_time_table(estimates, hardware), console)
        advice = " For GPUs, add --gpu H100 --gpus 8." if hardware.device == "cpu" else ""
        console.print(f"{hardware.assumptions}{advice}")


def _select_hardware(
    compute: ComputeSettings, gpu_type: str | None, gpu_count: int | None, hourly_price: float | None
) -> HardwareSpec:
    max_workers = compute.workers[1] if isinstance(compute.workers, tuple) else compute.workers
    worker_count = gpu_count or max_workers or 1
    if gpu_type:
        return HardwareSpec.from_gpus(gpu_type, worker_count, hourly_price)
    if gpu_count or hourly_price is not None or compute.device == "cuda":
        raise UserError("Name the type of GPU to plan for, such as --gpu H100")
    return HardwareSpec.from_local_cpus(worker_count)


@contextmanager
def _provide_corpus(pipeline: Pipeline) -> Iterator[Pipeline]:
    """Yield a pipeline whose corpus exists: `pipeline` if its corpus is finished, otherwise a temporary copy."""
    corpus = pipeline.corpus_stage
    if corpus is None or corpus.is_finished:
        for line in describe_statistics(corpus.read_statistics()) if corpus else ():
            logger.info(line, extra={"stage": "corpus"})
        yield pipeline
        return
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        redirect_output_to_log(StoragePath.parse(temporary_directory)),
        connect_to_ray() as is_cluster,
    ):
        # A cluster's nodes need shared storage, so there the temporary corpus goes under the output.
        parent = pipeline.output if is_cluster else StoragePath.parse(temporary_directory)
        trial = replace(pipeline, output=parent / f".plan-{uuid.uuid4().hex}")
        try:
            if trial.corpus_stage:
                with log_stage("corpus"):
                    trial.corpus_stage.build_corpus()
            yield trial
        finally:
            trial.output.delete()


def _print_histogram(document_counts: dict[str, int], console: Console) -> None:
    console.print(f"\n{'up to tokens':>12}  {'documents':>11}")
    for length, count in document_counts.items():
        bar = "#" * round(HISTOGRAM_WIDTH * count / max(document_counts.values()))
        console.print(f"{int(length):>12,}  {count:>11,}  {bar}")


def _print_long_examples(teacher: SupervisedStage, console: Console) -> None:
    dataset = teacher.task_data.dataset
    if examples := [*dataset.train, *dataset.validation, *dataset.test]:
        _, count = WindowDataset.from_examples(teacher.task, [], examples)
        description = f"no example is longer than {teacher.task.config.max_length} tokens, so none is truncated"
        if count:
            description = f"of {len(examples):,} in all, {teacher.describe_long_examples(count)}"
        console.print(f"\ntask: {description}")


def _print_stages(pipeline: Pipeline, hardware: HardwareSpec, console: Console) -> list[TimeEstimate]:
    """A fold or a baseline has no memory table, because it resembles one of the recipe's stages."""
    estimates: list[TimeEstimate] = []
    for stage in pipeline.training_stages.values():
        if stage.has_training:
            job = stage.build_job(stage.resolve_config())
            console.print(f"\n{stage.name}: {stage.describe_job(job)}")
            if stage.name in pipeline.recipe.stage_names:
                _print_memory(job, hardware, console)
            estimates += estimate_stage_times(stage, job, hardware)
    return estimates


def _print_memory(job: Job, hardware: HardwareSpec, console: Console) -> None:
    estimate, selected_plan = job.workload.resource_estimate, hardware.plan_execution(job)
    table = Table("ZeRO", "memory a worker", "micro-batches x tokens", "", box=None)
    min_zero_stage = 1 if job.compute.offload else 0
    for zero_stage in range(min_zero_stage, estimate.max_zero_stage + 1):
        plan = hardware.plan_execution(job, zero_stage)
        peak_bytes = plan.estimate_peak_bytes(estimate)
        notes = {
            "chosen": plan == selected_plan,
            "recomputes activations": plan.activation_checkpointing,
            "does not fit": peak_bytes > hardware.memory_bytes,
        }
        table.add_row(
            str(plan.zero_stage),
            f"{peak_bytes / 1e9:.2f} GB",
            f"{plan.accumulation_steps} x {plan.micro_batch_tokens:,}",
            ", ".join(note for note, applies in notes.items() if applies),
        )
    console.print(table)
    workers = f"{hardware.name}, {hardware.memory_bytes / 1e9:.0f} GB each"
    console.print(f"{estimate.parameter_count / 1e6:,.1f}M parameters on {workers}")
    if warning := hardware.get_scaling_warning(job):
        console.print(warning)
