"""Configures and runs Ray Train. For CPU workers, only they import torch."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray.train
from ray.train.backend import Backend, BackendConfig

from stillroom.common.gc_tuning import reduce_gc_frequency
from stillroom.common.ray_internals import create_trainer, find_rendezvous_address
from stillroom.training.resource_allocator import ResourceAllocation


def _join_gloo_group(host: str, port: int, timeout: timedelta) -> None:
    reduce_gc_frequency()
    import torch.distributed as dist

    context = ray.train.get_context()
    os.environ.update(
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
        RANK=str(context.get_world_rank()),
        WORLD_SIZE=str(context.get_world_size()),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
    )
    dist.init_process_group("gloo", timeout=timeout)


class _GlooBackend(Backend):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: "GlooConfig") -> None:
        host, port = worker_group.execute_single(0, find_rendezvous_address)
        worker_group.execute(_join_gloo_group, host, port, backend_config.timeout)


@dataclass
class GlooConfig(BackendConfig):  # type: ignore[misc]
    """A gloo process group with `timeout`. `TorchConfig` would import torch in the driver and the controller too."""

    timeout: timedelta

    @property
    def backend_cls(self) -> type[_GlooBackend]:
        """The class that Ray Train's controller sets the workers up with."""
        return _GlooBackend


def run_on_workers(
    function: Callable[[], None],
    allocation: ResourceAllocation,
    collective_timeout: timedelta,
    environment: dict[str, str],
    on_controller_start: Callable[[Any], None],
) -> None:
    """Run `function` in a process group, and return when it has returned on every worker.

    Ray Train's retries are disabled, because it retries all failures alike. The supervisor decides instead.

    Args:
        function: What each worker runs.
        allocation: The number of workers and their resources.
        collective_timeout: The timeout of the process group.
        environment: The variables that the workers start with.
        on_controller_start: Receives the handle of Ray Train's controller actor, which owns the workers.
    """
    resources = {"CPU": allocation.cpus_per_worker}
    if allocation.use_gpu:
        from ray.train.torch import TorchConfig

        resources["GPU"] = 1
        backend_config = TorchConfig(backend="nccl", timeout_s=int(collective_timeout.total_seconds()))
    else:
        backend_config = GlooConfig(collective_timeout)
    no_retries = ray.train.FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
    with tempfile.TemporaryDirectory() as storage_path:  # unused: workers write checkpoints to `output`
        create_trainer(
            function,
            on_controller_start,
            backend_config=backend_config,
            scaling_config=ray.train.ScalingConfig(
                num_workers=allocation.worker_count, use_gpu=allocation.use_gpu, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(
                "stillroom", storage_path, failure_config=no_retries, worker_runtime_env={"env_vars": environment}
            ),
        ).fit()
