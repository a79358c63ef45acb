"""Bucketed attention over packed sequences."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from stillroom.models.attention import compute_packed_attention
from stillroom.models.packing import Packing

CPU = torch.device("cpu")


@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=12),
    pattern=st.sampled_from(["full", "causal", "window"]),
    dropout=st.sampled_from([0, 1e-6]),  # 1e-6 rounds to 0, but takes the code path with dropout
    padding_count=st.integers(0, 2),
)
def test_bucketed_attention_matches_block_diagonal_mask(lengths, pattern, dropout, padding_count):
    sequence_indices = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    positions = torch.arange(sum(lengths))
    distances = positions[:, None] - positions
    pattern_mask = {"full": True, "causal": distances >= 0, "window": distances.abs() <= 3}[pattern]
    mask = (sequence_indices[:, None] == sequence_indices) & pattern_mask
    qkv = torch.randn(3, 1, 2, len(positions) + padding_count, 4, generator=torch.manual_seed(0), requires_grad=True)
    packing = Packing(np.array(lengths), CPU, is_causal=pattern == "causal")
    window = 4 if pattern == "window" else None
    actual, _ = compute_packed_attention(
        None, *qkv, None, packing=packing, scaling=0.5, dropout=dropout, sliding_window=window
    )
    expected = F.scaled_dot_product_attention(*qkv[..., positions, :], mask).transpose(1, 2)
    torch.testing.assert_close(actual[:, positions], expected)
    gradients = (torch.autograd.grad(output.square().sum(), qkv)[0] for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_buckets_merge_short_sequences_and_do_not_pad_long_ones():
    buckets = Packing(np.array([*range(5, 20), 300, 301]), CPU).buckets
    assert [(bucket.sequence_count, bucket.length) for bucket in buckets] == [(15, 19), (1, 300), (1, 301)]
