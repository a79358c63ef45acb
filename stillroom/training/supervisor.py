"""The driver's side of a training stage: submits the job, monitors the workers, and restarts them when needed."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import wait

from ray.train import WorkerGroupError

from stillroom.common.ray_internals import get_worker_death_cause
from stillroom.training.coordinator import Heartbeat
from stillroom.training.failures import WorkersLostError, describe_error, find_root_cause_rank
from stillroom.training.job import Event, Job, StepMetrics, TrainingStarted
from stillroom.training.recovery import RecoveryPolicy
from stillroom.training.worker_group import POLL_INTERVAL_SECONDS, WorkerGroup
from stillroom.training.worker_group_manager import WorkerGroupManager

logger = logging.getLogger(__name__)

SCALE_UP_DELAY_SECONDS = 10  # nodes tend to join in batches
UNRESPONSIVE_SECONDS = 5
MAX_LISTED_RANKS = 8


class Supervisor:
    """Trains `job` on the workers of `group_manager`, and passes rank 0's progress to `on_event`.

    Setting `stop_event` makes the workers save a checkpoint, after which `train` raises `KeyboardInterrupt`.
    """

    def __init__(
        self,
        job: Job,
        group_manager: WorkerGroupManager,
        on_event: Callable[[TrainingStarted | StepMetrics], None],
        stop_event: threading.Event,
    ) -> None:
        self._group_manager = group_manager
        self._on_event = on_event
        self._stop_event = stop_event
        self._stall_seconds = job.compute.stall_seconds
        self._recovery = RecoveryPolicy(job)
        self._has_started_training = False
        self._is_scaling_up = False

    def train(self) -> None:
        """Run attempts until one finishes the job. Raise `UserError` or `RunError` if a failure is not recoverable."""
        try:
            while not self._run_attempt():
                pass
        finally:
            self._group_manager.allocator.release_reservations()

    def _run_attempt(self) -> bool:
        """Return whether the attempt finished the job."""
        group = self._group_manager.get_or_create_group(self._stop_event.is_set)
        if group is None:
            raise KeyboardInterrupt
        try:
            group.submit_job(self._recovery.build_next_job())
            if self._monitor_group(group):
                return True
        except Exception as error:
            self._stop_event.wait(self._recovery.handle_error(error))
            return False
        if not self._stop_event.is_set():
            cause = "more workers are available" if self._is_scaling_up else "a node is being drained"
            logger.info(f"Restarting the workers because {cause}")
        return False

    def _monitor_group(self, group: WorkerGroup) -> bool:
        """Return whether `group` finished the job rather than stopping early, or raise the cause of its failure."""
        self._has_started_training = self._is_scaling_up = False
        heartbeat_total = 0
        last_progress_time = last_saturated_time = time.monotonic()
        stall_description = None
        allocator = self._group_manager.allocator
        try:
            while True:
                has_exited = bool(wait([group.outcome], POLL_INTERVAL_SECONDS).done)
                now = time.monotonic()
                if not (self._has_started_training and allocator.has_additional_capacity(group.allocation)):
                    last_saturated_time = now
                should_scale_up = now > last_saturated_time + SCALE_UP_DELAY_SECONDS
                self._is_scaling_up |= should_scale_up
                for event in group.collect_events(should_stop=self._stop_event.is_set() or should_scale_up):
                    self._handle_event(event)
                if group.is_idle:
                    return True
                if has_exited:
                    break
                if self._stop_event.is_set() and not self._has_started_training:
                    raise KeyboardInterrupt  # there is no state to save yet

                previous_total = heartbeat_total
                heartbeat_total = sum(heartbeat.count for heartbeat in group.heartbeats.values())
                if heartbeat_total != previous_total or not group.heartbeats:
                    last_progress_time = now
                elif now > last_progress_time + self._stall_seconds and not stall_description:
                    stall_description = (
                        f"{_describe_stalled_ranks(group.heartbeats)} made no progress "
                        f"for {now - last_progress_time:.0f} s (compute.stall_seconds={self._stall_seconds:g})"
                    )
                    group.kill_workers()
        except BaseException:
            group.kill_workers()
            raise

        is_finished = 0 in group.finished_ranks  # rank 0 writes the model
        if not is_finished and (error := group.outcome.exception()):
            traceback.print_exception(error)  # standard error is redirected to the log file
            if stall_description:
                raise WorkersLostError(stall_description)
            raise find_root_cause(error, group.heartbeats)
        return is_finished

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, str):
            logger.info(event)
            return
        if isinstance(event, TrainingStarted):
            self._has_started_training = True
            self._recovery.record_start(event)
        self._on_event(event)


def find_root_cause(error: BaseException, heartbeats: dict[int, Heartbeat]) -> BaseException:
    """Return the exception of the rank that caused the Ray Train `error`, annotated with that rank."""
    if not (isinstance(error, WorkerGroupError) and error.worker_failures):
        cause = getattr(error, "controller_failure", error)
        return WorkersLostError(f"the workers were lost or could not start: {describe_error(cause)}")
    errors_by_rank: dict[int, BaseException] = {}
    for rank, rank_error in error.worker_failures.items():
        rank_description = _describe_rank(rank, heartbeats)
        if death_cause := get_worker_death_cause(rank_error):
            errors_by_rank[rank] = WorkersLostError(f"{rank_description} died: {describe_error(death_cause)}")
        else:
            rank_error.add_note(rank_description)
            errors_by_rank[rank] = rank_error
    return errors_by_rank[find_root_cause_rank(errors_by_rank)]


def _describe_rank(rank: int, heartbeats: dict[int, Heartbeat]) -> str:
    return f"rank {rank} on {heartbeats[rank].hostname}" if rank in heartbeats else f"rank {rank}"


def _describe_stalled_ranks(heartbeats: dict[int, Heartbeat]) -> str:
    """List the ranks that have stopped posting heartbeats, or else those with the least progress."""
    cutoff_time = max(heartbeat.last_seen_time for heartbeat in heartbeats.values()) - UNRESPONSIVE_SECONDS
    ranks = [rank for rank, heartbeat in heartbeats.items() if heartbeat.last_seen_time < cutoff_time]
    if not ranks:
        min_count = min(heartbeat.count for heartbeat in heartbeats.values())
        ranks = [rank for rank, heartbeat in heartbeats.items() if heartbeat.count == min_count]
    return ", ".join(_describe_rank(rank, heartbeats) for rank in sorted(ranks)[:MAX_LISTED_RANKS])
