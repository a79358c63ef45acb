"""Tasks on the general path: they train, are reported on and predict, or are refused at the start."""

import json

import pytest
import torch
import transformers
from pytest import approx

import stillroom
from stillroom.common.errors import UserError
from stillroom.export import network
from stillroom.models.architectures import TASK_ARCHITECTURES
from stillroom.tasks.model import get_output_layer
from stillroom.training.job import TrainingStarted
from stillroom.training.worker import run_worker
from tests.distributed_helpers import RecordingChannel, read_metric_curve, run_distributed, train_job
from tests.family_helpers import GENERAL_MODEL_TYPES
from tests.synthetic_data import (
    begin_stage,
    make_pipeline,
    make_task_model,
    make_task_section,
    run_driver_stage,
    train_stage,
)

CASES = [
    ("eurobert", "one", {}),
    ("esm", "tag", {}),
    ("camembert", "answer", {}),
    ("nomic_bert", "embed", {}),
    ("gte", "several", {}),
    ("albert", "pair", {}),  # its pooler is a bare linear layer, and its layers share their weights
]


def refuse_tracing(*_):
    raise UserError("Tracing takes seconds, and the report can time a model in torch")


def train_and_report(directory, model_type, name, options):
    network.add_traced_model = refuse_tracing  # This process is a fork.
    make_task_model(directory / model_type, model_type, "fill", **options)
    task = make_task_section(name, directory, 40) | {"steps": 2}
    pipeline = make_pipeline(directory, task, model_type, compute={"zero": 2, "activation_checkpointing": True})
    run_worker(begin_stage(pipeline, "finetune"), RecordingChannel())
    pipeline.stage_directories["finetune"].finish()
    run_driver_stage(pipeline, "report")
    return pipeline.task_data.dataset.test


@pytest.mark.parametrize(("model_type", "name", "options"), CASES)
def test_task_trains_reports_and_predicts(tmp_path, model_type, name, options):
    [test_examples] = run_distributed(1, train_and_report, tmp_path, model_type, name, options)
    teacher = json.loads((tmp_path / "run/report.json").read_text())["models"]["teacher"]
    model = stillroom.load(tmp_path / "run/finetune/model")
    assert teacher["metrics"] == approx(model.task.compute_metrics(test_examples, model(test_examples)).metrics)
    assert teacher["latency_ms"] > 0 and teacher["latency_in"] == "torch"


@pytest.mark.parametrize("task_type", ["classify", "tag"])
@pytest.mark.parametrize("model_type", GENERAL_MODEL_TYPES)
def test_output_layer_has_one_row_for_each_label(tmp_path, model_type, task_type):
    model = make_task_model(tmp_path, model_type, task_type)
    assert get_output_layer(model).out_features == model.config.num_labels


def test_unused_parameters_stay_unchanged_under_zero(tmp_path):
    """Token classification does not use Longformer's global attention. ZeRO would still apply weight decay to it."""
    source = make_task_model(tmp_path / "longformer", "longformer", "tag", attention_window=8)
    task = make_task_section("tag", tmp_path, 40) | {"steps": 2, "learning_rate": 0.01, "weight_decay": 0.5}
    train_stage(make_pipeline(tmp_path, task, "longformer"), "finetune", world_size=2, zero=2)
    trained = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "run/finetune/model")
    before, after = (model.longformer.encoder.layer[0].attention.self for model in (source, trained))
    assert torch.equal(after.query_global.weight, before.query_global.weight)
    assert not torch.equal(after.query.weight, before.query.weight)


def train_padded_until_step_2(job):
    """Train `job` as version 0.4.0 trained an MPNet, which then had no packed path."""
    del TASK_ARCHITECTURES["mpnet"]
    run_worker(job, RecordingChannel(stop_after=2))


def test_checkpoint_from_padded_training_resumes_for_a_packed_architecture(tmp_path):
    task = make_task_section("one", tmp_path, 40) | {"steps": 4, "dropout": 0}
    expected_job, _ = train_stage(make_pipeline(tmp_path, task, "mpnet", "expected"), "finetune")
    job = begin_stage(make_pipeline(tmp_path, task, "mpnet"), "finetune")
    run_distributed(1, train_padded_until_step_2, job)
    events = train_job(job)
    assert [event.step for event in events if isinstance(event, TrainingStarted)] == [2]
    assert read_metric_curve(job) == approx(read_metric_curve(expected_job), rel=1e-3)


def test_mpnet_truncates_to_its_usable_positions(tmp_path):
    """Its position ids start at 2, so a table of 80 positions holds 78 tokens."""
    hf_model = make_task_model(tmp_path, "mpnet", "classify")
    text = "w1 w2 w3 " * 50
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, truncation=True, max_length=78)
    expected = hf_model(torch.tensor([inputs.input_ids])).logits.softmax(-1).max().item()
    assert stillroom.load(tmp_path)(text)["score"] == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("model_type", "name", "sections", "message"),
    [
        ("eurobert", "one", {"distill": {"student": {"hidden": 16}}}, "can only have fewer layers"),
        ("esm", "answer", {}, "no AutoModelForQuestionAnswering for a esm model"),
    ],
)
def test_unsupported_recipe_is_refused_before_training(tmp_path, model_type, name, sections, message):
    with pytest.raises(UserError, match=message):
        make_pipeline(tmp_path, make_task_section(name, tmp_path), model_type, **sections)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_export_of_an_untraceable_model_is_refused_before_training(tmp_path):
    make_task_model(tmp_path / "longformer", "longformer", "fill", attention_window=8)
    with pytest.raises(UserError, match="longformer model cannot be exported"):
        make_pipeline(tmp_path, make_task_section("one", tmp_path), "longformer", export={})
    assert "export" in make_pipeline(tmp_path, make_task_section("one", tmp_path), "roformer", export={}).stages
