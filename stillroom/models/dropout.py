"""Faster CPU dropout. PyTorch's CPU kernel generates its random numbers serially."""

import math

import numpy as np
import torch
from torch import Tensor, nn

_UINT16_RANGE = 1 << 16


def apply_dropout(tensor: Tensor, rate: float) -> Tensor:
    """Apply dropout to `tensor`. On a CPU, `rate` is rounded to a multiple of 1/65536.

    The seed comes from torch's generator, so activation checkpointing reproduces the mask.
    """
    if not tensor.is_cpu:
        return nn.functional.dropout(tensor, rate)
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    element_count = tensor.numel()
    samples = generator.random_raw(math.ceil(element_count / 4)).view(np.uint16)[:element_count]
    threshold = min(round(rate * _UINT16_RANGE), _UINT16_RANGE - 1)
    keep_mask = torch.from_numpy((samples >= threshold).view(np.uint8)).view(tensor.shape)
    return tensor * keep_mask.to(tensor.dtype).mul_(_UINT16_RANGE / (_UINT16_RANGE - threshold))


class CpuDropout(nn.Dropout):
    """`nn.Dropout`, computed with `apply_dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply dropout to `input` in training mode."""
        return apply_dropout(input, self.p) if self.training and self.p else input
