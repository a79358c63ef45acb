"""The time and peak memory of one training step on one long byte sequence.

python -m benchmarks.long_input [length] [depth] [transformers] [book DATA]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig

import stillroom
from benchmarks.results import read_metric_rows
from stillroom.models.architectures.reformer import REFORMER
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.model_io import create_model
from stillroom.training.malloc_tuning import CPU_WORKER_ENVIRONMENT
from stillroom.training.memory import get_peak_memory_bytes
from testing.launcher import read_step_metrics, run_distributed, train_job
from testing.synthetic import make_pretrain_job, write_corpus, write_model

THREAD_COUNT = psutil.cpu_count(logical=False)
BYTE_VOCAB_SIZE = 261
BOOK_LENGTH = 1 << 20
MAX_LENGTHS = {"full": 1 << 14, "windowed": 1 << 16, "hashed": 1 << 18}


def build_config(attention, length, layer_count):
    """Return the model config for `attention`, a key of `MAX_LENGTHS`."""
    if attention == "hashed":
        dimensions = ModelDimensions("reformer", layer_count, 256, 4, 512, BYTE_VOCAB_SIZE, length, False)
        entries = REFORMER.build_config_entries(dimensions) | dict.fromkeys(REFORMER.dropout_keys, 0.0)
    else:
        dimensions = ModelDimensions("modernbert", layer_count, 256, 4, 384, BYTE_VOCAB_SIZE, length, False)
        layer_type = "full_attention" if attention == "full" else "sliding_attention"
        entries = {"max_position_embeddings": length, "layer_types": [layer_type] * layer_count}
        entries |= {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    entries = dimensions.config_entries | entries | {"vocab_size": BYTE_VOCAB_SIZE}
    return AutoConfig.for_model(dimensions.model_type, **entries)


def format_cost(row):
    """Return the step time and peak memory in the metrics `row`."""
    return f"{row['speed/step_seconds']:.1f} s, {row['memory/peak_gb']:.2f} GB"


def measure_step(attention, length, layer_count=6):
    """Return the formatted cost of a step on `length` tokens."""
    with tempfile.TemporaryDirectory() as directory:
        corpus = write_corpus(Path(directory, "corpus"), [length], vocab_size=BYTE_VOCAB_SIZE, shards=1)
        model = write_model(Path(directory, "model"), create_model(build_config(attention, length, layer_count)))
        steps = 2 if length < 1 << 14 else 1
        job = make_pretrain_job(
            Path(directory, "stage"), corpus, model, steps=steps, batch_tokens=length, mask_rate=0.3
        )
        train_job(job, threads=THREAD_COUNT, activation_checkpointing=False)
        return format_cost(read_step_metrics(job)[-1])


def measure_hf_reformer_step(length):
    """Return the formatted cost of a forward and backward pass of transformers' Reformer on `length` tokens."""
    model = create_model(build_config("hashed", length, 6)).train()
    ids = torch.randint(5, BYTE_VOCAB_SIZE, (1, length))
    start = time.perf_counter()
    model(ids, labels=ids).loss.backward()
    seconds = time.perf_counter() - start
    return format_cost({"speed/step_seconds": seconds, "memory/peak_gb": get_peak_memory_bytes("cpu") / 1e9})


def measure_book(data_directory):
    """Print the cost of a `stillroom.run` step on `BOOK_LENGTH` tokens of WikiText from `data_directory`."""
    text = "".join(path.read_text() for path in sorted(data_directory.glob("wikitext2_raw/*")))
    text = text.encode("ascii", "ignore").decode()
    with tempfile.TemporaryDirectory() as directory:
        for index in range(2):
            start = index * BOOK_LENGTH
            # Two special tokens, and two brackets that keep the cleaner from trimming whitespace.
            Path(directory, f"{index}.txt").write_text(f"<{text[start : start + BOOK_LENGTH - 4]}>")
        corpus = {"files": f"{directory}/*.txt", "document": "file", "max_length": BOOK_LENGTH}
        recipe = {
            "output": f"{directory}/run",
            "model": {"architecture": "reformer", "layers": 6, "hidden": 256},
            "corpus": corpus | {"redact": False, "mail": False},
            "vocabulary": {"kind": "bytes"},
            "pretrain": {"steps": 1, "batch_tokens": BOOK_LENGTH},
        }
        stillroom.run(recipe, until="pretrain")
        row = read_metric_rows(f"{directory}/run/pretrain")[-1]
    print(f"\nOne sequence of {row['train/tokens']:,} tokens: {format_cost(row)}")


def main():
    """Print the table of each part that the command line names."""
    parts = sys.argv[1:] or ["length", "depth", "transformers"]
    os.environ.update(CPU_WORKER_ENVIRONMENT)
    if "length" in parts:
        print("\n| Tokens | Full | Windowed | Hashed, reversible |\n|---|---|---|---|")
        for length in (1 << exponent for exponent in range(10, 19, 2)):
            cells = (measure_step(name, length) if length <= limit else "" for name, limit in MAX_LENGTHS.items())
            print(f"| {length:,} | {' | '.join(cells)} |", flush=True)
    if "depth" in parts:
        print("\n| Layers, at 16,384 tokens | Windowed | Hashed, reversible |\n|---|---|---|")
        for layer_count in (2, 6, 12, 24):
            cells = (measure_step(name, 1 << 14, layer_count) for name in ("windowed", "hashed"))
            print(f"| {layer_count} | {' | '.join(cells)} |", flush=True)
    if "transformers" in parts:
        [cost] = run_distributed(1, measure_hf_reformer_step, 1 << 16, threads=THREAD_COUNT)
        print(f"\ntransformers' Reformer at 65,536 tokens: {cost}")
    if "book" in parts:
        measure_book(Path(parts[-1]))


if __name__ == "__main__":
    main()
