"""Label propagation over a nearest-neighbor graph, to correct a teacher that was trained on few labels.

The teacher's hidden states would mostly confirm its errors, so similarity is computed mainly from the embeddings of
the pretrained model that it was fine-tuned from.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOR_COUNT = 10
ITERATION_COUNT = 20
PRIOR_WEIGHT = 0.05
"""The weight of a node's initial distribution in each iteration."""
TEACHER_STATE_WEIGHT = 0.5
"""The scale of the teacher's hidden states relative to the pretrained embeddings."""
SIMILARITY_EXPONENT = 3
OUT_OF_SAMPLE_NEIGHBOR_COUNT = 5
OUT_OF_SAMPLE_PRIOR_WEIGHT = 0.3
QUERY_CHUNK_SIZE = 2048


def propagate_labels(logits: Tensor, states: Tensor, pretrained_embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return corrected logits for every text, given the teacher's `logits` and hidden `states`.

    The graph's nodes are the first texts, which have `pretrained_embeddings` and `labels` (NaN if unknown).
    Each remaining text takes the mean distribution of its nearest nodes.
    """
    node_count, probabilities = len(pretrained_embeddings), logits.softmax(1)
    states = F.normalize(states - states[:node_count].mean(0))
    embeddings = F.normalize(pretrained_embeddings - pretrained_embeddings.mean(0))
    adjacency = _build_adjacency_matrix(torch.cat([embeddings, TEACHER_STATE_WEIGHT * states[:node_count]], 1))

    prior, is_labelled = probabilities[:node_count].clone(), labels.isfinite()
    prior[is_labelled] = 0.1 * prior[is_labelled] + 0.9 * F.one_hot(labels[is_labelled].long(), logits.shape[1])
    propagated = prior
    for _ in range(ITERATION_COUNT):
        smoothed = F.normalize(adjacency @ propagated, p=1).lerp(prior, PRIOR_WEIGHT)
        propagated = torch.where(is_labelled[:, None], prior, smoothed)

    _, neighbors = _find_nearest_neighbors(states[node_count:], states[:node_count], OUT_OF_SAMPLE_NEIGHBOR_COUNT)
    neighbor_means = F.embedding_bag(neighbors, propagated, mode="mean")
    out_of_sample = neighbor_means.lerp(probabilities[node_count:], OUT_OF_SAMPLE_PRIOR_WEIGHT)
    return torch.cat([propagated, out_of_sample]).clamp(min=1e-12).log()


def _build_adjacency_matrix(features: Tensor) -> Tensor:
    """Return a sparse matrix. It is symmetric, so that a labelled node also reaches nodes with nearer neighbors."""
    similarities, neighbors = _find_nearest_neighbors(features, features, NEIGHBOR_COUNT + 1)
    similarities, neighbors = similarities[:, 1:], neighbors[:, 1:]  # Each node's nearest neighbor is itself.
    node_count, neighbor_count = neighbors.shape
    edges = torch.stack([torch.arange(node_count).repeat_interleave(neighbor_count), neighbors.flatten()])
    weights = similarities.flatten().clamp(min=0.01) ** SIMILARITY_EXPONENT
    directed = torch.sparse_coo_tensor(edges, weights, (node_count, node_count), check_invariants=True)
    return (directed + directed.T).coalesce()


def _find_nearest_neighbors(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the similarities and indices of each query's `count` nearest `keys`."""
    results = [(chunk @ keys.T).topk(min(count, len(keys))) for chunk in queries.split(QUERY_CHUNK_SIZE)]
    return torch.cat([result.values for result in results]), torch.cat([result.indices for result in results])
