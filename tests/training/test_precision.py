"""`precision: auto` on CPUs. The processor's flags are given, so the results do not depend on this machine."""

import os

import pytest

from stillroom.common import processor
from stillroom.training.job import TrainingStarted
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel, read_metric_curve, run_distributed

ZEN_3 = "flags\t\t: fpu avx avx2 fma f16c"
ICE_LAKE = "flags\t\t: avx2 avx512f avx512_vnni"
ZEN_4 = "flags\t\t: avx2 avx512f avx512_bf16 avx512_vnni"
SAPPHIRE_RAPIDS = "flags\t\t: avx2 avx512f amx_bf16 amx_tile"
GRAVITON_2 = "Features\t: fp asimd fphp asimdhp"
GRAVITON_3 = "Features\t: fp asimd sve svebf16 i8mm bf16"


@pytest.mark.parametrize(
    ("flags_line", "isa_limit", "expected"),
    [
        (ZEN_3, "", False),
        (ICE_LAKE, "", False),
        (GRAVITON_2, "", False),
        (ZEN_4, "", True),
        (SAPPHIRE_RAPIDS, "", True),
        (GRAVITON_3, "", True),
        (ZEN_4, "avx512_core_bf16", True),
        (ZEN_4, "AVX2", False),
        (ZEN_3, "AVX512_CORE_AMX", False),
    ],
)
def test_native_bf16_follows_cpu_flags_and_onednn_limit(flags_line, isa_limit, expected, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{flags_line}\n\nprocessor\t: 1\n{flags_line}\n")
    monkeypatch.setattr(processor, "CPU_INFO_PATH", tmp_path / "cpuinfo")
    monkeypatch.setattr(processor, "read_cpu_info", processor.read_cpu_info.__wrapped__)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", isa_limit)
    assert processor.has_native_bf16() is expected


def train_with_cpu_flags(job, flags_by_rank, stop_after=None):
    """Train `job` as if each rank's CPU had `flags_by_rank`, and return whether rank 0 reported bf16."""
    del os.environ["ONEDNN_MAX_CPU_ISA"]
    processor.read_cpu_info = lambda: {"flags": flags_by_rank[int(os.environ["RANK"])]}
    channel = RecordingChannel(stop_after=stop_after)
    run_worker(job, channel)
    return next((event.plan.bf16 for event in channel.events if isinstance(event, TrainingStarted)), None)


def test_auto_precision_starts_and_resumes_in_bf16_on_bf16_cpu(make_job):
    job = make_job(steps=3)
    assert run_distributed(1, train_with_cpu_flags, job, ["avx512_bf16"], 2) == [True]
    assert run_distributed(1, train_with_cpu_flags, job, ["avx512_bf16"]) == [True]


def test_fp32_checkpoint_resumes_in_fp32_on_bf16_cpu(make_job, uninterrupted_job):
    job = make_job()
    assert run_distributed(1, train_with_cpu_flags, job, ["avx2"], 3) == [False]
    assert run_distributed(1, train_with_cpu_flags, job, ["avx512_bf16"]) == [False]
    assert read_metric_curve(job) == read_metric_curve(uninterrupted_job)


def test_auto_precision_is_fp32_when_one_rank_lacks_bf16(make_job):
    assert run_distributed(2, train_with_cpu_flags, make_job(steps=1), ["avx512_bf16", "avx2"])[0] is False
