"""Tiny bundles of every encoder task type, and inputs for them."""

import json
import random
import shutil

import pytest

import stillroom
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.export.bundle_writer import write_bundle
from stillroom.export.settings import ExportSettings
from stillroom.inference.bundle import compute_checksums
from stillroom.tasks.examples import Example
from tests import synthetic_data

TASK_TYPES = ("classify", "tag", "embed", "answer", "fill")


def make_examples(task_type, count=12):
    """Return `count` inputs of uneven length for the task type `kind`. Those for `fill` have 0, 1 or 2 masks."""
    rng = random.Random(0)
    texts = [" ".join(synthetic_data.make_words(rng, rng.choice([1, 2, 2, 7, 30, 60]), 0)) for _ in range(count)]
    if task_type == "fill":
        masked = [f"[MASK] {text} [MASK]" if index % 2 else f"[MASK] {text}" for index, text in enumerate(texts)]
        return [Example(text) for text in [texts[0], *masked[1:]]]
    return [Example("w1 w2", text) if task_type in ("answer", "classify") else Example(text) for text in texts]


def copy_bundle(bundle, directory, **task_fields):
    """Copy `bundle` to `directory`, as if it had been trained with `task_fields`, such as `text=["title", "body"]`."""
    shutil.copytree(bundle, directory)
    config = json.loads((directory / "config.json").read_text())
    config["stillroom"] |= task_fields
    config["bundle"]["sha256"] = compute_checksums(directory, config)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """A directory with a bundle KIND for each task type, and its torch model in KIND-model."""
    directory = tmp_path_factory.mktemp("bundles")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stillroom.export.bundle_writer.MIN_PARITY_EXAMPLES", 0)
        for task_type in TASK_TYPES:
            synthetic_data.make_task_model(directory / f"{task_type}-model", "bert", task_type)
            Cleaner(CleaningSettings()).save(directory / f"{task_type}-model")
            model, examples = stillroom.load(directory / f"{task_type}-model"), make_examples(task_type)
            write_bundle(model, examples, examples, ExportSettings(precision="fp32"), directory / task_type)
    return directory
