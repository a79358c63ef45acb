"""Checkpoint checksums, the fallback to an earlier checkpoint, and parallel downloads."""

import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from stillroom.common.errors import NonRetryableError
from stillroom.common.storage import StoragePath
from stillroom.training import checkpoint_reader
from stillroom.training.checkpoint_format import CheckpointPart, CorruptCheckpointError, read_part, write_part
from stillroom.training.checkpoint_reader import open_latest_checkpoint
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.distributed import DistributedContext
from testing.launcher import run_distributed
from tests.log_capture import capture_messages

PART = CheckpointPart({"weight/a": torch.arange(6.0).reshape(2, 3), "exp_avg/a": torch.tensor(0.5)}, 1234, 2.5)


def read_file(path):
    return read_part(str(path), str(path), lambda: None)


def write_checkpoint(stage_directory, step, part_count):
    """Part `i` holds the weight `p{i}`, which is 1,000 consecutive numbers from `step + i`."""
    checkpoint = CheckpointStore(stage_directory).create_checkpoint(step, "attempt", part_count)
    for index in range(part_count):
        with checkpoint.get_part_path(index).stage_for_write() as path:
            write_part(path, CheckpointPart({f"weight/p{index}": torch.arange(1000.0) + step + index}, 10 * step, 1.0))
    return checkpoint


def test_every_bit_flip_is_detected_or_harmless(tmp_path):
    write_part(tmp_path / "part", PART)
    content = (tmp_path / "part").read_bytes()
    harmless_count = 0
    for bit_index in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit_index // 8] ^= 1 << (bit_index % 8)
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            part = read_file(tmp_path / "damaged")
        except CorruptCheckpointError as error:
            assert str(tmp_path / "damaged") in str(error)
        else:
            harmless_count += 1
            torch.testing.assert_close(part.tensors, PART.tensors, atol=0, rtol=0)
            assert (part.token_count, part.reference_loss) == (PART.token_count, PART.reference_loss)
    assert harmless_count <= 8  # only in the version digit


def test_format_2_checksum_is_stable(tmp_path):
    metadata = {"format_version": "2", "tokens": "1234", "usual_loss": "2.5"}
    save_file(PART.tensors, tmp_path / "part", metadata | {"checksum": "4ef1f1efd31f1e91608d01cab51b870e"})
    assert read_file(tmp_path / "part").token_count == 1234


def test_newer_format_is_refused_rather_than_treated_as_corrupt(tmp_path):
    save_file(PART.tensors, tmp_path / "part", {"format_version": "3"})
    with pytest.raises(NonRetryableError, match="format 3"):
        read_file(tmp_path / "part")


def zero_last_page(path):
    path.write_bytes(path.read_bytes()[:-512] + bytes(512))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


def open_checkpoint_step(stage_directory):
    with capture_messages() as messages:
        reader = open_latest_checkpoint(stage_directory, DistributedContext(), lambda: None)
    return reader.step if reader else None, messages


@pytest.mark.parametrize("damage_file", [zero_last_page, truncate_file, Path.unlink])
def test_all_ranks_fall_back_when_one_part_is_damaged(tmp_path, damage_file):
    stage_directory = StoragePath.parse(tmp_path)
    write_checkpoint(stage_directory, step=2, part_count=3)
    damaged_path = write_checkpoint(stage_directory, step=4, part_count=2).get_part_path(1)
    damage_file(Path(damaged_path.uri))
    for step, messages in run_distributed(2, open_checkpoint_step, stage_directory):
        assert step == 2
        if damage_file is not Path.unlink:  # a missing part is the normal result of a kill
            [message] = messages
            assert f"{damaged_path} is corrupt" in message and "step 2" in message
    assert [path.name for path in (stage_directory / "checkpoints").list_children()] == ["step-00000002-attempt"]


def test_training_restarts_from_step_0_when_every_checkpoint_is_corrupt(tmp_path):
    stage_directory = StoragePath.parse(tmp_path)
    for step in (2, 4):
        zero_last_page(Path(write_checkpoint(stage_directory, step, part_count=1).get_part_path(0).uri))
    [(step, messages)] = run_distributed(1, open_checkpoint_step, stage_directory)
    assert step is None and len(messages) == 2 and messages[-1].endswith("Falling back to step 0.")


@dataclass
class HeartbeatRecorder:
    delay_seconds: float

    def __post_init__(self):
        self.thread_ids = []

    def __call__(self):
        self.thread_ids.append(threading.get_ident())
        time.sleep(self.delay_seconds)


def download_in_chunks(stage_directory):
    checkpoint_reader.DOWNLOAD_CHUNK_BYTES = 1024
    recorder = HeartbeatRecorder(delay_seconds=0.02)
    reader = open_latest_checkpoint(stage_directory, DistributedContext(), recorder)
    thread_ids = list(recorder.thread_ids)
    return [reader.read_tensor(f"p{index}", "weight").tolist() for index in range(2)], reader.token_count, thread_ids


def test_each_part_is_downloaded_once_in_parallel_chunks_with_heartbeats(bucket, s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLROOM_CACHE", str(tmp_path))
    checkpoint = write_checkpoint(bucket, step=4, part_count=2)
    chunks_per_part = 5  # 4,000 bytes and a header
    results = run_distributed(3, download_in_chunks, bucket)
    for weights, token_count, _ in results:
        assert weights == [list(range(4, 1004)), list(range(5, 1005))] and token_count == 40
    for index in range(2):
        assert s3_server.count_downloads(checkpoint.get_part_path(index)) == chunks_per_part
        _, _, heartbeat_thread_ids = results[index]
        assert len(heartbeat_thread_ids) > chunks_per_part and len(set(heartbeat_thread_ids)) > 2
    assert not list(tmp_path.iterdir())


def load_slowly_on_rank_0(stage_directory):
    distributed = DistributedContext()
    checkpoint_reader.SYNC_INTERVAL_SECONDS = 0.05
    dist.barrier()
    dist.set_timeout(timedelta(seconds=1.5))
    return open_latest_checkpoint(stage_directory, distributed, HeartbeatRecorder(delay_seconds=2)).step


def test_loading_may_take_longer_than_collective_timeout(tmp_path):
    stage_directory = StoragePath.parse(tmp_path)
    write_checkpoint(stage_directory, step=4, part_count=1)
    assert run_distributed(2, load_slowly_on_rank_0, stage_directory) == [4, 4]
