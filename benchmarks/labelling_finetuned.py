"""Rounds of `labels suggest` and fine-tuning on banking77, against twice as many random labels. It needs no Ray.

python -m benchmarks.labelling_finetuned DATA OUTPUT [--model NAME] [--rounds 200 200 200 200 200] [--seeds N]
"""

import argparse
import csv
import random
from pathlib import Path

import stillroom
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from testing.in_process import run_stages_in_process


def write_rows(path, rows):
    """Write the banking77 `rows` to the CSV file `path`, and return it."""
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "text", "category"])
        writer.writeheader()
        writer.writerows(rows)
    return path


def finetune_model(arguments, name, rows, seed):
    """Fine-tune the model of `arguments` on `rows` with `seed` in the run `name`, and return the model's directory."""
    task = {"kind": "classify", "train": str(write_rows(arguments.output / f"{name}.csv", rows)), "label": "category"}
    task |= {"test": str(arguments.data / "banking77/test.csv"), "folds": 0}
    recipe = {"output": str(arguments.output / name), "model": arguments.model, "seed": seed, "task": task}
    run_stages_in_process(Pipeline.from_recipe(load_recipe(recipe)), "finetune")
    return arguments.output / name / "finetune/model"


def main():
    """Print the comparison on the test set for each seed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, nargs="+", default=[200] * 5, help="the number of labels in each round")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with (arguments.data / "banking77/train.csv").open(newline="") as file:
        rows = [{"id": index} | row for index, row in enumerate(csv.DictReader(file))]
    pool = write_rows(arguments.output / "pool.csv", (row | {"category": ""} for row in rows))
    for seed in range(arguments.seeds):
        model, labelled = arguments.model, []
        for count in arguments.rounds:
            suggestions = stillroom.suggest_labels(model, pool, count, keep="id", seed=seed)["suggestions"]
            labelled += [rows[int(suggestion["id"])] for suggestion in suggestions]
            model = finetune_model(arguments, f"suggested-{len(labelled)}-{seed}", labelled, seed)
        sample = random.Random(seed).sample(rows, 2 * len(labelled))
        baseline = finetune_model(arguments, f"random-{len(sample)}-{seed}", sample, seed)
        evaluation = stillroom.evaluate(baseline, model, data=arguments.data / "banking77/test.csv")
        evaluation.save(arguments.output / f"evaluation-{seed}.html")
        comparison = evaluation.report["comparison"]
        print(
            f"Seed {seed}: {comparison['new']:.2%} with {len(labelled):,} suggested labels, "
            f"{comparison['old']:.2%} with {len(sample):,} random ones"
        )


if __name__ == "__main__":
    main()
