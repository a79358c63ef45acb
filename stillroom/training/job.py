"""The interfaces between a training stage and the training loop, and between a worker and its launcher."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.common.storage import StoragePath
from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.schedule import Schedule
from stillroom.training.settings import ComputeSettings

if TYPE_CHECKING:  # it imports torch, which the driver does not need
    from stillroom.training.objective import BuildContext, Objective

type StepMetrics = dict[str, float]
"""One row of `metrics.jsonl`."""


class Batch(Protocol):
    """A micro-batch. Only the objective knows its other fields."""

    @property
    def token_count(self) -> int:
        """The number of non-padding tokens. 0 marks a dummy batch, which is run but contributes nothing."""


class BatchSource(Protocol):
    """Produces micro-batches as a pure function of the seed and the step."""

    def get_training_batch(self, step: int, micro_batch_index: int, micro_batch_count: int, /) -> Batch:
        """Return micro-batch `micro_batch_index` of `step`. Their union must not depend on `micro_batch_count`."""

    def get_evaluation_batches(
        self, rank: int, world_size: int, micro_batch_tokens: int, /
    ) -> Mapping[str, Iterator[Batch]]:
        """Return the batches of `rank`, of about `micro_batch_tokens` each, by metric prefix.

        Each of the `world_size` ranks must get the same number of batches.
        """


class DataSpec(Protocol):
    """A picklable description of the training and evaluation data."""

    @property
    def max_sequence_length(self) -> int:
        """The number of tokens in the longest sequence."""

    def build_batch_source(self) -> BatchSource:
        """Open the data in the calling worker."""


class Workload(Protocol):
    """A small, picklable description from which each worker builds its batches and its objective."""

    @property
    def data(self) -> DataSpec:
        """The training and evaluation data."""

    @property
    def resource_estimate(self) -> ModelResourceEstimate:
        """The model's size, from which the execution plan is chosen."""

    def build_objective(self, context: "BuildContext", /) -> "Objective[Any]":
        """Build the model and its loss for the worker that `context` describes."""


@dataclass(frozen=True)
class Job:
    """Everything that a worker needs to train one stage."""

    directory: StoragePath
    workload: Workload
    schedule: Schedule
    seed: int
    compute: ComputeSettings
    attempt_id: str = "first"
    """Unique for each start of the workers, so that the checkpoint files of two attempts never mix."""
    restart_count: int = 0
    chance_level_loss: float | None = None
    """The loss of a model that has learned nothing. A run that is still at this loss halfway through is restarted."""


@dataclass(frozen=True)
class TrainingStarted:
    """Sent once the model is built. `step` is the number of steps restored from a checkpoint."""

    step: int
    plan: ExecutionPlan


type Event = TrainingStarted | StepMetrics | str
"""A string is a message that rank 0 logged."""


class DriverChannel(Protocol):
    """A worker's connection to its launcher. No method may block."""

    def send_event(self, event: Event) -> None:
        """Queue `event` for the driver."""

    def send_heartbeat(self) -> None:
        """Report that this rank has made progress."""

    def is_stop_requested(self) -> bool:
        """Return whether the worker should save a checkpoint and return."""
