import os
import signal
import time

import pytest
from pytest import approx

from stillroom.common.storage import StoragePath
from stillroom.training.metrics import read_metrics
from testing.s3_server import serve_s3
from tests.command_helpers import (
    compute_uninterrupted_losses,
    start_command,
    wait_for_command,
    wait_until,
    write_project,
)


@pytest.mark.slow
def test_run_in_bucket_survives_storage_outage(tmp_path, monkeypatch):
    write_project(tmp_path)
    length_overrides = ["pretrain={steps: 300, batch_tokens: 256, learning_rate: 0.0002, checkpoint_every: 20}"]
    with serve_s3(tmp_path / "s3.log") as server:
        for name, value in (server.environment | {"STILLROOM_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        bucket = server.create_bucket()
        StoragePath.parse(tmp_path / "tickets.csv").copy_to(bucket / "tickets.csv")
        path_overrides = [f"output={bucket}/run", f"corpus.files={bucket}/*.csv", "compute.workers=2"]
        process = start_command(
            tmp_path, *length_overrides, *path_overrides, "distill={steps: 3, student: {layers: 1}}"
        )
        wait_until(lambda: len((bucket / "run/pretrain/checkpoints").list_children()) > 1, interval=0.2)
        os.kill(server.process.pid, signal.SIGSTOP)
        time.sleep(45)
        os.kill(server.process.pid, signal.SIGCONT)
        wait_for_command(process)
        assert server.count_downloads(bucket / "run/corpus/tokens/domain-train") == 1, (
            "once per node, not once per rank"
        )
        (bucket / "run").copy_to(StoragePath.parse(tmp_path / "run"))
    _, *rows = read_metrics(StoragePath.parse(tmp_path / "run/pretrain"))
    assert [row["train/loss"] for row in rows] == approx(
        compute_uninterrupted_losses(tmp_path, "pretrain", *length_overrides), abs=1e-4
    )
    assert (tmp_path / "run/distill/model/model.safetensors").exists() and (tmp_path / "run/report.html").exists()


@pytest.mark.slow
def test_run_that_loses_lock_stops_without_checkpoint(tmp_path, bucket):
    write_project(tmp_path)
    process = start_command(
        tmp_path, f"output={bucket}", "pretrain.steps=100000", STILLROOM_CACHE=str(tmp_path / "cache")
    )
    wait_until((bucket / "pretrain/before.json").exists, interval=0.2)
    wait_until(lambda: (bucket / ".lock").write_bytes(b"a newer run") or process.poll() is not None, interval=0.7)
    assert "Another run took over" in wait_for_command(process, status=1)
    assert not (bucket / "pretrain/checkpoints").list_children()
