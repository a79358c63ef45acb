"""The step overhead of Ray Train, DeepSpeed and W&B, and the start-up time of a run."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HOME

from benchmarks.pretraining import CORPORA, MODELS, TRAINING_ONLY_SETTINGS
from benchmarks.results import (
    WARMUP_STEPS,
    BenchmarkResult,
    compute_tokens_per_second,
    measure_in_subprocess,
    read_metric_rows,
    run_recipe,
    write_recipe,
)
from stillroom.cluster.planning import HardwareSpec
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.training.backend import TrainingBackend
from stillroom.training.objective import BuildContext
from testing.ray_head import start_ray_head

CASES = ["command", "python", "job", "help"]
STEPS = 50


def run_measurement(recipe):
    """Return the tokens per second of the pretraining objective, batches and optimizer of `recipe` in a bare loop."""
    stage = Pipeline.from_recipe(load_recipe(recipe)).training_stages["pretrain"]
    job = stage.build_job(stage.resolve_config())
    workload = job.workload
    objective = workload.build_objective(BuildContext(torch.device("cpu"), True)).train()
    batches = workload.data.build_batch_source()
    plan = HardwareSpec.from_local_cpus(1).plan_execution(job)
    backend, token_count = TrainingBackend(objective, plan, job.schedule.config), 0
    for step in range(1, STEPS):
        if step == WARMUP_STEPS + 1:
            start, token_count = time.perf_counter(), 0
        batch = batches.get_training_batch(step, 0, 1)
        loss = backend.forward(batch)["loss"] / len(batch.target_positions)
        backend.backward_and_step(loss, job.schedule.get_learning_rate(step))
        token_count += batch.token_count
    return token_count / (time.perf_counter() - start)


def compare_with_limit(metric_name, seconds, max_seconds):
    """Return the result for a duration of `seconds` whose target is `max_seconds`."""
    measured = f"{seconds:.1f} s" if max_seconds > 1 else f"{seconds:.2f} s"
    return BenchmarkResult(metric_name, measured, "", "", f"{max_seconds} s", seconds <= max_seconds)


def get_first_step_time(stage_directory):
    """Return the Unix time at which step 1 of `stage_directory` began."""
    row = read_metric_rows(stage_directory)[1]
    return row["time"] - row["speed/step_seconds"]


def run_with_command(recipe):
    """Run `recipe` with the command line, and return the start time."""
    start = time.time()
    run_recipe(recipe, "--until", "distill")
    return start


def run_with_python_api(recipe):
    """Run `recipe` with `stillroom.run`, and return the start time."""
    start, script = time.time(), f"import stillroom; stillroom.run({recipe!r}, until='distill')"
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
    return start


def run_as_job(recipe):
    """Submit `recipe` to a running head on this machine, and return the time of submission."""
    with start_ray_head("", HF_HOME=HF_HOME) as head:
        start = time.time()
        head.run_command(f"stillroom submit {shlex.quote(str(write_recipe(recipe)))} --until distill --address $JOBS")
    return start


LAUNCHERS = {
    "command": ("`stillroom run`", run_with_command),
    "python": ("`stillroom.run`", run_with_python_api),
    "job": ("`stillroom submit`", run_as_job),
}


def generate_results(context, case):
    """Yield the throughput and start-up times for the launch method `case`."""
    if case == "help":
        command = [Path(sys.executable).with_name("stillroom"), "--help"]
        seconds = min(timeit.repeat(lambda: subprocess.check_output(command), number=1))
        yield compare_with_limit("`stillroom --help`", seconds, 0.5)
        return
    with tempfile.TemporaryDirectory() as directory:
        output, training = Path(directory, "run"), TRAINING_ONLY_SETTINGS | {"batch_tokens": 2048, "eval_tokens": 2048}
        recipe = {
            "output": str(output),
            "model": MODELS["bert-4x256"][0],
            "corpus": CORPORA["banking77"] | {"files": str(context.data_directory / "banking77/train.csv")},
            "pretrain": training | {"steps": STEPS},
            "distill": training | {"steps": 2},
        }
        name, launch_run = LAUNCHERS[case]
        start = launch_run(recipe)
        rate = compute_tokens_per_second(output / "pretrain")
        loop_rate = measure_in_subprocess("overhead", recipe=recipe)
        cells = (f"{rate:,.0f}", f"{loop_rate:,.0f}, a bare loop", f"{rate / loop_rate:.0%}", "95%")
        yield BenchmarkResult(f"Steps under {name}, tokens/s", *cells, rate >= 0.95 * loop_rate)
        startup_seconds = get_first_step_time(output / "pretrain") - start
        yield compare_with_limit(f"{name} to its first step, with a 0.8 MB corpus", startup_seconds, 15)
        pretrain_end = json.loads((output / "pretrain/manifest.json").read_text())["finished"]
        transition_seconds = get_first_step_time(output / "distill") - pretrain_end
        yield compare_with_limit(f"{name} to a later stage's first step", transition_seconds, 5)
