"""Runs jobs under the supervisor, on the Ray instance that the test has started."""

import threading
from contextlib import closing
from dataclasses import replace

from pytest import approx

from stillroom.training.settings import ComputeSettings
from stillroom.training.supervisor import Supervisor
from stillroom.training.worker_group_manager import WorkerGroupManager
from testing.launcher import read_metric_curve
from tests.log_capture import capture_messages


def run_supervised(job, on_event=lambda event: None, group_manager=None, **compute):
    """Train `job` with the `compute` settings, on new workers or those of `group_manager`. Return the log text."""
    job = replace(job, compute=ComputeSettings(**compute))
    with capture_messages() as messages, closing(WorkerGroupManager(job.compute, is_cluster=True)) as new_manager:
        Supervisor(job, group_manager or new_manager, on_event, threading.Event()).train()
    return "\n".join(messages)


def assert_same_losses(job, expected_job):
    """Assert that the two finished jobs logged the same steps and losses."""
    assert read_metric_curve(job, "step") == read_metric_curve(expected_job, "step")
    assert read_metric_curve(job) == approx(read_metric_curve(expected_job), abs=1e-4)
