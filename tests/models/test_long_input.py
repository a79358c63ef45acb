"""Sliding-window attention and position extension for long inputs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForMaskedLM, AutoTokenizer

from stillroom.common.errors import UserError
from stillroom.models import attention
from stillroom.models.encoder import PackedEncoder
from stillroom.models.model_io import build_config, load_model
from tests import distributed_helpers, synthetic_data
from tests.reference import load_trained_model


@given(st.integers(1, 90), st.integers(1, 9), st.integers(1, 3))
def test_blockwise_attention_matches_band_mask(length, radius, sequence_count):
    torch.manual_seed(length)
    query, key, value = qkv = [torch.randn(sequence_count, 2, length, 4, requires_grad=True) for _ in range(3)]
    band_mask = (torch.arange(length) - torch.arange(length)[:, None]).abs() <= radius
    expected = (query @ key.mT / 2).masked_fill(~band_mask, -torch.inf).softmax(-1) @ value
    actual = attention._attend_blockwise(*qkv, 0.5, 0.0, radius)
    results = [(output, *torch.autograd.grad(output.square().sum(), qkv)) for output in (actual, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_sliding_window_flops_are_linear_in_length():
    def count_flops(length):
        qkv = torch.randn(3, 1, 1, length, 8)
        with FlopCounterMode(display=False) as counter:
            attention._attend_padded(*qkv, None, scale=1, dropout=0.1, radius=64, is_causal=False)
        return counter.get_total_flops()

    assert count_flops(8192) == 8 * count_flops(1024) > 0


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "gpt2"])
def test_positions_are_extended_and_trained(tmp_path, model_type):
    base_model = distributed_helpers.make_hf_model(model_type).eval()
    source = distributed_helpers.write_model(tmp_path / "base", base_model)
    documents = (" ".join(f"w{index * stride % 59}" for index in range(190)) for stride in range(1, 9))
    (tmp_path / "long.txt").write_text("\n".join(documents))
    recipe = {"model": source.name, "corpus": {"files": str(tmp_path / "long.txt"), "max_length": 200}}
    with pytest.raises(UserError, match=r"pretrain\.extend_positions"):
        synthetic_data.make_pipeline_with_corpus(tmp_path, **recipe, pretrain={})
    pipeline = synthetic_data.make_pipeline_with_corpus(
        tmp_path, **recipe, pretrain={"extend_positions": True, "steps": 2}
    )
    assert pipeline.corpus_stage.shard_index.max_sequence_length > 190

    config = build_config(source, pipeline.corpus_stage.model_dimensions, tmp_path / "base", None)
    extended_model, _ = load_model(source, config, None)
    input_ids = torch.arange(5, 60)[None]
    torch.testing.assert_close(extended_model.eval()(input_ids).logits, base_model(input_ids).logits)

    job, _ = synthetic_data.train_stage(pipeline, "pretrain")
    assert load_trained_model(job)(torch.full((1, 200), 7)).logits.shape == (1, 200, 64)
    assert AutoTokenizer.from_pretrained((job.directory / "model").uri).model_max_length == 200


@pytest.mark.slow
@torch.no_grad()
def test_packed_encoder_matches_published_modernbert_at_8192_tokens():
    hf_model = AutoModelForMaskedLM.from_pretrained(
        "answerdotai/ModernBERT-base", num_hidden_layers=3, layer_types=["full_attention", *["sliding_attention"] * 2]
    )
    input_ids = torch.randint(1000, 20000, (8192,), generator=torch.Generator().manual_seed(0))
    expected = hf_model.model(input_ids[None])[0][0]
    actual, _ = PackedEncoder(hf_model, torch.device("cpu")).encode_tokens(input_ids.numpy(), np.array([8192]))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)
