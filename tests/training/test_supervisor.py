"""Worker failures on real Ray Train."""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
import ray

from stillroom.common.errors import RunError, UserError
from stillroom.training.checkpoint_format import read_part
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.settings import ComputeSettings
from stillroom.training.worker_group_manager import WorkerGroupManager
from testing.launcher import read_metric_curve, read_step_metrics
from tests import faults
from tests.command_helpers import wait_until
from tests.faults import inject_fault
from tests.training.supervised import assert_same_losses, run_supervised

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_workers_are_reused_across_jobs_and_replaced_after_a_kill(make_job, uninterrupted_job):
    first_job, killed_job, last_job = (make_job(name, checkpoint_every=2) for name in ("first", "killed", "last"))
    with closing(WorkerGroupManager(ComputeSettings(workers=2), is_cluster=True)) as manager:
        run_supervised(first_job, group_manager=manager, zero=3)
        log = run_supervised(inject_fault(killed_job, faults.kill_process, step=6), group_manager=manager, zero=2)
        assert re.search(r"Restarting from the last checkpoint: rank 1 on \S+ died: .*process has died", log)
        restart_counts = read_metric_curve(killed_job, "faults/restarts")
        assert (restart_counts[0], restart_counts[-1]) == (0, 1)

        second_group = manager.get_or_create_group(lambda: False)
        run_supervised(last_job, group_manager=manager, zero=1)
        assert manager.get_or_create_group(lambda: False) is second_group
    assert second_group.outcome.result(timeout=0) is None
    for job in (first_job, killed_job, last_job):
        assert_same_losses(job, uninterrupted_job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (faults.hang_process, r"rank 1 on \S+ made no progress"),
        (faults.raise_storage_error, "Restarting .*NETWORK_CONNECTION"),
        (faults.raise_out_of_memory, r"micro_batch_tokens=40: AcceleratorError: CUDA error: out of memory \(rank 1"),
    ],
)
def test_supervisor_recovers_with_identical_losses(make_job, uninterrupted_job, fault, expected_message):
    job = make_job(checkpoint_every=2)
    log = run_supervised(inject_fault(job, fault, step=6), workers=2, zero=2, stall_seconds=25)
    assert re.search(expected_message, log)
    restart_counts = read_metric_curve(job, "faults/restarts")
    assert (restart_counts[0], restart_counts[-1]) == (0, 1)
    assert_same_losses(job, uninterrupted_job)


@pytest.mark.slow
def test_supervisor_does_not_retry_a_bug(make_job):
    job = inject_fault(make_job(), faults.raise_bug, step=2, times=9)
    with pytest.raises(RunError, match=r"ZeroDivisionError: a bug \(rank 1 on "):
        run_supervised(job, workers=2)
    assert job.workload.injected_count == 1


@pytest.mark.slow
def test_supervisor_rolls_back_with_lower_learning_rate_after_nan_loss(make_job):
    job = make_job(checkpoint_every=1)
    assert "Rolling back to the last good checkpoint" in run_supervised(inject_fault(job, faults.make_loss_nan, step=5))
    lr_factors = [
        row["train/learning_rate"] / job.schedule.get_learning_rate(row["step"]) for row in read_step_metrics(job)
    ]
    assert lr_factors == pytest.approx([1] * 3 + [0.3] * 5)


@pytest.mark.slow
def test_supervisor_fails_and_keeps_good_checkpoint_when_loss_stays_nan(make_job):
    job = make_job(checkpoint_every=1)
    with pytest.raises(RunError, match="also at 3 lower learning rates"):
        run_supervised(inject_fault(job, faults.make_loss_nan, step=5, times=99))
    checkpoint = CheckpointStore(job.directory).list_complete()[-1]
    path = checkpoint.get_part_path(0).uri
    assert checkpoint.step == 3
    assert all(tensor.isfinite().all() for tensor in read_part(path, path, lambda: None).tensors.values())
    assert not (job.directory / "model").exists()


def test_supervisor_times_out_when_cluster_is_too_small(make_job):
    with pytest.raises(UserError, match=r"waiting for 9 CPUs .*wait_seconds=0.2\); the cluster has 4"):
        run_supervised(make_job(), workers=9, wait_seconds=0.2)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small file system needs root")
def test_full_disk_stops_run_which_resumes_once_space_is_free(make_job, uninterrupted_job, tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "none", mount_point], check=True)
    try:
        job, events = make_job("disk/run", checkpoint_every=2), []
        with pytest.raises(RunError, match="No space left"):
            run_supervised(job)
        subprocess.run(["mount", "-o", "remount,size=9m", mount_point], check=True)
        run_supervised(job, events.append)
        assert events[0].step == 2
        assert_same_losses(job, uninterrupted_job)
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)


@pytest.mark.slow
def test_workers_exit_on_shutdown_without_a_job():
    with closing(WorkerGroupManager(ComputeSettings(workers=1), is_cluster=True)) as manager:
        group = manager.get_or_create_group(lambda: False)
    assert group.outcome.result(timeout=120) is None


@pytest.mark.slow
def test_prestarted_worker_preloads_modules_and_no_unused_train_actor_starts():
    def send_module_names(channel):
        channel.send_event(" ".join(sys.modules))
        return True

    with closing(WorkerGroupManager(ComputeSettings(), is_cluster=True, preloaded_modules=["wave"])) as manager:
        manager.prestart_group()
        group, events = manager.get_or_create_group(lambda: False), []
        group.submit_job(send_module_names)
        wait_until(lambda: events.extend(group.collect_events(False)) or group.is_idle, timeout=120)
        actor_classes = {actor["ActorClassName"] for actor in ray._private.state.actors().values()}
    assert "wave" in events[0].split()
    assert not [name for name in actor_classes if "Synchronization" in name or "Autoscaling" in name]
