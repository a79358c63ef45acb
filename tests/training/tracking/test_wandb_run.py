"""The W&B history equals `metrics.jsonl`, online against a stand-in server and offline."""

import json
from contextlib import contextmanager

import pytest

from stillroom.common.storage import StoragePath
from stillroom.training.metrics import MetricsWriter, read_metrics
from stillroom.training.tracking import wandb_run
from stillroom.training.tracking.settings import WandbSettings
from stillroom.training.tracking.wandb_run import SUPERSEDED_TAG, WandbRun
from testing.ray_head import find_free_port
from tests.command_helpers import read_wandb_history

pytestmark = pytest.mark.usefixtures("wandb_server")


@pytest.fixture
def stage_directory(tmp_path):
    directory = StoragePath.parse(tmp_path / "run/pretrain")
    (directory / "before.json").write_json({"step": 0, "eval/loss": 2.0})
    return directory


@contextmanager
def open_run(stage_directory, **settings):
    with WandbRun(WandbSettings(**settings), stage_directory, {"seed": 0}).open() as run:
        yield run


def simulate_attempt(run, stage_directory, steps, learning_rate=0.1, loss_scale=1.0):
    """Resume before the first of `steps` as a worker does, and log each of them."""
    writer = MetricsWriter(stage_directory, steps[0] - 1)
    for step in steps:
        row = {"step": step, "train/loss": loss_scale / step, "train/learning_rate": learning_rate}
        writer.append_row(row)
        run.log_metrics(row)


def extract_curve(rows):
    return [(row["step"], row.get("train/loss"), row.get("train/learning_rate")) for row in rows]


def assert_current_run_matches_metrics(server, stage_directory, superseded_count):
    [run_id] = [run_id for run_id, run in server.runs.items() if SUPERSEDED_TAG not in run.attributes.get("tags", [])]
    assert extract_curve(server.runs[run_id].history) == extract_curve(read_metrics(stage_directory))
    assert server.runs[run_id].attributes["displayName"] == "run-pretrain"
    assert (stage_directory / "wandb/id").read_bytes().decode() == run_id
    assert len(server.runs) == 1 + superseded_count


def test_resumed_run_logs_each_step_once(wandb_server, stage_directory):
    with pytest.raises(KeyboardInterrupt), open_run(stage_directory) as run:
        simulate_attempt(run, stage_directory, range(1, 5))
        raise KeyboardInterrupt
    with open_run(stage_directory) as run:
        simulate_attempt(run, stage_directory, range(3, 7))
        simulate_attempt(run, stage_directory, range(5, 9))
    assert_current_run_matches_metrics(wandb_server, stage_directory, superseded_count=0)


@pytest.mark.parametrize(
    ("steps", "changes"),
    [
        pytest.param(range(1, 9), {"learning_rate": 0.03, "loss_scale": 0.5}, id="fresh start"),
        pytest.param(range(4, 9), {"learning_rate": 0.03}, id="rollback"),
        pytest.param(range(4, 9), {"loss_scale": 1.1}, id="different dropout masks"),
        pytest.param(range(4, 6), {}, id="earlier end"),
    ],
)
def test_run_is_replaced_when_logged_steps_change(wandb_server, stage_directory, steps, changes):
    with open_run(stage_directory) as run:
        simulate_attempt(run, stage_directory, range(1, 7))
        simulate_attempt(run, stage_directory, steps, **changes)
    assert_current_run_matches_metrics(wandb_server, stage_directory, superseded_count=1)


@pytest.mark.parametrize("lengthening_mode", ["online", "disabled"])
def test_lengthened_run_replaces_abandoned_decay(wandb_server, stage_directory, lengthening_mode):
    with open_run(stage_directory) as run:
        simulate_attempt(run, stage_directory, range(1, 5))
        simulate_attempt(run, stage_directory, range(5, 7), learning_rate=0.01)
    with open_run(stage_directory):
        pass  # interrupted before the workers removed the old decay from metrics.jsonl
    with open_run(stage_directory, mode=lengthening_mode) as run:
        simulate_attempt(run, stage_directory, range(5, 9))
    with open_run(stage_directory) as run:
        simulate_attempt(run, stage_directory, range(9, 11))
    assert_current_run_matches_metrics(wandb_server, stage_directory, superseded_count=1)


def test_model_artifact_is_uploaded_and_linked_to_parent(wandb_server, stage_directory, caplog):
    student_directory, missing_directory = (stage_directory.parent / name for name in ("distill", "missing"))
    for directory, parent_directory in [(stage_directory, missing_directory), (student_directory, stage_directory)]:
        (directory / "model/model.safetensors").write_bytes(directory.name.encode())
        with open_run(directory, log_models=True) as run:
            run.log_model(parent_directory)

    assert "W&B does not have run-missing:latest" in caplog.text and "W&B failed" not in caplog.text
    teacher, student = wandb_server.artifacts.values()
    assert (teacher["artifactCollectionName"], teacher["state"]) == ("run-pretrain", "COMMITTED")
    assert (student["artifactCollectionName"], student["state"]) == ("run-distill", "COMMITTED")
    assert json.loads(student["metadata"]) == {"parent": "run-pretrain:latest", "seed": 0}
    assert wandb_server.uploads["/artifact-1/model.safetensors"] == b"distill"
    assert wandb_server.runs[student["runName"]].used_artifact_ids == ["artifact-0"]


def test_offline_run_keeps_its_id_until_steps_change(stage_directory, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_API_KEY")
    run_ids = []
    for steps, learning_rate in [(range(1, 5), 0.1), (range(3, 7), 0.1), (range(5, 9), 0.03)]:
        with open_run(stage_directory) as run:
            simulate_attempt(run, stage_directory, steps, learning_rate)
        assert "wandb sync" in caplog.messages[-1]
        run_ids.append(caplog.messages[-1].rpartition("-")[2])
        history = read_wandb_history(tmp_path / "run/pretrain")
        assert extract_curve(history) == extract_curve(read_metrics(stage_directory))
    assert run_ids[0] == run_ids[1] != run_ids[2]


def test_run_records_offline_when_server_is_unreachable(stage_directory, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setattr(wandb_run, "INIT_TIMEOUT_SECONDS", 2)
    with open_run(stage_directory) as run:
        simulate_attempt(run, stage_directory, range(1, 4))
    assert "records offline" in caplog.text
    assert [row["step"] for row in read_wandb_history(tmp_path / "run/pretrain")] == [0, 1, 2, 3]


def test_wandb_failure_is_logged_and_not_raised(stage_directory, caplog):
    (stage_directory / "wandb").write_bytes(b"not a directory")
    with open_run(stage_directory) as run:
        simulate_attempt(run, stage_directory, range(1, 2))
    assert "training is not affected" in caplog.text
