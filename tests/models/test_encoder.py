"""The packed encoder against padded transformers models."""

import copy

import pytest
import torch
from transformers import AutoModelForMaskedLM

from stillroom.models import linear, vocabulary_loss
from stillroom.models.architectures import TASK_ARCHITECTURES
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.dropout import apply_dropout
from stillroom.models.encoder import PackedEncoder
from tests.distributed_helpers import MASK, make_hf_model, write_model
from tests.models.batch_helpers import CPU, get_gradients, make_batch, make_objective
from tests.reference import compute_hf_logits, compute_hf_loss


def compute_mean_loss(objective, batch):
    return objective(batch)["loss"] / len(batch.target_positions)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("model_type", TASK_ARCHITECTURES)
def test_loss_and_gradients_match_padded_model(model_type, recompute, monkeypatch):
    monkeypatch.setattr(vocabulary_loss, "LOSS_CHUNK_LOGITS", 64 * 40)  # two chunks
    monkeypatch.setattr(linear, "ONEDNN_IS_FASTER", recompute and torch.backends.mkldnn.is_available())
    hf_model, batch = make_hf_model(model_type, layers=3).train(), make_batch()
    objective = make_objective(hf_model, activation_checkpointing=recompute)
    loss, expected = compute_mean_loss(objective, batch), compute_hf_loss(hf_model, batch)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(get_gradients(objective.encoder.model), get_gradients(hf_model), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("model_type", TASK_ARCHITECTURES)
@torch.no_grad()
def test_logits_match_padded_model_and_sequences_are_independent(model_type):
    hf_model, batch = make_hf_model(model_type, layers=3).eval(), make_batch()
    encoder = PackedEncoder.from_model(copy.deepcopy(hf_model), CPU).eval()
    hidden_states, _ = encoder.encode_tokens(batch.input_ids, batch.lengths, batch.target_positions)
    logits = encoder.project_to_vocabulary(encoder.apply_head_transform(hidden_states))
    torch.testing.assert_close(logits, compute_hf_logits(hf_model, batch), atol=1e-4, rtol=1e-4)

    modified_ids = batch.input_ids.copy()
    modified_ids[5] = MASK  # in the second sequence, which shares a bucket with the third
    before, after = (encoder.encode_tokens(ids, batch.lengths)[0] for ids in (batch.input_ids, modified_ids))
    assert (before != after).any(1).nonzero().flatten().tolist() == list(range(3, 12))


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_dropout_is_reproduced_by_activation_checkpointing_and_disabled_in_evaluation(model_type):
    hf_model, batch = make_hf_model(model_type, dropout=0.1), make_batch()
    reference, checkpointed = make_objective(hf_model), make_objective(hf_model, activation_checkpointing=True)
    for objective in (reference, checkpointed):
        torch.manual_seed(1)
        loss = objective(batch)["loss"]
        loss.backward()
    torch.testing.assert_close(get_gradients(reference), get_gradients(checkpointed))
    expected = compute_hf_loss(hf_model.eval(), batch) * len(batch.target_positions)
    assert abs(loss - expected) > 0.01
    torch.testing.assert_close(reference.eval()(batch)["loss"], expected)


def test_attention_dropout_path_matches_padded_model_at_negligible_rate():
    hf_model, batch = make_hf_model("modernbert", dropout=1e-6), make_batch()  # The rate rounds to 0.
    loss = compute_mean_loss(make_objective(hf_model), batch)
    torch.testing.assert_close(loss, compute_hf_loss(hf_model.eval(), batch))


def test_dropout_has_requested_rate_and_preserves_mean():
    torch.manual_seed(0)
    outputs = apply_dropout(torch.ones(1001, 999), 0.1)
    assert (outputs == 0).float().mean() == pytest.approx(0.1, abs=1e-3)
    assert outputs.mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("model_type", TASK_ARCHITECTURES)
def test_dimensions_give_parameter_count_and_max_length(model_type, tmp_path):
    hf_model = make_hf_model(model_type, hidden=64, vocab_size=500).eval()
    dimensions = ModelDimensions.from_source(write_model(tmp_path, hf_model))
    assert dimensions.parameter_count == pytest.approx(hf_model.num_parameters(), rel=0.03)
    assert dimensions.max_length == (78 if model_type in ("roberta", "xlm-roberta", "mpnet") else 80)
    batch = make_batch([dimensions.max_length])
    torch.testing.assert_close(compute_mean_loss(make_objective(hf_model), batch), compute_hf_loss(hf_model, batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"]
)
@torch.no_grad()
def test_loss_matches_padded_model_for_published_weights(name):
    hf_model, batch = AutoModelForMaskedLM.from_pretrained(name).eval(), make_batch([7, 200])
    loss = compute_mean_loss(make_objective(hf_model).eval(), batch)
    torch.testing.assert_close(loss, compute_hf_loss(hf_model, batch), atol=1e-4, rtol=1e-4)
