"""Decides how a stage continues after a failure: unchanged, with less memory, from an earlier step, or not at all."""

import logging
import uuid
from dataclasses import replace

from stillroom.common.errors import NonRetryableError, RunError, UserError
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.divergence import FRESH_STARTS_FILE, DivergenceError, PlateauError
from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.failures import describe_error, is_out_of_memory, is_transient_error
from stillroom.training.job import Job, TrainingStarted

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 8  # the exponential backoff adds up to about 4 minutes
MAX_ROLLBACKS = 3
MAX_FRESH_STARTS = 2
ROLLBACK_LR_FACTOR = 0.3
ROLLBACKS_FILE = "rollbacks.json"


class RecoveryPolicy:
    """Derives each attempt of `job` from the earlier failures. Rollbacks and fresh starts persist across commands."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._attempt_count = 0
        self._plan: ExecutionPlan | None = None
        self._resumed_step = -1
        self._consecutive_failures = 0

    def build_next_job(self) -> Job:
        """Return the job for a new attempt."""
        fresh_start_count = len(self._read_history(FRESH_STARTS_FILE))
        self._attempt_count += 1
        return replace(
            self._job,
            attempt_id=uuid.uuid4().hex[:8],
            restart_count=self._attempt_count - 1,
            schedule=replace(self._job.schedule, learning_rate=self._get_learning_rate()),
            seed=self._job.seed + fresh_start_count,
            # The last fresh start runs to the end, because the data may have no signal to learn.
            chance_level_loss=self._job.chance_level_loss if fresh_start_count < MAX_FRESH_STARTS else None,
        )

    def record_start(self, event: TrainingStarted) -> None:
        """Note the plan in `event`. Resuming from a newer checkpoint resets the count of consecutive failures."""
        if event.step > self._resumed_step:
            self._consecutive_failures = 0
        self._resumed_step = event.step
        self._plan = event.plan

    def handle_error(self, error: Exception) -> float:
        """Prepare the next attempt after `error`, log the cause, and return the seconds to wait before it.

        Raises:
            UserError, RunError: A restart cannot resolve `error`, or the restart limit has been reached.
        """
        if isinstance(error, UserError | RunError):
            raise error
        if isinstance(error, DivergenceError):
            self._roll_back(error)
        elif isinstance(error, PlateauError):
            self._restart_from_scratch(str(error))
        elif is_out_of_memory(error):
            self._reduce_memory_use(describe_error(error))
        elif is_transient_error(error):
            return self._back_off(error)
        else:
            raise RunError(f"A worker failed with {describe_error(error)}") from error
        return 0

    def _back_off(self, error: Exception) -> float:
        if self._consecutive_failures == MAX_CONSECUTIVE_FAILURES:
            raise RunError(
                f"Gave up after {MAX_CONSECUTIVE_FAILURES} restarts without a new checkpoint: {describe_error(error)}"
            ) from error
        logger.warning(f"Restarting from the last checkpoint: {describe_error(error)}")
        delay_seconds = 2.0**self._consecutive_failures - 1
        self._consecutive_failures += 1
        return delay_seconds

    def _restart_from_scratch(self, reason: str) -> None:
        CheckpointStore(self._job.directory).keep_steps(range(0))
        self._append_history(FRESH_STARTS_FILE, reason)
        logger.warning(
            f"Not learning: {reason}. Restarting from step 0 with another seed "
            f"and a learning rate of {self._get_learning_rate():.3g}"
        )

    def _roll_back(self, error: DivergenceError) -> None:
        # The first bad loss was computed with the weights of the previous step, so that checkpoint is deleted too.
        CheckpointStore(self._job.directory).keep_steps(range(error.step - 1))
        if error.step <= 1:
            raise NonRetryableError(f"The model is broken before any training: {error.reason}")
        if len(self._read_history(ROLLBACKS_FILE)) == MAX_ROLLBACKS:
            raise NonRetryableError(
                f"Training diverged, also at {MAX_ROLLBACKS} lower learning rates: {error.reason}. "
                "The last good checkpoint is kept. Lower `learning_rate` and run with --overwrite."
            )
        self._append_history(ROLLBACKS_FILE, error.reason)
        logger.warning(
            f"Rolling back to the last good checkpoint with a learning rate of {self._get_learning_rate():.3g}: "
            f"{error.reason}"
        )

    def _reduce_memory_use(self, cause: str) -> None:
        plan, compute = self._plan, self._job.compute
        # The last plan is stale if an attempt with reduced settings ran out of memory before it reported its own.
        micro_batch_tokens = plan.micro_batch_tokens if plan else 0
        if compute.micro_batch_tokens:
            micro_batch_tokens = min(micro_batch_tokens, compute.micro_batch_tokens)
        value: int | bool
        if micro_batch_tokens > self._job.workload.data.max_sequence_length:
            key, value = "micro_batch_tokens", micro_batch_tokens // 2
        elif plan and not (plan.activation_checkpointing or compute.activation_checkpointing):
            key, value = "activation_checkpointing", True
        else:
            raise NonRetryableError(
                f"Out of memory: {cause}. Use more workers, a higher `compute.zero` or a lower `max_length`."
            )
        self._job = replace(self._job, compute=compute.model_copy(update={key: value}))
        logger.warning(f"Out of memory; restarting with compute.{key}={str(value).lower()}: {cause}")

    def _get_learning_rate(self) -> float:
        reduction_count = len(self._read_history(ROLLBACKS_FILE)) + len(self._read_history(FRESH_STARTS_FILE))
        return self._job.schedule.learning_rate * ROLLBACK_LR_FACTOR**reduction_count

    def _read_history(self, file_name: str) -> list[str]:
        path = self._job.directory / file_name
        return list(path.read_json()) if path.exists() else []

    def _append_history(self, file_name: str, reason: str) -> None:
        (self._job.directory / file_name).write_json([*self._read_history(file_name), reason])
