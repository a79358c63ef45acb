"""Adding a task type as CONTRIBUTING.md describes: one new file in stillroom/tasks/types, and no other change."""

import csv
import json
import random
import re
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from typer.testing import CliRunner

import stillroom
from stillroom.cli.main import app
from stillroom.common.errors import UserError
from stillroom.tasks import types
from stillroom.training.worker import run_worker
from tests.distributed_helpers import RecordingChannel, read_metric_curve, run_distributed
from tests.synthetic_data import (
    begin_stage,
    make_pipeline,
    make_task_section,
    make_words,
    run_driver_stage,
    write_jsonl,
)

CONTRIBUTING_PAGE = Path(__file__).parents[1] / "CONTRIBUTING.md"
TASK_TYPES_DIRECTORY = Path(__file__).with_name("task_types")
STUDENT_SECTIONS = {
    "distill": {"steps": 2, "augment": 1, "student": {"layers": 1, "hidden": 16}},
    "export": {"precision": "fp32"},
}


def run_with_task_types(directory, function, *arguments):
    """Call `function` in a new process, in which the modules in `directory` are part of stillroom.tasks.types."""
    return run_distributed(1, _discover_and_call, directory, function, *arguments)[0]


def _discover_and_call(directory, function, *arguments):
    types.__path__.append(str(directory))
    types.TASK_REGISTRY.update(types.discover_task_types())
    return function(*arguments)


def run_all_stages(directory, task, model_type="bert", **sections):
    """Return the pipeline and its report."""
    pipeline = make_pipeline(directory, task, model_type, f"run-{model_type}", **sections)
    for name in pipeline.stages:
        if name in pipeline.training_stages:
            run_worker(begin_stage(pipeline, name), RecordingChannel())
            pipeline.stage_directories[name].finish()
        else:
            run_driver_stage(pipeline, name)
    return pipeline, json.loads((directory / f"run-{model_type}/report.json").read_text())


def make_question(rng, answer):
    """The correct choice repeats a word of the question."""
    question = make_words(rng, rng.randint(2, 6), start=30)
    choices = [" ".join(f"w{rng.randrange(30)}" for _ in range(rng.randint(1, 4))) for _ in range(4)]
    choices[answer] += f" {question[0]}"
    return {"question": " ".join(question), "choices": choices, "answer": answer}


def compute_hf_probabilities(model_directory, record):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    inputs = tokenizer([record["question"]] * 4, record["choices"], padding=True, return_tensors="pt")
    model = transformers.AutoModelForMultipleChoice.from_pretrained(model_directory)
    with torch.no_grad():
        return model(**{name: tensor[None] for name, tensor in inputs.items()}).logits[0].softmax(0).numpy()


def assert_matches_transformers(predictions, model_directory, records):
    for prediction, record in zip(predictions, records, strict=True):
        expected = compute_hf_probabilities(model_directory, record)
        assert prediction["score"] == approx(expected.max(), abs=1e-5)
        assert prediction["score"] == approx(expected[prediction["index"]], abs=1e-5)
        assert prediction["choice"] == record["choices"][prediction["index"]]


def check_multiple_choice(directory):
    rng = random.Random(0)
    records = [make_question(rng, index % 4) for index in range(80)]
    train_file = write_jsonl(directory / "questions.jsonl", [*records, {"question": "w1", "choices": ["w2"]}])
    task = {"kind": "choose", "train": train_file, "steps": 3, "dropout": 0.0}
    pipeline, report = run_all_stages(directory, task, **STUDENT_SECTIONS)
    output = directory / "run-bert"

    # The first step's loss is the cross-entropy of the Hugging Face class, so each example's windows stayed in order.
    job = pipeline.training_stages["finetune"].build_job(pipeline.training_stages["finetune"].resolve_config())
    batch = job.workload.data.build_batch_source().get_training_batch(1, 0, 1)
    dataset = pipeline.task_data.dataset
    examples = [dataset.train[index // 4 - len(dataset.validation)] for index in batch.window_indices[::4]]
    probabilities = [
        compute_hf_probabilities(output / "finetune/start", {"question": text, "choices": pair.split("\n")})[label]
        for text, pair, label, *_ in examples
    ]
    assert read_metric_curve(job)[0] == approx(-np.log(probabilities).mean(), abs=1e-5)

    assert all("accuracy" in report["models"][role]["metrics"] for role in ("teacher", "student", "exported"))
    assert report["baselines"]["tfidf"]["metrics"] == {"accuracy": 1.0}
    assert any("1 broken rows" in note for note in report["task"]["notes"])

    teacher = stillroom.load(output / "finetune/model")
    assert_matches_transformers(teacher(records[:2]), output / "finetune/model", records[:2])
    arguments = ["predict", str(output / "finetune/model"), train_file, "-o", str(directory / "rows.csv")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    *rows, malformed_row = csv.DictReader((directory / "rows.csv").read_text().splitlines())
    assert [row["choice"] for row in rows] == [prediction["choice"] for prediction in teacher(records)]
    assert "4 `choices`" in malformed_row["error"]

    with stillroom.serve(output / "export") as url, httpx.Client(base_url=url) as client:
        responses = client.post("/choose", json={"inputs": records[:2]}).json()
        assert_matches_transformers(responses, output / "distill/model", records[:2])
        assert client.post("/", json={"inputs": records[0]}).json()["index"] == responses[0]["index"]
        assert client.post("/choose", json={"inputs": "w1"}).status_code == 422
        assert client.post("/predict", json={"inputs": "w1"}).status_code == 424
        assert "/choose" in client.get("/openapi.json").json()["paths"]

    # Without head paths for an architecture, the task trains padded.
    run_all_stages(directory, task, "roberta")
    padded_directory = directory / "run-roberta/finetune/model"
    assert_matches_transformers(stillroom.load(padded_directory)(records[:1]), padded_directory, records[:1])


def test_task_with_new_reader_and_head_runs_every_stage_from_one_file(tmp_path):
    run_with_task_types(TASK_TYPES_DIRECTORY, check_multiple_choice, tmp_path)
    with pytest.raises(UserError, match="no task of the kind 'choose'"):
        stillroom.load(tmp_path / "run-bert/export")


def check_documented_variant(directory):
    task = make_task_section("one", directory) | {"kind": "rare", "steps": 3}
    with pytest.raises(UserError, match="rare takes no labels of the type `several`"):
        begin_stage(make_pipeline(directory, task | {"label_type": "several"}, output="other"), "finetune")
    _, report = run_all_stages(directory, task, **STUDENT_SECTIONS)
    return report, type(stillroom.load(directory / "run-bert/export").task).__name__


def test_documented_variant_changes_primary_metric(tmp_path):
    (tmp_path / "types").mkdir()
    source = re.search("```python\n(.*?)```", CONTRIBUTING_PAGE.read_text(), re.DOTALL)[1]
    (tmp_path / "types/rare_labels.py").write_text(source)
    report, class_name = run_with_task_types(tmp_path / "types", check_documented_variant, tmp_path)
    assert (report["task"]["metric"], class_name) == ("macro_f1", "RareLabelTask")
    low, high = report["models"]["exported"]["interval"]
    assert low <= report["models"]["exported"]["metrics"]["macro_f1"] <= high


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "rare"}, "one of answer, classify, embed, rerank, tag, not 'rare'"),
        ({"kind": "fill"}, "one of answer, classify, embed, rerank, tag, not 'fill'"),
        ({"kind": "tag", "pair": "b"}, "`pair` is for .*embed.*, not for tag"),
    ],
)
def test_recipe_rejects_unknown_task_type_and_inapplicable_key(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        stillroom.run({"output": str(tmp_path / "run"), "model": "unused", "task": {"train": "a.csv"} | keys})
