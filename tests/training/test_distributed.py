"""Collective operations, and the process groups that DeepSpeed creates."""

import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from stillroom.training.distributed import DistributedContext
from testing.launcher import run_distributed


def count_threads_started_by_gather():
    payload = bytes(1 << 20)
    initial_thread_count = psutil.Process().num_threads()
    assert DistributedContext().all_gather_object(payload) == [payload]
    return psutil.Process().num_threads() - initial_thread_count


def test_single_rank_gather_starts_no_openmp_threads():
    assert run_distributed(1, count_threads_started_by_gather, threads=2) == [0]


def all_reduce_while_rank_1_hangs():
    from deepspeed.utils import groups

    from stillroom.training.deepspeed_backend import init_communication

    dist.barrier()
    init_communication(timedelta(seconds=1.5))
    group = groups._get_data_parallel_group()
    if dist.get_rank() == 1:
        time.sleep(30)
    dist.all_reduce(torch.zeros(1), group=group)


def test_deepspeed_process_group_uses_collective_timeout():
    with pytest.raises(RuntimeError, match="1500ms"):
        run_distributed(2, all_reduce_while_rank_1_hangs)
