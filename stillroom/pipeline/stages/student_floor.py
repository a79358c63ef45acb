"""The distillation stage of a student with a quality floor, which trains students of other sizes as needed.

Each student trains in the stage's directory, and its results are then copied to `students/N`. The selected student's
results end up in the stage's directory.
"""

import logging
from dataclasses import dataclass
from typing import Any

from stillroom.common.run_layout import FINGERPRINT_FILE
from stillroom.common.storage import StoragePath
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.stages.task_distill import TaskDistillStage
from stillroom.pipeline.student_history import STUDENTS_DIRECTORY, StudentHistory, StudentRecord
from stillroom.pipeline.student_retention import measure_retention
from stillroom.pipeline.student_search import StudentPlan
from stillroom.training.metrics import BEST_METRICS_FILE, INITIAL_METRICS_FILE, METRICS_FILE
from stillroom.training.tracking.wandb_run import WandbRun

logger = logging.getLogger(__name__)

DEFAULT_RETENTION = 0.98
MIN_DEFAULT_RETENTION = 0.95
TOLERATED_EXAMPLES = 2.5
"""On a small validation set, the default floor is lowered to allow this many more errors, which is sampling noise."""
MAX_STUDENTS = 4
LATENCY_STEP = 2.2
MIN_LATENCY_STEP = 1.25
MIN_SPEEDUP = 1.5
PRESERVED_NAMES = (FINGERPRINT_FILE, STUDENTS_DIRECTORY, "wandb")
RESULT_NAMES = ("model", METRICS_FILE, BEST_METRICS_FILE, INITIAL_METRICS_FILE)


@dataclass
class FloorDistillStage(TaskDistillStage):
    """Enlarges a student that misses the floor. If the recipe sets the floor, it also shrinks one that reaches it."""

    def run(self, context: RunContext) -> None:
        """Train or resume the students on the workers of `context`, and keep the fastest that reaches the floor."""
        if not (self.directory.is_current and self._resolved in [record.resolved for record in self._history.load()]):
            super().run(context)
        while plan := self._select_next_plan():
            self._begin_student(plan)
            super().run(context)
        self.select_student()

    def select_student(self) -> None:
        """Finish the stage with the fastest trained student that reaches the floor, or else with the best."""
        records = self._history.load()
        if passing := [record for record in records if record.retention >= self._floor]:
            selected = min(passing, key=self._estimate_latency)
        else:
            selected = max(records, key=lambda record: record.retention)
            logger.warning(f"No student keeps {self._floor:.1%} of the teacher's validation score; keeping the best")
        if selected.resolved != self._resolved or not (self.output_directory / "model").exists():
            logger.info(f"selected student {selected.name}")
            self._begin_student(self._restore_plan(selected.student))
            self.prepare_job()
            _copy_results(self._history.directory / selected.name, self.output_directory)
            with WandbRun(self.options.wandb, self.output_directory, {"distill": selected.resolved}).open() as run:
                self._log_outputs(run)  # Supersedes the run of the last student.
        self._history.save_selection(selected, self._floor)
        self.directory.finish()

    @property
    def _floor(self) -> float:
        default = min(DEFAULT_RETENTION, 1 - TOLERATED_EXAMPLES / len(self.validation_examples))
        return self.student_settings.retention or max(default, MIN_DEFAULT_RETENTION)

    @property
    def _history(self) -> StudentHistory:
        return StudentHistory(self.output_directory / STUDENTS_DIRECTORY)

    @property
    def _resolved(self) -> dict[str, Any]:
        resolved: dict[str, Any] = (self.output_directory / FINGERPRINT_FILE).read_json()["resolved"]
        return resolved

    def _finish_training(self) -> None:
        """Record the student. The stage is not finished until a student is selected."""
        retention = measure_retention(self.teacher, self, self.validation_examples)
        resolved, student, history = self._resolved, self.plan.to_stored(), self._history
        record = StudentRecord(history.choose_name(student), resolved, student, retention)
        _copy_results(self.output_directory, history.directory / record.name)
        history.add(record)
        logger.info(f"student {record.name} keeps {retention:.1%} of the teacher's validation score")

    def _estimate_latency(self, record: StudentRecord) -> float:
        return self._search.estimate_latency(self._restore_plan(record.student).dimensions)

    def _select_next_plan(self) -> StudentPlan | None:
        records = self._history.load()
        pass_count = sum(record.retention >= self._floor for record in records)
        should_shrink = pass_count == len(records) and self.student_settings.retention is not None
        if len(records) >= MAX_STUDENTS or (pass_count and not should_shrink):
            return None
        latencies = [self._estimate_latency(record) for record in records]
        if should_shrink:
            plan = self._search.select_plan(min(latencies) / LATENCY_STEP)
            step = min(latencies) / self._search.estimate_latency(plan.dimensions)
        else:
            max_latency = self._search.estimate_latency(self.teacher.dimensions) / MIN_SPEEDUP
            plan = self._search.select_plan(min(max(latencies) * LATENCY_STEP, max_latency))
            step = self._search.estimate_latency(plan.dimensions) / max(latencies)
        if step < MIN_LATENCY_STEP:
            return None
        logger.info(f"the floor is {self._floor:.1%}, so a {'smaller' if should_shrink else 'larger'} student follows")
        return plan

    def _begin_student(self, plan: StudentPlan) -> None:
        """Delete the state of the previous student, and store the resolved settings of the one with `plan`."""
        directory = self.output_directory
        # These two go first, because each implies that other files are complete.
        for path in (directory / "checkpoints", directory / "input/validation.jsonl", *directory.list_children()):
            if path.name not in PRESERVED_NAMES:
                path.delete()
        self._set_plan(plan)
        self._load_substitutes()
        self.directory.begin(self.resolve_config().to_stored(self.settings))


def _copy_results(source: StoragePath, target: StoragePath) -> None:
    for name in RESULT_NAMES:
        if (source / name).exists():
            with (target / name).stage_for_write() as path:
                (source / name).copy_to(StoragePath(str(path)))
