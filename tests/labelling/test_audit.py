import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest

import stillroom
from stillroom.common.errors import UserError
from stillroom.labelling.out_of_fold import score_given_labels
from tests.command_helpers import PRIVATE_EMAIL, call_main
from tests.synthetic_data import make_task_section, make_words, write_jsonl, write_table

WRONG_INDICES = {7, 32, 60}
SCRATCH_MODEL = {"layers": 1, "hidden": 64}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_rows(labels):
    """Return 90 (text, label) rows on three topics, of which those at `WRONG_INDICES` have another topic's label."""
    rng = random.Random(0)
    return [
        (" ".join([f"w{index % 3}"] * 3 + make_words(rng, 3)), labels[(index + (index in WRONG_INDICES)) % 3])
        for index in range(90)
    ]


def audit_task(task, **options):
    return stillroom.audit_labels({"output": "run", "model": SCRATCH_MODEL, "task": task}, **options)


def test_command_lists_flipped_labels_first(bundles):
    rows = [(f"{text} {PRIVATE_EMAIL}", label) for text, label in make_rows("abc")]
    write_table(Path("a.csv"), ["text", "label"], [*rows, ("w1 w5", "rare"), ("w2 w7", "")])
    recipe = {"output": "run", "model": str(bundles / "fill-model"), "task": {"kind": "classify", "train": "a.csv"}}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    assert call_main("labels", "audit", "recipe.yaml", "-o", "audit.csv", "--json", "audit.json") == 0
    with Path("audit.csv").open(newline="") as file:
        suspects = list(csv.DictReader(file))
    expected = {(index + 2, "abc"[index % 3]) for index in WRONG_INDICES}
    assert {(int(row["line"]), row["suggested_label"]) for row in suspects[:3]} == expected
    assert len(suspects) < 10 and PRIVATE_EMAIL not in str(suspects) and not Path("run").exists()
    assert "1 examples are not ranked" in str(json.loads(Path("audit.json").read_text())["notes"])
    assert [call_main("labels", "audit", "recipe.yaml", "-o", name) for name in ("a.csv", "recipe.yaml")] == [2, 2]


@pytest.mark.parametrize(
    ("kind", "labels"), [("classify", ["a", "a;b", "b;c"]), ("classify", [0.5, 10.5, 20.5]), ("embed", "abc")]
)
def test_wrong_lists_numbers_and_groups_are_ranked_first(kind, labels):
    task = {"kind": kind, "train": write_table(Path("a.csv"), ["text", "label"], make_rows(labels))}
    suspects = audit_task(task | ({"separator": ";"} if "a;b" in labels else {}), count=3)["suspects"]
    assert {row["line"] - 2 for row in suspects} == WRONG_INDICES


def test_missed_entity_is_ranked_first(tmp_path):
    task = make_task_section("tag", tmp_path)
    records = [json.loads(line) for line in Path(task["train"]).read_text().splitlines()]
    records[4]["tags"] = ["O"] * len(records[4]["tags"])
    write_jsonl(Path(task["train"]), records)
    [suspect] = audit_task(task, count=1)["suspects"]
    assert (suspect["line"], suspect["label"], suspect["suggested_label"]) == (5, "w1 (O)", "w1 (B)")


def test_random_labels_are_not_memorized():
    """There are more features than rows, so a classifier agrees with every label that it was fitted on."""
    features = np.random.default_rng(0).normal(size=(90, 200))
    assert (score_given_labels(features, np.arange(90) % 3, np.arange(90) % 5).scores > 0.5).mean() > 0.5


@pytest.mark.parametrize(
    ("name", "size", "message"), [("answer", 30, "classes, numbers and tags"), ("one", 9, "needs 20")]
)
def test_unsuitable_task_is_rejected(tmp_path, name, size, message):
    with pytest.raises(UserError, match=message):
        audit_task(make_task_section(name, tmp_path, size))
