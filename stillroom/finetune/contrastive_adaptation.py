"""The job that adapts a sentence encoder on pairs from a corpus. The driver imports it, so torch is imported lazily."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from stillroom.common.arrays import concatenate_ranges
from stillroom.common.storage import StoragePath
from stillroom.finetune.batches import TaskBatches
from stillroom.finetune.workload import FinetuneWorkload, TaskDataSpec
from stillroom.tasks.windows import WindowDataset

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from stillroom.training.objective import BuildContext

MIN_NEIGHBOR_POOL_TOKENS = 200_000


@dataclass(frozen=True)
class AdaptationDataSpec(TaskDataSpec):
    """Pairs in which a text that was paired with itself reads a neighbour's window instead."""

    @property
    def neighbors_file(self) -> StoragePath:
        """If this file exists, it has the result of `select_neighbor_windows`."""
        return self.stage_directory / "input/neighbors.npy"

    def build_batch_source(self) -> TaskBatches:
        """Return the batches of the stored windows, with the neighbours in place."""
        return TaskBatches(self.task, self._paired_windows, self.seed, self.batch_tokens, None)

    @cached_property
    def _paired_windows(self) -> WindowDataset:
        windows = self.windows
        if not self.neighbors_file.exists():
            return windows
        sources = np.load(BytesIO(self.neighbors_file.read_bytes()))
        lengths = windows.lengths[sources]
        return replace(
            windows,
            ids=windows.ids[concatenate_ranges(windows.offsets[sources], lengths)],
            offsets=np.append(0, np.cumsum(lengths)),
            pair_starts=windows.pair_starts[sources],
            targets=windows.targets[sources[::2]].repeat(2, axis=0),
        )


@dataclass(frozen=True)
class AdaptationWorkload(FinetuneWorkload):
    """Trains `source` on the pairs of `data` with in-batch negatives."""

    data: AdaptationDataSpec
    training_tokens: int
    """The length of the stage, which bounds the search for neighbours."""

    def _run_frozen_passes(self, model: "PreTrainedModel", context: "BuildContext") -> None:
        from stillroom.finetune.neighbor_pairs import select_neighbor_windows

        data = self.data
        if (data.windows.targets < 0).any():
            max_tokens = max(self.training_tokens // 2, MIN_NEIGHBOR_POOL_TOKENS)
            sources = select_neighbor_windows(copy.deepcopy(model), data.task, data.windows, max_tokens, context)
            with data.neighbors_file.stage_for_write() as path, path.open("wb") as file:
                np.save(file, sources)
