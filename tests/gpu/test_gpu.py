"""The CUDA path on one GPU, against torch's attention, plain PyTorch training and the same job on a CPU."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from stillroom.models import attention
from stillroom.training.settings import ComputeSettings
from stillroom.training.trainer import Trainer
from stillroom.training.worker import run_worker
from testing import synthetic
from testing.launcher import RecordingChannel, read_metric_curve, train_job
from tests.models import attention_kernel_checks
from tests.reference import run_reference_loop
from tests.source_tree import CHECKOUT
from tests.training.fast_path_helpers import LANGUAGE_MODEL_CASES, TASK_CASES, make_job

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def process_group(tmp_path_factory):
    """One NCCL rank in this process, which runs job after job as a worker does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", "0")
        patch.setenv("WORLD_SIZE", "1")
        torch.cuda.init()
        dist.init_process_group("nccl", f"file://{tmp_path_factory.mktemp('nccl')}/store", rank=0, world_size=1)
        yield
        dist.destroy_process_group()


def train_on_gpu(job, channel=None, **compute):
    """Run or resume `job` with the `compute` settings, and return its warnings about the fast path."""
    channel = channel or RecordingChannel()
    run_worker(replace(job, compute=ComputeSettings(**compute)), channel)
    return [event for event in channel.events if "fast path" in str(event)]


def train_on_cpu(job, **options):
    """The CPU rank is forked, so it must not see the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("DS_ACCELERATOR", "cpu")
        train_job(job, **options)


def assert_close_curves(job, expected_job, tolerance=0.03):
    assert read_metric_curve(job) == approx(read_metric_curve(expected_job), rel=tolerance)
    norms, expected_norms = (read_metric_curve(each_job, "train/grad_norm") for each_job in (job, expected_job))
    assert norms == approx(expected_norms, rel=3 * tolerance)


@pytest.mark.parametrize("pattern", [*attention_kernel_checks.PATTERNS, (64, False, 64), (None, False, 128)], ids=str)
def test_attention_kernels_match_torch(pattern):
    lengths = [1, 3, 40, 70, 14, 129, 767, 1024]
    attention_kernel_checks.check_against_dense_attention(lengths, *pattern, "cuda", torch.bfloat16, 0.01)


def test_attention_dropout_has_its_rate_and_one_mask():
    attention_kernel_checks.check_dropout("cuda", torch.bfloat16, 0.01)


@pytest.mark.parametrize(
    ("case", "should_compile"),
    [
        *((case, "always") for case in ("pretrain-bert", "pretrain-modernbert", "pretrain-gpt2", "distill")),
        ("student-one", "always"),
        *((case, False) for case in LANGUAGE_MODEL_CASES + TASK_CASES),
    ],
)
def test_fast_path_matches_cpu_and_never_waits_for_the_gpu(case, should_compile, tmp_path, monkeypatch):
    cpu_job, job = (make_job(case, tmp_path / name, steps=8) for name in ("cpu", "gpu"))
    train_on_cpu(cpu_job)
    train_step = Trainer.train_step

    def train_step_without_synchronization(trainer, step, micro_batches, timer):
        with torch.autocast("cuda", torch.bfloat16):
            trainer.objective.compute_check_outputs(micro_batches[0])  # Captures the graph, if the capacity is new.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return train_step(trainer, step, micro_batches, timer)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_step", train_step_without_synchronization)
    assert train_on_gpu(job, compile=should_compile) == []
    assert_close_curves(job, cpu_job)


@pytest.mark.parametrize(
    ("compute", "tolerance"),
    [
        ({"precision": "fp32", "zero": 2, "offload": True, "micro_batch_tokens": 90}, 1e-3),
        ({"zero": 3, "activation_checkpointing": True}, 0.03),
        ({"zero": 2, "micro_batch_tokens": 60}, 0.03),
        ({"zero": 1, "activation_checkpointing": True, "compile": "always"}, 0.03),
        ({"micro_batch_tokens": 60}, 0.03),
        ({"fast_path": False}, 0.03),
    ],
    ids=str,
)
def test_training_matches_plain_pytorch(compute, tolerance, tmp_path):
    job = make_job("pretrain-modernbert", tmp_path, steps=6)
    assert train_on_gpu(job, **compute) == []
    losses, norms, _ = run_reference_loop(job)
    assert read_metric_curve(job) == approx(losses, rel=tolerance)
    assert read_metric_curve(job, "train/grad_norm") == approx(norms, rel=2 * tolerance)


@pytest.mark.parametrize("compute", [{}, {"fast_path": False}], ids=str)
def test_resumed_run_repeats_the_dropout_masks(compute, tmp_path):
    unbroken_job, job = (
        make_job("pretrain-bert", tmp_path / name, 10, dropout=0.2) for name in ("unbroken", "resumed")
    )
    assert train_on_gpu(unbroken_job, **compute) == []
    train_on_gpu(job, RecordingChannel(stop_after=2), **compute)
    assert len(read_metric_curve(job)) == 4
    train_on_gpu(job, **compute)
    assert_close_curves(job, unbroken_job, tolerance=1e-3)


def test_failed_graph_capture_falls_back_to_the_plain_path(tmp_path, monkeypatch):
    compute_attention = attention.compute_range_attention

    def read_during_capture(query, *arguments):
        if torch.cuda.is_current_stream_capturing():
            query.sum().item()
        return compute_attention(query, *arguments)

    monkeypatch.setattr(attention, "compute_range_attention", read_during_capture)
    plain_job, job = (make_job("pretrain-bert", tmp_path / name, 4, dropout=0.1) for name in ("plain", "fast"))
    train_on_gpu(plain_job, fast_path=False)
    [warning] = train_on_gpu(job)
    assert "Continuing on the plain path" in warning
    assert_close_curves(job, plain_job, tolerance=1e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_reformer_matches_cpu(causal, tmp_path):
    corpus = synthetic.write_corpus(tmp_path / "corpus", [9, 70, 128, 200] * 2)
    hf_model = synthetic.make_hf_model("reformer", hidden=128, heads=2, causal=causal, initializer_range=0.08)
    model = synthetic.write_model(tmp_path / "model", hf_model)
    cpu_job, job = (
        synthetic.make_pretrain_job(tmp_path / name, corpus, model, steps=4, batch_tokens=400)
        for name in ("cpu", "gpu")
    )
    train_on_cpu(cpu_job)
    train_on_gpu(job)
    assert read_metric_curve(job) == approx(read_metric_curve(cpu_job), rel=0.05)


def test_distillation_that_began_on_a_cpu_ends_on_the_gpu(tmp_path):
    unbroken_job, job = (make_job("distill", tmp_path / name, steps=6) for name in ("unbroken", "moved"))
    train_on_cpu(unbroken_job)
    train_on_cpu(job, channel=RecordingChannel(stop_after=3))
    assert train_on_gpu(job, zero=1) == []
    assert_close_curves(job, unbroken_job)


def test_run_command_takes_every_stage_on_the_gpu(tmp_path):
    examples = str(CHECKOUT / "examples/questions.csv")
    recipe = {
        "output": str(tmp_path / "run"),
        "model": {"architecture": "modernbert", "layers": 2, "hidden": 128},
        "corpus": {"files": examples, "text": "question"},
        "pretrain": {"steps": 200, "batch_tokens": 1024},
        "task": {"kind": "classify", "train": examples, "text": "question", "label": "topic"},
        "distill": {"student": {"layers": 1}, "steps": 400},
        "export": {},
        "compute": {"workers": 1},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "stillroom", "run", tmp_path / "recipe.yaml"]
    result = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(result.stdout)
    assert result.returncode == 0 and "fast path failed" not in result.stdout
    assert all(f"{stage}: 1 GPU worker" in result.stdout for stage in ("pretrain", "finetune", "distill"))
    models = json.loads((tmp_path / "run/report.json").read_text())["models"]
    assert all(models[name]["metrics"]["accuracy"] > 0.5 for name in ("teacher", "student", "exported"))
