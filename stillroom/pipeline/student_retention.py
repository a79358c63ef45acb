"""Measures the fraction of a teacher's validation score that its student keeps."""

from typing import Any

from stillroom.pipeline.stages.finetune import FinetuneStage
from stillroom.pipeline.stages.training import TrainingStage
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Prediction
from stillroom.training.metrics import BEST_METRICS_FILE

ERRORS_PER_DISAGREEMENT = 0.5
"""Where a student disagrees with its teacher, it often corrects an error or replaces it with another."""


def measure_retention(teacher: FinetuneStage, student: TrainingStage[Any], examples: list[Example]) -> float:
    """Return the score of the model of `student` on the validation `examples`, relative to that of `teacher`.

    Without labels it is estimated from their agreement or, for a bi-encoder, each text must retrieve its own pair.
    """
    task = teacher.task

    def predict_examples(stage: TrainingStage[Any]) -> list[Prediction]:
        from stillroom.inference.loading import load_predictor

        return load_predictor(stage.model.name).predict_cleaned(examples)

    def get_score(stage: TrainingStage[Any]) -> float:
        path = stage.output_directory / BEST_METRICS_FILE
        score = path.read_json().get("eval/score") if path.exists() else None
        return task.compute_metrics(examples, predict_examples(stage)).score if score is None else float(score)

    if examples[0].label is None:
        if not task.is_bi_encoder:
            agreement = task.compute_agreement(predict_examples(teacher), predict_examples(student))
            return 1 - ERRORS_PER_DISAGREEMENT * (1 - agreement)
        examples = [example._replace(label=index) for index, example in enumerate(examples)]
    teacher_score = get_score(teacher)
    return 1 - (teacher_score - get_score(student)) / max(abs(teacher_score), 1e-9)
