"""Obtains the resources for the workers from Ray."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from stillroom.common.errors import RunError, UserError
from stillroom.common.ray_internals import get_available_resources_by_node
from stillroom.training.scaling_limits import MAX_GPUS_VARIABLE, ScalingLimits, find_scaling_limits
from stillroom.training.settings import ComputeSettings

logger = logging.getLogger(__name__)

DEFAULT_WAIT_SECONDS = 60
AUTOSCALING_WAIT_SECONDS = 1200
GRACE_SECONDS = 3  # Ray reports freed resources with a delay


@dataclass(frozen=True)
class ResourceAllocation:
    """The size of a worker group."""

    worker_count: int
    use_gpu: bool
    cpus_per_worker: int


class ResourceAllocator:
    """Holds a placement group for each requested worker that is not running, which signals demand to the autoscaler.

    Unlike `request_resources`, these reservations can be met in part, end with the driver, and are not overwritten by
    Ray Train.
    """

    def __init__(self, compute: ComputeSettings, is_cluster: bool) -> None:
        """Raise `UserError` if `compute.workers` can never be met. Nodes can still join if `is_cluster`."""
        limits = find_scaling_limits() if is_cluster else None
        self.use_gpu = should_use_gpu(compute, limits)
        self._cpu_limit = compute.cpus_per_worker
        self._resource = "GPU" if self.use_gpu else "CPU"
        self._wait_seconds = compute.wait_seconds or (AUTOSCALING_WAIT_SECONDS if limits else DEFAULT_WAIT_SECONDS)
        self._min_workers, self._max_workers = _get_worker_range(compute, self.use_gpu)
        self._default_gpus = limits.default_gpus if limits else None
        self._placement_groups: list[PlacementGroup] = []
        self._has_allocated = False

        requested = f"compute.workers asks for {self._min_workers}"
        cluster_size = self._get_cluster_size()
        if not is_cluster and self._min_workers > cluster_size:
            raise UserError(f"{requested}, but this machine has {cluster_size} {self._resource}s")
        max_gpus = limits.max_gpus if limits and self.use_gpu else None
        if max_gpus is not None and self._min_workers > (max_size := max(cluster_size, max_gpus)):
            raise UserError(f"{requested}, but the cluster can grow to only {max_size} GPUs")

    def acquire_resources(self, is_stop_requested: Callable[[], bool]) -> ResourceAllocation | None:
        """Wait for the minimum number of workers, and allocate as many as are available up to the maximum.

        Returns:
            `None` if `is_stop_requested` became true while waiting.
        """
        start_time = last_change_time = time.monotonic()
        ready_count = 0
        has_logged_wait = False
        while not is_stop_requested():
            previous_count, ready_count = ready_count, self._reserve_workers(running_count=0)
            cluster_size = self._get_cluster_size()
            now = time.monotonic()
            if ready_count != previous_count:
                last_change_time = now
            has_all_workers = ready_count >= min(self._get_target_worker_count(), cluster_size)
            if ready_count >= self._min_workers and (has_all_workers or now > last_change_time + GRACE_SECONDS):
                return self._allocate_workers(ready_count)

            required = f"{self._min_workers} {self._resource}s"
            availability = f"the cluster has {cluster_size}, of which {ready_count} are available"
            if now > start_time + self._wait_seconds:
                is_too_small = cluster_size < self._min_workers and not self._has_allocated
                error_class = UserError if is_too_small else RunError
                raise error_class(
                    f"Timed out after {now - start_time:.0f} s waiting for {required} (compute.workers="
                    f"{self._min_workers}, compute.wait_seconds={self._wait_seconds:g}); {availability}"
                )
            is_past_grace = now > start_time + GRACE_SECONDS
            if is_past_grace and ready_count < self._min_workers and not has_logged_wait:
                logger.info(f"Waiting up to {self._wait_seconds:.0f} s for {required}; {availability}")
                has_logged_wait = True
            time.sleep(1 if is_past_grace else 0.05)
        return None

    def has_additional_capacity(self, allocation: ResourceAllocation) -> bool:
        """Return whether more workers than `allocation` could run.

        Call it only after the workers have started, or the reservations would take their resources.
        """
        if allocation.worker_count == self._max_workers:
            return False
        return self._reserve_workers(running_count=allocation.worker_count) > 0

    def release_reservations(self) -> None:
        """Remove all placement groups."""
        while self._placement_groups:
            remove_placement_group(self._placement_groups.pop())

    def _get_cluster_size(self) -> int:
        return int(ray.cluster_resources().get(self._resource, 0))

    def _get_target_worker_count(self) -> int:
        """By default, request existing GPUs or else one, so a cluster that is scaled to zero starts exactly one node.

        On an autoscaling cluster the default is bounded, or it would keep every node that other work has started.
        """
        if self._max_workers:
            return self._max_workers
        gpu_count = max(1, self._get_cluster_size())
        return min(gpu_count, self._default_gpus) if self._default_gpus else gpu_count

    def _reserve_workers(self, running_count: int) -> int:
        """Reserve resources for the workers beyond `running_count`, and return the number of ready reservations."""
        missing_count = self._get_target_worker_count() - running_count - len(self._placement_groups)
        self._placement_groups += [placement_group([{"CPU": 1, self._resource: 1}]) for _ in range(missing_count)]
        return sum(placement_group_table(group)["state"] == "CREATED" for group in self._placement_groups)

    def _allocate_workers(self, worker_count: int) -> ResourceAllocation:
        """Release the reservations, and divide the CPUs that nothing else holds among `worker_count` workers."""
        self.release_reservations()
        self._has_allocated = True
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        max_cpus = get_max_cpus_per_worker(list(nodes.values()), worker_count, self.use_gpu)
        max_cpus = min(max_cpus, self._cpu_limit or max_cpus)
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            available = list(get_available_resources_by_node().values())
            cpus_per_worker = min(max_cpus, get_max_cpus_per_worker(available, worker_count, self.use_gpu))
            if cpus_per_worker == max_cpus or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return ResourceAllocation(worker_count, self.use_gpu, cpus_per_worker)


def get_max_cpus_per_worker(node_resources: list[dict[str, float]], worker_count: int, use_gpu: bool) -> int:
    """Return the most CPUs, at least 1, that each of `worker_count` workers can claim from `node_resources`.

    Ray limits a worker's threads to the CPUs that it claims. If `use_gpu`, a worker claims no more than its GPU's
    fraction of the node, so that the node's other GPUs stay usable.
    """
    if use_gpu:
        cpus_per_gpu = [int(node.get("CPU", 0) // node["GPU"]) for node in node_resources if node.get("GPU", 0) >= 1]
        return max(1, min(cpus_per_gpu, default=1))
    cpu_counts = [int(node.get("CPU", 0)) for node in node_resources]
    for cpus_per_worker in range(max(cpu_counts, default=1), 1, -1):
        if sum(cpu_count // cpus_per_worker for cpu_count in cpu_counts) >= worker_count:
            return cpus_per_worker
    return 1


def should_use_gpu(compute: ComputeSettings, limits: ScalingLimits | None) -> bool:
    """Return whether `compute.device` selects GPUs on the connected cluster, whose autoscaler has `limits`."""
    if compute.device != "auto":
        return compute.device == "cuda"
    if ray.cluster_resources().get("GPU"):
        return True
    if limits is None:
        return False
    if limits.max_gpus is None:
        raise UserError(
            f"The cluster has no GPU now, and its autoscaler's node types cannot be read: {limits.error}. "
            f"Set compute.device=cuda or compute.device=cpu, or set {MAX_GPUS_VARIABLE} on the head."
        )
    return limits.max_gpus > 0


def _get_worker_range(compute: ComputeSettings, use_gpu: bool) -> tuple[int, int | None]:
    """Return the minimum and maximum number of workers. A maximum of `None` means all GPUs."""
    if isinstance(compute.workers, tuple):
        return compute.workers
    if compute.workers is not None:
        return compute.workers, compute.workers
    return (1, None) if use_gpu else (1, 1)
