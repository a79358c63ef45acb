"""Calibration, the choice of the checkpoint, and the rows that a trained head keeps."""

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from sklearn.metrics import log_loss

import stillroom
from stillroom.finetune.calibration import fit_temperature
from stillroom.finetune.selection import SelectionOptions
from stillroom.pipeline.recipe import load_recipe
from stillroom.training.metrics import read_metrics
from testing.in_process import run_stages_in_process
from tests.synthetic_data import LABELS, make_pipeline, make_task_model, make_task_section, write_table

DISABLED_TRACKING = {"wandb": {"mode": "disabled"}}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibration")
    task = make_task_section("one", directory, 600) | {"steps": 40, "learning_rate": 0.002, "metric": "loss"}
    sections = {
        "distill": {"student": {"layers": 1}, "steps": 80, "augment": 0, "learning_rate": 0.005},
        "export": {"precision": "fp32"},
    }
    task["validation"] = write_table(
        directory / "noisy.csv",
        ["text", "y"],
        [(f"w{index % 3} w{10 + index % 47}", LABELS[(index + (index % 4 == 0)) % 3]) for index in range(1000)],
    )
    pipeline = make_pipeline(directory, task, **sections, **DISABLED_TRACKING)
    run_stages_in_process(pipeline, "export")
    return pipeline


def test_fitted_temperature_recovers_true_one_and_is_finite_without_errors(finished_run):
    task, generator = finished_run.training_stages["finetune"].task, torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20_000, 3, generator=generator)
    targets = torch.multinomial(logits.softmax(1), 1, generator=generator).float()
    assert fit_temperature(task, 2.5 * logits, targets, np.empty(0)) == approx(2.5, rel=0.03)
    separable_logits = 2 * torch.eye(3).repeat(10, 1)
    temperature = fit_temperature(task, separable_logits, separable_logits.argmax(1, keepdim=True).float(), np.empty(0))
    assert 0.9 < (separable_logits / temperature).softmax(1).max() < 0.99


@pytest.mark.parametrize("path", ["finetune/model", "distill/model", "export"])
def test_no_other_temperature_improves_saved_model_on_validation(finished_run, path):
    model, validation = stillroom.load((finished_run.output / path).uri), finished_run.task_data.dataset.validation
    rows = model([example.text for example in validation], top=3)
    log_scores = torch.tensor([[row["scores"][label] for label in LABELS] for row in rows]).double().log()
    labels = [LABELS.index(example.label) for example in validation]
    losses = [log_loss(labels, (log_scores * factor).softmax(1)) for factor in (0.85, 1, 1.15)]
    assert losses[1] == min(losses) < 1.05
    assert abs((finished_run.output / "finetune/best.json").read_json()["eval/temperature"] - 1) > 0.15


def test_task_metric_chooses_checkpoint(finished_run):
    rows = [row for row in read_metrics(finished_run.output / "finetune") if row["step"] and "eval/loss" in row]
    best = (finished_run.output / "finetune/best.json").read_json()
    assert best["merit"] == -min(row["eval/loss"] for row in rows)
    row = {"step": 5, "eval/loss": 1, "eval/score": 0.9, "eval/macro_f1": 0.5}
    assert SelectionOptions(("score", "macro_f1")).compute_selection_metric(row) == approx(0.7)
    assert SelectionOptions(min_step=6).compute_selection_metric(row) is None


def test_unknown_metric_is_rejected_before_training(tmp_path):
    pipeline = make_pipeline(tmp_path, make_task_section("tag", tmp_path) | {"metric": "macro_f1"})
    with pytest.raises(stillroom.UserError, match="metrics are f1, precision, recall, accuracy, loss"):
        pipeline.stages["finetune"].check_config()
    with pytest.raises(stillroom.UserError, match="at least 2"):
        load_recipe({"output": "a", "model": "b", "task": {"kind": "tag", "train": "c", "folds": 1}})


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_model_with_head_keeps_rows_of_known_labels(tmp_path, model_type):
    source = make_task_model(tmp_path / model_type, model_type, "classify")
    labels = ["HIGH", "added", "another", LABELS[0]]
    rows = [(f"w{index % 4} w{10 + index}", labels[index % 4]) for index in range(40)]
    task = {"kind": "classify", "train": write_table(tmp_path / "new.csv", ["text", "y"], rows), "schedule": "wsd"}
    pipeline = make_pipeline(tmp_path, task | {"steps": 2}, model_type, **DISABLED_TRACKING)
    run_stages_in_process(pipeline, "finetune")
    initial = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/finetune/start")
    input_ids = torch.tensor([[2, 11, 12, 3]])
    columns = [initial.config.label2id[label] for label in ("HIGH", LABELS[0])]
    assert initial(input_ids).logits[0, columns].tolist() == approx(
        source(input_ids).logits[0, [2, 0]].tolist(), abs=1e-5
    )
