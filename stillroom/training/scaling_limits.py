"""Finds how far a cluster's autoscaler can grow it."""

import os
from dataclasses import dataclass
from typing import Any

import ray

from stillroom.common.ray_internals import HEAD_NODE_RESOURCE, AutoscalerConfigError, read_autoscaler_config

MAX_GPUS_VARIABLE = "STILLROOM_MAX_GPUS"
"""The number of GPUs that the cluster can grow to. It is used only if the autoscaler's config cannot be read."""


@dataclass(frozen=True)
class ScalingLimits:
    """The limits of an autoscaling cluster. `None` means unknown."""

    max_gpus: int | None
    default_gpus: int | None
    """The GPUs of the nodes that are never scaled down or of the largest node type, whichever are more."""
    max_cpus_without_new_gpu_nodes: int
    """The CPU demand above which the autoscaler may start GPU nodes only for their CPUs."""
    error: str | None = None
    """Why the autoscaler's config could not be read."""

    @classmethod
    def from_config(cls, config: dict[str, Any], head_resources: dict[str, float]) -> "ScalingLimits":
        """Compute the limits of the autoscaler `config`, for a head node that has `head_resources`."""
        max_gpus = permanent_gpus = max_node_gpus = int(head_resources.get("GPU", 0))
        max_cpus = int(head_resources.get("CPU", 0))
        for name, node_type in config["available_node_types"].items():
            default_max_count = 0 if name == config["head_node_type"] else config["max_workers"]
            max_count = min(node_type.get("max_workers", default_max_count), config["max_workers"])
            if not max_count:
                continue
            min_count = node_type.get("min_workers", 0)
            cpus, gpus = (int(node_type.get("resources", {}).get(key, 0)) for key in ("CPU", "GPU"))
            max_gpus += max_count * gpus
            permanent_gpus += min_count * gpus
            max_node_gpus = max(max_node_gpus, gpus)
            max_cpus += cpus * (min_count if gpus else max_count)
        return cls(max_gpus, max(permanent_gpus, max_node_gpus), max_cpus)


def find_scaling_limits() -> ScalingLimits | None:
    """Return the limits of the connected cluster, or `None` if it has a fixed size."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    config, error = None, None
    head_resources = next((resources for resources in nodes if HEAD_NODE_RESOURCE in resources), None)
    if head_resources:
        read_on_head = ray.remote(read_autoscaler_config).options(num_cpus=0, resources={HEAD_NODE_RESOURCE: 0.001})
        try:
            config = ray.get(read_on_head.remote())
        except AutoscalerConfigError as config_error:
            error = str(getattr(config_error, "cause", config_error))  # without Ray's remote traceback
    # The `local` provider manages a fixed list of hosts, whose resources its config does not state.
    if head_resources and config and config["provider"]["type"] != "local":
        return ScalingLimits.from_config(config, head_resources)
    max_gpus = int(os.environ[MAX_GPUS_VARIABLE]) if os.environ.get(MAX_GPUS_VARIABLE) else None
    if max_gpus is None and error is None:
        return None
    return ScalingLimits(max_gpus, None, int(sum(resources.get("CPU", 0) for resources in nodes)), error)
