"""The actor that relays messages between the driver and the workers. It has no heavy imports, so it starts quickly."""

import time
from dataclasses import dataclass, field


@dataclass
class Heartbeat:
    """A worker's liveness and progress."""

    pickled_actor: bytes
    """The worker's actor handle, with which the driver can kill it."""
    hostname: str
    count: int = 0
    """Increases whenever the worker makes progress."""
    last_seen_time: float = field(default_factory=time.monotonic)


class CoordinatorActor:
    """Runs on the driver's node. `ray.train.report` would add a barrier to the step and reach only the controller.

    Jobs and events pass through pickled, so that this actor never imports their classes.
    """

    def __init__(self) -> None:
        self._pickled_jobs: list[bytes] = []
        self._pickled_events: list[bytes] = []
        self._heartbeats: dict[int, Heartbeat] = {}
        self._finished_ranks: set[int] = set()
        self._should_stop = False

    def submit_job(self, pickled_job: bytes) -> None:
        """Append `pickled_job` to the workers' queue. Called by the driver."""
        self._pickled_jobs.append(pickled_job)
        self._finished_ranks = set()
        self._should_stop = False

    def get_job(self, index: int) -> bytes | None:
        """Return job `index`, or `None` if it has not been submitted yet. Called by the workers."""
        return self._pickled_jobs[index] if index < len(self._pickled_jobs) else None

    def post_status(self, rank: int, heartbeat: Heartbeat, pickled_events: list[bytes], is_finished: bool) -> bool:
        """Record the `heartbeat`, `pickled_events` and `is_finished` state of `rank`. Return whether it should stop."""
        heartbeat.last_seen_time = time.monotonic()
        self._heartbeats[rank] = heartbeat
        self._pickled_events += pickled_events
        if is_finished:
            self._finished_ranks.add(rank)
        return self._should_stop

    def collect_status(self, should_stop: bool) -> tuple[list[bytes], dict[int, Heartbeat], set[int]]:
        """Set the workers' `should_stop` flag, and return the new events, the heartbeats and the finished ranks."""
        self._should_stop = should_stop
        pickled_events, self._pickled_events = self._pickled_events, []
        return pickled_events, self._heartbeats, self._finished_ranks
