"""Checks all-reduce within and between nodes, and reads from NCCL's log which transports it chose."""

import os
import re
import socket
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

from stillroom.pipeline.doctor.results import Finding, Status
from stillroom.training.distributed import DistributedContext, create_subgroup
from stillroom.training.preflight import measure_all_reduce_bandwidth

MEASUREMENT_COUNT = 3
NCCL_LOG_PREFIX = "/tmp/stillroom-doctor-nccl-"
NCCL_TRANSPORT_PATTERN = re.compile(r"Channel .* via (P2P|SHM|NET/[^/\n]+)")
SOCKET_REMEDY = (
    "If the nodes have InfiniBand, RoCE, EFA or GPUDirect, install its driver and NCCL plugin, and unset "
    "NCCL_IB_DISABLE and NCCL_NET. Otherwise use one node, or raise batch_tokens as `stillroom plan` suggests."
)


def build_nccl_log_variables() -> dict[str, str]:
    """Return the environment variables that make each worker's NCCL log its transports to a new file."""
    log_pattern = f"{NCCL_LOG_PREFIX}{uuid.uuid4().hex}-%p.log"
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": log_pattern}


def parse_nccl_transports(log_text: str) -> list[str]:
    """Return the transports of the channels in NCCL's `log_text`, such as `P2P`, `NET/IB` and `NET/Socket`."""
    return sorted(set(NCCL_TRANSPORT_PATTERN.findall(log_text)))


def check_network(distributed: DistributedContext) -> Finding:
    """Check a sum over the ranks of `distributed`, and measure the bandwidth within this node and over all nodes."""
    if distributed.world_size == 1:
        return Finding(status=Status.SKIP, summary="there is only one worker")
    total = torch.full((1024,), distributed.rank + 1.0, device=distributed.device)
    distributed.all_reduce_tensor_(total)
    is_sum_correct = bool((total == distributed.world_size * (distributed.world_size + 1) / 2).all())

    hostnames = distributed.all_gather_object(socket.gethostname())
    ranks_by_node = {name: [rank for rank, host in enumerate(hostnames) if host == name] for name in hostnames}
    node_group = create_subgroup(list(ranks_by_node.values()))
    bandwidths = {}
    if hostnames.count(socket.gethostname()) > 1:
        bandwidths["within_node"] = _measure_best_bandwidth(distributed.device, node_group)
    if len(ranks_by_node) > 1:
        bandwidths["between_nodes"] = _measure_best_bandwidth(distributed.device, None)
    if not is_sum_correct:  # only now, because the other ranks expect this one in the measurements
        return Finding(status=Status.FAIL, summary="all-reduce returned a wrong sum")

    transports = parse_nccl_transports(_read_nccl_log()) if distributed.device.type == "cuda" else ["Gloo"]
    speeds = ", ".join(f"{speed / 1e9:.2f} GB/s {scope.replace('_', ' ')}" for scope, speed in bandwidths.items())
    finding = Finding(
        status=Status.PASS,
        summary=f"all-reduce at {speeds}, over {', '.join(transports) or 'a transport that NCCL did not log'}",
        details={f"{scope}_bytes_per_second": speed for scope, speed in bandwidths.items()}
        | {"transports": transports},
    )
    if "NET/Socket" in transports:
        finding.status, finding.remedy = Status.WARN, SOCKET_REMEDY
        finding.summary += "; NCCL fell back to TCP sockets"
    return finding


def _measure_best_bandwidth(device: torch.device, group: dist.ProcessGroup | None) -> float:
    return max(measure_all_reduce_bandwidth(device, group) for _ in range(MEASUREMENT_COUNT))


def _read_nccl_log() -> str:
    path = Path(os.environ.get("NCCL_DEBUG_FILE", "").replace("%p", str(os.getpid())))
    return path.read_text(errors="replace") if path.is_file() else ""
