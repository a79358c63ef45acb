"""The Ray Tune actor that drives a trial's stages, as `stillroom run` drives those of a run."""

import logging
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, override

from ray import tune

from stillroom.common.errors import RunError, UserError
from stillroom.common.logs import route_logs
from stillroom.common.ray_internals import disable_placement_group_capture
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.runner import run_stages_in_order
from stillroom.pipeline.sweep.trials import TrialAssignment
from stillroom.training.failures import describe_error
from stillroom.training.job import StepMetrics, TrainingStarted
from stillroom.training.settings import ComputeSettings
from stillroom.training.tracking.terminal import Terminal

REPORT_INTERVAL_SECONDS = 0.5


class StageProgress(NamedTuple):
    """The stage `stage_name` is at `step` of `total_steps`. `evaluation` is that step's row, if it was evaluated."""

    stage_name: str
    step: int
    total_steps: int
    evaluation: StepMetrics | None = None


type TrialEvent = StageProgress | str
"""A string is a warning."""


@dataclass(frozen=True)
class TrialEnvironment:
    """What the actors, which run on the sweep's node, take over from its process."""

    compute: ComputeSettings
    working_directory: Path
    variables: dict[str, str]
    permit_directory: Path
    """Trial `index` trains while the file `index` exists here. Tune's own stop allows no time for a checkpoint."""


class _EventTerminal(Terminal):
    """Appends training progress to `events`, besides printing it to the sweep's log."""

    def __init__(self, events: deque[TrialEvent]) -> None:
        super().__init__(sys.stdout)
        self._events = events

    @override
    @contextmanager
    def track_training(
        self, stage_name: str, total_steps: int
    ) -> Iterator[Callable[[TrainingStarted | StepMetrics], None]]:
        with super().track_training(stage_name, total_steps) as display_event:

            def record_event(event: TrainingStarted | StepMetrics) -> None:
                display_event(event)
                if isinstance(event, TrainingStarted):
                    self._events.append(StageProgress(stage_name, event.step, total_steps))
                else:
                    evaluation = event if "eval/loss" in event else None
                    self._events.append(StageProgress(stage_name, int(event["step"]), total_steps, evaluation))

            yield record_event


class _WarningRecorder(logging.Handler):
    """Prints each message to the sweep's log, and appends warnings to `events`."""

    def __init__(self, events: deque[TrialEvent]) -> None:
        super().__init__()
        self._events = events

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record))
        if record.levelno >= logging.WARNING:
            self._events.append(self.format(record))


class StageTrainable(tune.Trainable):
    """Runs the assignment at `config["index"]`. Tune reuses the actor, and so its workers, for the next trial."""

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], assignments: list[TrialAssignment], environment: TrialEnvironment
    ) -> None:
        """Start the trial `config` among `assignments`, in `environment`."""
        disable_placement_group_capture()
        os.environ.update(environment.variables)
        self._assignments, self._environment = assignments, environment
        self._events: deque[TrialEvent] = deque()
        self._context = RunContext(environment.compute, _EventTerminal(self._events))
        self._executor = ThreadPoolExecutor(1)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Start the trial `new_config`, and return True."""
        os.chdir(self._environment.working_directory)
        self._permit = self._environment.permit_directory / str(new_config["index"])
        self._context.stop_event.clear()
        assignment = self._assignments[new_config["index"]]
        self._outcome: Future[Exception | None] = self._executor.submit(self._run_stages, assignment)
        return True

    def step(self) -> dict[str, Any]:
        """Return the new events, whether the trial has ended, and its error."""
        if not self._permit.exists():
            self._context.stop_event.set()
        is_done = bool(wait([self._outcome], REPORT_INTERVAL_SECONDS).done)
        events = [self._events.popleft() for _ in range(len(self._events))]
        return {"events": events, "done": is_done, "error": self._outcome.result() if is_done else None}

    def cleanup(self) -> None:
        """Shut down the workers."""
        self._context.stop_event.set()
        self._executor.submit(self._context.close).result()

    def _run_stages(self, assignment: TrialAssignment) -> Exception | None:
        """Return the error, or None if the stages have finished or were stopped."""
        try:
            with route_logs(_WarningRecorder(self._events)):
                if self._permit.exists():
                    run_stages_in_order(assignment.build_unfinished_stages(), self._context)
        except KeyboardInterrupt:  # how a stage reports that it has stopped
            pass
        except Exception as error:
            traceback.print_exc()
            return error if isinstance(error, UserError | RunError) else RunError(describe_error(error))
        return None
