"""A task's batches as a pure function of (seed, step): each step is a token range of an endless shuffled stream."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stillroom.common.arrays import concatenate_ranges
from stillroom.common.hashing import derive_key, generate_random_bits
from stillroom.tasks.task import Array, TrainableTask
from stillroom.tasks.windows import WindowDataset, build_token_type_ids


@dataclass(frozen=True)
class TaskBatch:
    """A packed micro-batch of windows."""

    window_indices: Array
    """The index of each window in the `WindowDataset`."""
    stream_positions: Array
    """The position of each window in the stream. A step that crosses an epoch boundary can hold a window twice."""
    input_ids: Array
    token_type_ids: Array
    lengths: Array
    targets: Array
    teacher_outputs: Array | None
    """A teacher's outputs, with the same rows as `targets`."""
    token_count: int
    """0 for a dummy batch."""


class TaskBatches:
    """The `BatchSource` of a task.

    Args:
        task: The task.
        windows: The validation and training windows.
        seed: Determines the order of the examples in each epoch.
        batch_tokens: The number of tokens in a step.
        get_teacher_outputs: Returns a teacher's output rows for window indices, if there is a teacher.
        cluster_ids: For each training example, an id. Examples with the same id are adjacent in every epoch.
    """

    def __init__(
        self,
        task: TrainableTask,
        windows: WindowDataset,
        seed: int,
        batch_tokens: int,
        get_teacher_outputs: Callable[[Array], Array] | None,
        cluster_ids: Array | None = None,
    ) -> None:
        self.windows = windows
        self._seed = seed
        self._batch_tokens = batch_tokens
        self._get_teacher_outputs = get_teacher_outputs
        self._has_token_targets = task.output_level == "token"
        self._windows_per_example = task.windows_per_example
        # A loss over an example's windows needs them in order. A contrastive loss restores the order when it gathers.
        self._can_reorder_windows = task.windows_per_example == 1 or task.has_contrastive_loss
        self._example_lengths = windows.training_lengths.reshape(-1, self._windows_per_example).sum(1)
        self._epoch_tokens = int(self._example_lengths.sum())
        self._cluster_ids = cluster_ids
        self._get_epoch_order = lru_cache(2)(self._shuffle_epoch)

    def get_training_batch(self, step: int, micro_batch_index: int, micro_batch_count: int) -> TaskBatch:
        """Return the examples that end in part `micro_batch_index` of `micro_batch_count` of the range of `step`."""
        return self._build_sorted_batch(*self._find_windows(step, micro_batch_index, micro_batch_count))

    def get_step_batch(self, step: int) -> TaskBatch:
        """Return all the examples of `step`, in stream order."""
        return self.build_batch(*self._find_windows(step, 0, 1))

    def _find_windows(self, step: int, micro_batch_index: int, micro_batch_count: int) -> tuple[Array, Array]:
        """Return the window indices and the stream positions of one micro-batch."""
        global_index = (step - 1) * micro_batch_count + micro_batch_index
        start = global_index * self._batch_tokens // micro_batch_count
        stop = (global_index + 1) * self._batch_tokens // micro_batch_count
        example_indices, example_positions = [], []
        for epoch in range(start // self._epoch_tokens, stop // self._epoch_tokens + 1):
            order, ends = self._get_epoch_order(epoch)
            first, last = np.searchsorted(ends, np.array([start, stop]) - epoch * self._epoch_tokens, "right")
            example_indices.append(order[first:last])
            example_positions.append(epoch * len(order) + np.arange(first, last))
        window_indices = self._get_window_indices(np.concatenate(example_indices)) + int(self.windows.held_out)
        return window_indices, self._get_window_indices(np.concatenate(example_positions))

    def get_evaluation_batches(
        self, rank: int, world_size: int, micro_batch_tokens: int
    ) -> dict[str, Iterator[TaskBatch]]:
        """Return the validation batches of about `micro_batch_tokens` for `rank`. All `world_size` get equally many."""
        if not self.windows.held_out:
            return {}
        lengths = self.windows.lengths[: int(self.windows.held_out)]
        order = np.argsort(lengths, kind="stable")
        ends = np.cumsum(lengths[order])
        batch_count = math.ceil(int(ends[-1]) / (world_size * micro_batch_tokens)) * world_size
        groups = np.split(order, np.searchsorted(ends, np.arange(1, batch_count) * ends[-1] / batch_count, "right"))
        return {"eval": (self._build_sorted_batch(indices, indices) for indices in groups[rank::world_size])}

    def build_batch(self, window_indices: Array, stream_positions: Array, is_dummy: bool = False) -> TaskBatch:
        """Pack the windows `window_indices`, which are at `stream_positions`. With `is_dummy`, no token counts."""
        lengths = self._get_lengths(window_indices)
        token_indices = concatenate_ranges(self.windows.offsets[window_indices], lengths)
        return TaskBatch(
            window_indices,
            stream_positions,
            input_ids=self.windows.ids[token_indices].astype(np.int64),
            token_type_ids=build_token_type_ids(lengths, self.windows.pair_starts[window_indices]),
            lengths=lengths,
            targets=self.windows.targets[token_indices if self._has_token_targets else window_indices],
            teacher_outputs=self._get_teacher_outputs(window_indices) if self._get_teacher_outputs else None,
            token_count=0 if is_dummy else len(token_indices),
        )

    def build_dummy_batch(self) -> TaskBatch:
        """Return the first example as a batch whose tokens do not count."""
        indices = np.arange(self._windows_per_example)
        return self.build_batch(indices, indices, is_dummy=True)

    def _build_sorted_batch(self, window_indices: Array, stream_positions: Array) -> TaskBatch:
        """Sorting makes windows of equal length adjacent, so that attention can process them in one call."""
        if len(window_indices) == 0:
            return self.build_dummy_batch()
        if not self._can_reorder_windows:
            return self.build_batch(window_indices, stream_positions)
        order = np.argsort(self._get_lengths(window_indices), kind="stable")
        return self.build_batch(window_indices[order], stream_positions[order])

    def _get_lengths(self, window_indices: Array) -> Array:
        lengths: Array = self.windows.offsets[window_indices + 1] - self.windows.offsets[window_indices]
        return lengths

    def _get_window_indices(self, example_indices: Array) -> Array:
        counts = np.full(len(example_indices), self._windows_per_example)
        return concatenate_ranges(example_indices * self._windows_per_example, counts)

    def _shuffle_epoch(self, epoch: int) -> tuple[Array, Array]:
        """Return the example order of `epoch`, and the token offset at which each example ends."""
        cluster_ids = np.arange(len(self._example_lengths)) if self._cluster_ids is None else self._cluster_ids
        order = np.argsort(generate_random_bits(derive_key(self._seed, "task", epoch), cluster_ids), kind="stable")
        return order, np.cumsum(self._example_lengths[order])
