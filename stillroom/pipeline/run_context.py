"""The resources that the stages of one run share."""

import threading
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from stillroom.pipeline.runtime import stop_on_signal
from stillroom.training.ray_session import connect_to_ray
from stillroom.training.settings import ComputeSettings
from stillroom.training.tracking.terminal import Terminal

if TYPE_CHECKING:
    from stillroom.training.worker_group_manager import WorkerGroupManager

MODEL_MODULES = ("stillroom.models.model_io", "stillroom.models.encoder")
"""The slow imports that every training stage's workers need."""


class RunContext:
    """Gives stages the terminal, the stop request, the Ray connection and the workers. Ray starts on first use."""

    def __init__(self, compute: ComputeSettings, terminal: Terminal) -> None:
        """`compute` describes the workers, and `terminal` displays progress."""
        self.terminal = terminal
        self.stop_event = threading.Event()
        self._compute = compute
        self._resources = ExitStack()
        self._is_cluster: bool | None = None
        self._worker_groups: WorkerGroupManager | None = None

    def ensure_ray(self) -> bool:
        """Connect to Ray unless already connected. Return whether it is a cluster rather than a private instance."""
        if self._is_cluster is None:
            self._is_cluster = self._resources.enter_context(connect_to_ray())
            self._resources.enter_context(stop_on_signal(None))
        return self._is_cluster

    def get_worker_groups(self) -> "WorkerGroupManager":
        """Return the manager of the run's workers. The first call checks that Ray can supply them."""
        if self._worker_groups is None:
            is_cluster = self.ensure_ray()
            from stillroom.training.worker_group_manager import WorkerGroupManager

            manager = WorkerGroupManager(self._compute, is_cluster, preloaded_modules=MODEL_MODULES)
            self._worker_groups = self._resources.enter_context(closing(manager))
            self._resources.callback(manager.allocator.release_reservations)
        return self._worker_groups

    def prestart_workers(self) -> None:
        """Start the workers, if the run needs any, without waiting for them. They then hold Ray's CPUs."""
        if self._worker_groups:
            self._worker_groups.prestart_group()

    def close(self) -> None:
        """Shut down the workers and disconnect from Ray."""
        self._is_cluster = self._worker_groups = None
        self._resources.close()
