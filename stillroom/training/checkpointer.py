"""Saves checkpoints in the background."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from stillroom.training.backend import MOMENTS, WEIGHT, TrainingBackend
from stillroom.training.checkpoint_format import CheckpointPart, get_tensor_key, write_part
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.distributed import DistributedContext
from stillroom.training.job import Job
from stillroom.training.metrics import MetricsWriter

MIN_INTERVAL_SECONDS = 120
INTERVAL_TO_STALL_RATIO = 100


class AsyncCheckpointer:
    """Blocks training only while this rank's part of the state is copied to host memory. A thread writes it."""

    def __init__(
        self,
        job: Job,
        backend: TrainingBackend,
        distributed: DistributedContext,
        metrics_writer: MetricsWriter | None,
        bf16: bool,
    ) -> None:
        self._bf16 = bf16
        self._job = job
        self._backend = backend
        self._distributed = distributed
        self._metrics_writer = metrics_writer
        self._store = CheckpointStore(job.directory)
        self._write_executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._next_save_time = time.monotonic() + MIN_INTERVAL_SECONDS

    def is_scheduled(self, step: int) -> bool:
        """Return whether the schedule has a checkpoint after `step`. All ranks agree on this."""
        step_interval = self._job.schedule.config.checkpoint_every
        return step == self._job.schedule.last_stable_step or bool(step_interval and step % step_interval == 0)

    def is_overdue(self) -> bool:
        """Return whether the time-based interval has passed. Ranks may disagree, and must vote."""
        return not self._job.schedule.config.checkpoint_every and time.monotonic() > self._next_save_time

    def save_checkpoint(self, step: int, token_count: int, reference_loss: float) -> float:
        """Start saving the state after `step`, with its `token_count` and the divergence detector's `reference_loss`.

        This is a collective operation. It returns the seconds for which it blocked training.
        """
        start_time = time.monotonic()
        self.wait_for_write()
        element_counts = [0] * self._distributed.world_size
        local_tensors = {}
        for parameter_name, state_name, tensor in self._backend.gather_state((WEIGHT, *MOMENTS)):
            owner_rank = element_counts.index(min(element_counts))
            element_counts[owner_rank] += tensor.numel()
            if owner_rank == self._distributed.rank:
                local_tensors[get_tensor_key(parameter_name, state_name)] = tensor.to("cpu", copy=True)
        part = CheckpointPart(local_tensors, token_count, reference_loss, self._bf16)
        self._pending_write = self._write_executor.submit(self._write_part, step, part)
        stall_seconds = time.monotonic() - start_time
        self._next_save_time = time.monotonic() + max(MIN_INTERVAL_SECONDS, INTERVAL_TO_STALL_RATIO * stall_seconds)
        return stall_seconds

    def wait_for_write(self) -> None:
        """Block until the pending write has finished, and raise its exception if it failed."""
        if self._pending_write:
            self._pending_write.result()

    def raise_if_failed(self) -> None:
        """Raise the exception of the last write if it has failed, without blocking."""
        if self._pending_write and self._pending_write.done():
            self.wait_for_write()

    def _write_part(self, step: int, part: CheckpointPart) -> None:
        if self._metrics_writer:
            self._metrics_writer.flush()  # first, so that no checkpoint is ahead of metrics.jsonl
        checkpoint = self._store.create_checkpoint(step, self._job.attempt_id, self._distributed.world_size)
        with checkpoint.get_part_path(self._distributed.rank).stage_for_write() as path:
            write_part(path, part)
            part.tensors.clear()  # frees the host memory before the upload
        if self._distributed.is_main_rank:
            self._store.prune_checkpoints(self._job.schedule.last_stable_step)
