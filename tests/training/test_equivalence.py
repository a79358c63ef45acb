"""Every execution plan gives the result of a plain PyTorch loop."""

import math
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from pytest import approx

from stillroom.common.errors import RunError
from stillroom.models import linear
from stillroom.models.dimensions import ModelDimensions
from stillroom.training.job import TrainingStarted
from stillroom.training.settings import ComputeSettings
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel, read_metric_curve, read_step_metrics, run_distributed, train_job
from testing.synthetic import CLS, MASK, SEP, make_hf_model, make_pretrain_job, write_corpus, write_model
from tests.reference import assert_matches_reference_loop, compute_hf_loss, load_trained_model, run_reference_loop

EXECUTION_PLANS = [
    (1, {"zero": 0}),
    (1, {"zero": 0, "micro_batch_tokens": 40}),
    (1, {"zero": 2}),
    (2, {"zero": 0, "micro_batch_tokens": 40}),
    (2, {"zero": 1, "micro_batch_tokens": 40}),
    (2, {"zero": 2}),
    (2, {"zero": 2, "micro_batch_tokens": 40}),
    (2, {"zero": 3, "micro_batch_tokens": 40}),
    (3, {"zero": 3, "activation_checkpointing": True}),
    (2, {"zero": 1, "offload": True}),
    (2, {"zero": 2, "offload": True, "micro_batch_tokens": 40}),
    (2, {"zero": 3, "offload": True, "micro_batch_tokens": 40}),
]


@pytest.mark.parametrize(("world_size", "compute"), EXECUTION_PLANS, ids=str)
def test_training_matches_reference_for_each_execution_plan(make_job, world_size, compute):
    job = make_job()
    events = train_job(job, world_size, **compute)
    [plan] = [event.plan for event in events if isinstance(event, TrainingStarted)]
    assert plan.zero_stage == compute["zero"]
    assert (plan.accumulation_steps > 1) == ("micro_batch_tokens" in compute)
    assert max(read_metric_curve(job, "train/grad_norm")) > 1, "gradient clipping must be exercised"
    assert_matches_reference_loop(job)


@pytest.mark.parametrize(
    ("model_type", "zero_stage"),
    [("modernbert", 3), ("modernbert", 2), ("roberta", 3), ("xlm-roberta", 1), ("distilbert", 3), ("esm", 2)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in [("mpnet", 3), ("mpnet", 2), ("eurobert", 3)]],
)
def test_training_matches_reference_for_each_architecture(make_job, tmp_path, model_type, zero_stage):
    job = make_job(model=write_model(tmp_path / "model", make_hf_model(model_type)), clip_norm=0, schedule="cosine")
    train_job(job, 2, zero=zero_stage)
    assert_matches_reference_loop(job)


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_training_matches_reference_with_empty_micro_batches(make_job, zero_stage):
    job = make_job(batch_tokens=60, steps=6)
    batch_source = job.workload.data.build_batch_source()
    batches = [batch_source.get_training_batch(step, index, 12) for step in range(1, 7) for index in range(12)]
    assert any(batch.token_count == 0 for batch in batches)
    assert any(batch.token_count > 0 and len(batch.target_positions) == 0 for batch in batches)
    train_job(job, 3, zero=zero_stage, micro_batch_tokens=5)
    assert_matches_reference_loop(job)


@pytest.fixture(scope="module")
def large_vocabulary_case(tmp_path_factory):
    """A factory for jobs with a 30,000-token vocabulary, and their gradient norms in the reference loop."""
    directory = tmp_path_factory.mktemp("large_vocabulary")
    corpus = write_corpus(directory / "corpus", vocab_size=30_000)
    hf_model = make_hf_model("bert", layers=1, hidden=128, vocab_size=30_000, initializer_range=0.02)
    source = write_model(directory / "source", hf_model)
    make_job = partial(make_pretrain_job, corpus=corpus, model=source, steps=2, batch_tokens=160, eval_tokens=1)
    return make_job, run_reference_loop(make_job(directory / "reference"))[1]


@pytest.mark.parametrize("zero_stage", range(4))
def test_gradient_norm_matches_reference_with_large_vocabulary(large_vocabulary_case, tmp_path, zero_stage):
    make_job, expected_norms = large_vocabulary_case
    job = make_job(tmp_path)
    train_job(job, 2, zero=zero_stage)
    assert read_metric_curve(job, "train/grad_norm") == approx(expected_norms, abs=1e-4)


def train_with_different_graph_on_rank_1(job):
    linear.ONEDNN_IS_FASTER = torch.distributed.get_rank() == 1
    run_worker(replace(job, compute=ComputeSettings(zero=2)), RecordingChannel())


def test_training_fails_when_gradient_order_differs_between_ranks(make_job):
    with pytest.raises(RunError, match="different orders"):
        run_distributed(2, train_with_different_graph_on_rank_1, make_job())


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_bf16_training_stays_close_to_fp32_and_exports_fp32(make_job, tmp_path, zero_stage):
    job = make_job(model=write_model(tmp_path / "model", make_hf_model("modernbert")))
    train_job(job, 2, zero=zero_stage, precision="bf16", micro_batch_tokens=40)
    expected_losses, expected_norms, _ = run_reference_loop(job)
    assert read_metric_curve(job) == approx(expected_losses, rel=0.02)
    assert read_metric_curve(job) != approx(expected_losses, abs=1e-4)
    assert read_metric_curve(job, "train/grad_norm") == approx(expected_norms, rel=0.1)
    assert load_trained_model(job).dtype == torch.float32


def test_training_uses_fp32_for_half_precision_source(make_job, tmp_path):
    job = make_job(model=write_model(tmp_path / "model", make_hf_model("modernbert").half()))
    train_job(job)
    assert_matches_reference_loop(job)


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_initialization_is_identical_at_zero_stages_0_and_3(make_job, model_type):
    dimensions = ModelDimensions(model_type, 1, 32, 2, 48, 64, 64, False)
    unsharded_job, sharded_job = (make_job(name, dimensions, steps=3) for name in ("unsharded", "sharded"))
    train_job(unsharded_job)
    train_job(sharded_job, 2, zero=3)
    expected_norms = read_metric_curve(unsharded_job, "train/grad_norm")
    assert read_metric_curve(sharded_job, "train/grad_norm") == approx(expected_norms, abs=1e-4)
    assert read_metric_curve(sharded_job)[0] == approx(math.log(64), abs=0.1)


def test_model_exported_from_zero_3_reproduces_last_evaluation_with_transformers_only(make_job):
    job = make_job()
    train_job(job, 3, zero=3)
    model = load_trained_model(job)
    [batch] = job.workload.data.build_batch_source().get_evaluation_batches(0, 1, 10**6)["eval"]
    assert read_step_metrics(job)[-1]["eval/loss"] == approx(compute_hf_loss(model, batch).item(), abs=1e-5)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert model.get_output_embeddings().bias.abs().min() > 0

    script = """import sys, transformers
sys.modules.update(dict.fromkeys(["deepspeed", "stillroom"]))  # importing either now fails
print(transformers.pipeline("fill-mask", sys.argv[1])("w1 [MASK] w3")[0]["token"])"""
    predicted_id = int(subprocess.check_output([sys.executable, "-c", script, (job.directory / "model").uri]))
    assert predicted_id == model(torch.tensor([[CLS, 6, MASK, 8, SEP]])).logits[0, 2].argmax()


def test_training_logs_new_head_for_model_without_one(make_job, tmp_path):
    job = make_job(model=write_model(tmp_path / "model", make_hf_model("bert").base_model), steps=1)
    assert any("head" in event and "new" in event for event in train_job(job) if isinstance(event, str))


@pytest.mark.parametrize(("recipe_dropout", "expected_dropout"), [(None, 0.2), (0, 0)])
def test_model_dropout_applies_unless_recipe_overrides_it(make_job, tmp_path, recipe_dropout, expected_dropout):
    source = write_model(tmp_path / "model", make_hf_model("bert", dropout=0.2))
    job = make_job(model=source, steps=1, dropout=recipe_dropout)
    train_job(job)
    config = load_trained_model(job).config
    assert config.hidden_dropout_prob == config.attention_probs_dropout_prob == expected_dropout
    first_batch = job.workload.data.build_batch_source().get_training_batch(1, 0, 1)
    loss_without_dropout = compute_hf_loss(make_hf_model("bert"), first_batch).item()
    assert (read_metric_curve(job)[0] == approx(loss_without_dropout, abs=1e-5)) == (expected_dropout == 0)
