"""Follows the trials' progress, and ranks them."""

import logging
import math
import time
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from stillroom.common.storage import StoragePath
from stillroom.finetune.selection import LOWER_IS_BETTER
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.pipeline.stages.training import TrainingStage
from stillroom.pipeline.status.stages import StageState, StageStatus, read_stage_status, select_validation_metrics
from stillroom.pipeline.sweep.results import SweepResult, TrialResult, TrialState
from stillroom.pipeline.sweep.stopping import CurvePoint, is_hopeless
from stillroom.pipeline.sweep.trials import StageGroup, Trial
from stillroom.report.table import format_metric
from stillroom.training.job import StepMetrics
from stillroom.training.metrics import read_metrics

logger = logging.getLogger(__name__)

SUMMARY_INTERVAL_SECONDS = 30


@dataclass
class StageRecord:
    """What is known of one stage directory. `status` has its progress, and `evaluations` its evaluated steps."""

    status: StageStatus
    evaluations: list[StepMetrics] = field(default_factory=list)
    model_bytes: int | None = None
    outcome: TrialState | None = None
    """Why the stage will not finish in this sweep."""
    error: Exception | None = None

    @classmethod
    def read(cls, path: StoragePath) -> "StageRecord":
        """Return the stored state of the stage in `path`."""
        status = read_stage_status(StageDirectory.from_stored(path), is_active=False)
        record = cls(status, [row for row in read_metrics(path) if "eval/loss" in row])
        if status.state == StageState.FINISHED:
            record.model_bytes = sum(info.size for info in (path / "model").list_files().values())
        return record


class Scoreboard:
    """Ranks `trials` on validation data, and keeps `result` and its file up to date."""

    def __init__(self, trials: list[Trial], result: SweepResult) -> None:
        self.result = result
        self._trials, self._metric_key = trials, trials[0].metric_key
        self._sign = -1 if self._metric_key in LOWER_IS_BETTER else 1
        example_count = trials[0].count_validation_examples() / len(trials[0].ranked_stages)
        # Two standard errors of a proportion are at most this.
        self._noise = example_count**-0.5 if example_count and self._sign > 0 else 0.0
        paths = {stage.output_directory for trial in trials for stage in trial.stages}
        self._records = {path: StageRecord.read(path) for path in paths}
        self._last_summary_time = time.monotonic()

    def get_record(self, stage: TrainingStage[Any]) -> StageRecord:
        """Return the record of `stage`."""
        return self._records[stage.output_directory]

    def should_run(self, group: StageGroup) -> bool:
        """Return whether `group` has an unfinished stage, and none of its trial's stages has failed or been stopped."""
        is_finished = all(self.get_record(stage).status.state == StageState.FINISHED for stage in group.stages)
        return not is_finished and not any(self.get_record(stage).outcome for stage in group.trials[0].stages)

    def record_progress(
        self, group: StageGroup, stage_name: str, step: int, total_steps: int, evaluation: StepMetrics | None
    ) -> None:
        """Note that `stage_name` of `group` is at `step` of `total_steps`, with that step's `evaluation` if any."""
        stage_index = [stage.name for stage in group.stages].index(stage_name)
        record = self.get_record(group.stages[stage_index])
        if record.status.state != StageState.RUNNING:
            self.reload_stages(group.stages[:stage_index])
            logger.info(f"{group.label}: {stage_name} " + (f"resumes after step {step:,}" if step else "starts"))
        record.status.state, record.status.step, record.status.total_steps = StageState.RUNNING, step, total_steps
        while record.evaluations and record.evaluations[-1]["step"] > step - bool(evaluation):  # after a restart
            record.evaluations.pop()
        if evaluation:
            record.evaluations.append(evaluation)
            record.status.validation = select_validation_metrics(evaluation)
            if step:
                description = self._describe_validation(record.status.validation)
                logger.info(f"{group.label}: {stage_name} step {step:,}/{total_steps:,}  {description}")

    def record_end(self, group: StageGroup, error: Exception | None, was_stopped: bool = False) -> None:
        """Read the results of `group`, which has finished, failed with `error`, or `was_stopped` as hopeless."""
        self.reload_stages(group.stages)
        unfinished = [
            record for record in map(self.get_record, group.stages) if record.status.state != StageState.FINISHED
        ]
        if error and unfinished:
            unfinished[0].outcome, unfinished[0].error = TrialState.FAILED, error
            logger.warning(f"{group.label}: failed: {error}")
        elif was_stopped and unfinished:
            unfinished[0].outcome = TrialState.STOPPED
        self.write_result()

    def list_errors(self) -> list[Exception]:
        """Return the error of each stage that has failed."""
        return [record.error for record in self._records.values() if record.error]

    def reload_stages(self, stages: list[TrainingStage[Any]]) -> None:
        """Read the records of `stages` from storage."""
        for stage in stages:
            self._records[stage.output_directory] = StageRecord.read(stage.output_directory)

    def stop_if_hopeless(self, group: StageGroup) -> bool:
        """Mark `group` as stopped and return True if one of its stages is far behind that stage of another trial."""
        for stage in group.stages:
            record = self.get_record(stage)
            if record.outcome or record.status.state == StageState.FINISHED:
                continue
            peers = (peer for peer in self._records.values() if peer.status.name == stage.name and peer is not record)
            other_curves = (self._build_curve(peer) for peer in peers if not peer.error)
            if is_hopeless(self._build_curve(record), other_curves, self._noise):
                record.outcome = TrialState.STOPPED
                logger.info(f"{group.label}: stopped, because another trial scored better in half as many steps")
                return True
        return False

    def report_periodically(self) -> None:
        """Log a summary and write the results, at most once in `SUMMARY_INTERVAL_SECONDS`."""
        if time.monotonic() > self._last_summary_time + SUMMARY_INTERVAL_SECONDS:
            self._last_summary_time = time.monotonic()
            self.write_result()
            states = [trial.state for trial in self.result.trials]
            counts = ", ".join(f"{states.count(state)} {state}" for state in TrialState if state in states)
            logger.info(f"{len(states)} trials: {counts}")

    def write_result(self) -> list[Trial]:
        """Update `result`, write it, and return the trials in its order."""

        def get_sort_key(pair: tuple[Trial, TrialResult]) -> tuple[int, float, float]:
            """A small validation split often gives equal scores, so the loss breaks ties."""
            result = pair[1]
            negated_score = math.inf if result.score is None else -self._sign * result.score
            return list(TrialState).index(result.state), negated_score, result.metrics.get("loss", math.inf)

        pairs = sorted(((trial, self._summarize_trial(trial)) for trial in self._trials), key=get_sort_key)
        self.result.trials = [result for _, result in pairs]
        if self.result.trials[0].score is not None:
            self.result.metric = self._get_metric_name(self.result.trials[0].metrics)
        self.result.write()
        return [trial for trial, _ in pairs]

    def _summarize_trial(self, trial: Trial) -> TrialResult:
        records = [self.get_record(stage) for stage in trial.stages]
        result = TrialResult(values=trial.values, state=TrialState.FINISHED, directory=trial.directory.uri)
        if current := next((record for record in records if record.status.state != StageState.FINISHED), None):
            result.state = current.outcome or TrialState(current.status.state)
            result.stage = None if result.state == TrialState.PENDING else current.status.name
            result.error, scored_records = str(current.error) if current.error else None, [current]
        else:
            scored_records = [self.get_record(stage) for stage in trial.ranked_stages]
        first = scored_records[0]
        result.step, result.total_steps = first.status.step, first.status.total_steps
        result.model_bytes = first.model_bytes
        validations = [record.status.validation for record in scored_records]
        names = [name for name in validations[0] if all(name in validation for validation in validations)]
        result.metrics = {name: fmean(validation[name] for validation in validations) for name in names}
        result.score = result.metrics.get(self._metric_key)
        return result

    def _build_curve(self, record: StageRecord) -> list[CurvePoint]:
        """In a sweep that is ranked on a task, neither pretraining nor a baseline can make a trial hopeless."""
        key, total_steps = f"eval/{self._metric_key}", record.status.total_steps
        is_comparable = self._trials[0].is_language_model or record.status.name.endswith(("finetune", "distill"))
        return [
            CurvePoint(row["step"] / total_steps, row.get("train/tokens", 0), self._sign * row[key])
            for row in record.evaluations
            if is_comparable and total_steps and key in row
        ]

    def _describe_validation(self, validation: dict[str, float]) -> str:
        if self._metric_key == "loss" or self._metric_key not in validation:
            return f"held-out loss {validation['loss']:.3f}"
        name = self._get_metric_name(validation)
        return f"{name} {format_metric(name, validation[name])}"

    def _get_metric_name(self, validation: dict[str, float]) -> str:
        """`score` repeats the task's primary metric, which is the first one after it."""
        names = list(validation)
        return names[names.index("score") + 1] if self._metric_key == "score" and "score" in names else self._metric_key
