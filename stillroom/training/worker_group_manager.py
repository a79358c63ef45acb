"""Reuses one worker group across stages, because starting workers takes longer than a short stage."""

import time
from collections.abc import Callable, Mapping, Sequence

from stillroom.training.cuda_driver import check_gpu_nodes
from stillroom.training.resource_allocator import ResourceAllocator
from stillroom.training.settings import ComputeSettings
from stillroom.training.worker_group import WorkerGroup

PRESTART_TIMEOUT_SECONDS = 1


class WorkerGroupManager:
    """Owns the workers that `compute` describes. `is_cluster` is false for a private Ray instance.

    `variables` are added to the workers' environment, and they import `preloaded_modules` as they start.
    """

    def __init__(
        self,
        compute: ComputeSettings,
        is_cluster: bool,
        variables: Mapping[str, str] | None = None,
        preloaded_modules: Sequence[str] = (),
    ) -> None:
        self._is_cluster, self._preloaded_modules = is_cluster, preloaded_modules
        self._variables = variables or {}
        self.allocator = ResourceAllocator(compute, is_cluster)
        self._collective_timeout = compute.collective_timeout
        self._group: WorkerGroup | None = None

    def get_or_create_group(self, is_stop_requested: Callable[[], bool]) -> WorkerGroup | None:
        """Return the idle group, or else a new one. Return `None` if `is_stop_requested` during the wait."""
        if self._group and self._group.is_idle:
            return self._group
        self.close()
        if allocation := self.allocator.acquire_resources(is_stop_requested):
            if allocation.use_gpu:
                check_gpu_nodes(allocation.worker_count)
            self._group = WorkerGroup(allocation, self._collective_timeout, self._variables, self._preloaded_modules)
        return self._group

    def prestart_group(self) -> None:
        """Start the workers in the background if their resources are free, so that they are ready for the first job."""
        deadline = time.monotonic() + PRESTART_TIMEOUT_SECONDS
        self.get_or_create_group(lambda: time.monotonic() > deadline)

    def close(self) -> None:
        """Shut down the current group, if there is one."""
        if self._group:
            self._group.shutdown(self._is_cluster)
            self._group = None
