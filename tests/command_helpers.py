"""Runs the real command on synthetic help-desk tickets, and reads its processes, metrics and W&B records."""

import csv
import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from pytest import approx

from stillroom.cli.main import main
from stillroom.common.storage import StoragePath
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe

RECIPE = """
output: run
model: {layers: 2, hidden: 32}
corpus: {files: tickets.csv, text: [subject, body], max_length: 48, heldout: 0.1}
pretrain: {steps: 40, batch_tokens: 512, learning_rate: 3.0e-3}
"""
PRIVATE_EMAIL = "anna.private@example.com"


def write_project(directory):
    """Write `tickets.csv` and `recipe.yaml` into `directory`."""
    rng = random.Random(0)
    devices, faults = ["printer", "router", "laptop", "scanner"], ["is jammed", "will not start", "keeps beeping"]
    with (directory / "tickets.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "Subject", "Body"])
        for index in range(400):
            body = " ".join(f"My {rng.choice(devices)} {rng.choice(faults)}." for _ in range(rng.randint(1, 12)))
            writer.writerow([index, f"Zebrafish {index} <b>", f"{body} Write to {PRIVATE_EMAIL}"])
    (directory / "recipe.yaml").write_text(RECIPE)


def call_main(*arguments):
    """Run the command line with `arguments` in this process, and return its exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", ["stillroom", *map(str, arguments)])
        main()
    return exit_info.value.code


def start_command(directory, *arguments, command="run", **environment):
    """Start `stillroom COMMAND` in a new session, with an environment variable that marks all its descendants."""
    return subprocess.Popen(
        [sys.executable, "-m", "stillroom", command, "recipe.yaml", *arguments],
        cwd=directory,
        env=os.environ | {"STARTED_IN": str(directory)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for_command(process, status=0):
    """Assert that `process` exits with `status` and without a traceback, and return its output."""
    output = process.communicate(timeout=400)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def run_command(directory, *arguments, status=0, **environment):
    """Run `stillroom run` in `directory` to completion, and return its output."""
    return wait_for_command(start_command(directory, *arguments, **environment), status)


def find_descendants(directory):
    """Return the processes of the command that was started in `directory`.

    Ray's workers overwrite their environment with a process title, so they are found by their session id.
    """
    marked_sessions, session_by_process = set(), {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if process.status() != psutil.STATUS_ZOMBIE:
                session_by_process[process] = os.getsid(process.pid)
                if process.environ().get("STARTED_IN") == str(directory):
                    marked_sessions.add(session_by_process[process])
    return [process for process, session in session_by_process.items() if session in marked_sessions]


def wait_until(condition, timeout=200, interval=0.02):
    """Poll `condition` every `interval` seconds and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(interval)
    return result


def assert_processes_exit(processes):
    def is_alive(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    assert len(processes) > 5
    wait_until(lambda: not any(map(is_alive, processes)), timeout=30)


def read_metric_rows(stage_directory):
    """Return the complete lines of a stage's `metrics.jsonl`, which may still be growing."""
    path = Path(stage_directory, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def compute_uninterrupted_losses(directory, stage_name, *overrides):
    """Return the losses of the same recipe and corpus on one worker, without Ray and without interruption."""
    from tests import distributed_helpers

    paths = [f"output={directory}/run", f"corpus.files={directory}/tickets.csv"]
    pipeline = Pipeline.from_recipe(load_recipe(directory / "recipe.yaml", [*overrides, *paths]))
    stage = pipeline.training_stages[stage_name]
    job = replace(stage.build_job(stage.resolve_config()), directory=StoragePath.parse(directory / "uninterrupted"))
    job.directory.delete()
    (job.directory / "fingerprint.json").write_json({})
    distributed_helpers.train_job(job)
    return distributed_helpers.read_metric_curve(job)


def assert_matches_uninterrupted_run(directory, stage_name, *overrides):
    expected_losses = compute_uninterrupted_losses(directory, stage_name, *overrides)
    rows = read_metric_rows(directory / "run" / stage_name)
    assert [row["step"] for row in rows] == list(range(1, len(expected_losses) + 1))
    assert [row["train/loss"] for row in rows] == approx(expected_losses, abs=1e-4)


def read_wandb_records(stage_directory):
    [path] = stage_directory.glob("wandb/offline-run-*/run-*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [json.loads(line) for line in lines]


def extract_wandb_history(records):
    return [record["history"]["item"] for record in records if "history" in record]


def read_wandb_history(stage_directory):
    return extract_wandb_history(read_wandb_records(stage_directory))


def read_all_files(directory):
    """Return the contents of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
