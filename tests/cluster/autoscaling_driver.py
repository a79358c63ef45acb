"""Driver scripts for test_autoscaling.py: python -m tests.cluster.autoscaling_driver FUNCTION GCS_ADDRESS."""

import sys
import time

import pytest
import ray

from stillroom.common import ray_internals
from stillroom.common.errors import UserError
from stillroom.pretrain.corpus.parallel import ParallelExecutor
from stillroom.training.resource_allocator import ResourceAllocation, ResourceAllocator
from stillroom.training.settings import ComputeSettings

TIMEOUT_SECONDS = 120


def create_allocator(**compute):
    return ResourceAllocator(ComputeSettings(wait_seconds=TIMEOUT_SECONDS, **compute), is_cluster=True)


def check_gpu_detection():
    assert create_allocator().use_gpu and not create_allocator(device="cpu").use_gpu
    with pytest.raises(UserError, match="can grow to only 4 GPUs"):
        create_allocator(workers=5)
    assert "GPU" not in ray.cluster_resources()

    ray_internals._find_monitor_process = lambda: None  # as if the autoscaler ran on another machine
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with pytest.raises(ray_internals.AutoscalerConfigError, match="does not run on the head"):
        while time.monotonic() < deadline:  # until its first report
            assert ray_internals.read_autoscaler_config() is None
            time.sleep(0.2)


def check_unreadable_config():
    with pytest.raises(UserError, match=r"node types cannot be read: [^\n]*No such file.*compute\.device=cuda"):
        create_allocator()
    assert create_allocator(device="cuda").use_gpu


def check_corpus_scaling():
    def get_node_id(_):
        time.sleep(0.5)
        return ray.get_runtime_context().get_node_id()

    # Unbounded, Ray Data starts a GPU node about 20 s after the CPU node has joined.
    node_ids, deadline = set(), float("inf")
    for node_id in ParallelExecutor(should_use_ray=True).map_parts(range, get_node_id, [100] * 4):
        node_ids.add(node_id)
        if len(node_ids) > 1:
            deadline = min(deadline, time.monotonic() + 45)
        if time.monotonic() > deadline:
            break
    resources = ray.cluster_resources()
    assert len(node_ids) == 2 and resources["CPU"] == 4 and "GPU" not in resources, resources


def check_training_scaling():
    one_node = ResourceAllocation(worker_count=2, use_gpu=True, cpus_per_worker=3)
    assert create_allocator().acquire_resources(lambda: False) == one_node
    assert ray.cluster_resources()["GPU"] == 2

    elastic = create_allocator(workers=(1, 64))  # more than the cluster can supply
    allocation = elastic.acquire_resources(lambda: False)
    workers = ray.util.placement_group([{"GPU": 1}] * allocation.worker_count)
    ray.get(workers.ready())
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while allocation.worker_count < 4 and not elastic.has_additional_capacity(allocation):
        assert time.monotonic() < deadline
        time.sleep(1)
    assert ray.cluster_resources()["GPU"] == 4

    elastic.release_reservations()
    ray.util.remove_placement_group(workers)
    default = create_allocator()
    allocation = default.acquire_resources(lambda: False)
    assert allocation.worker_count == 2 and not default.has_additional_capacity(allocation), "it took the idle node"


if __name__ == "__main__":
    ray.init(sys.argv[2])
    globals()[sys.argv[1]]()
