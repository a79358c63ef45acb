"""The list of the checks that run on the workers. The driver imports this module, so each is imported lazily."""

import pkgutil
import socket
import time
import traceback
from dataclasses import dataclass, field
from typing import Any

from stillroom.pipeline.doctor.results import ALL_NODES, CheckResult, Finding, Status
from stillroom.pipeline.doctor.storage import STORAGE_REMEDY
from stillroom.training.failures import describe_error, is_hardware_fault, is_out_of_memory
from stillroom.training.job import DriverChannel

NETWORK_REMEDY = (
    "Open all TCP ports between the nodes, and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that "
    "connects them. In a container, enlarge /dev/shm. "
    "If one node's GPUs cannot reach each other, set NCCL_P2P_DISABLE=1."
)
ATTENTION_REMEDY = (
    "Install the torch and Triton versions in constraints.txt, a C compiler and Python's headers. Until then, set "
    "compute.fast_path=false, and compute.precision=fp32 if the plain path is wrong too."
)
STEP_REMEDY = (
    "Install a C compiler, Python's headers, and the torch and transformers versions in constraints.txt. Until then, "
    "set compute.compile=false, or compute.fast_path=false if `attention` fails too."
)
ZERO_REMEDY = (
    "Install the DeepSpeed version in constraints.txt. Until then, set compute.zero to a stage that passes, or 0."
)
THROUGHPUT_REMEDY = "Fix the other failed checks first. Then check `nvidia-smi` for other processes and for errors."
MEMORY_REMEDY = "The worker ran out of memory. Stop the other processes on its device; `nvidia-smi` lists them."
HARDWARE_REMEDY = "This is a hardware fault. Look for Xid errors in `dmesg`, and reboot or replace the node."


@dataclass(frozen=True)
class WorkerCheck:
    """A check that every worker runs."""

    name: str
    function_path: str
    """`module:function` in this package. The function takes a `DistributedContext` and `arguments`."""
    remedy: str
    """The remedy for a failure that names none."""
    is_collective: bool = False
    """If false, each worker runs the function alone, as a group of one."""
    is_per_node: bool = True
    """If false, the result describes the whole group."""
    arguments: dict[str, Any] = field(default_factory=dict)

    def __call__(self, channel: DriverChannel) -> bool:
        """Run the check on this worker, and send its `CheckResult` to `channel` as JSON.

        An exception in a collective check is raised, which stops the ranks that would wait for this one. So is a
        CUDA error, after which the process cannot use its GPU.
        """
        from stillroom.training.worker import initialize_worker

        distributed = initialize_worker()
        rank, start_time = distributed.rank, time.monotonic()
        if not self.is_collective:
            distributed.rank, distributed.world_size = 0, 1
        try:
            function = pkgutil.resolve_name(f"{__package__}.{self.function_path}")
            finding: Finding = function(distributed, **self.arguments)
        except Exception as error:
            if self.is_collective or "CUDA error" in str(error):
                raise
            finding = self.describe_failure(error)
        finding.details["seconds"] = time.monotonic() - start_time
        if finding.status == Status.FAIL:
            finding.remedy = finding.remedy or self.remedy
        node = socket.gethostname() if self.is_per_node else ALL_NODES
        channel.send_event(CheckResult(check=self.name, node=node, rank=rank, **dict(finding)).model_dump_json())
        return True

    def describe_failure(self, error: BaseException) -> Finding:
        """Return the finding for a check that ended with `error`."""
        remedy = self.remedy
        if is_out_of_memory(error):
            remedy = MEMORY_REMEDY
        elif is_hardware_fault(error):
            remedy = HARDWARE_REMEDY
        details = {"traceback": "".join(traceback.format_exception(error))}
        return Finding(status=Status.FAIL, summary=describe_error(error), remedy=remedy, details=details)


STORAGE_CHECK = WorkerCheck("storage", "storage:check_storage", STORAGE_REMEDY)
COMPUTE_CHECKS = (
    WorkerCheck("attention", "numerics:check_attention", ATTENTION_REMEDY),
    WorkerCheck("step", "numerics:check_step", STEP_REMEDY),
    WorkerCheck("throughput", "training:check_throughput", THROUGHPUT_REMEDY),
    WorkerCheck("network", "network:check_network", NETWORK_REMEDY, is_collective=True),
    *(
        WorkerCheck(
            f"zero-{zero_stage}",
            "training:check_zero_stage",
            ZERO_REMEDY,
            is_collective=True,
            is_per_node=False,
            arguments={"zero_stage": zero_stage},
        )
        for zero_stage in (1, 2, 3)
    ),
    WorkerCheck("scaling", "training:check_scaling", THROUGHPUT_REMEDY, is_collective=True, is_per_node=False),
)
