"""`stillroom status` on outputs in each state, locally and in a bucket."""

import json
import shutil
import subprocess
import sys

import pytest
from pytest import approx

import stillroom
from stillroom.common import lock
from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.pipeline.status.stages import write_stage_plan
from stillroom.training import metrics
from tests.command_helpers import call_main, read_all_files
from tests.source_tree import CHECKOUT

KILLED_HOLDER_SCRIPT = """
import os, sys
from stillroom.common.lock import lock_output
from stillroom.common.storage import StoragePath
import stillroom.pipeline.status.output
assert not {"torch", "ray", "transformers"} & set(sys.modules), "status must start quickly"
with lock_output(StoragePath(sys.argv[1]), print):
    os._exit(0)
"""


def write_unfinished_run(output):
    """The corpus has finished, pretraining is at step 30 of 100 with a checkpoint at 20, and export has not begun."""
    directories = {
        name: StageDirectory(output / name, {"key": name}, name) for name in ("corpus", "pretrain", "export")
    }
    write_stage_plan(output, directories)
    directories["corpus"].begin({})
    directories["corpus"].finish()
    directories["pretrain"].begin({"steps": 100})
    speed = {"speed/step_seconds": 2.0, "speed/tokens_per_second": 500.0}
    rows = [{"step": step, "time": 1e9 + step, "train/loss": 1 / step, **speed} for step in range(1, 31)]
    rows[24]["eval/loss"] = 0.5
    text = "".join(json.dumps(row) + "\n" for row in rows) + '{"step": 31, "ti'
    (output / "pretrain/metrics.jsonl").write_bytes(text.encode())
    (output / "pretrain/checkpoints/step-00000020-a/part-0-of-1.safetensors").write_bytes(b"")
    (output / "pretrain/checkpoints/step-00000030-a/part-0-of-2.safetensors").write_bytes(b"")
    return directories


def get_states(status):
    return {stage.name: stage.state for stage in status.stages}


@pytest.mark.parametrize("is_remote", [False, True])
def test_status_shows_progress_and_job_while_output_is_locked(is_remote, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(metrics, "TAIL_BYTES", 1000)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "raysubmit_1"}}))
    output = bucket / "run" if is_remote else StoragePath.parse(tmp_path)
    write_unfinished_run(output)
    with lock.lock_output(output, pytest.fail):
        status = stillroom.get_status(output.uri)
    assert status.is_running and status.holder.job_id == "raysubmit_1"
    assert get_states(status) == {"corpus": "finished", "pretrain": "running", "export": "pending", "report": "pending"}
    pretrain = status.stages[1]
    assert (pretrain.step, pretrain.total_steps, pretrain.validation) == (30, 100, {"loss": 0.5})
    assert (pretrain.tokens_per_second, pretrain.remaining_seconds) == approx((500, 140))

    status = stillroom.get_status(output.uri)
    assert not status.is_running and status.holder is None
    assert (status.stages[1].state, status.stages[1].checkpoint_step) == ("interrupted", 20)


def test_status_names_killed_holder_and_writes_nothing(tmp_path, capsys):
    write_unfinished_run(StoragePath.parse(tmp_path / "run"))
    subprocess.run([sys.executable, "-c", KILLED_HOLDER_SCRIPT, tmp_path / "run"], check=True, cwd=CHECKOUT)
    files_before = read_all_files(tmp_path / "run")
    assert call_main("status", tmp_path / "run", "--json", tmp_path / "status.json") == 0
    printed, stored = capsys.readouterr().out, json.loads((tmp_path / "status.json").read_text())
    assert not stored["is_running"] and f"process {stored['holder']['pid']} of" in printed and "was killed" in printed
    assert "30/100" in printed and "resumes after step 20" in printed
    assert read_all_files(tmp_path / "run") == files_before


def test_stage_of_replaced_recipe_is_outdated(tmp_path):
    output = StoragePath.parse(tmp_path)
    write_unfinished_run(output)
    write_stage_plan(output, {"corpus": StageDirectory(output / "corpus", {"key": "changed"}, "corpus")})
    assert get_states(stillroom.get_status(tmp_path))["corpus"] == "outdated"


def test_status_reads_run_of_version_0_4(tmp_path):
    status = stillroom.get_status(shutil.copytree(CHECKOUT / "tests/formats/1/run", tmp_path / "run"))
    assert [(stage.name, stage.state) for stage in status.stages] == [
        ("corpus", "finished"), ("pretrain", "interrupted"), ("report", "pending"),
    ]  # fmt: skip
    assert status.stages[1].checkpoint_step > 0


@pytest.mark.parametrize(
    ("name", "message"), [("a", "does not exist"), ("", "is not the"), ("run/corpus", "a part of")]
)
def test_status_rejects_other_paths(tmp_path, name, message):
    write_unfinished_run(StoragePath.parse(tmp_path / "run"))
    with pytest.raises(UserError, match=message):
        stillroom.get_status(tmp_path / name)
