"""The GPU step, run on a CPU with a stand-in for the attention kernel. tests/gpu runs the kernel and CUDA graphs."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import MonkeyPatch, approx
from torch.overrides import TorchFunctionMode

from stillroom.common.fast_path_config import TOKEN_MULTIPLE, FastPathConfig
from stillroom.models import attention, compilation
from stillroom.training import trainer, worker
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.divergence import DivergenceError
from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.fast_path import choose_fast_path
from stillroom.training.settings import ComputeSettings
from testing.launcher import RecordingChannel, read_metric_curve, run_distributed, train_job
from tests.models.attention_reference import compute_dense_attention
from tests.training.fast_path_helpers import LANGUAGE_MODEL_CASES, TASK_CASES, make_job

HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


class HostReadRecorder(TorchFunctionMode):
    """Records the calls that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in HOST_READS:
            self.calls.append(function.__name__)
        return function(*args, **kwargs or {})


def run_as_on_gpu(job, channel, should_compile=False, compute_attention=compute_dense_attention):
    """Run `job` on this rank. Return its messages, the compilations before each step, and the reads in all steps."""
    graphs, compilation_counts, reads, train_step = [], [], HostReadRecorder(), trainer.Trainer.train_step

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    def record_step(*arguments):
        compilation_counts.append(len(graphs))
        if should_compile:
            return train_step(*arguments)
        with reads:
            return train_step(*arguments)

    with MonkeyPatch.context() as patch:
        patch.setattr(worker, "choose_fast_path", lambda *_: FastPathConfig(256, should_compile, False))
        patch.setattr(attention, "compute_range_attention", compute_attention)
        patch.setattr(compilation, "COMPILER_BACKEND", record_graph)
        patch.setattr("stillroom.models.linear.ONEDNN_IS_FASTER", False)
        patch.setattr("stillroom.models.optimized_modules.CPU_REPLACEMENTS", {})
        patch.setattr(trainer.Trainer, "train_step", record_step)
        patch.setitem(trainer.READ_DELAY_STEPS, "cpu", 1)
        worker.run_worker(job, channel)
    return [event for event in channel.events if "fast path" in str(event)], compilation_counts, reads.calls


def assert_same_curves(job, expected_job):
    step_count = expected_job.schedule.steps
    for key in ("train/loss", "train/grad_norm", "train/tokens"):
        assert read_metric_curve(job, key)[:step_count] == approx(read_metric_curve(expected_job, key), rel=1e-4)


@pytest.mark.parametrize("case", LANGUAGE_MODEL_CASES + TASK_CASES)
def test_static_shapes_match_plain_path_and_read_nothing_in_a_step(case, tmp_path):
    plain_job, job = (make_job(case, tmp_path / name, steps=4) for name in ("plain", "fast"))
    train_job(plain_job)
    [(warnings, _, reads)] = run_distributed(1, run_as_on_gpu, job, RecordingChannel())
    assert warnings == [] and reads == []
    assert_same_curves(job, plain_job)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case in ("pretrain-modernbert", "student-one") else pytest.mark.slow)
        for case in [*LANGUAGE_MODEL_CASES, "finetune-tag", "student-one"]
    ],
)
def test_compiled_step_has_no_graph_break_or_recompilation_over_200_batches(case, tmp_path):
    job = make_job(case, tmp_path, steps=200)
    job = replace(job, chance_level_loss=None)
    [(warnings, compilation_counts, _)] = run_distributed(1, run_as_on_gpu, job, RecordingChannel(), True)
    assert warnings == []  # `fullgraph` turns a graph break into a failed check.
    assert len(compilation_counts) == 200 and compilation_counts[0] > 0
    assert len(set(compilation_counts)) == 1


@pytest.mark.parametrize("case", ["pretrain-bert", "finetune-embed"])
def test_two_ranks_with_accumulation_match_plain_path_and_read_nothing(case, tmp_path):
    plain_job, job = (make_job(case, tmp_path / name, steps=4) for name in ("plain", "fast"))
    train_job(plain_job)
    job = replace(job, compute=ComputeSettings(zero=0, micro_batch_tokens=math.ceil(job.schedule.batch_tokens / 4)))
    for warnings, _, reads in run_distributed(2, run_as_on_gpu, job, RecordingChannel()):
        assert warnings == [] and reads == []
    assert_same_curves(job, plain_job)


def raise_compiler_error(*_):
    raise RuntimeError("no C compiler")


def attend_across_sequences(query, key, value, starts, ends, *options):
    return compute_dense_attention(query, key, value, torch.zeros_like(starts), ends.amax().expand_as(ends), *options)


def scale_gradient(*arguments):
    output = compute_dense_attention(*arguments)
    return 3 * output - 2 * output.detach()


def scale_gradient_in_model(query, *arguments):
    return compute_dense_attention(query, *arguments) if is_kernel_check(query) else scale_gradient(query, *arguments)


def fail_in_model_on_second_rank(query, *arguments):
    is_faulty = torch.distributed.get_rank() == 1 and not is_kernel_check(query)
    return compute_dense_attention(query, *arguments) * (math.nan if is_faulty else 1)


def is_kernel_check(query):
    return len(query) == sum(attention.CHECK_LENGTHS)


@pytest.mark.parametrize(
    ("case", "compute_attention", "world_size", "expected_message"),
    [
        ("pretrain-bert", raise_compiler_error, 1, "RuntimeError: no C compiler"),
        ("pretrain-modernbert", attend_across_sequences, 1, "attention kernel differs"),
        ("pretrain-gpt2", scale_gradient, 1, "attention kernel differs"),
        ("finetune-one", scale_gradient_in_model, 1, "its gradients differ"),
        ("distill", fail_in_model_on_second_rank, 2, "on rank 1: its outputs differ"),
    ],
)
def test_faulty_fast_path_is_reported_and_replaced(case, compute_attention, world_size, expected_message, tmp_path):
    plain_job, job = (make_job(case, tmp_path / name, steps=3) for name in ("plain", "fast"))
    train_job(plain_job)
    [warning], _, _ = run_distributed(world_size, run_as_on_gpu, job, RecordingChannel(), False, compute_attention)[0]
    assert expected_message in warning and "Continuing on the plain path" in warning
    assert_same_curves(job, plain_job)


def test_delayed_stop_saves_the_last_launched_step_and_resumes(tmp_path):
    plain_job, job = (make_job("pretrain-bert", tmp_path / name, steps=9) for name in ("plain", "fast"))
    train_job(plain_job)
    run_distributed(1, run_as_on_gpu, job, RecordingChannel(stop_after=2))
    assert read_metric_curve(job, "step") == [1, 2, 3, 4]
    assert [checkpoint.step for checkpoint in CheckpointStore(job.directory).list_complete()] == [4]
    run_distributed(1, run_as_on_gpu, job, RecordingChannel())
    assert_same_curves(job, plain_job)


def test_delayed_stop_is_honoured_with_a_checkpoint_at_every_step(tmp_path):
    job = replace_checkpoint_interval(make_job("pretrain-bert", tmp_path, steps=9), 1)
    run_distributed(1, run_as_on_gpu, job, RecordingChannel(stop_after=2))
    assert read_metric_curve(job, "step") == [1, 2, 3]


def replace_checkpoint_interval(job, step_interval):
    config = job.schedule.config.model_copy(update={"checkpoint_every": step_interval})
    return replace(job, schedule=replace(job.schedule, config=config))


def run_with_nan_in_step_4(job):
    def compute_attention(*arguments):
        return compute_dense_attention(*arguments) * (math.nan if channel.step == 2 else 1)  # Step 3 is still unread.

    channel = RecordingChannel()
    run_as_on_gpu(job, channel, compute_attention=compute_attention)


def test_delayed_divergence_check_keeps_a_bad_step_out_of_checkpoints(tmp_path):
    job = replace_checkpoint_interval(make_job("pretrain-bert", tmp_path, steps=9), 4)
    with pytest.raises(DivergenceError, match="step 4"):
        run_distributed(1, run_with_nan_in_step_4, job)
    assert read_metric_curve(job, "step") == [1, 2, 3]
    assert CheckpointStore(job.directory).list_complete() == []


@given(st.integers(8, 70_000), st.booleans(), st.data())
def test_capacities_hold_their_batches_and_are_few(max_token_count, should_compile, data):
    config = FastPathConfig(max_token_count, should_compile, False)
    token_counts = data.draw(st.lists(st.integers(1, max_token_count), min_size=30, max_size=60))
    capacities = [config.get_capacity(count) for count in token_counts]
    assert all(
        count <= capacity and capacity % TOKEN_MULTIPLE == 0
        for count, capacity in zip(token_counts, capacities, strict=True)
    )
    assert len(set(capacities)) <= (3 if should_compile else 8)
    assert max(capacities) < max_token_count + TOKEN_MULTIPLE
    assert config.get_capacity(3 * max_token_count) >= 3 * max_token_count


def test_only_long_stages_compile_and_only_small_steps_use_graphs(tmp_path):
    job = make_job("pretrain-bert", tmp_path, steps=10)
    long_job = replace(job, schedule=replace(job.schedule, steps=10**9))
    plan = ExecutionPlan("cuda", 1, True, 0, False, False, accumulation_steps=1, micro_batch_tokens=500)
    assert choose_fast_path(job, plan) == FastPathConfig(560, should_compile=False, should_use_cuda_graphs=True)
    assert choose_fast_path(long_job, plan).should_compile
    assert choose_fast_path(replace(job, compute=ComputeSettings(compile="always")), plan).should_compile
    assert not choose_fast_path(replace(long_job, compute=ComputeSettings(compile=False)), plan).should_compile
    assert not choose_fast_path(job, replace(plan, micro_batch_tokens=10**9)).should_use_cuda_graphs
    assert not choose_fast_path(job, replace(plan, memory_bytes=2e9)).should_use_cuda_graphs
    for unsupported_plan in (replace(plan, device="cpu"), replace(plan, bf16=False), replace(plan, zero_stage=3)):
        assert choose_fast_path(job, unsupported_plan) is None
    assert choose_fast_path(replace(job, compute=ComputeSettings(fast_path=False)), plan) is None
