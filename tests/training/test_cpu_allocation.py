"""The number of CPUs that each worker claims."""

import pytest
import ray
from ray.util.placement_group import placement_group

from stillroom.training.ray_session import start_private_ray
from stillroom.training.resource_allocator import ResourceAllocation, ResourceAllocator, get_max_cpus_per_worker
from stillroom.training.settings import ComputeSettings


@pytest.mark.parametrize(
    ("nodes", "worker_count", "use_gpu", "expected_cpus"),
    [
        ([{"CPU": 96, "GPU": 8}], 8, True, 12),
        ([{"CPU": 96, "GPU": 8}], 1, True, 12),
        ([{"CPU": 4}, {"CPU": 96, "GPU": 8}, {"CPU": 16, "GPU": 2}], 10, True, 8),
        ([{"CPU": 2, "GPU": 4}], 2, True, 1),
        ([{"CPU": 16}], 1, False, 16),
        ([{"CPU": 16}, {"CPU": 8}, {}], 3, False, 8),
    ],
)
def test_workers_share_the_cpus_of_their_nodes(nodes, worker_count, use_gpu, expected_cpus):
    assert get_max_cpus_per_worker(nodes, worker_count, use_gpu) == expected_cpus


def test_gpu_workers_claim_only_cpus_that_other_jobs_leave_free():
    with start_private_ray(num_cpus=4, num_gpus=1, log_to_driver=False):
        allocator = ResourceAllocator(ComputeSettings(), is_cluster=False)
        assert allocator.acquire_resources(lambda: False) == ResourceAllocation(1, use_gpu=True, cpus_per_worker=4)
        ray.get(placement_group([{"CPU": 1}]).ready())
        assert allocator.acquire_resources(lambda: False).cpus_per_worker == 3
