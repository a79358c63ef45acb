"""Mines hard negatives for a contrastive loss: pairs that the initial model confuses are put into the same step."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from stillroom.finetune.frozen_inference import embed_windows
from stillroom.tasks.model import TaskModel
from stillroom.tasks.task import Array, TrainableTask
from stillroom.tasks.windows import WindowDataset
from stillroom.training.objective import BuildContext

MAX_MINED_EXAMPLES = 200_000
CANDIDATES_PER_NEGATIVE = 8
"""An example joins only one cluster, so the nearest candidates are often taken."""
MAX_CHUNK_SIMILARITIES = 1 << 24


def find_nearest_neighbors(queries: Tensor, keys: Tensor, groups: Tensor, count: int, context: BuildContext) -> Array:
    """Return the indices of the `count` `keys` with the highest cosine to each of `queries`, nearest first.

    Query `i` and key `i` belong to `groups[i]`, and keys of the query's group are excluded. Missing neighbours are -1.
    """
    queries, keys, groups = (tensor.to(context.device) for tensor in (F.normalize(queries), F.normalize(keys), groups))
    neighbors = []
    for rows in torch.arange(len(queries)).split(max(1, MAX_CHUNK_SIMILARITIES // len(keys))):
        similarities = (queries[rows] @ keys.T).masked_fill_(groups[rows, None] == groups, -torch.inf)
        nearest = similarities.topk(min(count, len(keys)))
        neighbors.append(nearest.indices.where(nearest.values.isfinite(), -1).cpu())
        context.send_heartbeat()
    return torch.cat(neighbors).numpy()


def cluster_hard_negatives(
    model: PreTrainedModel,
    task: TrainableTask,
    windows: WindowDataset,
    negative_count: int,
    max_tokens: int,
    context: BuildContext,
) -> Array:
    """Return a cluster id for each training pair of `windows`.

    A cluster is a pair and up to `negative_count` pairs of other groups whose second text `model` ranks highest for its
    first. Pairs beyond `max_tokens` or `MAX_MINED_EXAMPLES` stay alone.
    """
    pair_lengths = windows.training_lengths.reshape(-1, 2).sum(1)
    sample = np.random.default_rng(0).permutation(len(pair_lengths))[:MAX_MINED_EXAMPLES]
    sample = sample[: max(1, np.searchsorted(np.cumsum(pair_lengths[sample]), max_tokens, "right"))]
    first_windows = int(windows.held_out) + 2 * sample
    frozen = TaskModel(copy.deepcopy(model), task, context.device).to(context.device).eval()
    queries, keys = (embed_windows(frozen, windows, task, first_windows + offset, context) for offset in (0, 1))
    groups = torch.from_numpy(windows.targets[first_windows, 0])
    neighbors = find_nearest_neighbors(queries, keys, groups, CANDIDATES_PER_NEGATIVE * negative_count, context)
    cluster_ids = np.arange(len(pair_lengths))
    cluster_ids[sample] = sample[_assign_clusters(neighbors, negative_count)]
    return cluster_ids


def _assign_clusters(neighbors: Array, negative_count: int) -> list[int]:
    """Each row that is still free takes its `negative_count` nearest free `neighbors`. Return each row's anchor row."""
    anchors = [-1] * len(neighbors)
    for row, candidates in enumerate(neighbors.tolist()):
        if anchors[row] < 0:
            free = [candidate for candidate in candidates if candidate >= 0 and anchors[candidate] < 0]
            for member in (row, *free[:negative_count]):
                anchors[member] = row
    return anchors
