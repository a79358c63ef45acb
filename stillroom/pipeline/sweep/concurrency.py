"""Divides a cluster or a machine among concurrent trials."""

from dataclasses import dataclass

import ray

from stillroom.common.errors import UserError
from stillroom.training.resource_allocator import get_max_cpus_per_worker, should_use_gpu
from stillroom.training.scaling_limits import ScalingLimits, find_scaling_limits
from stillroom.training.settings import ComputeSettings

CPU_WORKER_MEMORY_BYTES = 6e9
"""By default, no more CPU workers run than have this much memory each."""
DRIVER_MEMORY_BYTES = 2e9
"""Each running trial has a driver process and a Ray Train controller on this node."""


@dataclass(frozen=True)
class TrialResources:
    """`parallel_count` trials run at a time, each with `compute`."""

    parallel_count: int
    compute: ComputeSettings


def divide_resources(
    compute: ComputeSettings,
    nodes: list[dict[str, float]],
    limits: ScalingLimits | None,
    trial_count: int,
    requested_count: int | None,
    driver_memory_bytes: float,
) -> TrialResources:
    """Return the resources of each of `trial_count` trials.

    Args:
        compute: The recipe's section. Its `workers` are those of one trial.
        nodes: The Ray resources of each live node.
        limits: The autoscaler's limits, or None if the size is fixed.
        trial_count: The number of trials that are waiting.
        requested_count: The value of `--parallel`.
        driver_memory_bytes: The memory of this node.

    Raises:
        UserError: The workers of `requested_count` trials, or of one, can never run together.
    """
    use_gpu = compute.device == "cuda"
    resource = "GPU" if use_gpu else "CPU"
    max_size: float = sum(node.get(resource, 0) for node in nodes)
    if use_gpu:
        default_size = int((limits and limits.default_gpus) or max_size)
        if limits:
            max_size = float("inf") if limits.max_gpus is None else max(max_size, limits.max_gpus)
    else:
        default_size = int(
            sum(min(node.get("CPU", 0), node.get("memory", 0) // CPU_WORKER_MEMORY_BYTES) for node in nodes)
        )
        if limits:
            max_size = max(max_size, limits.max_cpus_without_new_gpu_nodes)
    worker_count = compute.workers[0] if isinstance(compute.workers, tuple) else compute.workers or 1
    default_count = max(1, min(default_size // worker_count, int(driver_memory_bytes // DRIVER_MEMORY_BYTES)))
    parallel_count = min(trial_count, requested_count or default_count)
    if parallel_count * worker_count > max_size:
        raise UserError(
            f"{parallel_count} trials at a time (--parallel) with {worker_count} workers each (compute.workers) need "
            f"{parallel_count * worker_count} {resource}s, but there are at most {max_size:.0f}"
        )
    if use_gpu and compute.workers is None:
        worker_count = max(1, default_size // parallel_count)
    changes = {"workers": worker_count}
    if not (use_gpu or compute.cpus_per_worker):
        changes["cpus_per_worker"] = get_max_cpus_per_worker(nodes, parallel_count * worker_count, use_gpu=False)
    return TrialResources(parallel_count, compute.model_copy(update=changes))


def choose_trial_resources(
    compute: ComputeSettings, is_cluster: bool, trial_count: int, requested_count: int | None
) -> TrialResources:
    """Apply `divide_resources` to the connected cluster, which can grow if `is_cluster`."""
    limits = find_scaling_limits() if is_cluster else None
    compute = compute.model_copy(update={"device": "cuda" if should_use_gpu(compute, limits) else "cpu"})
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    memory_bytes = get_local_node_resources().get("memory", 0)
    return divide_resources(compute, nodes, limits, trial_count, requested_count, memory_bytes)


def get_local_node_resources() -> dict[str, float]:
    """Return the Ray resources of the node that this process runs on."""
    node_id = ray.get_runtime_context().get_node_id()
    return next(dict(node["Resources"]) for node in ray.nodes() if node["NodeID"] == node_id)
