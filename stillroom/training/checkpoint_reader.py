"""Loads the latest valid checkpoint.

Each part is downloaded and verified by one rank, which broadcasts its tensors over the process group. Storage
therefore serves a checkpoint once, whatever the number of nodes.
"""

import logging
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import partial

import torch
from torch import Tensor

from stillroom.common.node_cache import get_cache_directory
from stillroom.common.storage import StoragePath
from stillroom.training.checkpoint_format import CheckpointPart, CorruptCheckpointError, get_tensor_key, read_part
from stillroom.training.checkpoints import Checkpoint, CheckpointStore
from stillroom.training.distributed import DistributedContext

logger = logging.getLogger(__name__)

DOWNLOAD_CHUNK_BYTES = 16 << 20
DOWNLOAD_THREAD_COUNT = 8
PART_THREAD_COUNT = 4
SYNC_INTERVAL_SECONDS = 5.0


class CheckpointReader:
    """Gives every rank access to the tensors of the checkpoint after `step`, of which it holds only `local_parts`."""

    def __init__(
        self,
        step: int,
        local_parts: list[CheckpointPart],
        distributed: DistributedContext,
        send_heartbeat: Callable[[], None],
    ) -> None:
        self.step = step
        self._distributed = distributed
        self._send_heartbeat = send_heartbeat
        self._local_tensors = {key: tensor for part in local_parts for key, tensor in part.tensors.items()}
        local_specs = {key: (tensor.shape, tensor.dtype) for key, tensor in self._local_tensors.items()}
        self._tensor_specs = {
            key: (owner_rank, shape, dtype)
            for owner_rank, specs in enumerate(distributed.all_gather_object(local_specs))
            for key, (shape, dtype) in specs.items()
        }
        metadata = [(part.token_count, part.reference_loss, part.bf16) for part in local_parts]
        self.token_count, self.reference_loss, self.bf16 = distributed.broadcast_object(metadata)[0]

    @property
    def parameter_names(self) -> frozenset[str]:
        """The names of the stored parameters."""
        return frozenset(key.partition("/")[2] for key in self._tensor_specs)

    def read_tensor(self, parameter_name: str, state_name: str) -> Tensor:
        """Return the unsharded tensor `state_name` of `parameter_name` on the CPU. Every rank must call this."""
        key = get_tensor_key(parameter_name, state_name)
        owner_rank, shape, dtype = self._tensor_specs[key]
        tensor = self._local_tensors[key] if owner_rank == self._distributed.rank else torch.empty(shape, dtype=dtype)
        self._send_heartbeat()
        return self._distributed.broadcast_tensor(tensor, owner_rank)


def open_latest_checkpoint(
    stage_directory: StoragePath, distributed: DistributedContext, send_heartbeat: Callable[[], None]
) -> CheckpointReader | None:
    """Return the newest checkpoint in `stage_directory` that passes verification, or `None` if there is none.

    Later checkpoints, which are corrupt or incomplete, are deleted. This is a collective operation over `distributed`.
    `send_heartbeat` is called whenever data has been read.
    """
    store = CheckpointStore(stage_directory)
    checkpoints = distributed.broadcast_object(store.list_complete() if distributed.is_main_rank else [])
    reader = None
    while checkpoints and reader is None:
        checkpoint = checkpoints.pop()
        try:
            local_parts = _load_local_parts(checkpoint, distributed, send_heartbeat)
        except CorruptCheckpointError as error:
            fallback = f"the checkpoint of step {checkpoints[-1].step}" if checkpoints else "step 0"
            logger.warning(f"{error}. Falling back to {fallback}.")
        else:
            reader = CheckpointReader(checkpoint.step, local_parts, distributed, send_heartbeat)
    if distributed.is_main_rank:
        store.keep_steps(range(reader.step + 1 if reader else 0))
    return reader


def _load_local_parts(
    checkpoint: Checkpoint, distributed: DistributedContext, send_heartbeat: Callable[[], None]
) -> list[CheckpointPart]:
    """Load this rank's parts of `checkpoint`. Raise `CorruptCheckpointError` on every rank if any part is corrupt."""
    part_indices = range(distributed.rank, checkpoint.part_count, distributed.world_size)
    with (
        ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as download_pool,
        ThreadPoolExecutor(PART_THREAD_COUNT) as part_pool,
    ):
        load_part = partial(_load_part, download_pool=download_pool, send_heartbeat=send_heartbeat)
        futures = [part_pool.submit(load_part, checkpoint.get_part_path(index)) for index in part_indices]
        # Ranks synchronize at short intervals. One collective that waited for the slowest download could time out.
        is_any_rank_loading = True
        while is_any_rank_loading:
            pending = wait(futures, SYNC_INTERVAL_SECONDS).not_done
            is_any_rank_loading = distributed.all_reduce_sum({"pending": len(pending)})["pending"] > 0

    parts, local_errors = [], []
    for future in futures:
        try:
            parts.append(future.result())
        except CorruptCheckpointError as error:
            local_errors.append(str(error))
    errors = [error for rank_errors in distributed.all_gather_object(local_errors) for error in rank_errors]
    if errors:
        raise CorruptCheckpointError("; ".join(errors))
    return parts


def _load_part(path: StoragePath, download_pool: Executor, send_heartbeat: Callable[[], None]) -> CheckpointPart:
    if path.is_local:
        return read_part(path.uri, path.uri, send_heartbeat)
    # The file has no name, so its space is freed when the tensors are unmapped, even if the worker is killed.
    with (
        tempfile.TemporaryFile(dir=get_cache_directory()) as local_file,
        path.filesystem.open_input_file(path.path) as remote_file,
    ):
        size = remote_file.size()

        def download_chunk(offset: int) -> None:
            end = min(offset + DOWNLOAD_CHUNK_BYTES, size)
            chunk = memoryview(remote_file.read_at(end - offset, offset))
            if len(chunk) != end - offset:
                raise OSError(f"Read {len(chunk)} of {end - offset} bytes at offset {offset} of {path}")
            while chunk:  # a write is partial just before the disk is full, and the next one raises
                chunk = chunk[os.pwrite(local_file.fileno(), chunk, end - len(chunk)) :]
            send_heartbeat()

        chunk_futures = [
            download_pool.submit(download_chunk, offset) for offset in range(0, size, DOWNLOAD_CHUNK_BYTES)
        ]
        try:
            for future in chunk_futures:
                future.result()
        finally:  # no thread may write to the descriptor once it is closed
            wait([future for future in chunk_futures if not future.cancel()])
        return read_part(f"/dev/fd/{local_file.fileno()}", path.uri, send_heartbeat)
