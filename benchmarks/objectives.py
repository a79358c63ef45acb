"""Held-out metrics of the other objectives, architectures and writing systems, on real text.

python -m benchmarks.objectives DATA OUTPUT CASE... [--set KEY=VALUE ...]
"""

import argparse
import json
import sysconfig
from pathlib import Path

import stillroom
from benchmarks.results import read_metric_rows

BERT = "google-bert/bert-base-uncased"


def build_recipes(data, output):
    """Return each case's recipe for the files in the directory `data`, and write derived inputs to `output`."""
    xquad = [str(data / f"xquad/xquad.{language}.json") for language in ("zh", "en")]
    articles = [article for file in xquad for article in json.loads(Path(file).read_bytes())["data"]]
    output.mkdir(parents=True, exist_ok=True)
    lines = (
        json.dumps({"text": paragraph["context"]}) + "\n" for article in articles for paragraph in article["paragraphs"]
    )
    (output / "passages.jsonl").write_text("".join(lines))
    bugs = {"files": str(data / "gitbugs/*.csv"), "text": ["Summary", "Description"], "max_length": 128}
    wiki = {"files": str(data / "wikitext2_raw/*"), "document": "line", "max_length": 128}
    short_run = {"batch_tokens": 1024, "eval_tokens": 16384, "eval_every": 1000}
    student = {"student": {"layers": 2, "hidden": 256}, "steps": 300, **short_run}
    code = {"files": f"{sysconfig.get_path('stdlib')}/*.py", "max_length": 256}
    return {
        "order": {"model": BERT, "corpus": wiki, "pretrain": {"pairs": "order", "steps": 100, **short_run}},
        "next": {"model": BERT, "corpus": bugs, "pretrain": {"pairs": "next", "steps": 30, **short_run}},
        "longer": {
            "model": "distilbert/distilroberta-base",
            "corpus": bugs | {"max_length": 1024},
            "pretrain": {"extend_positions": True, "steps": 30, **short_run, "batch_tokens": 2048},
        },
        "decoder": {
            "model": "distilbert/distilgpt2",
            "corpus": wiki,
            "pretrain": {"steps": 60, **short_run},
            "distill": student,
        },
        "decoder-no-teacher": {
            "model": "distilbert/distilgpt2",
            "corpus": wiki,
            "pretrain": {"steps": 60, **short_run},
            "distill": student | {"losses": {"logits": 0, "hidden": 0, "mlm": 1}},
        },
        "multilingual": {
            "model": "google-bert/bert-base-multilingual-cased",
            "corpus": {"files": str(output / "passages.jsonl"), "max_length": 128},
            "pretrain": {"steps": 10, **short_run, "eval_tokens": 2048},
            "task": {"kind": "answer", "train": xquad, "steps": 100, "batch_tokens": 1024, "eval_every": 1000},
            "export": {"precision": "fp32"},  # int8 fails the parity check after so few steps
        },
        "code": {"model": {"architecture": "gpt2"}, "corpus": code, "pretrain": {"steps": 300, **short_run}},
    }


def main():
    """Run each case that the command line names, and print its held-out metrics."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for name in arguments.cases:
        output = arguments.output / name.removesuffix("-no-teacher")  # reuses the pretraining of `decoder`
        result = stillroom.run(
            build_recipes(arguments.data, arguments.output)[name] | {"output": str(output)},
            arguments.set,
            overwrite=True,
        )
        for stage in result.models.keys() - {"export"}:
            before, *_, after = read_metric_rows(output / stage)
            print(name, stage, *(f"{key} {before[key]:.3f} -> {after[key]:.3f};" for key in after if "eval/" in key))


if __name__ == "__main__":
    main()
