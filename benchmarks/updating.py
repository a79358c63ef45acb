"""An update beside retraining, on banking77: 7 intents are held out, and then added with 20 examples each.

python -m benchmarks.updating DATA OUTPUT [--model NAME] [--layers N] [--seeds 3] [--variant "KEY=VALUE ..."]...

The seed also selects the intents. Variants of the update are scored on a development set that is cut from the training
file; only the defaults are scored on the test file. Times are those of the fine-tuning stage, in this process.
OUTPUT keeps the runs, so a second call trains only what is new.
"""

import argparse
import csv
import random
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from sklearn.metrics import f1_score

import stillroom
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from testing.in_process import run_stages_in_process

NEW_INTENT_COUNT = 7
EXAMPLES_PER_NEW_INTENT = 20
DEVELOPMENT_EXAMPLES_PER_INTENT = 15


def read_rows(path):
    """Return the (text, intent) rows of the CSV file `path`."""
    with path.open(newline="") as file:
        return list(csv.reader(file))[1:]


def write_splits(data, directory, seed):
    """Write old.csv and new.csv for `seed` into `directory`. Return the new intents and the development rows."""
    rng, rows = random.Random(seed), read_rows(data / "banking77/train.csv")
    rng.shuffle(rows)
    intents = sorted({intent for _, intent in rows})
    new_intents = rng.sample(intents, NEW_INTENT_COUNT)
    tables, development = {"old": [], "new": []}, []
    for intent in intents:
        intent_rows = [row for row in rows if row[1] == intent]
        development += intent_rows[:DEVELOPMENT_EXAMPLES_PER_INTENT]
        remaining = intent_rows[DEVELOPMENT_EXAMPLES_PER_INTENT:]
        if intent in new_intents:
            tables["new"] += remaining[:EXAMPLES_PER_NEW_INTENT]
        else:
            tables["old"] += remaining
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        with (directory / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *table])
    return new_intents, development


def write_first_layers(name, layer_count, directory):
    """Save the first `layer_count` layers of the model `name` into `directory`, and return its path."""
    if not directory.exists():
        transformers.AutoModel.from_pretrained(name, num_hidden_layers=layer_count).save_pretrained(directory)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(directory)
    return str(directory)


def train_teacher(recipe, overrides):
    """Fine-tune `recipe` with `overrides`, unless that is done. Return the seconds that it took."""
    output = Path(recipe["output"])
    if not (output / "seconds.txt").exists():
        start_time = time.perf_counter()
        pipeline = Pipeline.from_recipe(load_recipe(recipe | {"wandb": {"mode": "disabled"}}, overrides))
        run_stages_in_process(pipeline, "finetune", backend="nccl" if torch.cuda.is_available() else "gloo")
        (output / "seconds.txt").write_text(str(time.perf_counter() - start_time))
    return float((output / "seconds.txt").read_text())


def score_teacher(output, rows, new_intents):
    """Return the new intents' F1, the old ones' F1 and accuracy, and the calibration error of `output` on `rows`."""
    predictions = stillroom.load(output / "finetune/model")([text for text, _ in rows])
    true, predicted = np.array([intent for _, intent in rows]), np.array([row["label"] for row in predictions])
    is_old = ~np.isin(true, new_intents)
    old_intents = sorted(set(true[is_old]))
    scores = np.array([row["score"] for row in predictions])
    gaps = np.bincount(np.minimum(10 * scores, 9).astype(int), scores - (true == predicted))
    return (
        f1_score(true, predicted, labels=new_intents, average="macro", zero_division=0),
        f1_score(true, predicted, labels=old_intents, average="macro"),
        (true == predicted)[is_old].mean(),
        np.abs(gaps).sum() / len(rows),
    )


def main():
    """Train the deployed model, the retrained one and each update, and print their scores and times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--layers", type=int, help="use only the model's first layers")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--variant", action="append", default=[], metavar="OVERRIDES")
    arguments = parser.parse_args()
    model, test_path = arguments.model, arguments.data / "banking77/test.csv"
    if arguments.layers:
        model = write_first_layers(model, arguments.layers, arguments.output / "model")
    print("| Seed | Model | Scored on | New F1 | Old F1 | Old accuracy | Calibration error | Seconds |")
    print("|---|---|---|---|---|---|---|---|")
    for seed in range(arguments.seeds):
        directory = arguments.output / f"seed-{seed}"
        new_intents, development = write_splits(arguments.data, directory, seed)
        old, new = str(directory / "old.csv"), str(directory / "new.csv")
        task = {"kind": "classify", "text": "text", "label": "category", "test": str(test_path)}
        update = {"update_from": str(directory / "deployed"), "task": task | {"train": new}}
        recipes = {
            "deployed": {"model": model, "task": task | {"train": old}},
            "retrained": {"model": model, "task": task | {"train": [old, new]}},
            **dict.fromkeys(["updated", *arguments.variant], update),
        }
        split, rows = ("development", development) if arguments.variant else ("test", read_rows(test_path))
        for name, recipe in recipes.items():
            output = directory / name.replace(" ", ",")
            overrides = name.split() if name in arguments.variant else []
            seconds = train_teacher(recipe | {"output": str(output), "seed": seed}, overrides)
            cells = " | ".join(f"{100 * score:.2f}" for score in score_teacher(output, rows, new_intents))
            print(f"| {seed} | {name} | {split} | {cells} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
