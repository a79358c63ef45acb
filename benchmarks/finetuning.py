"""Fine-tuning throughput of all-MiniLM-L6-v2 against the Trainer, with the same examples and batch size."""

import tempfile
from pathlib import Path

from benchmarks.results import BenchmarkResult, compute_tokens_per_second, measure_in_subprocess, run_recipe
from benchmarks.tasks import MINILM_L6, build_recipes
from stillroom.common.storage import StoragePath
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.types import load_trainable_task
from stillroom.tasks.windows import WindowDataset

CASES = ["banking77", "tag", "embed", "answer"]
STEPS = {"banking77": 53, "tag": 53, "embed": 13, "answer": 11}


def compute_tokens_per_example(stage_directory):
    """Return the mean number of tokens in a training example of the fine-tuning stage in `stage_directory`."""
    dataset = TaskDataset.load(StoragePath.parse(stage_directory / "examples"))
    task = load_trainable_task(dataset.config, stage_directory / "model")
    windows, *_ = WindowDataset.from_examples(task, [], dataset.train)
    return len(windows.ids) / len(dataset.train)


def generate_results(context, case):
    """Yield the examples per second on the task `case`, against the Trainer's fastest mode and its default."""
    task = build_recipes(context.data_directory, context.output_directory)[case]["task"]
    if case == "embed":
        task |= {"max_length": 64}
    task |= {"steps": STEPS[case], "eval_every": 1000}
    metric_name = f"Fine-tuning, {task['kind']}, examples/s"
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        run_recipe({"output": str(run_directory), "model": MINILM_L6, "task": task}, "--until", "finetune")
        tokens_per_example = compute_tokens_per_example(run_directory / "finetune")
        rate = compute_tokens_per_second(run_directory / "finetune") / tokens_per_example
        for name, mode, tune_malloc, target in [
            (metric_name, "length-grouped", True, 2),
            (f"{metric_name}, against the default", "padded", False, 2.5),
        ]:
            peer_tokens = measure_in_subprocess("finetune_peer", tune_malloc, run_directory=run_directory, mode=mode)
            yield BenchmarkResult.from_rates(name, rate, peer_tokens / tokens_per_example, f"Trainer, {mode}", target)
