"""Checks of the Triton attention kernels against torch. `python -m` runs them in Triton's CPU interpreter."""

import torch

from stillroom.models.range_attention import compute_range_attention
from tests.models.attention_reference import compute_dense_attention

PATTERNS = [(None, False, 16), (8, False, 26), (None, True, 64)]
"""The window radius, whether attention is causal, and the head size."""


def make_inputs(lengths, head_size, device, dtype):
    """Return a query, key and value that are strided views of one tensor, and each token's sequence bounds."""
    torch.manual_seed(0)
    lengths = torch.tensor(lengths, device=device)
    ends = lengths.cumsum(0)
    projections = torch.randn(int(ends[-1]), 3, 2, head_size, device=device, dtype=dtype, requires_grad=True)
    return projections, (ends - lengths).repeat_interleave(lengths), ends.repeat_interleave(lengths)


def assert_same_result(output, expected, projections, tolerance):
    output_gradient = torch.randn_like(expected)
    gradient, expected_gradient = (
        torch.autograd.grad(y, projections, output_gradient.to(y))[0] for y in (output, expected)
    )
    for actual, reference in [(output, expected), *zip(gradient.unbind(1), expected_gradient.unbind(1), strict=True)]:
        assert (actual.float() - reference.float()).norm() < tolerance * reference.float().norm()


def check_against_dense_attention(lengths, radius, is_causal, head_size, device, dtype, tolerance):
    projections, *bounds = make_inputs(lengths, head_size, device, dtype)
    options = (*bounds, head_size**-0.5, 0.0, radius, is_causal)
    output = compute_range_attention(*projections.unbind(1), *options)
    assert_same_result(
        output, compute_dense_attention(*projections.float().unbind(1), *options), projections, tolerance
    )


def check_dropout(device, dtype, tolerance):
    """Recover the mask with one-hot values, and check its rate and that the backward pass uses the same mask."""
    projections, *bounds = make_inputs([128], 128, device, dtype)
    query, key, value = projections.unbind(1)
    options = (*bounds, 0.1, 0.25, None, False)
    one_hot_values = torch.eye(128, device=device, dtype=dtype)[:, None].repeat(1, 2, 1)
    torch.manual_seed(1)
    is_kept = compute_range_attention(0 * query, key, one_hot_values, *options).transpose(0, 1) != 0
    assert abs(is_kept.float().mean() - 0.75) < 0.01
    for neighbour in (is_kept.roll(1, dimension) for dimension in range(3)):
        assert abs((is_kept & neighbour).float().mean() - 0.75**2) < 0.015
    torch.manual_seed(1)
    output = compute_range_attention(query, key, value, *options)
    query, key, value = (tensor.float().transpose(0, 1) for tensor in (query, key, value))
    expected = ((0.1 * query @ key.mT).softmax(-1).where(is_kept, 0) / 0.75 @ value).transpose(0, 1)
    assert_same_result(output, expected, projections, tolerance)


if __name__ == "__main__":
    for pattern in PATTERNS:
        check_against_dense_attention([1, 3, 40, 70, 14], *pattern, "cpu", torch.float32, 1e-5)
    check_dropout("cpu", torch.float32, 1e-5)
