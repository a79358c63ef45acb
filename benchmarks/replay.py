"""How much forgetting replay removes, and how much of the domain gain it keeps, at equal steps.

python -m benchmarks.replay DATA [KEY=VALUE ...]

The domain is bug reports, and the replayed text is WikiText's validation file. Forgetting is measured on text that
is never trained on: WikiText's test file, and the Wikipedia passages of XQuAD, which have normal punctuation.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import stillroom

COLUMNS = {"bug reports": "loss", "WikiText": "wikitext/loss", "XQuAD": "xquad/loss"}
NEGLIGIBLE_WEIGHT = 1e-9
"""A source with this weight is evaluated but never sampled for training."""


def measure_losses(data_directory, run_directory, replay_settings, overrides):
    """Pretrain with `replay_settings`, and return the losses for `COLUMNS` before and after."""
    articles = json.loads((data_directory / "xquad/xquad.en.json").read_bytes())["data"]
    passages = [json.dumps(passage["context"]) for article in articles for passage in article["paragraphs"]]
    xquad_path = run_directory.with_name("xquad.jsonl")
    xquad_path.write_text("\n".join(passages))
    evaluation_files = {"wikitext": data_directory / "wikitext2_raw/wiki.test.raw", "xquad": xquad_path}
    corpus = {
        "files": str(data_directory / "gitbugs/*.csv"),
        "text": ["Summary", "Description"],
        "max_length": 128,
        "sources": {name: {"files": str(path), "weight": NEGLIGIBLE_WEIGHT} for name, path in evaluation_files.items()},
        "replay": {"files": str(data_directory / "wikitext2_raw/wiki.valid.raw"), **replay_settings},
        "heldout": 0.4,
    }
    recipe = {"output": str(run_directory), "model": "FacebookAI/roberta-base", "corpus": corpus}
    recipe["pretrain"] = {"steps": 160, "batch_tokens": 1024, "eval_tokens": 8192, "eval_every": 10**6}
    with contextlib.redirect_stdout(io.StringIO()):
        models = stillroom.run(recipe, overrides).report["models"]
    return ([models[role]["metrics"][key] for key in COLUMNS.values()] for role in ("base", "teacher"))


def main(data, *overrides):
    """Print held-out losses with and without replay, for the directory `data` and the recipe `overrides`."""
    with tempfile.TemporaryDirectory() as directory:
        base, no_replay = measure_losses(Path(data), Path(directory, "none"), {"weight": NEGLIGIBLE_WEIGHT}, overrides)
        _, with_replay = measure_losses(Path(data), Path(directory, "default"), {}, overrides)
    print(f"| Held-out loss | {' | '.join(COLUMNS)} |\n|---|---|---|---|")
    for name, row in {"before": base, "no replay": no_replay, "default replay": with_replay}.items():
        print(f"| {name} | {' | '.join(f'{loss:.3f}' for loss in row)} |")
    gain_fraction, *forgetting_fractions = np.subtract(with_replay, base) / np.subtract(no_replay, base)
    cells = " | ".join(f"{1 - fraction:.0%} of the forgetting removed" for fraction in forgetting_fractions)
    print(f"| | {gain_fraction:.0%} of the gain kept | {cells} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
