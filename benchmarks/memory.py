"""The memory that `stillroom plan` predicts for a worker, against the peak that `stillroom run` reaches.

python -m benchmarks.memory DATA [CASE ...]
"""

import contextlib
import io
import re
import sys
import tempfile

import stillroom
from benchmarks.results import read_metric_rows
from stillroom.pipeline.plan import show_plan
from stillroom.pipeline.recipe import load_recipe

SMALL_BERT = "model={architecture: bert, layers: 4, hidden: 256, tokenizer: google-bert/bert-base-uncased}"
DISTILBERT = "model=distilbert/distilbert-base-uncased"
CASES = {
    "4x256 BERT, dropout": [SMALL_BERT, "pretrain={steps: 12, batch_tokens: 4096, dropout: 0.1}"],
    "4x256 ModernBERT, new tokenizer": ["model={}", "pretrain={steps: 12}"],
    "DistilBERT": [DISTILBERT, "pretrain={steps: 5}"],
    "DistilBERT, ZeRO 1": [DISTILBERT, "pretrain={steps: 3}", "compute={workers: 2}"],
    "DistilBERT, ZeRO 2": [DISTILBERT, "pretrain={steps: 3}", "compute={workers: 2, zero: 2}"],
    "DistilBERT, ZeRO 3": [DISTILBERT, "pretrain={steps: 3}", "compute={workers: 2, zero: 3}"],
    "ModernBERT-base, activation checkpointing": [
        "model=answerdotai/ModernBERT-base",
        "pretrain={steps: 2, batch_tokens: 1024}",
        "compute.activation_checkpointing=true",
    ],
    "2x384 student of DistilBERT": [DISTILBERT, "distill={steps: 6}"],
    "BERT-base": ["model=google-bert/bert-base-uncased", "pretrain={steps: 3}"],
    "RoBERTa-base, ZeRO 3": ["model=FacebookAI/roberta-base", "pretrain={steps: 2}", "compute={workers: 2, zero: 3}"],
    "8x512 BERT, 4 micro-batches": [
        "model={architecture: bert, layers: 8, hidden: 512}",
        "pretrain={steps: 4}",
        "compute.micro_batch_tokens=512",
    ],
    "6x384 ModernBERT, ZeRO 2": [
        "model={layers: 6, hidden: 384}",
        "pretrain={steps: 6, batch_tokens: 8192}",
        "compute={workers: 2, zero: 2}",
    ],
}


def main(data_directory, *case_names):
    """Print planned and measured memory for `case_names` (default: all) on gitbugs in `data_directory`."""
    print("| Run | Planned GB | Measured GB | Error |\n|---|---|---|---|")
    for name in case_names or CASES:
        stage = "distill" if "student" in name else "pretrain"
        overrides = [*CASES[name], f"{stage}.eval_tokens=2048"]
        with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()) as stdout:
            recipe = {
                "output": output,
                "corpus": {"files": f"{data_directory}/gitbugs/Sea*.csv", "text": "Description"},
            }
            stillroom.run(recipe, overrides, until=stage)
            show_plan(load_recipe(recipe, overrides), None, None, None)
            measured_gb = read_metric_rows(f"{output}/{stage}")[-1]["memory/peak_gb"]
        planned_gb = float(re.search(r"([\d.]+) GB .*chosen", stdout.getvalue())[1])
        print(f"| {name} | {planned_gb:.2f} | {measured_gb:.2f} | {planned_gb / measured_gb - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
