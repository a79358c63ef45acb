"""Step time and network traffic on one and two nodes, checkpoint cost, index size, and the scaling model.

python -m benchmarks.scaling [steps] [traffic] [precision] [checkpoints] [index] [model]

The nodes are network namespaces, which need root, iproute2 and sshd.
"""

import dataclasses
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch.distributed as dist

from stillroom.cluster.planning import HardwareSpec
from stillroom.models.dimensions import ModelDimensions
from stillroom.pretrain.batching.masked_batches import MaskedBatches
from stillroom.training.malloc_tuning import CPU_WORKER_ENVIRONMENT
from stillroom.training.settings import ComputeSettings
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel, read_metric_curve, read_step_metrics, run_distributed, train_job
from testing.namespace_hosts import create_host_network
from testing.synthetic import make_pretrain_job, write_corpus, write_repeated_corpus

SMALL_BERT = ModelDimensions("bert", 4, 256, 4, 1024, 30522, 512, False)
TINY_BERT = ModelDimensions("bert", 2, 128, 4, 512, 4096, 128, False)
COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor", "reduce", "broadcast")
FIRST_STEP, LAST_STEP = 2, 9  # the measured interval, which contains no evaluation and no checkpoint


class ProfilingChannel(RecordingChannel):
    """Makes collectives blocking, and records after each step the time, the time in collectives and the bytes sent."""

    def __init__(self, interface):
        super().__init__()
        self.interface, self.collective_seconds, self.samples = interface, 0.0, {}
        for name in COLLECTIVES:
            setattr(dist, name, self._wrap_collective(getattr(dist, name)))

    def _wrap_collective(self, collective):
        def run_collective(*arguments, **options):
            start = time.perf_counter()
            if handle := collective(*arguments, **options):
                handle.wait()
            self.collective_seconds += time.perf_counter() - start
            return handle

        return run_collective

    def send_event(self, event):
        """Record a sample if `event` is a step's metrics."""
        if isinstance(event, dict):
            sent_bytes = psutil.net_io_counters(pernic=True)[self.interface].bytes_sent
            self.samples[event["step"]] = (time.perf_counter(), self.collective_seconds, sent_bytes)


def run_rank(job, rank_hosts, namespaces):
    """Move this rank into the `namespaces` of its host and train `job`. Return the per-step means of its samples."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    for namespace in namespaces:
        with Path(f"/proc/{rank_hosts[rank].init_pid}/ns/{namespace}").open() as namespace_file:
            os.setns(namespace_file)
    interface = os.environ["GLOO_SOCKET_IFNAME"] = "lo" if len(set(rank_hosts)) == 1 else "lan"
    dist.init_process_group("gloo", f"file://{job.directory}.store", rank=rank, world_size=len(rank_hosts))
    channel = ProfilingChannel(interface)
    run_worker(job, channel)
    if rank > 0:
        return None
    pairs = zip(channel.samples[FIRST_STEP], channel.samples[LAST_STEP], strict=True)
    return [(end - start) / (LAST_STEP - FIRST_STEP) for start, end in pairs]


def profile_job(job, rank_hosts, namespaces=("net", "uts")):
    """Run a rank of `job` on each of `rank_hosts`. Return a step's seconds, collective seconds and bytes.

    The bytes are those that the first host sends to the others, or on a single host those of all its ranks.
    """
    return run_distributed(len(rank_hosts), run_rank, job, rank_hosts, namespaces)[0]


def measure_steps(directory):
    """Print the breakdown of a two-rank step at each ZeRO stage, on one node and on two."""
    corpus = write_corpus(directory / "corpus", [64, 128] * 400, vocab_size=SMALL_BERT.vocab_size)
    settings = {"steps": LAST_STEP + 1, "batch_tokens": 4096, "schedule": "linear", "eval_every": 99}
    print("| Nodes | ZeRO | Step ms | Compute | Communication | Input | MB sent | Modelled |\n" + "|---" * 8 + "|")
    with create_host_network(directory, host_count=2) as (_, *hosts):
        for node_count, zero_stage in itertools.product((1, 2), range(4)):
            job = make_pretrain_job(directory / f"{node_count}-{zero_stage}", corpus, SMALL_BERT, **settings)
            job = dataclasses.replace(job, compute=ComputeSettings(zero=zero_stage, micro_batch_tokens=1024))
            seconds, collective_seconds, sent_bytes = profile_job(job, [hosts[0], hosts[node_count - 1]])
            sent_bytes /= 2 if node_count == 1 else 1  # loopback carries both ranks
            input_seconds = statistics.mean(read_metric_curve(job, "speed/input_seconds")[FIRST_STEP:LAST_STEP])
            parts = (seconds - collective_seconds - input_seconds, collective_seconds, input_seconds)
            plan = HardwareSpec.from_local_cpus(2).plan_execution(job)
            plan = dataclasses.replace(plan, replica_count=node_count if plan.has_gradient_partitions else 1)
            modelled_bytes = sum(plan.estimate_sent_bytes(job.workload.resource_estimate))
            cells = [str(node_count), str(zero_stage), f"{seconds * 1000:.0f}"]
            cells += [f"{part / seconds:.1%}" for part in parts]
            print(f"| {' | '.join(cells)} | {sent_bytes / 1e6:.0f} | {modelled_bytes / 1e6:.0f} |")


def measure_traffic(directory):
    """Print the bytes that a node of two workers sends to another in a step of two micro-batches.

    The baseline is fp32 with shards that span the nodes: its ranks keep one hostname, so they appear to share a node.
    The bytes do not depend on the batch, which is small because most CPUs emulate bf16.
    """
    corpus = write_corpus(directory / "corpus", [8] * 400, heldout=[8], vocab_size=TINY_BERT.vocab_size)
    settings = {"steps": LAST_STEP + 1, "batch_tokens": 64, "schedule": "linear", "eval_every": 99}
    print("| ZeRO | MB in fp32, global shards | MB in bf16 | Ratio |\n" + "|---" * 4 + "|")
    with create_host_network(directory, host_count=2) as (_, *hosts):
        rank_hosts = [hosts[0], hosts[0], hosts[1], hosts[1]]
        for zero_stage in range(4):
            sent_bytes = []
            for precision, namespaces in (("fp32", ["net"]), ("bf16", ["net", "uts"])):
                job = make_pretrain_job(directory / f"{precision}-{zero_stage}", corpus, TINY_BERT, **settings)
                compute = ComputeSettings(zero=zero_stage, precision=precision, micro_batch_tokens=8)
                sent_bytes.append(profile_job(dataclasses.replace(job, compute=compute), rank_hosts, namespaces)[2])
            cells = " | ".join(f"{count / 1e6:.2f}" for count in sent_bytes)
            print(f"| {zero_stage} | {cells} | {sent_bytes[1] / sent_bytes[0]:.3f} |", flush=True)


def measure_precision(directory):
    """Print how far bf16 moves a falling loss curve from fp32's, with and without communication."""
    corpus = write_corpus(directory / "corpus", [12, 20] * 400, heldout=[12], vocab_size=32)
    dimensions = ModelDimensions("modernbert", 2, 64, 2, 64, 32, 32, False)
    settings = {"steps": 100, "batch_tokens": 128, "learning_rate": 3e-3, "eval_every": 999, "dropout": 0}

    def train_curve(world_size, **compute):
        job = make_pretrain_job(Path(tempfile.mkdtemp(dir=directory)), corpus, dimensions, **settings)
        train_job(job, world_size, **compute)
        return np.array(read_metric_curve(job))

    reference = train_curve(1, precision="fp32")
    print(
        f"In fp32 the loss falls from {reference[0]:.3f} to a mean of {reference[-10:].mean():.3f} in the last 10 steps"
    )
    print("| Workers in bf16 | ZeRO | Micro-batches | Mean difference | Largest | Last 10 steps |\n" + "|---" * 6 + "|")
    for world_size, zero_stage, micro_batch_count in [(1, 0, 1), (1, 0, 4), *((2, stage, 2) for stage in range(4))]:
        micro_batch_tokens = settings["batch_tokens"] // (world_size * micro_batch_count)
        curve = train_curve(world_size, zero=zero_stage, precision="bf16", micro_batch_tokens=micro_batch_tokens)
        differences = np.abs(curve - reference)
        cells = f"{differences.mean():.1e} | {differences.max():.1e} | {curve[-10:].mean():.3f}"
        print(f"| {world_size} | {zero_stage} | {micro_batch_count} | {cells} |", flush=True)


def measure_checkpoints(directory):
    """Print the stall of each checkpoint of a DistilBERT-sized model, and how much its write slows later steps."""
    corpus = write_corpus(directory / "corpus", [128] * 800, vocab_size=SMALL_BERT.vocab_size)
    dimensions = ModelDimensions("bert", 6, 768, 12, 3072, 30522, 512, False)
    settings = {"steps": 75, "batch_tokens": 2048, "schedule": "linear", "eval_every": 99}
    job = make_pretrain_job(directory / "run", corpus, dimensions, **settings)
    train_job(job, 2)
    rows = read_step_metrics(job)[:-1]
    median_seconds = statistics.median(row["speed/step_seconds"] for row in rows)
    for index, row in enumerate(rows):
        if stall_seconds := row.get("speed/checkpoint_seconds"):
            extra_seconds = sum(later["speed/step_seconds"] - median_seconds for later in rows[index : index + 3])
            elapsed = row["time"] - rows[0]["time"]
            print(f"After {elapsed:.0f} s: a stall of {stall_seconds:.2f} s; the next 3 steps: {extra_seconds:+.2f} s")


def measure_batch_reads(corpus, step_count=500):
    """Return the seconds to open `corpus` and seek, the seconds per batch, and the growth of the RSS in bytes."""
    initial_rss, start = psutil.Process().memory_info().rss, time.perf_counter()
    batches = MaskedBatches(corpus, seed=0, batch_tokens=16384, mask_rate=0.3, whole_words=False, eval_tokens=1)
    batches.get_training_batch(10**7, 0, 1)
    opened = time.perf_counter()
    for step in range(step_count):
        batches.get_training_batch(10**7 + step, 0, 1)
    return opened - start, (time.perf_counter() - opened) / step_count, psutil.Process().memory_info().rss - initial_rss


def measure_index(directory):
    """Print the cost of reading batches as the corpus grows."""
    print("| Documents | To open and seek, ms | A step's batch, ms | Memory, MB |\n|---|---|---|---|")
    for document_count in (10**6, 10**7, 10**8):
        corpus = write_repeated_corpus(directory / str(document_count), document_count)
        [(open_seconds, batch_seconds, rss_bytes)] = run_distributed(1, measure_batch_reads, corpus)
        print(
            f"| {document_count:,} | {open_seconds * 1000:.0f} | {batch_seconds * 1000:.2f} | {rss_bytes / 1e6:.0f} |"
        )


def print_scaling_model(directory):
    """Print what `stillroom plan` estimates for ModernBERT-base on H100s. Nothing is measured."""
    corpus = write_corpus(directory / "corpus", [1024] * 4)
    dimensions = ModelDimensions("modernbert", 22, 768, 12, 1152, 50368, 1024, False)
    print("| GPUs | Tokens a step | ZeRO | Compute ms | Communication ms | Million tokens/s |\n" + "|---" * 6 + "|")
    for gpu_count, batch_tokens in [(8, 1 << 19), (64, 1 << 19), (256, 1 << 19), (64, 1 << 22), (256, 1 << 22)]:
        job = make_pretrain_job(directory / "run", corpus, dimensions, batch_tokens=batch_tokens)
        hardware = HardwareSpec.from_gpus("H100", gpu_count)
        plan = hardware.plan_execution(job)
        seconds = hardware.estimate_step_seconds(job, plan)
        cells = " | ".join([*(f"{part * 1000:.0f}" for part in seconds), f"{batch_tokens / sum(seconds) / 1e6:.1f}"])
        print(f"| {gpu_count} | {batch_tokens:,} | {plan.zero_stage} | {cells} |")


PARTS = {
    "steps": measure_steps,
    "traffic": measure_traffic,
    "precision": measure_precision,
    "checkpoints": measure_checkpoints,
    "index": measure_index,
    "model": print_scaling_model,
}


def main(*arguments):
    """Run the `PARTS` that `arguments` name (default: all)."""
    os.environ.update(CPU_WORKER_ENVIRONMENT)
    for name in arguments or PARTS:
        with tempfile.TemporaryDirectory() as directory:
            PARTS[name](Path(directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
