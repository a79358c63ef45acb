"""A worker that stays for the next stage does not keep the memory of the previous one."""

import gc
from dataclasses import replace

import pytest
import torch

from stillroom.training.memory import get_peak_memory_bytes
from stillroom.training.settings import ComputeSettings
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel, run_distributed


def measure_retained_memory(job):
    torch.ones(1 << 26).sum()  # raises the peak by 256 MB
    initial_peak_bytes = get_peak_memory_bytes("cpu")
    run_worker(job, RecordingChannel())
    parameter_count = sum(type(item) is torch.nn.Parameter for item in gc.get_objects())
    return parameter_count, initial_peak_bytes, get_peak_memory_bytes("cpu")


@pytest.mark.parametrize("zero_stage", range(4))
def test_finished_job_frees_parameters_and_resets_peak_memory(make_job, zero_stage):
    job = replace(make_job(steps=2), compute=ComputeSettings(zero=zero_stage))
    for parameter_count, initial_peak_bytes, final_peak_bytes in run_distributed(2, measure_retained_memory, job):
        assert parameter_count == 0
        assert final_peak_bytes < initial_peak_bytes
