"""Losses over the vocabulary that materialize one chunk of logits at a time and compute its gradient in place."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stillroom.models.blocked_cross_entropy import compute_blocked_cross_entropy
from stillroom.models.compilation import compile_with_dynamic_rows
from stillroom.models.dimensions import LOSS_CHUNK_LOGITS
from stillroom.models.linear import OneDnnLinear, compute_linear, compute_weight_gradient

VOCABULARY_MULTIPLE = 64
"""Tensor cores run at full speed only on aligned sizes, so the fast path pads the vocabulary to a multiple of this."""
PADDING_LOGIT = -1e4


class LogitScorer(NamedTuple):
    """Computes a vector of sums from logits, without autograd."""

    function: Callable[..., Tensor]
    """Takes a chunk's fp32 logits and the same rows of each of `row_tensors`. In training, it must overwrite the
    logits with the gradient of the first sum. The logits may end in padding columns of probability zero."""
    row_tensors: tuple[Tensor, ...]
    is_cross_entropy: bool = False
    """Whether the only sum is the cross-entropy against the only row tensor, which has a faster CPU path."""


def compute_cross_entropy_(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed cross-entropy of `logits` against `labels`, and overwrite `logits` with its gradient."""
    log_probabilities = compute_log_softmax_(logits)
    loss = -log_probabilities.gather(1, labels[:, None]).sum()
    probabilities = log_probabilities.exp_()
    if torch.compiler.is_compiling():  # A scatter would keep the compiler from fusing this with the softmax.
        probabilities.sub_((torch.arange(logits.shape[1], device=logits.device) == labels[:, None]).float())
    else:
        probabilities.scatter_add_(1, labels[:, None], logits.new_full((len(labels), 1), -1))
    return loss


def compute_log_softmax_(logits: Tensor) -> Tensor:
    """Overwrite `logits` with their log-softmax over the last dimension, and return them."""
    if torch.compiler.is_compiling():
        return logits.copy_(logits.log_softmax(-1))
    return torch.log_softmax(logits, -1, out=logits)


def score_logits(logits: Tensor, scorer: LogitScorer) -> Tensor:
    """Apply `scorer` to `logits` that autograd tracks. The first returned sum is differentiable."""
    gradient = logits.detach().to(torch.float32, copy=True)
    sums = scorer.function(gradient, *scorer.row_tensors)
    if not logits.requires_grad:
        return sums
    surrogate_loss = (logits * gradient).sum()
    return torch.cat([sums[:1] + (surrogate_loss - surrogate_loss.detach()), sums[1:]])


class VocabularyProjection(OneDnnLinear):
    """The output projection. It scores inside `forward`, because ZeRO-3 gathers its weights only for that call."""

    def forward(
        self, input: Tensor, scorer: LogitScorer | None = None, should_pad: bool = False, should_compile: bool = False
    ) -> Tensor:
        """Return the logits for `input`, or the sums that `scorer` computes from them chunk by chunk.

        `should_pad` appends columns of probability zero to the logits, and `should_compile` compiles the scorer.
        """
        if scorer is not None:
            options = (torch.is_grad_enabled(), should_pad, should_compile)
            sums: Tensor = _ChunkedScoreFunction.apply(input, self.weight, self.bias, scorer, *options)
            return sums
        if should_pad:
            return F.linear(input, *_pad_vocabulary(self.weight, self.bias))
        return super().forward(input)


def _pad_vocabulary(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return `weight` and `bias` in the autocast dtype, with added rows whose logits are `PADDING_LOGIT`."""
    if torch.is_autocast_enabled(weight.device.type):
        weight = weight.to(torch.get_autocast_dtype(weight.device.type))
    padding_count = -len(weight) % VOCABULARY_MULTIPLE
    if not padding_count:
        return weight, bias
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return F.pad(weight, (0, 0, 0, padding_count)), F.pad(bias, (0, padding_count), value=PADDING_LOGIT)


def _score_chunk(function: Callable[..., Tensor], logits: Tensor, *row_tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums of the scorer's `function`, and the gradient that it leaves, in the dtype of `logits`."""
    gradient = logits.float()
    return function(gradient, *row_tensors), gradient.to(logits.dtype)


@cache
def _get_compiled_chunk_scorer() -> Callable[..., tuple[Tensor, Tensor]]:
    return compile_with_dynamic_rows(_score_chunk)


class _ChunkedScoreFunction(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, while its logits exist; `backward` only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scorer: LogitScorer,
        needs_gradients: bool,
        should_pad: bool,
        should_compile: bool,
    ) -> Tensor:
        vocab_size, has_bias = len(weight), bias is not None
        if should_pad:
            weight, bias = _pad_vocabulary(weight, bias)
        score_chunk = _get_compiled_chunk_scorer() if should_compile else _score_chunk
        max_logit_count = 16 * LOSS_CHUNK_LOGITS if features.is_cuda else LOSS_CHUNK_LOGITS
        chunk_size = max(1, max_logit_count // len(weight))
        is_cpu_fp32 = features.is_cpu and not (should_pad or torch.is_autocast_enabled("cpu"))
        if scorer.is_cross_entropy and needs_gradients and is_cpu_fp32 and len(features):
            result = compute_blocked_cross_entropy(features, weight, bias, scorer.row_tensors[0], chunk_size)
            loss, ctx.feature_gradient, ctx.weight_gradient, ctx.bias_gradient = result
            return loss.unsqueeze(0).clone()
        sums, feature_gradients = [], []
        ctx.weight_gradient = ctx.bias_gradient = None
        for start in range(0, max(len(features), 1), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_sums, logit_gradient = score_chunk(
                scorer.function,
                compute_linear(features[chunk], weight, bias),
                *(tensor[chunk].detach() for tensor in scorer.row_tensors),
            )
            sums.append(chunk_sums)
            if needs_gradients:
                feature_gradients.append(compute_linear(logit_gradient, weight.T))
                weight_gradient = compute_weight_gradient(features[chunk], logit_gradient)[:vocab_size]
                ctx.weight_gradient = _accumulate_gradient(ctx.weight_gradient, weight_gradient)
                if has_bias:
                    bias_gradient = logit_gradient.sum(0, dtype=torch.float32)[:vocab_size]
                    ctx.bias_gradient = _accumulate_gradient(ctx.bias_gradient, bias_gradient)
            del logit_gradient  # Free it before the next chunk's logits are allocated.
        if needs_gradients:
            ctx.feature_gradient = torch.cat(feature_gradients).to(features.dtype)
        return torch.stack(sums).sum(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scale, weight_gradient = gradient[0], ctx.weight_gradient
        ctx.weight_gradient = None  # With a second reference, autograd would copy the tensor.
        bias_gradient = None if ctx.bias_gradient is None else ctx.bias_gradient * scale
        return ctx.feature_gradient * scale, weight_gradient.mul_(scale), bias_gradient, None, None, None, None


def _accumulate_gradient(total: Tensor | None, gradient: Tensor) -> Tensor:
    return gradient.float() if total is None else total.add_(gradient)
