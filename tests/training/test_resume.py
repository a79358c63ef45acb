"""A resumed run is identical to an uninterrupted one."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist
from pytest import approx

from stillroom.common.errors import UserError
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.divergence import DivergenceError
from stillroom.training.job import TrainingStarted
from stillroom.training.worker import run_worker
from testing.launcher import RankDiedError, RecordingChannel, read_metric_curve, run_distributed, train_job
from tests.reference import assert_same_weights, load_trained_model


def get_resumed_step(events):
    return next(event.step for event in events if isinstance(event, TrainingStarted))


def assert_same_run(job, expected_job, tolerance=1e-4):
    for key in ("step", "train/tokens", "train/learning_rate", "train/loss", "train/grad_norm"):
        assert read_metric_curve(job, key) == approx(read_metric_curve(expected_job, key), abs=tolerance), key
    assert_same_weights(load_trained_model(job), load_trained_model(expected_job), tolerance)


@pytest.mark.parametrize(("world_size", "zero_stage"), [(1, 0), (2, 2)])
def test_resume_is_bitwise_identical_after_kill_in_second_epoch_with_dropout(make_job, world_size, zero_stage):
    expected_job, job = (make_job(name, steps=12, checkpoint_every=1, dropout=0.1) for name in ("expected", "killed"))
    train_job(expected_job, world_size, zero=zero_stage)
    with pytest.raises((RankDiedError, RuntimeError)):
        train_job(job, world_size, RecordingChannel(exit_after=7), zero=zero_stage)
    with Path(job.directory.uri, "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "ti')
    assert get_resumed_step(train_job(job, world_size, zero=zero_stage)) in (5, 6)
    assert_same_run(job, expected_job, tolerance=0)


@pytest.mark.parametrize(
    ("zero_stages", "offload"),
    [*(((stage,) * 4, False) for stage in range(4)), ((3, 0, 2, 1), False), ((1, 3, 2, 3), True)],
    ids=str,
)
def test_resume_works_across_world_sizes_and_zero_stages(make_job, uninterrupted_job, zero_stages, offload):
    job = make_job()
    for completed_steps, world_size, zero_stage in zip((0, 2, 4, 6), (2, 1, 2, 3), zero_stages, strict=True):
        channel = RecordingChannel(stop_after=completed_steps + 2)
        events = train_job(job, world_size, channel, zero=zero_stage, offload=offload)
        assert get_resumed_step(events) == completed_steps
    assert_same_run(job, uninterrupted_job)


def test_resume_falls_back_to_previous_checkpoint_after_bit_flip_in_bucket(make_job, uninterrupted_job, bucket):
    job = make_job(bucket / "run", checkpoint_every=2)
    train_job(job, 2, RecordingChannel(stop_after=4))
    part_path = CheckpointStore(job.directory).list_complete()[-1].get_part_path(1)
    content = bytearray(part_path.read_bytes())
    content[-1] ^= 0x80
    part_path.write_bytes(bytes(content))

    events = train_job(job, 2)
    assert get_resumed_step(events) == 2
    assert any(f"{part_path} is corrupt" in event for event in events if isinstance(event, str))
    for key in ("step", "train/loss", "train/grad_norm"):
        assert read_metric_curve(job, key) == approx(read_metric_curve(uninterrupted_job, key), abs=1e-4)


def test_resume_works_when_metrics_file_is_corrupt(make_job, uninterrupted_job):
    job = make_job()
    train_job(job, channel=RecordingChannel(stop_after=4))
    Path(job.directory.uri, "metrics.jsonl").write_bytes(b"\0\0\0\n")
    assert get_resumed_step(train_job(job)) == 4
    for key in ("train/tokens", "train/loss"):
        assert read_metric_curve(job, key) == read_metric_curve(uninterrupted_job, key)[4:]


def test_pruning_keeps_newest_checkpoints_and_last_stable_one(make_job):
    job = make_job(steps=10, decay_fraction=0.5, checkpoint_every=1)
    train_job(job)
    assert [checkpoint.step for checkpoint in CheckpointStore(job.directory).list_complete()] == [5, 8, 9]


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_non_finite_step_is_never_logged_or_saved(make_job, zero_stage):
    job = make_job(learning_rate=1e30, warmup_steps=0, checkpoint_every=1)
    with pytest.raises(DivergenceError, match="not finite"):
        train_job(job, 2, zero=zero_stage)
    assert read_metric_curve(job, "step") == [1]
    assert all(checkpoint.step == 1 for checkpoint in CheckpointStore(job.directory).list_complete())
    assert not (job.directory / "model").exists()


def train_with_directory_per_rank(job, directories):
    run_worker(replace(job, directory=directories[dist.get_rank()]), RecordingChannel())


def test_preflight_names_rank_that_cannot_see_output(make_job):
    job = make_job()
    with pytest.raises(UserError, match="is not shared with rank 1 on"):
        run_distributed(2, train_with_directory_per_rank, job, [job.directory, job.directory.parent / "unshared"])
    assert read_metric_curve(job) == []
