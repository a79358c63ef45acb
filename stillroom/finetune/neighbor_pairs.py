"""Pairs each text that is too short to split with a similar text, as in nearest-neighbour contrastive learning."""

import numpy as np
import torch
from transformers import PreTrainedModel

from stillroom.common.hashing import derive_key, generate_random_bits
from stillroom.finetune.frozen_inference import embed_windows
from stillroom.finetune.mining import MAX_MINED_EXAMPLES, find_nearest_neighbors
from stillroom.tasks.model import TaskModel
from stillroom.tasks.task import Array, TrainableTask
from stillroom.tasks.windows import WindowDataset
from stillroom.training.objective import BuildContext

NEIGHBOR_COUNT = 5
WALK_LENGTH = 4
"""The model already matches a text with its direct neighbours, and so learns little from them."""


def select_neighbor_windows(
    model: PreTrainedModel, task: TrainableTask, windows: WindowDataset, max_tokens: int, context: BuildContext
) -> Array:
    """Return for each of `windows` the index of the window to read instead.

    A negative label marks the pairs of one short text with itself. Each gets the end of a random walk over the nearest
    neighbours in its split, by the embeddings of `model`, which is modified. Only texts of `max_tokens` in total are
    embedded, and they replace any others.
    """
    frozen = TaskModel(model, task, context.device).to(context.device).eval()
    sources = np.arange(len(windows.pair_starts))
    marked = np.flatnonzero((windows.targets[:, 0] < 0) & (sources % 2 == 1))
    for split in (marked[marked < windows.held_out], marked[marked >= windows.held_out]):
        _, first_rows, text_indices = np.unique(windows.targets[split, 0], return_index=True, return_inverse=True)
        pool = split[first_rows]  # documents are stored in hash order, so a prefix is a random sample
        pool = pool[: np.searchsorted(np.cumsum(windows.lengths[pool]), max_tokens, "right")]
        if len(pool) < 2:
            continue
        neighbors = []
        for block in np.array_split(np.arange(len(pool)), -(-len(pool) // MAX_MINED_EXAMPLES)):
            vectors = embed_windows(frozen, windows, task, pool[block], context)
            count = min(NEIGHBOR_COUNT, len(block) - 1)
            neighbors.append(block[find_nearest_neighbors(vectors, vectors, torch.arange(len(block)), count, context)])
        candidates, pool_indices = np.concatenate(neighbors), text_indices % len(pool)
        sources[split - 1] = pool[pool_indices] - 1
        for hop in range(WALK_LENGTH):
            choices = generate_random_bits(derive_key("walk", hop), split) % np.uint64(candidates.shape[1])
            pool_indices = candidates[pool_indices, choices]
        sources[split] = pool[pool_indices]
    return sources
