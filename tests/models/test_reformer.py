"""The packed, reversible Reformer against the transformers model and plain autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

import stillroom
from stillroom.models import reformer
from stillroom.models.architectures import REFORMER
from stillroom.models.dimensions import ModelDimensions
from tests import distributed_helpers, synthetic_data
from tests.distributed_helpers import make_hf_model, read_metric_curve, train_job
from tests.models.batch_helpers import get_gradients, make_batch, make_objective
from tests.reference import assert_matches_reference_loop

LENGTHS = [3, 64, 65, 128, 250]


def compute_reference_loss(model, batch):
    """Run the transformers layers under ordinary autograd, one sequence at a time."""
    for module in model.eval().modules():
        if hasattr(module, "hash_seed"):
            module.hash_seed = batch.seed
    logits = []
    for input_ids in torch.from_numpy(batch.input_ids).split(batch.lengths.tolist()):
        length = len(input_ids)
        padding = (0, -length % 64 if length > 64 else 0)
        attention_mask = F.pad(torch.ones_like(input_ids), padding)[None]
        first_stream = second_stream = model.reformer.embeddings(F.pad(input_ids, padding)[None])
        for layer in model.reformer.encoder.layers:
            first_stream = first_stream + layer.attention(second_stream, attention_mask).hidden_states
            second_stream = second_stream + layer.feed_forward(first_stream)
        hidden_states = model.reformer.encoder.layer_norm(torch.cat([first_stream, second_stream], -1))
        logits.append(model.lm_head(hidden_states)[0, :length])
    loss = F.cross_entropy(torch.cat(logits)[batch.target_positions], torch.from_numpy(batch.labels))
    return loss + 0 * model.lm_head.bias.sum()


@pytest.mark.parametrize("bucket_count", [8, [2, 4]], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_loss_and_gradients_match_transformers_and_autograd(causal, bucket_count, monkeypatch):
    monkeypatch.setitem(reformer.SEGMENT_TOKENS, "cpu", 192)
    hf_model, batch = make_hf_model("reformer", layers=4, causal=causal).eval(), make_batch(LENGTHS)
    for layer in hf_model.reformer.encoder.layers:
        layer.attention.self_attention.num_buckets = bucket_count
    objective = make_objective(hf_model)
    loss = objective(batch)["loss"] / len(batch.target_positions)
    (loss + compute_reference_loss(hf_model, batch)).backward()
    torch.testing.assert_close(get_gradients(objective.encoder.model), get_gradients(hf_model), atol=2e-5, rtol=1e-3)
    with torch.no_grad():
        logits = torch.cat([hf_model(ids[None]).logits[0] for ids in torch.from_numpy(batch.input_ids).split(LENGTHS)])
    expected = F.cross_entropy(logits[batch.target_positions], torch.from_numpy(batch.labels))
    assert loss.item() == approx(expected.item(), abs=1e-5)
    assert objective(replace(batch, seed=8))["loss"] != objective(batch)["loss"]


def test_gradient_matches_finite_difference_with_dropout():
    objective, batch = make_objective(make_hf_model("reformer", dropout=0.2)), make_batch([130])

    def compute_loss():
        torch.manual_seed(0)
        return objective(batch)["loss"]

    compute_loss().backward()
    weight = objective.encoder.model.reformer.encoder.layers[1].attention.self_attention.value.weight
    slope, direction = weight.grad.norm().item(), weight.grad / weight.grad.norm()
    losses = []
    for step in (0.01, -0.02):
        weight.data += step * direction
        losses.append(compute_loss().item())
    assert (losses[0] - losses[1]) / 0.02 == approx(slope, rel=0.02)


@pytest.mark.parametrize(("zero", "causal"), [(0, False), (1, True), (2, False)])
def test_zero_stages_match_reference_loop_across_resume(tmp_path, zero, causal):
    corpus = distributed_helpers.write_corpus(tmp_path / "corpus", [9, 70, 128, 200] * 2)
    model = distributed_helpers.write_model(tmp_path / "model", make_hf_model("reformer", causal=causal))
    job = distributed_helpers.make_pretrain_job(
        tmp_path / "stage", corpus, model, steps=4, batch_tokens=400, learning_rate=1e-4
    )
    train_job(job, 2, distributed_helpers.RecordingChannel(stop_after=2), zero=zero, micro_batch_tokens=100)
    train_job(job, 1, zero=zero)
    assert_matches_reference_loop(job, compute_reference_loss)


@pytest.mark.parametrize("length", [8, 100, 4096, 5000, 1 << 20])
def test_config_entries_are_derived_from_max_length(length):
    entries = REFORMER.build_config_entries(ModelDimensions("reformer", 6, 256, 4, 512, 261, length, False))
    position_count = entries["max_position_embeddings"]
    assert position_count == np.prod(entries["axial_pos_shape"])
    assert position_count % 64 == 0 and 0 <= position_count - length < 1024
    assert position_count / 64 < np.prod(entries["num_buckets"]) <= position_count / 32
    assert entries["attn_layers"].count("lsh") == 3


@pytest.mark.parametrize("causal", [False, True])
def test_byte_level_recipe_trains_and_predicts(tmp_path, causal, capsys):
    (tmp_path / "text.txt").write_text("\n".join(f"{index} né à 東京. " * 9 for index in range(40)))
    recipe = {
        "model": {"architecture": "reformer", "layers": 2, "hidden": 32, "causal": causal},
        "corpus": {"files": str(tmp_path / "text.txt"), "max_length": 300},
        "vocabulary": {"kind": "bytes"},
        "pretrain": {"steps": 8, "batch_tokens": 600, "learning_rate": 0.01},
    }
    for sections, message in (({"compute": {"zero": 3}}, "compute.zero"), ({"distill": {}}, "Distillation takes")):
        with pytest.raises(stillroom.UserError, match=message):
            synthetic_data.make_pipeline_with_corpus(tmp_path, **recipe, **sections)
    job, _ = synthetic_data.train_stage(synthetic_data.make_pipeline_with_corpus(tmp_path, **recipe), "pretrain")
    assert read_metric_curve(job)[-1] < read_metric_curve(job)[0] - 1
    model = stillroom.load(tmp_path / "run/pretrain/model")
    text = "né à 東京. " * 9 + ("" if causal else "[MASK]")
    assert model.task.tokenizer.get_vocab_size() == 261
    capsys.readouterr()
    assert model(text) == model(text)
    assert list(model(text)) == ["continuation" if causal else "masks"]
    assert not capsys.readouterr().out
    [view] = stillroom.inspect(tmp_path / "run/pretrain/model", "né").models
    assert {"n", "<0xC3>", "<0xA9>"} <= {token["token"] for token in view["tokens"]}
