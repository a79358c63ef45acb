"""Runs that are killed at a random moment, and resumed on another number of workers at another ZeRO stage."""

import random
import time
from contextlib import suppress

import psutil
import pytest

from tests import distributed_helpers
from tests.command_helpers import (
    assert_matches_uninterrupted_run,
    assert_processes_exit,
    find_descendants,
    read_metric_rows,
    run_command,
    start_command,
    wait_until,
    write_project,
)

pytestmark = pytest.mark.soak
STEPS = 30


@pytest.mark.parametrize("seed", range(20))
def test_killed_run_resumes_with_uninterrupted_losses(tmp_path, seed):
    rng, should_kill_during_save = random.Random(seed), seed % 2
    write_project(tmp_path)
    stage_name = "distill" if seed % 4 > 1 else "pretrain"
    teacher = distributed_helpers.write_model(
        tmp_path / "teacher", distributed_helpers.make_hf_model("bert", hidden=64, initializer_range=0.02)
    )
    model = teacher.name if stage_name == "distill" else "{layers: 2, hidden: 64}"
    (tmp_path / "recipe.yaml").write_text(
        f"output: run\nmodel: {model}\ncorpus: {{files: tickets.csv, text: body, max_length: 48}}\n"
        f"{stage_name}: {{steps: {STEPS}, batch_tokens: 1024, checkpoint_every: {rng.randint(1, 3)}}}\n"
        f"seed: {seed}\nvocabulary: {{add: 20}}"
    )
    stage_directory = tmp_path / "run" / stage_name
    initial_overrides, resume_overrides = (
        [f"compute={{workers: {worker_count}, zero: {rng.randrange(4)}}}"] for worker_count in rng.sample([1, 2], 2)
    )

    process = start_command(tmp_path, *initial_overrides, "--until", stage_name)
    wait_until(lambda: (stage_directory / "before.json").exists() or process.poll() is not None)
    assert process.poll() is None, process.stdout.read()
    processes = find_descendants(tmp_path)
    workers = [descendant for descendant in processes if descendant.name().startswith("ray::RayTrainW")]
    assert workers
    step = rng.randint(1, STEPS - 12)
    wait_until(lambda: len(read_metric_rows(stage_directory)) >= step, interval=0.002)
    if should_kill_during_save:
        wait_until(lambda: any(stage_directory.glob("checkpoints/*/.draft-*")), timeout=20, interval=0)
    else:
        time.sleep(rng.uniform(0, 0.03))
    killed_processes = (
        [*workers, *processes] if rng.random() < 0.5 else [rng.choice(workers), psutil.Process(process.pid)]
    )
    for killed_process in killed_processes:
        with suppress(psutil.NoSuchProcess):
            killed_process.kill()
    process.wait()
    assert_processes_exit(processes)
    assert not (stage_directory / "manifest.json").exists()
    print("left a partially written checkpoint:", any(stage_directory.glob("checkpoints/*/.draft-*")))

    run_command(tmp_path, *resume_overrides, "--until", stage_name)
    assert_matches_uninterrupted_run(tmp_path, stage_name)
