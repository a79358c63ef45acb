"""ZeRO within a node, bf16 communication, and steps that read nothing back. Host names stand in for nodes."""

import math
import os
import socket
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from stillroom.common.errors import RunError
from stillroom.models import linear
from stillroom.models.dimensions import ModelDimensions
from stillroom.training import trainer
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.divergence import DivergenceError
from stillroom.training.execution_plan import choose_execution_plan
from stillroom.training.job import TrainingStarted
from stillroom.training.settings import ComputeSettings
from stillroom.training.shard_groups import assign_shard_groups
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel, read_metric_curve, run_distributed
from tests.reference import assert_matches_reference_loop, run_reference_loop
from tests.training.test_fast_path import run_as_on_gpu


def run_on_host(hostnames, function, *arguments):
    socket.gethostname = lambda: hostnames[dist.get_rank()]
    return function(*arguments)


def run_on_hosts(hostnames, function, job, *arguments, **compute):
    """Call `function(job, *arguments)` on one rank for each letter of `hostnames`, and return the results by rank."""
    job = replace(job, compute=ComputeSettings(**compute), attempt_id=os.urandom(4).hex())
    return run_distributed(len(hostnames), run_on_host, hostnames, function, job, *arguments)


def train_and_get_plan(job, stop_after=None):
    channel = RecordingChannel(stop_after=stop_after)
    run_worker(job, channel)
    return next((event.plan for event in channel.events if isinstance(event, TrainingStarted)), None)


def test_training_matches_reference_when_resumed_on_other_nodes(make_job):
    job = make_job()
    # Interleaved ranks; one node; unequal nodes.
    layouts = [("abab", 2, 3, 2), ("aa", 3, 5, 1), ("aba", 1, None, 3)]
    for hostnames, zero_stage, stop_after, expected_replica_count in layouts:
        plan, *_ = run_on_hosts(hostnames, train_and_get_plan, job, stop_after, zero=zero_stage, micro_batch_tokens=30)
        assert plan.replica_count == expected_replica_count and plan.accumulation_steps > 1
        assert read_metric_curve(job, "step")[-1] == (stop_after or job.schedule.steps)
    assert max(read_metric_curve(job, "train/grad_norm")) > 1, "gradient clipping must be exercised"
    assert_matches_reference_loop(job)


def train_stages_in_one_process(job):
    for zero_stage, stop_after in [(1, 2), (3, 4), (2, 6), (0, None)]:
        train_and_get_plan(replace(job, compute=ComputeSettings(zero=zero_stage)), stop_after)


def test_later_stage_in_same_process_does_not_inherit_shard_groups(make_job):
    job = make_job()
    run_on_hosts("ab", train_stages_in_one_process, job)
    assert_matches_reference_loop(job)


def train_and_record_traffic(job):
    """Return the bytes that the steps all-reduce across hosts by dtype, and the dtypes of the optimizer's gradients."""
    hostnames, reduced_bytes, gradient_dtypes = [None] * dist.get_world_size(), Counter(), set()
    dist.all_gather_object(hostnames, socket.gethostname())
    all_reduce, train_step, optimizer_step = dist.all_reduce, trainer.Trainer.train_step, torch.optim.AdamW.step

    def record_all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if len({hostnames[rank] for rank in dist.get_process_group_ranks(group)}) > 1:
            reduced_bytes[tensor.dtype] += tensor.nbytes
        return all_reduce(tensor, op, group, async_op)

    def record_train_step(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "all_reduce", record_all_reduce)
            return train_step(*arguments)

    def record_optimizer_step(optimizer):
        gradient_dtypes.update(tensor.grad.dtype for group in optimizer.param_groups for tensor in group["params"])
        optimizer_step(optimizer)

    trainer.Trainer.train_step, torch.optim.AdamW.step = record_train_step, record_optimizer_step
    train_and_get_plan(job)
    return reduced_bytes, gradient_dtypes


@pytest.mark.parametrize(
    ("hostnames", "compute", "expected_fraction"),
    [("aabb", {"zero": 2, "micro_batch_tokens": 20}, 0.5), ("ab", {"zero": 0}, 1), ("ab", {"offload": True}, 1)],
    ids=str,
)
def test_bf16_step_all_reduces_one_bf16_shard_between_nodes(make_job, hostnames, compute, expected_fraction):
    job = make_job(steps=4)
    results = run_on_hosts(hostnames, train_and_record_traffic, job, precision="bf16", **compute)
    expected_losses, expected_norms, model = run_reference_loop(job)
    for reduced_bytes, gradient_dtypes in results:
        assert reduced_bytes[torch.bfloat16] / 4 == approx(2 * model.num_parameters() * expected_fraction, rel=0.01)
        assert reduced_bytes[torch.float32] < 100
        assert gradient_dtypes == {torch.float32}
    assert read_metric_curve(job) == approx(expected_losses, rel=0.01)
    assert read_metric_curve(job, "train/grad_norm") == approx(expected_norms, rel=0.05)


@pytest.mark.parametrize(("hostnames", "zero_stage"), [("aa", 2), ("ab", 1)])
def test_zero_step_reads_nothing_from_device(make_job, hostnames, zero_stage):
    job = make_job(steps=3)
    results = run_on_hosts(hostnames, run_as_on_gpu, job, RecordingChannel(), zero=zero_stage, micro_batch_tokens=40)
    assert [(warnings, reads) for warnings, _, reads in results] == [([], [])] * 2
    assert_matches_reference_loop(job)


def train_with_bad_gradient_in_step_2(job, factor):
    """The loss stays finite, and only the last rank's gradient is multiplied by `factor`."""
    train_step = trainer.Trainer.train_step

    def inject_fault(self, step, *arguments):
        if step == 2 and dist.get_rank() == dist.get_world_size() - 1:
            next(self.objective.parameters()).register_hook(lambda gradient: gradient * factor)
        return train_step(self, step, *arguments)

    trainer.Trainer.train_step = inject_fault
    trainer.READ_DELAY_STEPS["cpu"] = 1
    train_and_get_plan(job)


@pytest.mark.parametrize(("hostnames", "zero_stage", "factor"), [("ab", 1, math.nan), ("aa", 2, math.inf)])
def test_non_finite_gradient_raises_before_checkpoint(make_job, hostnames, zero_stage, factor):
    job = make_job(checkpoint_every=2)
    with pytest.raises(DivergenceError, match="gradient was not finite at step 2"):
        run_on_hosts(hostnames, train_with_bad_gradient_in_step_2, job, factor, zero=zero_stage)
    assert CheckpointStore(job.directory).list_complete() == []


def train_with_different_graph_on_rank_1(job):
    linear.ONEDNN_IS_FASTER = dist.get_rank() == 1
    train_and_get_plan(job)


def test_gradient_order_is_checked_across_shard_groups(make_job):
    with pytest.raises(RunError, match="different orders"):
        run_on_hosts("ab", train_with_different_graph_on_rank_1, make_job(), zero=2)


def choose_plan(node_worker_counts, layer_count=12, **compute):
    estimate = ModelDimensions("bert", layer_count, 2048, 16, 8192, 50000, 512, False).estimate_resources(0.3, 500)
    return choose_execution_plan(
        estimate,
        ComputeSettings(**compute),
        device="cuda",
        memory_bytes=80e9,
        has_bf16=True,
        world_size=sum(node_worker_counts),
        batch_tokens=1 << 20,
        max_sequence_length=512,
        node_worker_counts=node_worker_counts,
    )


@pytest.mark.parametrize(
    ("node_worker_counts", "options", "expected_stage", "expected_shard_count"),
    [
        ([8], {}, 1, 8),
        ([8] * 8, {}, 1, 8),
        ([8, 4], {}, 1, 4),
        ([8, 7], {}, 1, 1),
        ([8, 7], {"layer_count": 48}, 1, 15),
        ([8] * 8, {"layer_count": 80}, 2, 8),
        ([8] * 8, {"layer_count": 120}, 2, 64),
        ([8] * 8, {"layer_count": 200}, 3, 64),
        ([8] * 8, {"zero": 3}, 3, 64),
        ([8] * 8, {"offload": True}, 1, 64),
    ],
    ids=str,
)
def test_shards_stay_within_a_node_where_state_fits(node_worker_counts, options, expected_stage, expected_shard_count):
    plan = choose_plan(node_worker_counts, **options)
    assert (plan.zero_stage, plan.shard_count) == (expected_stage, expected_shard_count)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(1, 4), st.randoms())
def test_shard_groups_partition_ranks_and_never_span_hosts(group_counts, multiple, random):
    node_worker_counts = [count * multiple for count in group_counts]
    hostnames = [f"host{index}" for index, count in enumerate(node_worker_counts) for _ in range(count)]
    random.shuffle(hostnames)
    plan = choose_plan(node_worker_counts)
    groups = assign_shard_groups(hostnames, plan.shard_count)
    assert len(groups) == plan.replica_count
    assert sorted(rank for group in groups for rank in group) == list(range(len(hostnames)))
    for group in groups:
        assert group == sorted(group), "torch numbers a group's ranks in ascending order"
        assert len(group) == plan.shard_count and len({hostnames[rank] for rank in group}) == 1
