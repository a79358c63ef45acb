"""Runs independent groups of stages side by side, as one Ray Tune experiment."""

import logging
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from ray import tune

from stillroom.common.errors import RunError
from stillroom.pipeline.sweep.concurrency import TrialResources, get_local_node_resources
from stillroom.pipeline.sweep.scoreboard import Scoreboard
from stillroom.pipeline.sweep.trainable import StageTrainable, TrialEnvironment
from stillroom.pipeline.sweep.trials import StageGroup
from stillroom.training.ray_session import set_environment_defaults

logger = logging.getLogger(__name__)

FORWARDED_VARIABLE_PREFIXES = ("WANDB_", "HF_", "AWS_", "GOOGLE_", "STILLROOM_", "RAY_TRAIN_")
"""These reach the trials through Ray's object store, because whoever can list actors can read a `runtime_env`."""
TUNE_ENVIRONMENT = {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "TUNE_DISABLE_SIGINT_HANDLER": "1"}
MAX_ACTOR_RESTARTS = 2


class _ProgressCallback(tune.Callback):
    """Passes the events of `groups` to `scoreboard`, and stops a trial by deleting its file in `permits`."""

    def __init__(
        self,
        groups: list[StageGroup],
        permits: list[Path],
        scoreboard: Scoreboard,
        stop_event: threading.Event,
        early_stopping: bool,
    ) -> None:
        self._groups, self._permits, self._scoreboard = groups, permits, scoreboard
        self._stop_event, self._early_stopping = stop_event, early_stopping

    def __reduce__(self) -> tuple[type[tune.Callback], tuple[()]]:
        """Tune pickles its callbacks in order to restore an experiment. A sweep resumes from its stages instead."""
        return tune.Callback, ()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        group = self._groups[trial.config["index"]]
        for event in result["events"]:
            if isinstance(event, str):
                logger.warning(f"{group.label}: {event}")
            else:
                self._scoreboard.record_progress(group, *event)
        if result["done"]:
            was_stopped = not (self._permits[trial.config["index"]].exists() or self._stop_event.is_set())
            self._scoreboard.record_end(group, result["error"], was_stopped)
        if self._early_stopping and any(getattr(event, "evaluation", None) for event in result["events"]):
            for other_group, permit in zip(self._groups, self._permits, strict=True):
                if self._scoreboard.stop_if_hopeless(other_group):
                    permit.unlink(missing_ok=True)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._scoreboard.record_end(self._groups[trial.config["index"]], RunError("its driver process was killed"))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._scoreboard.report_periodically()
        if self._stop_event.is_set():
            for permit in self._permits:
                permit.unlink(missing_ok=True)


def run_groups_on_tune(
    groups: list[StageGroup],
    resources: TrialResources,
    scoreboard: Scoreboard,
    stop_event: threading.Event,
    early_stopping: bool,
) -> None:
    """Run each of `groups` with `resources`, and record its progress and its results in `scoreboard`.

    Setting `stop_event` makes every trial save a checkpoint and end. With `early_stopping`, a hopeless one does so.
    """
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # it warns that Tune wrote no result files
    assignments = [group.to_assignment() for group in groups]
    # The actors hold no CPU, and run on this node, which has the input files and is not a spot instance.
    this_node = {name: 0.001 for name in get_local_node_resources() if name.startswith("node:")}
    with tempfile.TemporaryDirectory() as directory, set_environment_defaults(TUNE_ENVIRONMENT):
        permits = [Path(directory, str(index)) for index in range(len(groups))]
        for permit in permits:
            permit.touch()
        variables = {name: value for name, value in os.environ.items() if name.startswith(FORWARDED_VARIABLE_PREFIXES)}
        environment = TrialEnvironment(resources.compute, Path.cwd(), variables, Path(directory))
        trainable = tune.with_parameters(StageTrainable, assignments=assignments, environment=environment)
        tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([this_node])),
            param_space={"index": tune.grid_search(list(range(len(groups))))},
            tune_config=tune.TuneConfig(max_concurrent_trials=resources.parallel_count, reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=directory,
                callbacks=[_ProgressCallback(groups, permits, scoreboard, stop_event, early_stopping)],
                failure_config=tune.FailureConfig(max_failures=MAX_ACTOR_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
