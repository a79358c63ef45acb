"""The search for a student's dimensions, its initialization, and the quality floor."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import stillroom
from stillroom.common.errors import UserError
from stillroom.distill.speed import estimate_latency
from stillroom.distill.tasks import initialization
from stillroom.distill.tasks.shapes import select_pruned_dimensions
from stillroom.export.network import build_onnx_model
from stillroom.export.quantization import QuantizationConfig
from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.models.attention_heads import count_heads
from stillroom.models.dimensions import ModelDimensions
from stillroom.pipeline import student_search
from stillroom.pipeline.stages import student_floor
from stillroom.pipeline.student_history import StudentHistory
from stillroom.tasks.examples import Example
from stillroom.training.objective import BuildContext
from testing.in_process import run_stages_in_process
from tests import distributed_helpers, synthetic_data
from tests.distill.test_other_tokenizers import write_character_model
from tests.synthetic_data import make_pipeline

MINILM = ModelDimensions("bert", 6, 384, 12, 1536, 30522, 512, False)
TRAINING = {"steps": 2, "augment": 1}
estimate_short_text = partial(estimate_latency, length=16, is_classifier=True)


def mark_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def make_classifier_pipeline(directory, distill, model_type="bert"):
    task = synthetic_data.make_task_section("one", directory) | {"steps": 2}
    return make_pipeline(directory, task, model_type, distill=TRAINING | distill)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(1.2, 6))
def test_selected_dimensions_use_most_of_the_latency_budget(speedup):
    budget = estimate_short_text(MINILM) / speedup
    assert 0.75 * budget < estimate_short_text(select_pruned_dimensions(MINILM, budget, estimate_short_text)) <= budget


def test_search_keeps_depth_and_prunes_heads_and_neurons():
    budget = estimate_short_text(replace(MINILM, layers=2))
    student = select_pruned_dimensions(MINILM, budget, estimate_short_text)
    assert student.layers >= 5 and student.hidden == 384
    assert student.active_heads < 12 and student.intermediate < 1536


def test_architecture_on_the_general_path_loses_only_layers():
    source = replace(MINILM, model_type="esm")
    student = select_pruned_dimensions(source, estimate_short_text(source) / 2, estimate_short_text)
    assert student.layers < 6 and replace(student, layers=6) == source


@pytest.mark.parametrize("model_type", ["bert", "modernbert", *mark_slow("distilbert")])
def test_student_with_pruned_heads_predicts_the_same_in_transformers_and_onnx(tmp_path, model_type):
    student = {"layers": 2, "hidden": 32, "intermediate": 24, "active_heads": 3}
    run_stages_in_process(make_classifier_pipeline(tmp_path, {"student": student}, model_type), "distill")
    directory = str(tmp_path / "run/distill/model")
    predictor = stillroom.load(directory)
    assert count_heads(predictor.backend.model.inner.model) == 3
    [windows] = predictor.task.encode([Example("w11 w0 w25 w31")])
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    expected = hf_model(torch.tensor([windows[0].ids])).logits.detach().numpy()
    onnx_backend = OnnxBackend(build_onnx_model(predictor.backend.model, QuantizationConfig()), predictor.task)
    for backend in (predictor.backend, onnx_backend):
        np.testing.assert_allclose(backend.run_windows(windows), expected, atol=1e-4)


@pytest.mark.parametrize("model_type", ["bert", "modernbert", *mark_slow("mpnet", "deberta-v2")])
def test_reconstruction_brings_the_pruned_student_closer_to_its_teacher(tmp_path, monkeypatch, model_type):
    student = {"layers": 2, "hidden": 32, "intermediate": 16}
    pipeline = make_classifier_pipeline(tmp_path, {"student": student}, model_type)
    run_stages_in_process(pipeline, "finetune")
    workload = synthetic_data.begin_stage(pipeline, "distill").workload
    input_ids = torch.randint(15, 60, (20, 8), generator=torch.Generator().manual_seed(0))
    expected = transformers.AutoModel.from_pretrained(tmp_path / "run/finetune/model")(input_ids)[0]

    def compute_initial_error():
        context = BuildContext(torch.device("cpu"), should_load_weights=True)
        model = workload._build_initial_model(tmp_path / "run/distill/input/tokenizer", context).eval()
        return float((model.base_model(input_ids)[0] - expected).detach().square().mean())

    reconstructed_error = compute_initial_error()
    monkeypatch.setattr(initialization, "reconstruct_student", lambda *_: None)
    assert reconstructed_error < 0.8 * compute_initial_error()


@pytest.fixture
def wide_teacher(tmp_path, monkeypatch):
    """A tiny teacher whose estimated latency is its parameter count, since the real estimate is all overhead."""
    model = distributed_helpers.make_hf_model("bert", layers=6)
    distributed_helpers.write_model(tmp_path / "bert", model)
    monkeypatch.setattr(student_search, "estimate_latency", lambda dimensions, *_: dimensions.layer_parameter_count)
    monkeypatch.setattr(student_search, "SMALLEST_DEFAULT_SIZES", {"layers": 1, "intermediate": 1, "active_heads": 1})


@pytest.mark.parametrize("slowdown", [0.6, 1.5])
def test_measured_latency_corrects_the_estimate_and_the_choice_survives_a_resume(
    tmp_path, monkeypatch, wide_teacher, slowdown
):
    distill = {"student": {"speedup": 4}}
    pipeline = make_classifier_pipeline(tmp_path, distill)
    run_stages_in_process(pipeline, "finetune")
    teacher_size = pipeline.training_stages["finetune"].dimensions.layer_parameter_count
    search = student_search.StudentSearch
    monkeypatch.setattr(student_search, "MIN_MEASURED_LAYER_PARAMETERS", 0)
    monkeypatch.setattr(search, "_measure_latency_ms", lambda *_: teacher_size)
    monkeypatch.setattr(
        search, "_measure_candidate_ms", lambda _, plan: slowdown * plan.dimensions.layer_parameter_count
    )
    dimensions = synthetic_data.begin_stage(pipeline, "distill").workload.dimensions
    assert 4 <= teacher_size / (slowdown * dimensions.layer_parameter_count) < 5

    monkeypatch.setattr(search, "measure_plan", None)
    resumed_job = synthetic_data.begin_stage(make_classifier_pipeline(tmp_path, distill), "distill")
    assert resumed_job.workload.dimensions == dimensions


@pytest.mark.parametrize(("speedup", "is_readable"), [(12, True), (12, False), (1.5, True)])
def test_small_model_is_the_source_of_a_small_student_if_it_can_read_the_text(
    tmp_path, monkeypatch, wide_teacher, speedup, is_readable
):
    small_directory = tmp_path / "small"
    distributed_helpers.write_model(small_directory, distributed_helpers.make_hf_model("bert", layers=3, hidden=16))
    if not is_readable:
        write_character_model(small_directory)
    monkeypatch.setattr(student_search, "SMALL_MODEL", str(small_directory))
    monkeypatch.setattr(student_search, "MIN_LAYER_PARAMETERS_FOR_SMALL_MODEL", 0)
    task = synthetic_data.make_task_section("one", tmp_path) | {"steps": 2}
    pipeline = make_pipeline(tmp_path, task, distill=TRAINING | {"student": {"speedup": speedup}})
    plan = pipeline.training_stages["distill"].plan
    assert (plan.source is not None) == (is_readable and speedup > 2)
    if plan.source:
        monkeypatch.setattr(student_search, "MIN_MEASURED_LAYER_PARAMETERS", 0)
        monkeypatch.setattr(student_search, "MAX_MEASUREMENTS", 1)
        run_stages_in_process(pipeline, "distill")
        assert transformers.AutoConfig.from_pretrained(tmp_path / "run/distill/model").hidden_size == 16


@pytest.mark.parametrize(
    ("student", "retentions", "selected_index"),
    [
        ({}, [0.9, 0.985], 1),
        pytest.param({}, [0.8, 0.9, 0.83, 0.84], 1, marks=pytest.mark.slow),
        ({"retention": 0.9}, [0.95, 0.85], 0),
    ],
)
def test_floor_selects_the_fastest_student_that_reaches_it(
    tmp_path, monkeypatch, wide_teacher, student, retentions, selected_index
):
    results = iter(retentions)
    monkeypatch.setattr(student_floor, "measure_retention", lambda *_: next(results))
    pipeline = make_classifier_pipeline(tmp_path, {"student": student})
    run_stages_in_process(pipeline, "distill")
    directory = pipeline.output / "distill"
    records = StudentHistory(directory / "students").load()
    assert [record.retention for record in records] == retentions
    sizes = [replace(MINILM, **{key: record.student[key] for key in student_search.SIZE_KEYS}) for record in records]
    sizes = [dimensions.layer_parameter_count for dimensions in sizes]
    assert sizes == sorted(set(sizes), reverse=bool(student))
    for name in ("model/model.safetensors", "metrics.jsonl"):
        assert (directory / name).read_bytes() == (directory / f"students/{selected_index + 1}/{name}").read_bytes()
    stage = make_classifier_pipeline(tmp_path, {"student": student}).training_stages["distill"]
    assert stage.is_finished and stage.plan.to_stored() == records[selected_index].student


def test_interrupted_follow_up_resumes_without_retraining_the_first_student(tmp_path, monkeypatch, wide_teacher):
    def measure_once(*_):
        monkeypatch.setattr(student_floor, "measure_retention", None)
        return 0.5

    monkeypatch.setattr(student_floor, "measure_retention", measure_once)
    with pytest.raises(TypeError):
        run_stages_in_process(make_classifier_pipeline(tmp_path, {}), "distill")
    monkeypatch.setattr(student_floor, "measure_retention", lambda *_: 1.0)
    pipeline = make_classifier_pipeline(tmp_path, {})
    assert not pipeline.stages["distill"].is_finished
    run_stages_in_process(pipeline, "distill")
    assert [record.retention for record in StudentHistory(pipeline.output / "distill/students").load()] == [0.5, 1.0]


def test_default_floor_is_98_percent_unless_the_validation_set_is_small(tmp_path):
    stage = make_classifier_pipeline(tmp_path, {}).training_stages["distill"]
    for example_count, expected in ((500, 0.98), (100, 0.975), (10, 0.95)):
        stage._transfer_set.validation = [Example("w11")] * example_count
        assert stage._floor == pytest.approx(expected)


def test_retention_is_the_ratio_of_validation_scores(tmp_path):
    run_stages_in_process(make_classifier_pipeline(tmp_path, {}), "distill")
    teacher, student = (
        json.loads((tmp_path / f"run/{name}/best.json").read_text()) for name in ("finetune", "distill")
    )
    [record] = json.loads((tmp_path / "run/distill/students/index.json").read_text())
    assert record["retention"] == pytest.approx(student["eval/score"] / teacher["eval/score"])


@pytest.mark.parametrize(
    ("student", "message"),
    [
        ({"speedup": 3, "retention": 0.9}, "not several"),
        ({"hidden": 32, "active_heads": 5}, "active_heads is 5, but it has 4 heads"),
        ({"speedup": 5000}, "no student of this teacher"),
    ],
)
def test_impossible_student_is_rejected_before_training(tmp_path, student, message):
    with pytest.raises(UserError, match=message):
        make_classifier_pipeline(tmp_path, {"student": student}).stages["distill"].check_config()


def test_report_scores_every_student_and_warns_about_a_missed_floor(tmp_path, monkeypatch, wide_teacher):
    results = iter([0.9, 0.8])
    monkeypatch.setattr(student_floor, "MAX_STUDENTS", 2)
    monkeypatch.setattr(student_floor, "measure_retention", lambda *_: next(results))
    pipeline = make_classifier_pipeline(tmp_path, {})
    run_stages_in_process(pipeline)
    report = (pipeline.output / "report.json").read_json()
    selected, other = report["task"]["students"]
    assert selected["is_selected"] and selected["metrics"] == report["models"]["student"]["metrics"]
    assert other["parameters"] > selected["parameters"] and other["latency_ms"] > 0 and "accuracy" in other["metrics"]
    assert any(row["is_warning"] and "below the floor of 95.0%" in row["text"] for row in report["task"]["findings"])
    assert (pipeline.output / "report.html").read_bytes().count(b"student 2") == 2, "in the table and in the plot"
