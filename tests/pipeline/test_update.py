"""`update_from` through whole runs, without Ray."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from sklearn.metrics import accuracy_score

import stillroom
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.tasks.task import Task
from testing.in_process import run_stages_in_process
from tests import synthetic_data

DISABLED_TRACKING = {"wandb": {"mode": "disabled"}}
STUDENT = {"student": {"layers": 1, "hidden": 16}, "augment": 1, "steps": 60, "learning_rate": 0.01}


def write_topics(path, counts, seed):
    """Write texts whose topic is a repeated word. `counts` has the number of texts of each topic."""
    rng = random.Random(seed)
    rows = [
        (f"w{topic} " * 5 + " ".join(synthetic_data.make_words(rng, 5)), f"topic {topic}")
        for topic, count in counts.items()
        for _ in range(count)
    ]
    return synthetic_data.write_table(path, ["body", "queue"], rows)


def build_update(earlier, output, task, **sections):
    recipe = {"output": str(output), "update_from": str(earlier), "task": task} | DISABLED_TRACKING | sections
    return Pipeline.from_recipe(load_recipe(recipe))


def read_report(pipeline):
    return (pipeline.output / "report.json").read_json()


@pytest.fixture(scope="module")
def quarters(tmp_path_factory):
    """A first run, and an update that adds a label."""
    directory = tmp_path_factory.mktemp("quarters")
    task = {"kind": "classify", "learning_rate": 0.005, "batch_tokens": 200, "steps": 50}
    first_task = task | {"train": write_topics(directory / "q1.csv", {1: 80, 2: 80, 3: 80}, 1)}
    first_task |= {"text": "body", "label": "queue", "cleaning": {"redact": {"patterns": {"SERIAL": r"SN-\d+"}}}}
    sections = {"distill": STUDENT, "export": {"precision": "fp32"}}
    first = synthetic_data.make_pipeline(directory, first_task, output="q1", **sections, **DISABLED_TRACKING)
    run_stages_in_process(first, "export")
    second_task = task | {"train": write_topics(directory / "q2.csv", {0: 80, 2: 20}, 2)}
    second = build_update(first.output, directory / "q2", second_task, distill=STUDENT)
    run_stages_in_process(second)
    return SimpleNamespace(directory=directory, first=first, second=second, task=task)


def test_update_learns_new_label_and_keeps_label_order_and_cleaning(quarters):
    for stage_name in ("finetune", "distill"):
        model = stillroom.load(quarters.directory / "q2" / stage_name / "model")
        assert model.labels == ["topic 1", "topic 2", "topic 3", "topic 0"]
        assert [model(f"w{topic} " * 5 + "w20 w30")["label"] for topic in range(4)] == sorted(model.labels)
        assert model.cleaner.clean_text("unit SN-12").text == "unit [SERIAL]"


def test_report_leads_with_comparison_against_deployed_bundle(quarters):
    report, test = read_report(quarters.second), quarters.second.task_data.dataset.test
    assert "significantly better than the deployed model" in report["task"]["findings"][0]["text"]
    comparison = report["task"]["update"]["comparison"]
    for key, path in (("old", "q1/export"), ("new", "q2/distill/model")):
        predictions = stillroom.load(quarters.directory / path)([example.text for example in test])
        expected = accuracy_score([example.label for example in test], [row["label"] for row in predictions])
        assert comparison[key] == pytest.approx(expected)
    assert report["baselines"]["deployed"]["precision"] == "fp32"
    assert report["task"]["update"]["new_labels"] == [{"label": "topic 0", "examples": 8, "f1": 1.0}]
    assert "Changed predictions" in (quarters.directory / "q2/report.html").read_text()


def test_student_continues_unless_recipe_asks_for_another(quarters):
    earlier_student = (quarters.first.output / "distill/model").uri
    task = quarters.second.recipe.task.model_dump(exclude_unset=True)
    for distill, expected_source in (
        ({}, earlier_student),
        (STUDENT, earlier_student),
        ({"student": {"layers": 2}}, None),
    ):
        pipeline = build_update(quarters.first.output, quarters.directory / "other", task, distill=distill)
        source = pipeline.training_stages["distill"].plan.source
        assert (source and source.name) == expected_source


def test_completed_recipe_round_trips_through_yaml(quarters, tmp_path):
    """A sweep stores this recipe in the best trial's directory."""
    (tmp_path / "recipe.yaml").write_text(quarters.second.recipe.to_yaml())
    pipeline = Pipeline.from_recipe(load_recipe(tmp_path / "recipe.yaml"))
    assert {name: stage.is_finished for name, stage in pipeline.training_stages.items()} == {
        "finetune": True,
        "distill": True,
    }


def test_chained_update_keeps_every_split_and_drops_label(quarters, tmp_path):
    second = quarters.second.task_data.dataset
    leaked = [(example.text, example.label) for example in second.test]
    new_rows = [
        *leaked,
        (second.test[0].text.upper(), "topic 3"),
        *((f"w4 w4 w4 w{index}", "Topic 4") for index in range(30)),
    ]
    train = synthetic_data.write_table(tmp_path / "q3.csv", ["body", "queue"], new_rows)
    third = build_update(
        quarters.second.output, tmp_path / "q3", quarters.task | {"train": train, "drop_labels": "topic 2"}
    )
    dataset, stage = third.task_data.dataset, third.training_stages["finetune"]
    assert dataset.config.labels == ["topic 1", "topic 3", "topic 0", "Topic 4"]
    held_out = {example.text.lower() for example in second.test + second.validation}
    assert not held_out & {example.text.lower() for example in dataset.train + stage.training_examples}
    assert {example.text for example in second.train if example.label != "topic 2"} < {
        example.text for example in dataset.train
    }
    assert [example.label for example in dataset.test if example.text.lower() == second.test[0].text] == ["topic 3"]


def test_update_keeps_long_max_length_and_decimal_label_names(tmp_path, monkeypatch):
    monkeypatch.setattr(Task, "default_max_length", 16)
    rows = [(f"w{index % 2} w{index}", f"2.{index % 2}") for index in range(60)]
    task = {"kind": "classify", "train": synthetic_data.write_table(tmp_path / "q1.csv", ["text", "label"], rows[:40])}
    first_task = task | {"label_type": "one", "max_length": 24, "steps": 1}
    first = synthetic_data.make_pipeline(tmp_path, first_task, **DISABLED_TRACKING)
    run_stages_in_process(first, "finetune")
    task["train"] = synthetic_data.write_table(tmp_path / "q2.csv", ["text", "label"], rows[40::2])
    config = build_update(first.output, tmp_path / "update", task).task_data.dataset.config
    assert (config.max_length, config.labels) == (24, ["2.0", "2.1"])


def test_update_asks_whether_a_further_indicator_column_is_a_label(tmp_path):
    rows = [(f"w{index % 2} w{index}", index % 2, index % 3 % 2, index % 5 % 2) for index in range(60)]
    first_path = synthetic_data.write_table(tmp_path / "q1.csv", ["text", "a", "b"], [row[:3] for row in rows[:40]])
    first_task = {"kind": "classify", "train": first_path, "label": ["a", "b"], "steps": 1, "folds": 0}
    first = synthetic_data.make_pipeline(tmp_path, first_task, **DISABLED_TRACKING)
    run_stages_in_process(first, "finetune")
    task = {"kind": "classify", "train": synthetic_data.write_table(tmp_path / "q2.csv", ["text", *"abc"], rows[40:])}
    with pytest.raises(stillroom.UserError, match=r"0/1 columns .*'c'.* \['a', 'b', 'c'\]"):
        build_update(first.output, tmp_path / "update", task)
    update = build_update(first.output, tmp_path / "update", task | {"label": ["a", "b", "c"]})
    assert update.task_data.dataset.config.labels == ["a", "b", "c"]


def test_audit_of_update_merges_label_spellings_and_omits_dropped_labels(quarters, tmp_path):
    rows = [(f"w{topic} " * 5 + f"w{index}", f"TOPIC {min(topic, 2)}") for topic in (1, 3) for index in range(10, 20)]
    train = synthetic_data.write_table(tmp_path / "new.csv", ["body", "queue"], rows)
    task = {"kind": "classify", "train": train, "drop_labels": "topic 3"}
    recipe = {"output": str(tmp_path / "update"), "update_from": str(quarters.first.output), "task": task}
    suspects = stillroom.audit_labels(recipe, count=len(rows))["suspects"]
    assert {row[key] for row in suspects for key in ("label", "suggested_label")} == {"topic 1", "topic 2"}


@pytest.mark.parametrize(
    "task_name",
    [
        "tag",
        "embed",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("several", "number", "answer", "scored", "rerank")),
    ],
)
def test_update_starts_from_earlier_teacher_for_each_task_type(tmp_path, task_name):
    name, changes = ("embed", {"kind": "rerank"}) if task_name == "rerank" else (task_name, {})
    task = synthetic_data.make_task_section(name, tmp_path, 40) | {"steps": 2} | changes
    student = {"student": {"layers": 1, "hidden": 16}, "steps": 2, "augment": 0, "vocabulary": 5}
    first = synthetic_data.make_pipeline(tmp_path, task, distill=student, **DISABLED_TRACKING)
    run_stages_in_process(first, "distill")
    update_task = synthetic_data.make_task_section(name, tmp_path, 70) | {"steps": 2, "learning_rate": 1e-9} | changes
    update = build_update(
        first.output, tmp_path / "update", update_task, distill={"steps": 2, "augment": 1, "learning_rate": 1e-9}
    )
    run_stages_in_process(update)
    earlier, dataset = first.task_data.dataset, update.task_data.dataset
    for split in ("validation", "test"):
        assert {row.texts for row in getattr(earlier, split)} <= {row.texts for row in getattr(dataset, split)}
    assert len(dataset.train) > len(earlier.train)
    comparison = read_report(update)["task"]["update"]["comparison"]
    assert comparison["new"] == pytest.approx(comparison["old"], abs=1e-3), "the learning rate changes nothing"


@pytest.mark.slow
def test_update_with_every_section_keeps_head_through_pretraining(quarters, tmp_path):
    task = quarters.second.recipe.task.model_dump(exclude_unset=True) | {"steps": 2, "learning_rate": 1e-9}
    corpus = {"files": [str(quarters.directory / name) for name in ("q1.csv", "q2.csv")], "text": "body"}
    sections = {"model": "unused", "corpus": corpus, "pretrain": {"steps": 2}, "vocabulary": {"terms": ["w1w2"]}}
    sections |= {
        "distill": {"steps": 2, "augment": 0},
        "report": {"baselines": True, "small_model": str(quarters.directory / "bert")},
    }
    update = build_update(quarters.first.output, tmp_path / "update", task, **sections)
    run_stages_in_process(update)
    report = read_report(update)
    assert (update.output / "finetune/before.json").read_json()["eval/accuracy"] > 0.9
    assert report["task"]["overlap"]["corpus"] == 0 and report["task"]["overlap"]["kept_out_of_corpus"] >= 30
    assert set(report["baselines"]) == {"untaught", "small", "deployed", "tfidf"}


def test_run_stored_by_earlier_release_is_updated(tmp_path):
    earlier = shutil.copytree(Path(__file__).parents[1] / "formats/task-1/run", tmp_path / "earlier")
    rows = [(f"w7 w7 w7 w{index}", "urgent") for index in range(10, 40)]
    task = {"kind": "classify", "train": synthetic_data.write_table(tmp_path / "new.csv", ["text", "y"], rows)}
    update = build_update(earlier, tmp_path / "update", task | {"steps": 2})
    run_stages_in_process(update)
    report = read_report(update)
    assert report["task"]["update"]["new_labels"][0]["f1"] > 0.5, "the new row is fitted before the first step"
    stored_test = (earlier / "finetune/examples/test.jsonl").read_text().splitlines()
    assert report["task"]["update"]["parts"]["earlier"]["examples"] == len(stored_test)
    assert json.loads((tmp_path / "update/finetune/model/config.json").read_text())["id2label"]["3"] == "urgent"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"update_from": None, "model": "q1/export"}, "is a bundle.*update_from: .*q1`"),
        ({"update_from": None, "model": "q1"}, "is the output of a run"),
        ({"update_from": "q1/export"}, "is a part of a run.*q1$"),
        ({"update_from": "missing"}, "does not exist"),
        ({"update_from": "bert"}, "name it in `model`"),
        ({"output": "q1"}, "needs a new `output`"),
        ({"task": {"kind": "tag", "train": "q2.csv"}}, "update_from has `classify`"),
        ({"task": {"kind": "classify", "train": "q1.csv"}}, "no training example that the run"),
        ({"task": {"kind": "classify", "train": "q2.csv", "drop_labels": "topic 9"}}, "has 'topic 9', which"),
        ({"task": None, "corpus": {"files": "q2.csv"}}, "task"),
    ],
)
def test_invalid_update_is_rejected(quarters, monkeypatch, changes, message):
    monkeypatch.chdir(quarters.directory)
    recipe = {"output": "invalid", "update_from": "q1", "task": {"kind": "classify", "train": "q2.csv"}} | changes
    with pytest.raises(stillroom.UserError, match=message):
        Pipeline.from_recipe(load_recipe(recipe)).task_data.dataset.describe()
