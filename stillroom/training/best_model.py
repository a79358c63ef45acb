"""Exports the model with the best selection metric, or the final model if the objective defines no such metric."""

import math
from typing import Any

from stillroom.training.backend import WEIGHT, TrainingBackend
from stillroom.training.distributed import DistributedContext
from stillroom.training.job import Job, StepMetrics
from stillroom.training.metrics import BEST_METRICS_FILE, SELECTION_METRIC_KEY
from stillroom.training.objective import Objective


class BestModelSaver:
    """Writes `model/` and `best.json` in the stage directory. A resumed run starts from the stored best metric."""

    def __init__(
        self,
        job: Job,
        objective: Objective[Any],
        backend: TrainingBackend,
        distributed: DistributedContext,
        is_resumed: bool,
    ) -> None:
        self._objective = objective
        self._backend = backend
        self._distributed = distributed
        self._model_directory = job.directory / "model"
        self._best_metrics_path = job.directory / BEST_METRICS_FILE
        self._best_metric = -math.inf
        if distributed.is_main_rank:
            if not is_resumed:
                self._best_metrics_path.delete()
            elif self._best_metrics_path.exists():
                # The stored value may be by another criterion: that of an earlier version, or of a shorter schedule.
                stored_metric = objective.get_selection_metric(self._best_metrics_path.read_json())
                self._best_metric = -math.inf if stored_metric is None else stored_metric

    def save_if_best(self, metrics: StepMetrics, is_last_step: bool) -> None:
        """Export the current weights if the evaluation in `metrics` is at least as good as all earlier ones.

        Without a selection metric, export only if `is_last_step`. This is a collective operation.
        """
        selection_metric = self._objective.get_selection_metric(metrics)
        if selection_metric is None:
            should_save = is_last_step
        else:
            should_save = self._distributed.broadcast_object(selection_metric >= self._best_metric)
        if not should_save:
            return

        weights = {}
        for name, _, tensor in self._backend.gather_state((WEIGHT,)):
            if self._distributed.is_main_rank:
                weights[name] = tensor.to("cpu", copy=True)
        if not self._distributed.is_main_rank:
            return

        self._best_metrics_path.delete()  # best.json must never describe a partially written model
        with self._model_directory.stage_for_write() as directory:
            self._objective.export_model(weights, directory)
        if selection_metric is not None:
            self._best_metric = selection_metric
            self._best_metrics_path.write_json({SELECTION_METRIC_KEY: selection_metric, **metrics})
