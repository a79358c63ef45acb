import dataclasses
import re

import pytest

from stillroom.cluster.planning import INTER_NODE_BANDWIDTH, MIN_SCALING_EFFICIENCY, HardwareSpec
from stillroom.models.dimensions import ModelDimensions
from stillroom.training.settings import ComputeSettings
from testing.synthetic import make_pretrain_job, write_corpus

MODERNBERT_BASE = ModelDimensions("modernbert", 22, 768, 12, 1152, 50368, 1024, False)
BERT_50B = ModelDimensions("bert", 64, 8192, 64, 32768, 50368, 1024, False)


@pytest.fixture(scope="module")
def make_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planning")
    corpus = write_corpus(directory / "corpus", [1024] * 4)

    def make_job(batch_tokens, dimensions=MODERNBERT_BASE):
        return make_pretrain_job(directory / "run", corpus, dimensions, batch_tokens=batch_tokens)

    return make_job


def estimate_step_seconds(job, gpu_count):
    hardware = HardwareSpec.from_gpus("H100", gpu_count)
    return hardware.estimate_step_seconds(job, hardware.plan_execution(job))


@pytest.mark.parametrize("gpu_count", [12, 64, 256])
def test_warning_suggests_smallest_power_of_two_batch_that_scales(make_job, gpu_count):
    hardware = HardwareSpec.from_gpus("H100", gpu_count)
    warning = hardware.get_scaling_warning(make_job(20_000))
    suggested = int(re.search(r"Use 8 GPUs, or batch_tokens=(\d+)", warning)[1])
    assert hardware.get_scaling_warning(make_job(suggested)) is None
    assert hardware.get_scaling_warning(make_job(suggested // 2)) is not None
    one_node, all_nodes = (sum(estimate_step_seconds(make_job(suggested), count)) for count in (8, gpu_count))
    assert one_node / all_nodes >= MIN_SCALING_EFFICIENCY * gpu_count / 8


@pytest.mark.parametrize("hardware", [HardwareSpec.from_gpus("H100", 8), HardwareSpec.from_local_cpus(16)])
def test_single_node_gets_no_warning(make_job, hardware):
    assert hardware.get_scaling_warning(make_job(1024)) is None


def test_warning_never_recommends_fewer_gpus_than_model_needs(make_job):
    job = make_job(1024, BERT_50B)
    recommended = int(re.search(r"Use (\d+) GPUs", HardwareSpec.from_gpus("H100", 256).get_scaling_warning(job))[1])
    smaller = HardwareSpec.from_gpus("H100", recommended)
    assert recommended > 8
    assert smaller.plan_execution(job).estimate_peak_bytes(job.workload.resource_estimate) <= smaller.memory_bytes


@pytest.mark.parametrize(("precision", "element_bytes"), [("bf16", 2), ("fp32", 4)])
def test_second_node_adds_all_reduce_of_one_gradient_shard(make_job, precision, element_bytes):
    job = dataclasses.replace(make_job(1 << 17), compute=ComputeSettings(precision=precision))
    added_seconds = estimate_step_seconds(job, 16)[1] - estimate_step_seconds(job, 8)[1]
    shard_bytes = element_bytes * job.workload.resource_estimate.parameter_count / 8
    assert added_seconds == pytest.approx(shard_bytes / INTER_NODE_BANDWIDTH)
