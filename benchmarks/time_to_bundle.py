"""The time from 1,500 long bug reports to a bundle, with the recipe that `stillroom init` writes and MiniLM.

python -m benchmarks.time_to_bundle DATA OUTPUT [--checkout DIRECTORY] [--plan] [--set KEY=VALUE ...]

It uses only the commands of the checkout, so it also runs an earlier release. The task predicts the priority of
Hadoop's reports, and is scored on the other 1,003. `--plan` builds the corpus and prints the plan instead of training.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from benchmarks.adaptation_cases import TICKET_COUNT, read_csv, shuffle_records

MINILM_L6 = "sentence-transformers/all-MiniLM-L6-v2"
COLUMNS = ["Summary", "Description", "Priority"]


def write_tickets(data_directory, output_directory):
    """Write tickets.csv and test.csv from the gitbugs files in `data_directory` into `output_directory`."""
    rows = shuffle_records(read_csv(data_directory / "gitbugs/hadoop_bugs.csv"))
    for name, split in {"tickets.csv": rows[:TICKET_COUNT], "test.csv": rows[TICKET_COUNT:]}.items():
        with (output_directory / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(split)


def complete_recipe(path):
    """Enable the suggested task in the recipe at `path`, and give it MiniLM and the test file."""
    recipe = yaml.safe_load(path.read_text().replace("# task:", "task:"))
    recipe |= {"model": MINILM_L6, "task": recipe["task"] | {"test": "test.csv"}}
    path.write_text(yaml.safe_dump(recipe))


def print_results(run_directory, start_time):
    """Print the seconds and the trained tokens of each stage in `run_directory` since `start_time`, and the scores."""
    manifests = {path.parent: json.loads(path.read_text()) for path in run_directory.glob("*/manifest.json")}
    previous_time = start_time
    for directory, manifest in sorted(manifests.items(), key=lambda item: item[1]["finished"]):
        metrics_path, token_count = directory / "metrics.jsonl", 0
        if metrics_path.exists():
            token_count = json.loads(metrics_path.read_text().splitlines()[-1])["train/tokens"]
        print(f"{directory.name:20} {manifest['finished'] - previous_time:7,.0f} s {token_count:12,.0f} tokens")
        previous_time = manifest["finished"]
    print(f"To the bundle: {manifests[run_directory / 'export']['finished'] - start_time:,.0f} s")
    report = json.loads((run_directory / "report.json").read_text())
    for role, entry in (report["models"] | report["baselines"]).items():
        print(role, {name: round(value, 4) for name, value in entry["metrics"].items()})


def main():
    """Run `init` and then `run` or `plan` of the checkout that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path, help="a new directory")
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--plan", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    output, environment = arguments.output.resolve(), os.environ | {"PYTHONPATH": str(arguments.checkout.resolve())}

    def run_command(*words):
        subprocess.run([sys.executable, "-m", "stillroom", *words], cwd=output, env=environment, check=True)

    output.mkdir(parents=True)
    write_tickets(arguments.data, output)
    run_command("init", "tickets.csv")
    [recipe_path] = output.glob("*.yaml")
    complete_recipe(recipe_path)
    overrides, start_time = ["output=run", *arguments.set], time.time()
    if arguments.plan:
        run_command("run", recipe_path, *overrides, "--until", "corpus")
        run_command("plan", recipe_path, *overrides)
    else:
        run_command("run", recipe_path, *overrides)
        print_results(output / "run", start_time)


if __name__ == "__main__":
    main()
