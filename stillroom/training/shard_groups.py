"""The process groups for ZeRO within a node. Each shard group holds one replica of the sharded state."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from stillroom.training.distributed import DistributedContext, create_subgroup


def assign_shard_groups(hostnames: list[str], shard_count: int) -> list[list[int]]:
    """Split the ranks, which run on `hostnames`, into groups of `shard_count` on one host each.

    `shard_count` must divide the number of ranks on every host.
    """
    ranks = sorted(range(len(hostnames)), key=lambda rank: hostnames.index(hostnames[rank]))
    return [ranks[start : start + shard_count] for start in range(0, len(ranks), shard_count)]


class ShardGroups:
    """This rank's shard group of `shard_count` ranks, and the group of the ranks that hold the same shard as it does.

    Every rank must construct it. Its collective operations fail after `timeout`. The getters make it the `mpu`
    argument of `deepspeed.initialize`, which then takes the shard group for all data-parallel ranks.
    """

    def __init__(self, shard_count: int, timeout: timedelta) -> None:
        hostnames = DistributedContext().all_gather_object(socket.gethostname())
        shard_ranks = assign_shard_groups(hostnames, shard_count)
        replica_ranks = [list(ranks) for ranks in zip(*shard_ranks, strict=True)]
        self._shard_group = create_subgroup(shard_ranks, timeout)
        self._replica_group = create_subgroup(replica_ranks, timeout)

    def all_reduce_replicas_(self, shard: Tensor, dtype: torch.dtype) -> None:
        """Overwrite `shard` with its sum over all replicas, which is communicated in `dtype`."""
        buffer = shard.to(dtype)
        dist.all_reduce(buffer, group=self._replica_group)
        shard.copy_(buffer)

    def close(self) -> None:
        """Destroy both process groups, which frees NCCL's buffers."""
        dist.destroy_process_group(self._replica_group)
        dist.destroy_process_group(self._shard_group)

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        """Return the shard group."""
        return self._shard_group

    def get_data_parallel_world_size(self) -> int:
        """Return the size of the shard group."""
        return self._shard_group.size()

    def get_data_parallel_rank(self) -> int:
        """Return this rank's index in the shard group."""
        return self._shard_group.rank()

    def get_model_parallel_group(self) -> None:
        """Return None, since there is no model parallelism."""

    def get_model_parallel_world_size(self) -> int:
        """Return 1, since there is no model parallelism."""
        return 1

    def get_model_parallel_rank(self) -> int:
        """Return 0, since there is no model parallelism."""
        return 0
