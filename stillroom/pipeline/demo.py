"""`stillroom demo`: pretraining and distillation on the standard library's docstrings."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from stillroom.common.logs import create_console
from stillroom.pipeline.docstrings import iter_docstrings
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.runner import run_recipe

RECIPE = {
    "model": "distilbert/distilbert-base-uncased",
    "pretrain": {"steps": 80, "batch_tokens": 1024, "eval_tokens": 8192, "eval_every": 40},
    "distill": {
        "student": {"layers": 2, "hidden": 384},
        "steps": 200,
        "batch_tokens": 1024,
        "eval_tokens": 8192,
        "eval_every": 100,
    },
    "report": {
        "examples": [
            "If the key is missing, [MASK] an exception.",
            "Return a [MASK] of two integers.",
            "The first [MASK] must be a string.",
            "Close the [MASK] and release the lock.",
            "This is the base [MASK] for all errors.",
        ]
    },
}


def run_demo(output: str, overrides: list[str]) -> None:
    """Run the demo recipe with the `key=value` `overrides`, write to `output`, and print a comparison of the models."""
    console = create_console(sys.stdout)
    console.print(f"Adapting {RECIPE['model']} to Python's docstrings, then distilling it.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        corpus_path = Path(temporary_directory, "docstrings.jsonl")
        corpus_path.write_text("".join(json.dumps({"text": text}) + "\n" for text in iter_docstrings()))
        corpus = {"files": str(corpus_path), "max_length": 128}
        result = run_recipe(load_recipe(RECIPE | {"output": output, "corpus": corpus}, overrides))
    if result.report:
        _print_comparison(result.report, result.models["distill"], console)


def _print_comparison(report: dict[str, Any], student_directory: str, console: Console) -> None:
    table = Table("text", "before", "after", "student", box=None)
    for example in report["examples"]:
        table.add_row(example["text"], *(", ".join(tokens[:2]) for tokens in example["guesses"].values()))
    console.print("", table, "")
    teacher, student = report["models"]["teacher"], report["models"]["student"]
    size_ratio, speedup = teacher["bytes"] / student["bytes"], teacher["latency_ms"] / student["latency_ms"]
    console.print(f"The student is {size_ratio:.1f}x smaller and {speedup:.1f}x faster than its teacher. To load it:\n")
    console.print("    from transformers import pipeline")
    console.print(f'    fill = pipeline("fill-mask", {json.dumps(student_directory)})')
    console.print('    fill("Return a [MASK] of two integers.")')
