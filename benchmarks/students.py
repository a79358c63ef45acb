"""The quality and speed of task students, and ablations of how they are made. It runs in one process, without Ray.

python -m benchmarks.students DATA OUTPUT CASE... [--variants NAME...] [--seeds 3] [--models DIRECTORY] [--set K=V ...]

OUTPUT keeps the teachers and their cached outputs. With --test, the report also scores and times the models on the
test examples; choose settings without it. DIRECTORY holds local copies of Hub models, under their last name component.
"""

import argparse
import csv
import json
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

import stillroom
from benchmarks.tasks import BERT, MINILM_L6, build_recipes
from stillroom.distill.tasks import initialization, teacher_cache
from stillroom.distill.tasks.transfer_set import TransferSet
from stillroom.pipeline import student_search
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.stages.task_distill import TaskDistillStage
from testing.in_process import run_stages_in_process

SQUAD_TEACHER = "distilbert/distilbert-base-cased-distilled-squad"
ENSEMBLE_SIZE = 3
REDUCED_VALIDATION_STRIDE = 5
ABLATIONS = {
    "no-reconstruction": (initialization, "reconstruct_student"),
    "no-substitutes": (TransferSet, "load_substitutes"),
}
"""The function that each variant disables. Without reconstruction, no head is pruned either."""
OVERRIDES = {
    "default": [],
    "shallow": ["distill.student={layers: 2, hidden: 384}"],
    "from-teacher": ["distill.student.start=teacher"],
    "ensemble": [],
}


def write_reduced_banking77(data, output):
    """Write the training and validation files of banking77's card intents to `output`, and return their paths."""
    with (data / "banking77/train.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    rows = [row for row in rows if "card" in row[1] and "payment" not in row[1]]
    train = [row for index, row in enumerate(rows) if index % REDUCED_VALIDATION_STRIDE]
    splits = {"train": train, "validation": rows[::REDUCED_VALIDATION_STRIDE], "test": rows[:40]}
    for name, split_rows in splits.items():
        with (output / f"cards-{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *split_rows])
    return {name: str(output / f"cards-{name}.csv") for name in splits}


def build_student_recipes(data, output):
    """Return each case's recipe for the files in the directory `data`, with its run under `output`."""
    recipes = build_recipes(data, output)
    ncbi = {"train": "train.txt", "validation": "dev.txt", "test": "test.txt"}
    ncbi = {"kind": "tag", **{split: str(data / "ncbi_disease" / name) for split, name in ncbi.items()}}
    xquad = recipes["answer"]["task"] | {"finetune": False}
    cases = {name: recipes[name] for name in ("banking77", "banking77-medium", "few-labels", "embed")} | {
        "chemprot": {"model": BERT, "task": recipes["chemprot"]["task"], "distill": {"student": {"speedup": 4}}},
        "ncbi": {"model": BERT, "task": ncbi, "distill": {}},
        "answer": {
            "model": SQUAD_TEACHER,
            "corpus": {"files": str(data / "wikitext2_raw/*")},
            "task": xquad,
            "distill": {"student": {"speedup": 3}},
        },
        "cards": {
            "model": MINILM_L6,
            "task": recipes["banking77"]["task"] | write_reduced_banking77(data, output) | {"epochs": 3},
            "distill": {"augment": 3, "epochs": 1.5, "student": {"speedup": 2.5}},
        },
    }
    return {name: case | {"output": str(output / name), "wandb": {"mode": "disabled"}} for name, case in cases.items()}


def run_recipe(recipe, overrides, until):
    """Run `recipe` with `overrides` up to the stage `until`, and return its pipeline."""
    pipeline = Pipeline.from_recipe(load_recipe(recipe, overrides))
    run_stages_in_process(pipeline, until, "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    return pipeline


def patch_ensemble(stack, recipe, overrides):
    """Make the teacher's outputs the mean over several seeds of `recipe` with `overrides`, within `stack`."""
    others = []
    for seed in range(1, ENSEMBLE_SIZE):
        output = f"{recipe['output']}-teacher-{seed}"
        run_recipe(recipe | {"output": output, "seed": seed}, overrides, "finetune")
        others.append(stillroom.load(f"{output}/finetune/model").backend.model)
    run_inference = teacher_cache.run_inference

    def run_ensemble(model, *arguments):
        for (batch, outputs, states), *results in zip(
            *(run_inference(member, *arguments) for member in (model, *others)), strict=True
        ):
            yield batch, sum((result[1] for result in results), outputs) / ENSEMBLE_SIZE, states

    stack.enter_context(patch.object(teacher_cache, "run_inference", run_ensemble))
    cache_directory = property(lambda stage: stage.teacher.output_directory / "teachings/ensemble")
    stack.enter_context(patch.object(TaskDistillStage, "_cache_directory", cache_directory))


def measure_student(recipe, variant, overrides, should_test):
    """Train the student of `recipe` with `overrides` and the `+`-separated changes of `variant`; return its figures."""
    shutil.rmtree(Path(recipe["output"], "distill"), ignore_errors=True)
    run_recipe(recipe, overrides, "finetune")
    start_time = time.perf_counter()
    with ExitStack() as stack:
        for change in variant.split("+"):
            if change in ABLATIONS:
                stack.enter_context(patch.object(*ABLATIONS[change]))
            else:
                overrides = [*overrides, *OVERRIDES.get(change, [change])]
            if change == "ensemble":
                patch_ensemble(stack, recipe, overrides)
        output = run_recipe(recipe, overrides, "distill").output
    figures = {"seconds": round(time.perf_counter() - start_time)}
    figures["student"] = (output / "distill/fingerprint.json").read_json()["resolved"]["plan"]
    figures["initial divergence"] = (output / "distill/before.json").read_json()["eval/logits"]
    best = (output / "distill/best.json").read_json()
    figures |= {"divergence": best["eval/logits"], "validation": best.get("eval/score")}
    if (output / "finetune/best.json").exists():
        figures["teacher validation"] = (output / "finetune/best.json").read_json()["eval/score"]
    if should_test:
        run_recipe({key: value for key, value in recipe.items() if key != "export"}, overrides, "report")
        report = (output / "report.json").read_json()
        teacher, student = (report["models"][role] for role in ("teacher", "student"))
        scores = [entry["metrics"][report["task"]["metric"]] for entry in (teacher, student)]
        figures |= {"teacher test": scores[0], "test": scores[1], "retention": scores[1] / scores[0]}
        figures["speedup"] = teacher["latency_ms"] / student["latency_ms"]
    return figures


def main():
    """Print a line of JSON for each case, variant and seed that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("cases", nargs="+")
    variant_help = f"each joins some of {', '.join(OVERRIDES | ABLATIONS)} and KEY=VALUE with +"
    parser.add_argument("--variants", nargs="+", default=["default"], help=variant_help)
    parser.add_argument("--seeds", type=int, default=1, help="of the student")
    parser.add_argument("--models", type=Path)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--test", action="store_true")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    recipes = build_student_recipes(arguments.data, arguments.output)
    if arguments.models:
        student_search.SMALL_MODEL = str(arguments.models / Path(student_search.SMALL_MODEL).name)
        for recipe in recipes.values():
            recipe["model"] = str(arguments.models / Path(recipe["model"]).name)
    for name in arguments.cases:
        for variant in arguments.variants:
            for seed in range(arguments.seeds):
                overrides = [*arguments.set, f"distill.seed={seed}"]
                figures = measure_student(recipes[name], variant, overrides, arguments.test)
                print(json.dumps({"case": name, "variant": variant, "seed": seed, **figures}), flush=True)


if __name__ == "__main__":
    main()
