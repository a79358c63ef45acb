"""Pretraining throughput of `stillroom run` against the Trainer, in real tokens per second."""

import tempfile
import timeit
from pathlib import Path

import torch

from benchmarks.results import (
    WARMUP_STEPS,
    BenchmarkResult,
    compute_tokens_per_second,
    measure_in_subprocess,
    read_metric_rows,
    run_recipe,
)
from stillroom.common.processor import has_native_bf16
from stillroom.common.storage import StoragePath
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.linear import compute_linear
from stillroom.models.source import ModelSource
from stillroom.pretrain.batching.shards import ShardIndex

SMALL_DIMENSIONS = {"layers": 4, "hidden": 256}
MODELS = {
    "bert-4x256": ({"architecture": "bert", **SMALL_DIMENSIONS, "tokenizer": "google-bert/bert-base-uncased"}, 0.15),
    "gpt2-4x256": ({"architecture": "gpt2", **SMALL_DIMENSIONS, "tokenizer": "openai-community/gpt2"}, None),
    "bert-base": ("google-bert/bert-base-uncased", 0.15),
    "modernbert-base": ("answerdotai/ModernBERT-base", 0.3),
}
CORPORA = {
    "gitbugs": {"files": "gitbugs/*.csv", "text": ["Summary", "Description"], "max_length": 512},
    "banking77": {"files": "banking77/train.csv", "max_length": 128},
    "chemprot": {"files": "chemprot/train.txt", "format": "jsonl", "max_length": 128},
}
CASES = [
    "bert-4x256,gitbugs",
    "bert-4x256,banking77",
    "gpt2-4x256,gitbugs",
    "bert-base,chemprot",
    "modernbert-base,chemprot",
]
TRAINING_ONLY_SETTINGS = {"schedule": "linear", "eval_every": 1000}
"""The timed steps then have no evaluation and no checkpoint, like the peers'. `wsd` saves one before it decays."""
FAST_MODES = ("length-grouped", "concatenated")
COMPILED_MODE = "concatenated, compiled"
"""Measured only for the small models, since compiling a base model takes minutes."""
TARGET_SPEEDUPS = {"bert-4x256": 4, "gpt2-4x256": 2.5, "bert-base": 2, "modernbert-base": 2}


def measure_peak_flops():
    """Return this machine's fp32 matrix-multiply FLOP/s with the faster of oneDNN and PyTorch's default BLAS."""
    inputs, weight = torch.randn(2048, 768), torch.randn(3072, 768)
    kernels = (lambda: compute_linear(inputs, weight), lambda: inputs @ weight.T)
    seconds = min(min(timeit.repeat(kernel, number=1, repeat=30)) for kernel in kernels)
    return 2 * len(inputs) * weight.numel() / seconds


def estimate_flops_per_token(run_directory, mask_rate):
    """Return the training FLOPs per token of the model and corpus in `run_directory`."""
    length = ShardIndex.load(StoragePath.parse(run_directory / "corpus")).token_weighted_mean_length
    dimensions = ModelDimensions.from_source(ModelSource(str(run_directory / "pretrain/model")))
    return dimensions.estimate_resources(mask_rate, length).flops_per_token


def generate_results(context, case):
    """Yield the throughput for `case`, which is MODEL,CORPUS."""
    model_name, corpus_name = case.split(",")
    model, mask_rate = MODELS[model_name]
    corpus = CORPORA[corpus_name] | {"files": str(context.data_directory / CORPORA[corpus_name]["files"])}
    is_small = not isinstance(model, str)
    shared_settings = {"batch_tokens": context.batch_tokens, "mask_rate": mask_rate}
    shared_settings["steps"] = WARMUP_STEPS + context.timed_steps + 1
    pretrain = shared_settings | TRAINING_ONLY_SETTINGS | {"eval_tokens": 1} | ({"dropout": 0.1} if is_small else {})
    title = f"Pretraining {model_name} on {corpus_name}"
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "run")
        recipe = {"output": str(output), "model": model, "corpus": corpus, "pretrain": pretrain}
        run_recipe(recipe, "--until", "pretrain")
        rate = compute_tokens_per_second(output / "pretrain")
        peak_gb = read_metric_rows(output / "pretrain")[-1]["memory/peak_gb"]

        def measure_peer(mode, tune_malloc=True, **overrides):
            paths = {"corpus": output / "corpus", "model": output / "pretrain/model"}
            return measure_in_subprocess("trainer_peer", tune_malloc, mode=mode, **paths | shared_settings | overrides)

        modes = (*FAST_MODES, COMPILED_MODE) if is_small else FAST_MODES
        peer_rate, peer_gb, mode = max((*measure_peer(mode), mode) for mode in modes)
        peer_name = f"Trainer, {mode}; {peer_gb:.1f} GB against our {peak_gb:.1f}"
        yield BenchmarkResult.from_rates(f"{title}, tokens/s", rate, peer_rate, peer_name, TARGET_SPEEDUPS[model_name])
        if is_small:
            padded_rate, _ = measure_peer("padded", tune_malloc=False, steps=WARMUP_STEPS + 4)
            metric_name = f"{title}, tokens/s, against the default"
            yield BenchmarkResult.from_rates(metric_name, rate, padded_rate, "Trainer, padded", 6)
        elif not has_native_bf16():
            flops, peak_flops = rate * estimate_flops_per_token(output, mask_rate), measure_peak_flops()
            cells = (f"{flops / 1e9:.0f}", f"{peak_flops / 1e9:.0f}, the fp32 peak", f"{flops / peak_flops:.0%}", "80%")
            yield BenchmarkResult(f"{title}, GFLOP/s", *cells, flops >= 0.8 * peak_flops)
