"""Scores of teachers and students on public tasks.

python -m benchmarks.tasks DATA OUTPUT CASE... [--seeds 3] [--set KEY=VALUE ...]

OUTPUT keeps the runs, so a second call trains only what is new.
"""

import argparse
import csv
import random
import statistics
from collections import defaultdict
from pathlib import Path

import stillroom

BERT, DISTILBERT = "google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"
MINILM_L6, MINILM_L12 = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L12-v2"


def write_few_label_split(data, output):
    """Write 10 random banking77 texts per label, and the rest without labels, to `output`. Return both paths."""
    with (data / "banking77/train.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    random.Random(0).shuffle(rows)
    by_label = defaultdict(list)
    for row in rows:
        by_label[row[1]].append(row)
    tables = {"few.csv": [header, *(row for label_rows in by_label.values() for row in label_rows[:10])]}
    tables["others.csv"] = [header[:1], *(row[:1] for label_rows in by_label.values() for row in label_rows[10:])]
    for name, table in tables.items():
        with (output / name).open("w", newline="") as file:
            csv.writer(file).writerows(table)
    return [str(output / name) for name in tables]


def build_recipes(data, output):
    """Return each case's recipe for the files in the directory `data`, with its run under `output`."""

    def build_task(task_type, train, test=None, **keys):
        return {"kind": task_type, "train": str(data / train), **({"test": str(data / test)} if test else {}), **keys}

    few_labels_path, unlabelled_path = write_few_label_split(data, output)
    banking = build_task("classify", "banking77/train.csv", "banking77/test.csv", text="text", label="category")
    chemprot = build_task("classify", "chemprot/train.txt", "chemprot/test.txt", epochs=3)
    adaptation = {"corpus": {"files": chemprot["train"]}, "pretrain": {"epochs": 2}}
    ewt = build_task("tag", "ud_english_ewt/en_ewt-ud-dev.conllu", "ud_english_ewt/en_ewt-ud-test.conllu")
    gitbugs = build_task("embed", "gitbugs/*.csv", text="Summary", pair="Description")
    recipes = {
        "banking77": {"model": BERT, "task": banking, "distill": {}, "export": {}},
        "banking77-medium": {"model": MINILM_L12, "task": banking, "distill": {}},
        "banking77-small": {"model": MINILM_L6, "task": banking | {"steps": 60}},  # for its latency
        "few-labels": {
            "model": MINILM_L12,
            "corpus": {"files": unlabelled_path},
            "task": banking | {"train": few_labels_path},
            "distill": {},
        },
        "chemprot": {
            "model": DISTILBERT,
            **adaptation,
            "task": chemprot,
            "distill": {"student": {"layers": 2, "hidden": 768, "intermediate": 1536}},
        },
        "chemprot-unadapted": {"model": DISTILBERT, "task": chemprot},
        "tag": {"model": MINILM_L12, "task": ewt, "distill": {}, "export": {}},
        "embed": {"model": MINILM_L12, "task": gitbugs, "distill": {}, "export": {}},
        "answer": {
            "model": MINILM_L12,
            "task": build_task("answer", "xquad/xquad.en.json"),
            "distill": {"vocabulary": 6000},
            "export": {},
        },
    }
    return {name: recipe | {"output": str(output / name)} for name, recipe in recipes.items()}


def main():
    """Run each case that the command line names, and print its models' scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--seeds", type=int, default=1, help="of the student")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    lines = ["| Case | Model | Score | Of each seed | ms | MB |", "|---|---|---|---|---|---|"]
    for name in arguments.cases:
        recipe, results = build_recipes(arguments.data, arguments.output)[name], defaultdict(list)
        for seed in reversed(range(arguments.seeds if "distill" in recipe else 1)):
            overrides = [*arguments.set, f"distill.seed={seed}"] if seed else arguments.set
            report = stillroom.run(recipe, overrides, overwrite=True).report
            for role, entry in (report["models"] | report["baselines"]).items():
                if entry["metrics"]:
                    results[role].append(entry)
        for role, entries in results.items():
            scores = [100 * entry["metrics"][report["task"]["metric"]] for entry in entries]
            seed_scores, last = ", ".join(f"{score:.2f}" for score in scores), entries[-1]
            cost = f"{last['latency_ms']:.2f} | {last['bytes'] / 1e6:.1f}" if "bytes" in last else " |"
            lines.append(f"| {name} | {role} | {statistics.fmean(scores):.2f} | {seed_scores} | {cost} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
