"""Verifies before the first step that the workers can reach the output directory and each other."""

import logging
import socket
import time

import torch
import torch.distributed as dist

from stillroom.common.errors import UserError
from stillroom.training.distributed import DistributedContext
from stillroom.training.job import Job

logger = logging.getLogger(__name__)

PROBE_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 25}


def check_storage(job: Job, distributed: DistributedContext) -> None:
    """Raise `UserError` unless every rank of `distributed` sees the driver's files and rank 0 sees every rank's."""
    probe_directory = job.directory / f".probe-{job.attempt_id}"
    if (job.directory / "fingerprint.json").exists():
        (probe_directory / str(distributed.rank)).write_bytes(b"")
    hostnames = distributed.all_gather_object(socket.gethostname())  # also a barrier

    visible_ranks: set[str] = set()
    if distributed.is_main_rank:
        visible_ranks = {probe.name for probe in probe_directory.list_children()}
        probe_directory.delete()
    visible_ranks = distributed.broadcast_object(visible_ranks)
    missing = [
        f"rank {rank} on {hostname}" for rank, hostname in enumerate(hostnames) if str(rank) not in visible_ranks
    ]
    if missing:
        raise UserError(
            f"{job.directory.parent} is not shared with {', '.join(missing)}. "
            "Set `output` to s3://, gs:// or a directory that every node mounts."
        )


def check_network(distributed: DistributedContext) -> None:
    """Log the all-reduce bandwidth between the ranks of `distributed`."""
    if distributed.world_size == 1:
        return
    bytes_per_second = measure_all_reduce_bandwidth(distributed.device)
    logger.info(f"{distributed.world_size} workers all-reduce at {bytes_per_second / 1e9:.2f} GB/s")


def measure_all_reduce_bandwidth(device: torch.device, group: dist.ProcessGroup | None = None) -> float:
    """Return the bytes per second at which `group`, by default all ranks, sums a tensor on `device`."""
    probe = torch.zeros(PROBE_ELEMENTS[device.type], device=device)
    for _ in range(2):  # the first iteration establishes the connections
        start_time = time.perf_counter()
        dist.all_reduce(probe, group=group)
        probe[0].item()  # waits for the device
    return probe.nbytes / (time.perf_counter() - start_time)
