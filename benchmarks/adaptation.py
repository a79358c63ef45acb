"""Scores of teachers with and without adaptation, beside their peers. It uses a GPU if there is one, and no Ray.

python -m benchmarks.adaptation DATA OUTPUT CASE:VARIANT[:KEY=VALUE,...]... [--model NAME] [--seeds 3] [--jobs 1]

A VARIANT is `unadapted`, `adapted`, `tfidf`, `setfit` or `direct`. KEY=VALUE overrides the recipe, `model` included.
Each result is appended to OUTPUT/results.jsonl as it ends, and the trials start seed by seed in the given order.
Choose settings by `dev`, which is cut from the training data. `validation` is what a run itself selects a teacher by.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import stillroom
from benchmarks.adaptation_cases import write_case
from benchmarks.adaptation_peers import PEERS
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.training.metrics import BEST_METRICS_FILE, SELECTION_METRIC_KEY, read_metrics
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel

MINILM_L6 = "sentence-transformers/all-MiniLM-L6-v2"


def initialize_process():
    """Make this process the only rank of its own process group."""
    os.environ.update(RANK="0", WORLD_SIZE="1")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def train_teacher(pipeline):
    """Run the corpus, pretraining and fine-tuning stages of `pipeline`. Return each stage's steps and tokens."""
    if corpus := pipeline.corpus_stage:
        corpus.directory.begin({})
        corpus.build_corpus()
        corpus.directory.finish()
    work = {}
    for name in ("pretrain", "finetune"):
        if stage := pipeline.training_stages.get(name):
            run_worker(stage.prepare_job(), RecordingChannel())
            stage.directory.finish()
            *_, last_row = read_metrics(stage.output_directory)
            work[name] = [last_row["step"], last_row["train/tokens"]]
    return work


def run_trial(arguments, trial, seed):
    """Return the result of `trial`, a CASE:VARIANT[:OVERRIDES] string, with `seed` and the command's `arguments`."""
    case, variant, *overrides = trial.split(":", 2)
    overrides = overrides[0].split(",") if overrides else []
    result, start_time = {"trial": trial, "seed": seed}, time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        sections, test_path = write_case(case, arguments.data, Path(directory, "data"))
        recipe = {"output": f"{directory}/run", "model": arguments.model, "seed": seed, "task": sections["task"]}
        recipe["compute"] = {"compile": False, "fast_path": arguments.fast_path}
        adaptation = {"corpus": sections["corpus"], "pretrain": {}} if variant == "adapted" else {}
        pipeline = Pipeline.from_recipe(load_recipe(recipe | adaptation, overrides))
        test_pipeline = Pipeline.from_recipe(
            load_recipe(recipe, [*_select_task_keys(overrides), f"task.test={test_path}"])
        )
        dataset, test_examples = pipeline.task_data.dataset, test_pipeline.task_data.dataset.test
        if variant in PEERS:
            predict_labels = PEERS[variant](pipeline.recipe.model, dataset.train + dataset.validation, seed)
            task, predict = pipeline.training_stages["finetune"].task, partial(_predict_with_peer, predict_labels)
        elif variant == "tfidf":
            task = pipeline.training_stages["finetune"].task
            predict = partial(task.predict_baseline, dataset.train)
        else:
            result |= train_teacher(pipeline) | {"max_length": dataset.config.max_length}
            if (best_path := pipeline.output / "finetune" / BEST_METRICS_FILE).exists():
                result["validation"] = best_path.read_json()[SELECTION_METRIC_KEY]
            predictor = stillroom.load(f"{directory}/run/finetune/model")
            task, predict = predictor.task, predictor.predict_cleaned
        for split, examples in {"dev": dataset.test, "test": test_examples}.items():
            if split in arguments.splits:
                result[split] = task.compute_metrics(examples, predict(examples)).metrics
    return result | {"seconds": round(time.perf_counter() - start_time)}


def _select_task_keys(overrides):
    return [override for override in overrides if override.startswith("task.")]


def _predict_with_peer(predict_labels, examples):
    return [{"label": label, "score": 1.0} for label in predict_labels(examples)]


def format_table(results, splits):
    """Return a Markdown table with each trial's mean primary metric in `results`, and each seed's, for `splits`."""
    results_by_trial = defaultdict(list)
    for result in results:
        results_by_trial[result["trial"]].append(result)
    lines = [f"| Trial | {' | '.join(splits)} |", "|---" * (len(splits) + 1) + "|"]
    for trial, trial_results in sorted(results_by_trial.items()):
        cells = [trial]
        for split in splits:
            scores = [100 * next(iter(result[split].values())) for result in trial_results]
            cells.append(f"{statistics.fmean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main():
    """Run the trials that the command line names, and print their scores."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("trials", nargs="+")
    parser.add_argument("--model", default=MINILM_L6, help="a Hub name or a directory")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="the number of trials that run at once")
    parser.add_argument("--splits", nargs="+", default=["dev", "test"], choices=["dev", "test"])
    parser.add_argument("--fast-path", action="store_true", help="on a GPU, use static shapes and CUDA graphs")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = []
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), initialize_process) as pool:
        trials = {
            pool.submit(run_trial, arguments, trial, seed): trial
            for seed in range(arguments.seeds)
            for trial in arguments.trials
        }
        for future in as_completed(trials):
            if error := future.exception():
                print(f"{trials[future]} failed:", *traceback.format_exception(error), flush=True)
                continue
            results.append(future.result())
            with (arguments.output / "results.jsonl").open("a") as file:
                print(json.dumps(results[-1]), file=file)
    print(format_table(results, arguments.splits))


if __name__ == "__main__":
    main()
