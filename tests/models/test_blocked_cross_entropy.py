"""The CPU's blocked cross-entropy against torch's own, in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from stillroom.models import blocked_cross_entropy


@given(
    row_count=st.integers(1, 40),
    vocab_size=st.integers(1, 900),
    max_chunk_rows=st.integers(1, 50),
    has_bias=st.booleans(),
    logit_scale=st.sampled_from([0.1, 1, 100]),
)
def test_loss_and_gradients_match_reference(row_count, vocab_size, max_chunk_rows, has_bias, logit_scale):
    generator = torch.Generator().manual_seed(row_count)
    shapes = [(row_count, 8), (vocab_size, 8), (vocab_size,)][: 2 + has_bias]
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    inputs[0] *= logit_scale
    labels = torch.randint(vocab_size, (row_count,), generator=generator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked_cross_entropy, "BLOCK_LOGITS_PER_THREAD", 1)  # up to four blocks
        result = blocked_cross_entropy.compute_blocked_cross_entropy(*[*inputs, None][:3], labels, max_chunk_rows)
    loss = F.cross_entropy(F.linear(*(tensor.requires_grad_() for tensor in inputs)), labels, reduction="sum")
    expected = [loss, *torch.autograd.grad(loss, inputs), None][:4]
    torch.testing.assert_close(list(result), expected)
