"""One Ray Train run, whose workers execute a sequence of jobs."""

import importlib
import itertools
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from functools import partial
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from stillroom.common.gc_tuning import reduce_gc_frequency
from stillroom.common.ray_internals import is_preemption_pending, start_actor_on_this_node
from stillroom.training.coordinator import CoordinatorActor, Heartbeat
from stillroom.training.job import DriverChannel, Event, Job
from stillroom.training.malloc_tuning import CPU_WORKER_ENVIRONMENT
from stillroom.training.resource_allocator import ResourceAllocation
from stillroom.training.train_run import run_on_workers

POLL_INTERVAL_SECONDS = 0.5
IDLE_POLL_SECONDS = 0.1
SHUTDOWN_TIMEOUT_SECONDS = 30


class _RayDriverChannel:
    """A `DriverChannel` for one job. A thread talks to the coordinator, so that a step never waits for the driver."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator
        self._rank = ray.train.get_context().get_world_rank()
        self._heartbeat = Heartbeat(cloudpickle.dumps(ray.get_runtime_context().current_actor), socket.gethostname())
        self._events: deque[Event] = deque()
        self._should_stop = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._post_periodically, daemon=True)
        self._thread.start()

    def send_event(self, event: Event) -> None:
        self._events.append(event)

    def send_heartbeat(self) -> None:
        self._heartbeat.count += 1

    def is_stop_requested(self) -> bool:
        return self._should_stop or is_preemption_pending()

    def close(self, is_finished: bool) -> None:
        self._closed.set()
        self._thread.join()
        self._post_status(is_finished)

    def _post_periodically(self) -> None:
        try:
            while not self._closed.wait(POLL_INTERVAL_SECONDS):
                self._post_status(is_finished=False)
        except ray.exceptions.ActorDiedError:
            os._exit(1)  # the driver has exited and no longer holds the lock on the output directory

    def _post_status(self, is_finished: bool) -> None:
        pickled_events = [cloudpickle.dumps(self._events.popleft()) for _ in range(len(self._events))]
        reply = self._coordinator.post_status.remote(self._rank, self._heartbeat, pickled_events, is_finished)
        self._should_stop = ray.get(reply)


def _run_worker_loop(coordinator: Any, preloaded_modules: Sequence[str]) -> None:
    """Import `preloaded_modules`, and run submitted jobs until the driver submits `None` or a job stops early."""
    reduce_gc_frequency()
    for name in preloaded_modules:
        importlib.import_module(name)
    for job_index in itertools.count():
        while (pickled_job := ray.get(coordinator.get_job.remote(job_index))) is None:
            time.sleep(IDLE_POLL_SECONDS)
        if (job := cloudpickle.loads(pickled_job)) is None:
            return
        channel = _RayDriverChannel(coordinator)
        is_finished = False
        try:
            from stillroom.training.worker import run_worker

            is_finished = run_worker(job, channel) if isinstance(job, Job) else job(channel)
        finally:
            channel.close(is_finished)
        if not is_finished:
            return


class WorkerGroup:
    """Starts the workers of `allocation`, in a process group with `collective_timeout` and extra `variables`.

    The workers import `preloaded_modules` before they wait for their first job.
    """

    def __init__(
        self,
        allocation: ResourceAllocation,
        collective_timeout: timedelta,
        variables: Mapping[str, str],
        preloaded_modules: Sequence[str] = (),
    ) -> None:
        # The Ray Train controller polls at this interval. Its default of 2 s would be added to every run.
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        self._coordinator = start_actor_on_this_node(CoordinatorActor)
        self._controller: Future[Any] = Future()
        self._has_job = False
        self.allocation = allocation
        self.heartbeats: dict[int, Heartbeat] = {}
        self.finished_ranks: set[int] = set()
        """The ranks that have finished the last submitted job."""
        self.outcome: Future[None] = Future()
        """Completes when the workers have exited."""
        worker_loop = partial(_run_worker_loop, self._coordinator, preloaded_modules)
        arguments = (worker_loop, collective_timeout, variables)
        threading.Thread(target=self._run_trainer, args=arguments, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        """Whether the group can take a job: it has had none, or every worker has finished the last one."""
        has_finished_job = len(self.finished_ranks) == self.allocation.worker_count
        return (has_finished_job or not self._has_job) and not self.outcome.done()

    def submit_job(self, job: Job | Callable[[DriverChannel], bool]) -> None:
        """Send `job` to the workers. A function runs in place of `run_worker`, and returns whether it finished."""
        self.finished_ranks, self._has_job = set(), True
        self._coordinator.submit_job.remote(cloudpickle.dumps(job))

    def collect_events(self, should_stop: bool) -> list[Event]:
        """Return the workers' new events and refresh their status. If `should_stop`, they checkpoint and exit."""
        status = ray.get(self._coordinator.collect_status.remote(should_stop))
        pickled_events, self.heartbeats, self.finished_ranks = status
        return [cloudpickle.loads(event) for event in pickled_events]

    def shutdown(self, is_cluster: bool = True) -> None:
        """Wait for idle workers to exit, which frees their resources. Busy ones exit when the coordinator is killed.

        Unless `is_cluster`, Ray is about to exit if the group has had no job, so its start is not waited for.
        """
        if not (is_cluster or self._has_job):
            self._kill_controller()
        elif self.is_idle:
            self._coordinator.submit_job.remote(cloudpickle.dumps(None))
            wait([self.outcome], SHUTDOWN_TIMEOUT_SECONDS)
        ray.kill(self._coordinator)

    def _kill_controller(self) -> None:
        """End Ray Train's thread, which would otherwise start a new Ray instance if it ran after `ray.shutdown`."""
        wait([self._controller, self.outcome], SHUTDOWN_TIMEOUT_SECONDS, FIRST_COMPLETED)
        if self._controller.done():
            ray.kill(self._controller.result())
            wait([self.outcome], SHUTDOWN_TIMEOUT_SECONDS)

    def kill_workers(self) -> None:
        """Kill every worker that has sent a heartbeat."""
        self.finished_ranks = set()
        for heartbeat in self.heartbeats.values():
            ray.kill(cloudpickle.loads(heartbeat.pickled_actor))

    def _run_trainer(
        self, worker_loop: Callable[[], None], collective_timeout: timedelta, variables: Mapping[str, str]
    ) -> None:
        allocation = self.allocation
        # If this is unset, Ray calls `torch.set_num_threads`, after which MKL parallelizes even the smallest products.
        environment = {"OMP_NUM_THREADS": str(allocation.cpus_per_worker), **variables}
        if not allocation.use_gpu:
            environment |= CPU_WORKER_ENVIRONMENT
        try:
            run_on_workers(worker_loop, allocation, collective_timeout, environment, self._controller.set_result)
            self.outcome.set_result(None)
        except Exception as error:
            self.outcome.set_exception(error)
