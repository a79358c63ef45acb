"""Training speed on one GPU, beside the Hugging Face Trainer. It needs no Ray and no network.

python -m benchmarks.gpu [CASE...]

Models have random weights and read generated text. The processes of one group import, compile and warm up side by side,
and are then timed one at a time while the others wait.
"""

import argparse
import csv
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from benchmarks import gpu_processes
from benchmarks.results import BenchmarkResult
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.model_io import build_config
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.run_context import RunContext
from stillroom.training.settings import ComputeSettings
from stillroom.training.tracking.terminal import Terminal
from testing import synthetic

STILLROOM = "Stillroom"
BERT_BASE = ModelDimensions("bert", 12, 768, 12, 3072, 30522, 512, False)
PRETRAINING_CASES = {
    # The dimensions, masking rate, tokens in a step, and timed steps.
    "modernbert-base": (ModelDimensions("modernbert", 22, 768, 12, 1152, 50368, 1024, False), 0.3, 32768, 25),
    "bert-base": (BERT_BASE, 0.15, 32768, 40),
    "bert-4x256": (ModelDimensions("bert", 4, 256, 4, 1024, 30522, 512, False), 0.15, 32768, 120),
}
CASE_GROUPS = [("modernbert-base", "finetune", "distill"), ("bert-base", "bert-4x256")]
"""Each group fits in 80 GB."""
TARGET_SPEEDUPS = {"modernbert-base": 2, "bert-base": 2, "bert-4x256": 4, "finetune": 4, "distill": 4}
PRETRAINING_WARMUP_STEPS = 8
TASK_WARMUP_STEPS = 100
TIMED_PEER_TASK_STEPS = 200
LABEL_COUNT = 77
UNINTERRUPTED = {"eval_every": 10**6, "checkpoint_every": 10**6, "schedule": "linear"}


@dataclass(frozen=True)
class TimingBarrier:
    """Lets a warmed-up process wait, through files at `path`, until it is the only one running."""

    path: Path

    def wait(self):
        """Block until this process is started. Later calls return at once."""
        if not self.path.with_suffix(".started").exists():
            torch.cuda.empty_cache()
            self.path.with_suffix(".ready").touch()
            while not self.path.with_suffix(".started").exists():
                time.sleep(0.05)


def prepare_pretraining(case, directory):
    """Return the measurements of a pretraining `case` by name. Lengths are long-tailed, as in bug reports."""
    dimensions, mask_rate, batch_tokens, timed_steps = PRETRAINING_CASES[case]
    steps, max_length = PRETRAINING_WARMUP_STEPS + timed_steps + 2, dimensions.max_length
    lengths = np.random.default_rng(0).lognormal(np.log(max_length / 4), 1, 4 * steps * batch_tokens // max_length)
    lengths = lengths.clip(8, max_length).astype(int).tolist()
    corpus = synthetic.write_corpus(directory / "corpus", lengths, lengths[:50], dimensions.vocab_size)
    settings = {"steps": steps, "batch_tokens": batch_tokens, "mask_rate": mask_rate, **UNINTERRUPTED}
    job = synthetic.make_pretrain_job(directory / "run", corpus, dimensions, **settings)
    build_config(None, dimensions, directory / "corpus/tokenizer", 0.0).save_pretrained(directory)
    mode, compute = "concatenated, compiled", ComputeSettings(compile="always")
    return {
        STILLROOM: partial(gpu_processes.measure_stillroom, job, PRETRAINING_WARMUP_STEPS, compute),
        mode: partial(gpu_processes.measure_trainer_pretraining, job, directory, mode, PRETRAINING_WARMUP_STEPS),
    }


def prepare_task(stage, directory):
    """Return the measurements for BERT-base's `stage` by name, on 10,000 texts with the lengths of support queries."""
    rng = np.random.default_rng(0)
    with (directory / "train.csv").open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for index, length in enumerate(rng.lognormal(np.log(12), 0.55, 10_000).clip(2, 90).astype(int)):
            writer.writerow(
                [" ".join(f"w{word}" for word in rng.integers(3000, size=length)), f"c{index % LABEL_COUNT}"]
            )
    config = BertConfig(id2label={index: f"c{index}" for index in range(LABEL_COUNT)}, pad_token_id=synthetic.PAD)
    teacher = synthetic.write_model(directory / "teacher", AutoModelForSequenceClassification.from_config(config)).name
    recipe = {"output": str(directory / "run"), "model": teacher}
    recipe["task"] = {"kind": "classify", "train": str(directory / "train.csv"), **UNINTERRUPTED}
    if stage == "distill":
        recipe["task"] = {"kind": "classify", "train": str(directory / "train.csv"), "finetune": False}
        recipe["distill"] = {"student": {"layers": 4, "hidden": 384}, **UNINTERRUPTED}
    pipeline = Pipeline.from_recipe(load_recipe(recipe))
    if stage == "distill":
        with (directory / "log").open("w") as log:
            pipeline.stages["finetune"].run(RunContext(pipeline.recipe.compute, Terminal(log)))
    job = replace(pipeline.training_stages[stage].prepare_job(), chance_level_loss=None)
    config.update(job.workload.dimensions.config_entries)
    config.save_pretrained(directory)
    measurements = {STILLROOM: partial(gpu_processes.measure_stillroom, job, TASK_WARMUP_STEPS, ComputeSettings())}
    peer_arguments = (job, directory, teacher if stage == "distill" else None)
    for mode in ("length-grouped", "length-grouped, compiled with CUDA graphs"):
        steps = (TASK_WARMUP_STEPS + TIMED_PEER_TASK_STEPS, TASK_WARMUP_STEPS)
        measurements[mode] = partial(gpu_processes.measure_trainer_task, *peer_arguments, mode, *steps)
    return measurements


def run_case_group(cases, directory):
    """Return the tokens per second of each measurement of `cases`, by case and name."""
    rates = {case: {} for case in cases}
    with ProcessPoolExecutor(16, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        running = []
        for case in cases:
            (directory / case).mkdir()
            prepare = prepare_pretraining if case in PRETRAINING_CASES else prepare_task
            for name, measure in prepare(case, directory / case).items():
                barrier = TimingBarrier(directory / f"barrier-{len(running)}")
                running.append((case, name, barrier, executor.submit(measure, barrier.wait)))
        while not all(barrier.path.with_suffix(".ready").exists() or future.done() for *_, barrier, future in running):
            time.sleep(0.2)
        for case, name, barrier, future in running:
            barrier.path.with_suffix(".started").touch()
            if error := future.exception():
                print(f"{case}, {name}: failed with {error.__cause__ or error}", flush=True)
            else:
                rates[case][name] = future.result()
                print(f"{case}, {name}: {future.result():,.0f} tokens/s", flush=True)
    return rates


def main():
    """Run the cases on the command line, and print a table row for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=TARGET_SPEEDUPS)
    requested_cases = parser.parse_args().cases or list(TARGET_SPEEDUPS)
    rates = {}
    for group in CASE_GROUPS:
        with tempfile.TemporaryDirectory() as directory:
            rates |= run_case_group([case for case in group if case in requested_cases], Path(directory))
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    failed_cases = []
    for case, rates_by_name in rates.items():
        rate = rates_by_name.pop(STILLROOM, None)
        if rate is None or not rates_by_name:
            failed_cases.append(case)
            continue
        mode = max(rates_by_name, key=rates_by_name.get)
        arguments = (rate, rates_by_name[mode], f"Trainer, {mode}", TARGET_SPEEDUPS[case])
        print(BenchmarkResult.from_rates(f"{case}, tokens/s", *arguments).format_with_target())
    if failed_cases:
        sys.exit(f"No comparison for {', '.join(failed_cases)}")


if __name__ == "__main__":
    main()
