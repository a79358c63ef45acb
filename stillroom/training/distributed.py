"""A worker's rank and device, and the collective operations that the training loop uses."""

from collections.abc import Mapping
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor


class PendingSums:
    """Named scalars, whose CUDA tensors are copied to the host in the background. `values` is usable on the device."""

    def __init__(self, values: dict[str, float | Tensor]) -> None:
        self.values = values
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor) and value.is_cuda}
        self._names = list(tensors)
        self._host_copy, self._copied = torch.empty(0), None
        if tensors:
            stacked = torch.stack([tensor.double() for tensor in tensors.values()])
            self._host_copy = stacked.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream().record_event()

    def read(self) -> dict[str, float]:
        """Wait for the copy, but not for any later work on the device, and return the numbers."""
        if self._copied:
            self._copied.synchronize()
        numbers = dict(zip(self._names, self._host_copy.tolist(), strict=True))
        return {name: float(numbers.get(name, value)) for name, value in self.values.items()}


def create_subgroup(ranks_by_group: list[list[int]], timeout: timedelta | None = None) -> dist.ProcessGroup:
    """Create a process group with `timeout` for each of `ranks_by_group`, and return this rank's. It is collective."""
    return cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(ranks_by_group, timeout)[0])


class DistributedContext:
    """Wraps the default process group. Every rank must call the same methods in the same order.

    With one rank, no method calls into the backend. A large gloo gather starts a second OpenMP thread team, and once
    the teams have more threads than there are cores, they sleep between operations and a CPU step takes a third longer.
    """

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        is_cuda = dist.get_backend() == "nccl"
        self.device = torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")

    @property
    def is_main_rank(self) -> bool:
        """Whether this is rank 0, which writes the metrics and the model."""
        return self.rank == 0

    def all_reduce_sum(self, local_values: Mapping[str, float | Tensor]) -> dict[str, float]:
        """Sum each of `local_values` over all ranks in float64. Ranks must pass the same keys in the same order."""
        return self.start_all_reduce_sum(local_values).read()

    def start_all_reduce_sum(self, local_values: Mapping[str, float | Tensor]) -> PendingSums:
        """Start `all_reduce_sum` of `local_values`, without waiting for the device."""
        if self.world_size == 1 or not local_values:
            return PendingSums(dict(local_values))
        # `full` passes a number as a kernel argument, whereas a copy from pageable memory would wait for the device.
        scalars = [
            value.to(self.device, torch.float64)
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=torch.float64, device=self.device)
            for value in local_values.values()
        ]
        totals = torch.stack(scalars)
        self.all_reduce_tensor_(totals)
        return PendingSums(dict(zip(local_values, totals, strict=True)))

    def all_reduce_tensor_(self, tensor: Tensor) -> None:
        """Overwrite `tensor`, which is on this rank's device, with its sum over all ranks."""
        if self.world_size > 1:
            dist.all_reduce(tensor)

    def all_gather_object[T](self, local_value: T) -> list[T]:
        """Return every rank's picklable `local_value`, indexed by rank."""
        values = [local_value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, local_value)
        return values

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self.all_gather_object(None)

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's picklable `value` on every rank."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, src=0)
        return values[0]

    def broadcast_tensor(self, tensor: Tensor, source_rank: int) -> Tensor:
        """Return the CPU `tensor` of `source_rank` on every rank. Other ranks pass a buffer of its shape and dtype."""
        if self.world_size == 1:
            return tensor
        device_tensor = tensor.to(self.device)
        dist.broadcast(device_tensor, src=source_rank)
        return device_tensor.cpu()
