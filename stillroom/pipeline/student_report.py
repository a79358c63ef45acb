"""The report's entries on the students that were trained for a quality floor, and on a shared vector space."""

from collections.abc import Sequence
from typing import Any

from stillroom.common.storage import StoragePath
from stillroom.inference.loading import load_predictor
from stillroom.pipeline.student_history import STUDENTS_DIRECTORY, StudentHistory
from stillroom.report import analysis
from stillroom.report.findings import Finding, Severity
from stillroom.report.measurement import measure_model_cost
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Prediction, TrainableTask


def evaluate_students(
    stage_directory: StoragePath, selected_entry: dict[str, Any], task: TrainableTask, examples: Sequence[Example]
) -> tuple[list[dict[str, Any]], list[Finding]]:
    """Return an entry for each student that `stage_directory` trained for a floor, and a finding on the selection.

    Each is timed on `examples`, and scored for `task` if they have labels. `selected_entry` is that of the kept one.
    """
    history = StudentHistory(stage_directory / STUDENTS_DIRECTORY)
    if not (records := history.load()):
        return [], []
    selected_name, floor = history.load_selection()
    entries = []
    for record in records:
        entry = selected_entry
        if record.name != selected_name:
            predictor = load_predictor((history.directory / record.name / "model").uri)
            entry = {"metrics": {}} | measure_model_cost(predictor, examples)
            if selected_entry["metrics"]:
                result = task.compute_metrics(examples, predictor.predict_cleaned(examples))
                interval = analysis.compute_confidence_interval(analysis.bootstrap_primary_metric(result))
                entry |= {"metrics": result.metrics, "interval": interval}
        details = {"name": record.name, "student": record.student, "validation_retention": record.retention}
        entries.append(entry | details | {"is_selected": record.name == selected_name})
    retention = next(record.retention for record in records if record.name == selected_name)
    summary = f"the student keeps {retention:.1%} of the teacher's validation score"
    if retention < floor:
        text = f"{summary}, below the floor of {floor:.1%}, which no student reached. Add text, or deploy the teacher."
        return entries, [Finding(Severity.REGRESSION, text)]
    choice = f", and this is the fastest of {len(records)} students that reaches it" if len(records) > 1 else ""
    return entries, [Finding(Severity.INFORMATION, f"{summary}; the floor is {floor:.1%}{choice}.")]


def build_shared_space_finding(
    task: TrainableTask, examples: Sequence[Example], student: Sequence[Prediction], teacher: Sequence[Prediction]
) -> Finding:
    """Score the `student` vectors of the queries in `examples` against the `teacher` documents, for `task`."""
    predictions = [
        document | {"embedding": query["embedding"], "similarity": query["embedding"] @ document["pair_embedding"]}
        for query, document in zip(student, teacher, strict=True)
    ]
    result = task.compute_metrics(examples, predictions)
    metric = next(iter(result.metrics))
    text = f"the student's queries against the teacher's document vectors score {result.score:.1%} {metric}."
    return Finding(Severity.INFORMATION, text)
