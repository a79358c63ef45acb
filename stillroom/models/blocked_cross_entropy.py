"""Cross-entropy over the vocabulary on a CPU, in blocks of logits that fit in its cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stillroom.models.linear import accumulate_gradients_, compute_linear

BLOCK_LOGITS_PER_THREAD = 1 << 18
BLOCK_COLUMN_MULTIPLE = 256


class CrossEntropyResult(NamedTuple):
    """A summed loss and its gradients."""

    loss: Tensor
    feature_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor | None


def compute_blocked_cross_entropy(
    features: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, max_chunk_rows: int
) -> CrossEntropyResult:
    """Return the cross-entropy of `features @ weight.T + bias` against `labels`, with its gradients. Not for autograd.

    `features` must have at least one row. The logits of at most `max_chunk_rows` rows exist at a time.
    """
    chunk_rows = math.ceil(len(features) / math.ceil(len(features) / max_chunk_rows))
    block_logits = BLOCK_LOGITS_PER_THREAD * torch.get_num_threads()
    block_size = BLOCK_COLUMN_MULTIPLE * math.ceil(block_logits / chunk_rows / BLOCK_COLUMN_MULTIPLE)
    blocks = [slice(start, start + block_size) for start in range(0, len(weight), block_size)]

    # The gradient of the logits is softmax - one-hot. The loop adds the first term's part, and the rest the second's.
    label_weights = weight[labels]
    feature_gradient, weight_gradient = -label_weights, torch.zeros_like(weight)
    bias_gradient = None if bias is None else torch.zeros_like(bias)
    losses = -(features * label_weights).sum(1) - (0 if bias is None else bias[labels])
    for start in range(0, len(features), chunk_rows):
        rows = slice(start, start + chunk_rows)
        exponentials, scales, log_normalizers = _compute_block_softmax(features[rows], weight, bias, blocks)
        losses[rows] += log_normalizers
        for block, scale in zip(reversed(blocks), reversed(scales.unbind()), strict=True):
            probabilities = exponentials.pop().mul_(scale[:, None])
            accumulate_gradients_(
                feature_gradient[rows], weight_gradient[block], features[rows], weight[block], probabilities
            )
            if bias_gradient is not None:
                bias_gradient[block].add_(probabilities.sum(0))
    weight_gradient.index_add_(0, labels, features, alpha=-1)
    if bias_gradient is not None:
        bias_gradient -= torch.bincount(labels, minlength=len(weight))
    return CrossEntropyResult(losses.sum(), feature_gradient, weight_gradient, bias_gradient)


def _compute_block_softmax(
    features: Tensor, weight: Tensor, bias: Tensor | None, blocks: list[slice]
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Return each block's exponentials, the (block, row) factors that normalize them, and each row's log-sum-exp."""
    exponentials, maxima, sums = [], [], []
    for block in blocks:
        logits = compute_linear(features, weight[block], None if bias is None else bias[block])
        maxima.append(logits.amax(1))
        exponentials.append(logits.sub_(maxima[-1][:, None]).exp_())
        sums.append(logits.sum(1))
    block_maxima = torch.stack(maxima)
    row_maxima = block_maxima.amax(0)
    scales = (block_maxima - row_maxima).exp_()
    normalizers = (scales * torch.stack(sums)).sum(0)
    return exponentials, scales / normalizers, row_maxima + normalizers.log()
