"""Estimates the step time of a training job on given hardware, and whether more nodes are worth their cost."""

from dataclasses import dataclass, replace

import psutil

from stillroom.common.errors import UserError
from stillroom.common.processor import has_native_bf16
from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.training.execution_plan import ExecutionPlan, choose_execution_plan
from stillroom.training.gpus import GPU_SPECS, find_gpu
from stillroom.training.job import Job

GPU_UTILIZATION = 0.3  # the model FLOPs utilization of ModernBERT's original training on H100s
FLOPS_PER_CPU_CORE = 80e9
GPUS_PER_NODE = 8
LAYER_LAUNCH_SECONDS = 1e-3  # Python's time to launch a layer's forward and backward kernels
# In bytes per second and worker.
INTRA_NODE_BANDWIDTH = 100e9
INTER_NODE_BANDWIDTH = 25e9
CPU_BANDWIDTH = 1e9
MIN_SCALING_EFFICIENCY = 0.7
"""Below this fraction of one node's throughput per GPU, `plan` warns about the number of nodes."""
MAX_BATCH_DOUBLINGS = 20


@dataclass(frozen=True)
class HardwareSpec:
    """A number of identical workers. Memory, speed and price are those of one worker."""

    name: str
    device: str
    worker_count: int
    memory_bytes: float
    flops_per_second: float
    hourly_price: float | None = None

    @classmethod
    def from_gpus(cls, gpu_type: str, gpu_count: int, hourly_price: float | None = None) -> "HardwareSpec":
        """Describe `gpu_count` GPUs of `gpu_type`. `hourly_price` defaults to the one in `GPU_SPECS`."""
        gpu = find_gpu(gpu_type)
        if gpu is None:
            raise UserError(f"There are no figures for the GPU {gpu_type}. Choose from {', '.join(GPU_SPECS)}")
        price = gpu.hourly_price if hourly_price is None else hourly_price
        flops_per_second = GPU_UTILIZATION * gpu.peak_flops
        return cls(f"{gpu_count} x {gpu_type}", "cuda", gpu_count, gpu.memory_bytes, flops_per_second, price)

    @classmethod
    def from_local_cpus(cls, worker_count: int) -> "HardwareSpec":
        """Describe `worker_count` workers that share this machine's cores and memory."""
        memory_bytes, core_count = psutil.virtual_memory().total, psutil.cpu_count(logical=False) or 1
        name = f"{worker_count} CPU {'worker' if worker_count == 1 else 'workers'} on this machine"
        flops_per_second = FLOPS_PER_CPU_CORE * core_count / worker_count
        return cls(name, "cpu", worker_count, memory_bytes // worker_count, flops_per_second)

    @property
    def node_worker_counts(self) -> list[int]:
        """The number of workers on each node."""
        if self.device != "cuda":
            return [self.worker_count]
        return [min(GPUS_PER_NODE, self.worker_count - start) for start in range(0, self.worker_count, GPUS_PER_NODE)]

    @property
    def node_count(self) -> int:
        """The number of nodes that the workers occupy."""
        return len(self.node_worker_counts)

    @property
    def assumptions(self) -> str:
        """A paragraph that lists the constants behind the estimates."""
        if self.device == "cuda":
            speed = f"{GPU_UTILIZATION:.0%} of its bf16 peak"
            bandwidth = (
                f"{INTRA_NODE_BANDWIDTH / 1e9:.0f} GB/s within a node of {GPUS_PER_NODE} and "
                f"{INTER_NODE_BANDWIDTH / 1e9:.0f} GB/s between nodes"
            )
        else:
            speed, bandwidth = f"{self.flops_per_second / 1e9:.0f} GFLOP/s", f"{CPU_BANDWIDTH / 1e9:.0f} GB/s"
        cost = "" if self.hourly_price is None else f", and costs ${self.hourly_price:.2f} an hour (--price)"
        return (
            f"Assumed: each worker computes at {speed}, takes at least {LAYER_LAUNCH_SECONDS * 1000:.0f} ms a layer, "
            f"sends {bandwidth}{cost}. Start-up, the corpus, evaluation, export and the head node are not counted."
        )

    def plan_execution(self, job: Job, zero_stage: int | None = None, batch_tokens: int | None = None) -> ExecutionPlan:
        """Return the plan that a run of `job` would choose, optionally at another `zero_stage` or `batch_tokens`."""
        return choose_execution_plan(
            job.workload.resource_estimate,
            job.compute if zero_stage is None else job.compute.model_copy(update={"zero": zero_stage}),
            device=self.device,
            memory_bytes=self.memory_bytes,
            has_bf16=self.device == "cuda" or has_native_bf16(),
            world_size=self.worker_count,
            batch_tokens=batch_tokens or job.schedule.batch_tokens,
            max_sequence_length=job.workload.data.max_sequence_length,
            node_worker_counts=self.node_worker_counts,
        )

    def estimate_step_seconds(self, job: Job, plan: ExecutionPlan) -> tuple[float, float]:
        """Return the compute and communication seconds of a step of `job` under `plan`. They do not overlap."""
        model = job.workload.resource_estimate
        flops = plan.accumulation_steps * plan.micro_batch_tokens * model.flops_per_token
        if plan.activation_checkpointing:
            flops *= 4 / 3  # a second forward pass
        launch_seconds = plan.accumulation_steps * model.layer_count * LAYER_LAUNCH_SECONDS
        return max(flops / self.flops_per_second, launch_seconds), self._estimate_communication_seconds(model, plan)

    def get_scaling_warning(self, job: Job) -> str | None:
        """Return a warning with a better batch size if `job` scales to these nodes below `MIN_SCALING_EFFICIENCY`.

        The baseline is the smallest number of nodes on which the job fits.
        """
        baseline = self._find_smallest_fitting_cluster(job)
        if baseline.worker_count >= self.worker_count:
            return None
        size_ratio = self.worker_count / baseline.worker_count
        batch_tokens = job.schedule.batch_tokens
        baseline_throughput = baseline._estimate_throughput(job, batch_tokens)
        speedup = self._estimate_throughput(job, batch_tokens) / baseline_throughput
        if speedup >= MIN_SCALING_EFFICIENCY * size_ratio:
            return None
        warning = (
            f"Warning: at batch_tokens={batch_tokens}, {self.worker_count} GPUs are {speedup:.1f} times as fast as "
            f"{baseline.worker_count}, so the stage costs {size_ratio / speedup:.1f} times as much. "
            f"Use {baseline.worker_count} GPUs"
        )
        for candidate in (1 << (batch_tokens.bit_length() + index) for index in range(MAX_BATCH_DOUBLINGS)):
            speedup = self._estimate_throughput(job, candidate) / baseline._estimate_throughput(job, candidate)
            if speedup >= MIN_SCALING_EFFICIENCY * size_ratio:
                return f"{warning}, or batch_tokens={candidate}, at which they are {speedup:.1f} times as fast."
        return f"{warning}: no batch_tokens makes the added nodes efficient."

    def _estimate_throughput(self, job: Job, batch_tokens: int) -> float:
        return batch_tokens / sum(self.estimate_step_seconds(job, self.plan_execution(job, batch_tokens=batch_tokens)))

    def _find_smallest_fitting_cluster(self, job: Job) -> "HardwareSpec":
        for node_count in range(1, self.node_count):
            cluster = replace(self, worker_count=node_count * GPUS_PER_NODE)
            if cluster.plan_execution(job).estimate_peak_bytes(job.workload.resource_estimate) <= self.memory_bytes:
                return cluster
        return self

    def _estimate_communication_seconds(self, model: ModelResourceEstimate, plan: ExecutionPlan) -> float:
        shard_group_bytes, replica_bytes = plan.estimate_sent_bytes(model)
        if self.device != "cuda":
            return shard_group_bytes / CPU_BANDWIDTH
        if self.node_count > 1 and plan.replica_count == 1:  # the shard group spans all nodes
            return shard_group_bytes / INTER_NODE_BANDWIDTH
        return shard_group_bytes / INTRA_NODE_BANDWIDTH + replica_bytes / INTER_NODE_BANDWIDTH
