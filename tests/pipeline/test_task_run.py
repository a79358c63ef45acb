"""A task through `stillroom.run`, on real Ray Train, DeepSpeed and W&B. The quick tests share one run."""

import contextlib
import io
import json
import logging
import random
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import transformers
from pytest import approx
from sklearn.metrics import accuracy_score

import stillroom
from stillroom.common.storage import StoragePath
from stillroom.pipeline.recipe import load_recipe
from stillroom.tasks.dataset import load_examples
from tests import synthetic_data
from tests.command_helpers import PRIVATE_EMAIL, read_all_files, read_metric_rows, read_wandb_records, run_command

MARKUP = "<img src=x onerror=document.title='run'>"
RECIPE = """
output: run
model: {architecture: bert, layers: 2, hidden: 32}
corpus: {files: [train.csv, test.csv], max_length: 64}
task: {kind: classify, train: train.csv, test: test.csv, steps: 100, learning_rate: 0.003}
distill: {student: {layers: 1, hidden: 16}, steps: 60, augment: 1, learning_rate: 0.01}
export:
"""


def write_task_project(directory):
    rng = random.Random(0)
    for split, row_count in (("train", 400), ("test", 90)):
        rows = []
        for index in range(row_count):
            topic = index % 3
            # The topic word is repeated so that this small model learns within 100 steps for any seed.
            text = f"w{topic} " * 6 + synthetic_data.make_text(rng, topic)
            rows.append((f"{text} {split}{index} {MARKUP} {PRIVATE_EMAIL}", synthetic_data.LABELS[topic]))
        synthetic_data.write_table(directory / f"{split}.csv", ["text", "y"], [*rows, (f"w0 w1 w2 {split}", MARKUP)])
    (directory / "recipe.yaml").write_text(RECIPE)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A finished run in a program whose root logger has a handler."""
    directory, output, root_output = tmp_path_factory.mktemp("task"), io.StringIO(), io.StringIO()
    write_task_project(directory)
    root_handler = logging.StreamHandler(root_output)
    root_handler.addFilter(logging.Filter("stillroom"))
    logging.root.addHandler(root_handler)
    try:
        with contextlib.chdir(directory), contextlib.redirect_stdout(output):
            report = stillroom.run("recipe.yaml").report
    finally:
        logging.root.removeHandler(root_handler)
    assert report == json.loads((directory / "run/report.json").read_text())
    return SimpleNamespace(
        directory=directory, output=output.getvalue(), root_output=root_output.getvalue(), report=report
    )


def test_python_api_prints_each_message_once(finished_run):
    assert finished_run.output.count("finetune: the model is in") == 1
    assert finished_run.root_output == ""


def test_report_matches_accuracy_measured_with_transformers(finished_run):
    output, report = finished_run.directory / "run", finished_run.report
    examples = load_examples(StoragePath.parse(output / "finetune/examples/test.jsonl"))
    texts, labels = [example.text for example in examples], [example.label for example in examples]
    for role, stage_name in (("teacher", "finetune"), ("student", "distill")):
        predictions = transformers.pipeline("text-classification", str(output / stage_name / "model"))(texts)
        expected_accuracy = accuracy_score(labels, [prediction["label"] for prediction in predictions])
        entry = report["models"][role]
        assert entry["metrics"]["accuracy"] == approx(expected_accuracy)
        assert entry["interval"][0] <= expected_accuracy <= entry["interval"][1]
        assert f"{expected_accuracy:.1%}" in finished_run.output
        assert "eval/accuracy" in read_metric_rows(output / stage_name)[-1]
    assert report["models"]["teacher"]["metrics"]["accuracy"] > 0.9 and report["baselines"]["tfidf"]["metrics"]
    assert report["models"]["exported"]["bytes"] and report["models"]["exported"]["latency_ms"] > 0
    assert report["task"]["findings"][0]["is_warning"], "no model can beat TF-IDF on this data"
    assert "teacher/accuracy" in json.dumps(read_wandb_records(output / "report"))


def test_unpredicted_label_is_first_finding(finished_run):
    first_finding = finished_run.report["task"]["findings"][0]["text"]
    assert "never predicts" in first_finding and repr(MARKUP) in first_finding and first_finding in finished_run.output


def test_cards_give_validation_size_without_augmented_copies(finished_run):
    output, validation_count = finished_run.directory / "run", finished_run.report["task"]["sizes"]["validation"]
    for stage_name in ("finetune", "distill"):
        assert f"On {validation_count} validation examples" in (output / stage_name / "model/README.md").read_text()
    assert f"for {validation_count} texts" in (output / "export/README.md").read_text()


def test_test_texts_personal_data_and_local_paths_do_not_leak(finished_run):
    directory = finished_run.directory
    assert not any("test" in text for text in pq.read_table(directory / "run/corpus/documents")["text"].to_pylist())
    assert finished_run.report["task"]["overlap"] == {"training": 0, "corpus": 0, "kept_out_of_corpus": 91}
    files = read_all_files(directory / "run")
    assert PRIVATE_EMAIL not in finished_run.output
    assert not [path for path, data in files.items() if PRIVATE_EMAIL[:12].encode() in data]
    assert not [path for path, data in files.items() if "wandb" in path.parts and b"onerror" in data]
    assert not [
        path for path, data in files.items() if {"model", "export"} & {*path.parts} and bytes(directory) in data
    ]


def test_report_page_opens_offline_and_shows_markup_as_text(finished_run, browser):
    page, requested_urls = browser.new_page(), []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto((finished_run.directory / "run/report.html").as_uri())
    assert len(requested_urls) == 1 and page.title() == "run: Stillroom report"
    assert not page.query_selector("img, td b")
    assert MARKUP in page.inner_text("#labels") and MARKUP in page.inner_text("#confusions")
    assert len(page.query_selector_all("svg")) == 4 and "exported" in page.inner_text("#models")


def test_finished_run_is_reused_and_changed_task_is_rejected(finished_run, monkeypatch):
    monkeypatch.chdir(finished_run.directory)
    result = stillroom.run("recipe.yaml", ["task.head_rate=10"])
    assert result.report == finished_run.report
    assert stillroom.load(result.models["export"])("w0")["label"] in synthetic_data.LABELS
    with pytest.raises(stillroom.UserError, match=r"task\.max_length was unset and is now 32"):
        stillroom.run("recipe.yaml", ["task.max_length=32"])


@pytest.mark.slow
def test_task_added_later_reuses_teacher_and_plateau_restarts_finetuning(tmp_path):
    write_task_project(tmp_path)
    (tmp_path / "recipe.yaml").write_text(RECIPE.partition("task:")[0] + "pretrain: {steps: 5}")
    run_command(tmp_path, "--until", "pretrain")
    output = run_command(
        tmp_path, "task={kind: classify, train: train.csv, test: test.csv, steps: 100, learning_rate: 0.2}"
    )
    assert "pretrain: already finished" in output and "another seed" in output
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["task"]["overlap"]["corpus"] > 80 and "the teacher has read" in output
    assert [row["step"] for row in read_metric_rows(tmp_path / "run/finetune")] == list(range(1, 101))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.kind=tagging", "`kind` must be one of"),
        ("task.pooling=cls", "`pooling` is for embed"),
        ("distill.mask_rate=0.2", "no effect with a `task`"),
        ("distill.student.speedup=5", "`speedup` or"),
        ("task.finetune=false", "is used unchanged"),
    ],
)
def test_invalid_task_recipe_is_rejected(tmp_path, override, message):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    with pytest.raises(stillroom.UserError, match=message):
        load_recipe(tmp_path / "recipe.yaml", [override])
