"""Recognizes the examples that a model's run has stored."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

from stillroom.common.run_layout import find_owning_run
from stillroom.common.storage import StoragePath
from stillroom.data.overlap import normalize_text
from stillroom.tasks.dataset import load_examples
from stillroom.tasks.task import Task


def find_run_directory(model_name: str) -> Path | None:
    """Return the output directory of the local run that holds the model or bundle `model_name`, if there is one."""
    return find_owning_run(Path(model_name).expanduser() / "config.json")


def hash_texts(texts: Iterable[str]) -> int:
    """Return a key of the cleaned `texts` of one input, which ignores letter case, spacing and punctuation."""
    return xxhash.xxh3_64_intdigest(" ".join(map(normalize_text, texts)).encode())


def hash_run_examples(run_directory: Path | None, splits: Iterable[str], task: Task) -> set[int]:
    """Return `hash_texts` of each input of `task` in the `splits` of the run in `run_directory`."""
    keys: set[int] = set()
    for split in splits:
        if run_directory and (path := run_directory / f"finetune/examples/{split}.jsonl").exists():
            for example in load_examples(StoragePath.parse(str(path))):
                keys.update(map(hash_texts, [example.texts] if task.reads_pairs else zip(example.texts)))
    return keys
