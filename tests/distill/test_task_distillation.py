"""Distillation of fine-tuned models: the teacher cache, vocabulary trimming, speedups and label propagation."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import stillroom
from stillroom.common.errors import UserError
from stillroom.distill.speed import estimate_latency, select_dimensions_for_speedup
from stillroom.distill.tasks.label_propagation import propagate_labels
from stillroom.distill.tasks.vocabulary_trimming import trim_tokenizer_json
from stillroom.models.dimensions import ModelDimensions
from tests import synthetic_data
from tests.distributed_helpers import read_metric_curve, read_step_metrics
from tests.synthetic_data import make_pipeline, train_stage, write_table

TASK_SETTINGS = {"steps": 3, "learning_rate": 0.01, "dropout": 0.0}
DISTILL_SETTINGS = {
    "student": {"layers": 1, "hidden": 16},
    "steps": 3,
    "batch_tokens": 120,
    "augment": 1,
    "learning_rate": 0.003,
}


@pytest.mark.parametrize(
    ("variant", "zero_stage"),
    [("one", 3), ("several", None), ("number", None), ("tag", 2), ("answer", None), ("embed", 1)],
)
def test_loss_is_zero_for_identical_student_and_independent_of_execution_plan(tmp_path, variant, zero_stage):
    task = synthetic_data.make_task_section(variant, tmp_path) | TASK_SETTINGS
    pipeline = make_pipeline(tmp_path, task, distill=DISTILL_SETTINGS | {"student": {"layers": 2, "hidden": 32}})
    train_stage(pipeline, "finetune")
    job, events = train_stage(pipeline, "distill")
    assert (job.directory / "before.json").read_json()["eval/logits"] == approx(0, abs=1e-4)
    assert "the teacher labels" in str(events)
    if zero_stage is None:
        return

    curves = []
    for options in ({}, {"world_size": 2, "zero": zero_stage, "micro_batch_tokens": 20}):
        shutil.rmtree(job.directory.uri)
        job, events = train_stage(make_pipeline(tmp_path, task, distill=DISTILL_SETTINGS), "distill", **options)
        curves.append([read_metric_curve(job, f"train/{key}") for key in ("logits", "labels", "hidden", "grad_norm")])
        assert "the teacher labels" not in str(events), "the teacher's outputs are cached"
    assert np.array(curves[0]) == approx(np.array(curves[1]), rel=2e-4, abs=1e-4)
    assert min(curves[0][0]) > 0


def test_finetuned_model_is_distilled_unchanged_on_unlabelled_text(tmp_path):
    teacher = synthetic_data.make_task_model(tmp_path / "bert", "bert", "classify")
    texts = [
        " ".join(f"w{(7 * row + 3 * position**2) % 40}" for position in range(2 + row % 5)) + f" w{row // 40}"
        for row in range(200)
    ]
    task = {"kind": "classify", "finetune": False, "train": write_table(tmp_path / "a.csv", ["text"], zip(texts))}
    pipeline = make_pipeline(tmp_path, task, distill=DISTILL_SETTINGS | {"steps": 60, "vocabulary": 0})
    assert train_stage(pipeline, "finetune")[0] is None
    stored_teacher = transformers.pipeline("text-classification", str(tmp_path / "run/finetune/model")).model
    torch.testing.assert_close(stored_teacher.state_dict(), teacher.state_dict())

    job, _ = train_stage(pipeline, "distill")
    assert read_step_metrics(job)[-1]["eval/loss"] < 0.5 * (job.directory / "before.json").read_json()["eval/loss"]
    model_directory = (job.directory / "model").uri
    hf_pipeline = transformers.pipeline("text-classification", model_directory)
    assert hf_pipeline.model.config.vocab_size == len(hf_pipeline.tokenizer) == 45
    inputs = [*texts[:5], "w50"]
    for prediction, expected in zip(stillroom.load(model_directory)(inputs), hf_pipeline(inputs), strict=True):
        assert prediction == {"label": expected["label"], "score": approx(expected["score"], abs=1e-5)}


@pytest.mark.parametrize("algorithm", ["WordPiece", "BPE", "Unigram"])
def test_trimmed_tokenizer_preserves_used_tokens_and_adds_no_unknown_tokens(algorithm):
    text = json.__doc__ + shutil.__doc__ + np.__doc__
    options = {"vocab_size": 700, "special_tokens": ["<unk>"], "show_progress": False}
    model, trainer = {
        "WordPiece": (models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer(**options)),
        "BPE": (models.BPE(), trainers.BpeTrainer(**options)),
        "Unigram": (models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **options)),
    }[algorithm]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace() if algorithm == "WordPiece" else pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    tokenizer = Tokenizer.from_str(tokenizer.to_str())  # Serialization rounds Unigram scores, which breaks ties.
    used_ids, tokenizer_json = tokenizer.encode(text[:600]).ids, json.loads(tokenizer.to_str())

    new_ids = trim_tokenizer_json(tokenizer_json, used_ids, common_token_count=5)
    trimmed = Tokenizer.from_str(json.dumps(tokenizer_json))
    assert trimmed.encode(text[:600]).ids == [new_ids[token_id] for token_id in used_ids]
    assert trimmed.get_vocab_size() == len(new_ids) < 0.8 * tokenizer.get_vocab_size()
    assert trimmed.encode(text).tokens.count("<unk>") == tokenizer.encode(text).tokens.count("<unk>")


def test_selected_dimensions_meet_target_speedup():
    teacher = ModelDimensions("bert", 12, 768, 12, 3072, 30522, 512, False)
    for speedup in (2, 5, 20):
        student = select_dimensions_for_speedup(speedup, teacher, teacher, 16, True)
        assert speedup <= estimate_latency(teacher, 16, True) / estimate_latency(student, 16, True) < 2 * speedup
    with pytest.raises(UserError, match="no student of this teacher"):
        select_dimensions_for_speedup(5000, teacher, teacher, 16, True)


def test_label_propagation_corrects_teacher_errors_and_preserves_known_labels():
    torch.manual_seed(0)
    expected = torch.arange(400) % 4
    teacher_predictions = torch.where(torch.rand(400) < 0.25, torch.randint(4, (400,)), expected)
    states, embeddings = (torch.eye(4)[expected] + 0.1 * torch.randn(400, 4) for _ in range(2))
    labels = torch.full((300,), torch.nan)
    labels[:5] = torch.tensor([0, 1, 2, 3, 3])
    predictions = propagate_labels(3 * torch.eye(4)[teacher_predictions], states, embeddings[:300], labels).argmax(1)
    assert (teacher_predictions == expected).float().mean() < 0.85
    assert (predictions == expected).float().mean() > 0.95
    assert predictions[4] == 3


def test_label_propagates_from_node_without_incoming_edges():
    torch.manual_seed(0)
    expected = torch.arange(120) % 4
    states = torch.eye(8)[expected] + 0.01 * torch.randn(120, 8)
    states[:4] += torch.eye(8)[4:]
    labels = torch.where(torch.arange(120) < 4, expected, torch.nan)
    assert propagate_labels(torch.zeros(120, 4), states, states, labels).argmax(1).tolist() == expected.tolist()


@pytest.mark.parametrize("unlabelled_count", [155, 0])
def test_label_propagation_runs_only_with_unlabelled_examples(tmp_path, unlabelled_count):
    rng, labelled_count = random.Random(0), 45
    rows = [
        (synthetic_data.make_text(rng, index % 3), synthetic_data.LABELS[index % 3] if index < labelled_count else "")
        for index in range(labelled_count + unlabelled_count)
    ]
    task = {"kind": "classify", "train": write_table(tmp_path / "a.csv", ["text", "y"], rows)} | TASK_SETTINGS
    pipeline = make_pipeline(tmp_path, task, distill=DISTILL_SETTINGS)
    train_stage(pipeline, "finetune")
    job, events = train_stage(pipeline, "distill")
    assert ("label propagation" in str(events)) == (unlabelled_count > 0)
    assert job.workload.data.propagated_logits_path.exists() == ("using the propagated labels" in str(events))
