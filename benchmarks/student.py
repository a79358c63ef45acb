"""A briefly trained teacher and student for banking77, for timings that do not depend on their accuracy."""

from benchmarks.results import run_recipe
from benchmarks.tasks import MINILM_L6, build_recipes

STUDENT = {"student": {"layers": 2, "hidden": 384}}  # the default student of BERT-base


def build_teacher_recipe(context):
    """Return the recipe that fine-tunes the teacher in `context.output_directory`."""
    task = build_recipes(context.data_directory, context.output_directory)["banking77"]["task"] | {"epochs": 2}
    return {"output": str(context.output_directory / "quick"), "model": MINILM_L6, "task": task}


def prepare_student_run(context):
    """Distil and export the student unless `context.output_directory` has it, and return the run's directory."""
    distill = STUDENT | {"augment": 1, "epochs": 1.5}
    run_recipe(build_teacher_recipe(context) | {"distill": distill, "export": {}}, "--until", "export", "--overwrite")
    return context.output_directory / "quick"
