"""The teacher's outputs for each window, computed once and stored in its stage directory for any later student."""

import logging
import time
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.common.hashing import generate_random_bits
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.finetune.frozen_inference import INFERENCE_BATCH_TOKENS, run_inference
from stillroom.tasks.task import Array, TrainableTask
from stillroom.tasks.windows import WindowDataset

if TYPE_CHECKING:
    from torch import Tensor

    from stillroom.tasks.model import TaskModel
    from stillroom.training.objective import BuildContext

logger = logging.getLogger(__name__)

STATE_SIZE = 128
"""Hidden states are stored as a random projection to this size, which approximately preserves distances."""
MIN_SHARD_TOKENS = 1 << 15
SHARD_GROWTH_DIVISOR = 32
PROGRESS_INTERVAL_SECONDS = 10


class TeacherOutputCache:
    """Shards in `directory` with the teacher's results on `windows`, named by the hash of their windows.

    A row holds the outputs followed by `STATE_SIZE` projected hidden states, for one token or one window as `task`
    requires.
    """

    def __init__(self, directory: StoragePath, task: TrainableTask, windows: WindowDataset) -> None:
        self._task, self._windows = task, windows
        # Shard sizes grow geometrically, so there are few shards and appended windows change only the last one.
        token_starts = [0]
        while token_starts[-1] < len(windows.ids):
            token_starts.append(token_starts[-1] + max(MIN_SHARD_TOKENS, token_starts[-1] // SHARD_GROWTH_DIVISOR))
        window_starts = np.searchsorted(windows.offsets, token_starts[:-1])
        self._boundaries = np.unique(np.append(window_starts, len(windows.pair_starts)))
        self._paths = [directory / f"{self._hash_windows(*bounds)}.npy" for bounds in pairwise(self._boundaries)]

    def _hash_windows(self, start: int, stop: int) -> str:
        windows = self._windows
        token_ids = windows.ids[windows.offsets[start] : windows.offsets[stop]]
        arrays = (token_ids, windows.offsets[start:stop], windows.pair_starts[start:stop])
        return xxhash.xxh3_128_hexdigest(b"".join(array.tobytes() for array in arrays))

    def compute_missing_shards(self, teacher: StoragePath, context: "BuildContext") -> None:
        """Run the model in `teacher` on `context.device` for the shards that do not exist. All ranks must call this."""
        from stillroom.tasks.model import TaskModel
        from stillroom.tasks.task_model_io import load_task_model, standardize_output_layer
        from stillroom.training.distributed import DistributedContext

        distributed, last_log_time = DistributedContext(), time.monotonic()
        missing: list[int] = []
        if distributed.rank == 0:
            missing = [index for index, path in enumerate(self._paths) if not path.exists()]
        missing = distributed.broadcast_object(missing)
        if not missing:
            return
        shard_token_counts = np.diff(self._windows.offsets[self._boundaries])
        logger.info(f"the teacher labels {shard_token_counts[missing].sum():,} tokens")
        with open_local_copy(teacher) as directory:
            hf_model = load_task_model(directory, self._task, str(teacher))
        standardize_output_layer(hf_model, self._task.config)
        model = TaskModel(hf_model, self._task, context.device).to(context.device).eval().requires_grad_(False)
        if context.fast_path and context.fast_path.should_compile:  # Uncompiled, it gains nothing on large batches.
            self._enable_fast_path(model, context.fast_path, context)
        for start in range(0, len(missing), distributed.world_size):
            if (index := start + distributed.rank) < len(missing):
                self._write_shard(missing[index], model, context)
            distributed.barrier()  # Once per shard, so that no rank waits until the collective's timeout.
            if time.monotonic() > last_log_time + PROGRESS_INTERVAL_SECONDS:
                logger.info(f"labelling: {start / len(missing):.0%}")
                last_log_time = time.monotonic()

    def _enable_fast_path(self, model: "TaskModel", config: FastPathConfig, context: "BuildContext") -> None:
        from stillroom.training.distributed import DistributedContext
        from stillroom.training.fast_path import FastPathCheck

        def compute_states(_: bool) -> "Tensor":
            window_indices = np.arange(self._boundaries[1])
            return next(run_inference(model, self._task, self._windows, window_indices, context))[2]

        max_token_count = INFERENCE_BATCH_TOKENS[context.device.type] + int(self._windows.lengths.max())
        config = replace(config, max_token_count=max_token_count, should_use_cuda_graphs=False)
        FastPathCheck(model, compute_states, []).enable_if_correct(config, DistributedContext())

    def _write_shard(self, shard_index: int, model: "TaskModel", context: "BuildContext") -> None:
        import torch

        window_indices = np.arange(self._boundaries[shard_index], self._boundaries[shard_index + 1])
        rows_by_position: dict[int, Array] = {}
        for batch, outputs, states in run_inference(model, self._task, self._windows, window_indices, context):
            projection = torch.from_numpy(_build_random_projection(states.shape[1]))
            projected = torch.nn.functional.layer_norm(states, states.shape[1:]) @ projection
            rows = torch.cat([outputs, projected], 1).half().numpy()
            row_counts = batch.lengths if self._task.output_level == "token" else np.ones(len(batch.lengths), int)
            window_rows = np.split(rows, np.cumsum(row_counts)[:-1])
            rows_by_position.update(zip(batch.stream_positions.tolist(), window_rows, strict=True))
        with self._paths[shard_index].stage_for_write() as path, path.open("wb") as file:
            np.save(file, np.concatenate([rows_by_position[position] for position in range(len(window_indices))]))

    @cached_property
    def _shards(self) -> list[Array]:
        shards = []
        for path in self._paths:
            with open_local_copy(path) as local_path:
                shards.append(np.asarray(np.load(local_path, mmap_mode="r")))
        return shards

    def get_rows(self, window_indices: Array) -> Array:
        """Return the rows of the windows at `window_indices`, concatenated, as float32."""
        shard_indices = np.searchsorted(self._boundaries, window_indices, "right") - 1
        bounds = np.stack([window_indices, window_indices + 1, self._boundaries[shard_indices]])
        starts, stops, shard_starts = self._windows.offsets[bounds] if self._task.output_level == "token" else bounds
        spans = np.stack([shard_indices, starts - shard_starts, stops - shard_starts], axis=1).tolist()
        return np.concatenate([self._shards[shard][start:stop] for shard, start, stop in spans], dtype=np.float32)

    def get_token_rows(self, token_indices: Array) -> Array:
        """Return the rows of a token-level task at `token_indices`, which count through all windows, as float32."""
        shard_starts = self._windows.offsets[self._boundaries]
        shard_indices = np.searchsorted(shard_starts, token_indices, "right") - 1
        rows = np.empty((len(token_indices), self._shards[0].shape[1]), np.float32)
        for index in np.unique(shard_indices).tolist():
            is_in_shard = shard_indices == index
            rows[is_in_shard] = self._shards[index][token_indices[is_in_shard] - shard_starts[index]]
        return rows


@cache
def _build_random_projection(hidden_size: int) -> Array:
    bits = generate_random_bits(0, np.arange(hidden_size * STATE_SIZE)) >> np.uint64(63)
    signs = bits.astype(np.float32) * 2 - 1
    return signs.reshape(hidden_size, STATE_SIZE) / np.float32(np.sqrt(hidden_size))
