import csv
import json
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stillroom
from stillroom.common.errors import UserError
from stillroom.common.run_layout import FINGERPRINT_FILE, OUTPUT_MARKER
from stillroom.common.storage import StoragePath
from stillroom.labelling.selection import select_representatives
from stillroom.tasks.dataset import write_examples
from stillroom.tasks.examples import Example
from tests.command_helpers import PRIVATE_EMAIL, call_main
from tests.synthetic_data import LABELS, make_words, write_jsonl, write_table
from tests.tasks.dataset_helpers import read_unsplit

TEXTS = [" ".join(make_words(random.Random(index), 8)) for index in range(200)]


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_rows(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def test_selection_takes_one_row_of_each_cluster():
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(5), [80, 5, 5, 5, 5])
    features = np.eye(5)[clusters] + 0.01 * rng.normal(size=(100, 5))
    assert clusters[select_representatives(features, np.ones(100), 5, seed=0)].tolist() == [0, 1, 2, 3, 4]


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=20), st.integers(1, 25))
def test_selection_returns_distinct_rows_even_if_features_repeat(values, count):
    indices = select_representatives(np.array(values, float)[:, None], np.zeros(len(values)), count, seed=0)
    assert len(set(indices)) == len(indices) == min(count, len(values))


@pytest.mark.parametrize("model_name", ["classify", "classify-model"])
def test_suggestions_are_uncertain_distinct_and_redacted(bundles, model_name):
    texts = [f"={text} {PRIVATE_EMAIL}" for text in TEXTS]
    write_table(Path("pool.csv"), ["id", "text"], enumerate([*texts, *texts, ""]))
    arguments = ["pool.csv", "-n", 8, "-o", "next.csv", "--keep", "id", "--json", "next.json"]
    assert call_main("labels", "suggest", bundles / model_name, *arguments) == 0
    rows, predictions = read_rows("next.csv"), stillroom.load(bundles / model_name)(texts, top=2)
    margins = np.array([np.subtract(*prediction["scores"].values()) for prediction in predictions])
    indices = [int(row["id"]) for row in rows]
    assert len(set(indices)) == 8 and margins[indices].max() <= np.sort(margins)[39] + 1e-6
    for index, row in zip(indices, rows, strict=True):
        assert (row["text"], row["label"], int(row["line"])) == (f"'={TEXTS[index]} [EMAIL]", "", index + 2)
        assert row["guess"].lstrip("'") == predictions[index]["label"]
    counts = json.loads(Path("next.json").read_text())["rows"]
    assert counts == {"read": 401, "unusable": 1, "labelled": 0, "duplicate": 200}


def test_output_has_training_columns_and_omits_labelled_texts(bundles):
    model = shutil.copytree(bundles / "classify-model", Path("run/finetune/model"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"stillroom": {"kind": "classify", "text": ["title", "body"]}})
    )
    Path("run", OUTPUT_MARKER).touch()
    Path("run/finetune", FINGERPRINT_FILE).write_text(json.dumps({"given": {"task.label": ["intent"]}}))
    write_examples(StoragePath.parse("run/finetune/examples/test.jsonl"), [Example(f"w1\n\n{TEXTS[0]}", label="high")])
    write_table(Path("pool.csv"), ["title", "body"], [("w1", text) for text in TEXTS[:5]])
    write_table(Path("done.csv"), ["title", "body"], [("W1", TEXTS[1])])
    stillroom.suggest_labels(model, "pool.csv", 10, "next.csv", exclude="done.csv")
    rows = read_rows("next.csv")
    assert list(rows[0])[:3] == ["title", "body", "intent"] and {row["body"] for row in rows} == set(TEXTS[2:5])

    stillroom.suggest_labels(model, "pool.csv", 10, "next.csv")
    write_table(Path("next.csv"), list(rows[0]), [(row | {"intent": "high"}).values() for row in rows])
    with pytest.raises(UserError, match="has labels"):
        stillroom.suggest_labels(model, "pool.csv", 10, "next.csv")
    assert read_rows("next.csv")[0]["intent"] == "high"


@pytest.mark.parametrize("task_type", ["classify", "tag", "answer"])
def test_accepted_label_studio_predictions_are_read_back_as_labels(bundles, task_type):
    inputs = [{"question": "w1", "context": text} if task_type == "answer" else {"text": text} for text in TEXTS[:30]]
    write_jsonl(Path("pool.jsonl"), inputs)
    stillroom.suggest_labels(bundles / task_type, "pool.jsonl", 25, "tasks.json")
    tasks = json.loads(Path("tasks.json").read_text())
    interface = ElementTree.parse("tasks.interface.xml")
    result = next(result for task in tasks for result in task["predictions"][0]["result"])
    assert interface.find(f"*[@name='{result['from_name']}']").get("toName") == result["to_name"]
    assert interface.find(f"Text[@name='{result['to_name']}']").get("value")[1:] in tasks[0]["data"]
    exported = [{"data": task["data"], "annotations": task["predictions"]} for task in tasks]
    Path("export.json").write_text(json.dumps(exported))
    model = stillroom.load(bundles / task_type)
    examples = read_unsplit("export.json", task_type, finetune=False, model_config=model.task.config).train
    assert len(examples) == 25
    assert model.task.compute_metrics(examples, model(examples)).score == 1
    if task_type == "classify":
        assert [choice.get("value") for choice in interface.iter("Choice")] == LABELS


@pytest.mark.parametrize(
    ("model_name", "output"), [("embed", "a.xlsx"), ("fill-model", "a.parquet"), ("fill", "a.json")]
)
def test_model_without_labels_suggests_by_diversity(bundles, model_name, output):
    topics = [f"w{10 + 10 * topic} " * 60 for topic in range(4)]
    Path("pool.txt").write_text("".join(f"{topics[max(0, index // 3 - 9)]}w{index}\n" for index in range(39)))
    result = stillroom.suggest_labels(bundles / model_name, "pool.txt", 4, output)
    assert result["method"] == "diversity" and Path(output).exists()
    assert sorted(row["text"][:3] for row in result["suggestions"]) == ["w10", "w20", "w30", "w40"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "must be from 1"),
        ({"output": "pool.csv"}, "is an input"),
        ({"output": "a.pdf"}, "must end in"),
        ({"exclude": "pool.csv"}, "1 are already labelled"),
    ],
)
def test_bad_input_is_rejected(bundles, options, message):
    write_table(Path("pool.csv"), ["text"], [["w1"]])
    with pytest.raises(UserError, match=message):
        stillroom.suggest_labels(bundles / "classify", "pool.csv", **options)
