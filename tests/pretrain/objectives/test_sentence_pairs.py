"""Next-sentence and sentence-order prediction."""

from collections import Counter

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForMaskedLM, BertForNextSentencePrediction, BertForPreTraining

from stillroom.common.errors import UserError
from stillroom.pretrain.batching.masked_batches import MaskedBatches
from tests import distributed_helpers, synthetic_data
from tests.distributed_helpers import CLS, SEP, train_job, write_corpus
from tests.reference import assert_matches_reference_loop


def iter_pairs(batch):
    """Yield the unmasked first segment, second segment and label of each sequence in `batch`."""
    input_ids = batch.input_ids.copy()
    input_ids[batch.target_positions] = batch.labels
    ends = np.cumsum(batch.lengths)[:-1]
    sequences = zip(np.split(input_ids, ends), np.split(batch.token_type_ids, ends), batch.pair_labels, strict=True)
    for ids, type_ids, label in sequences:
        yield tuple(ids[type_ids == 0].tolist()), tuple(ids[type_ids == 1].tolist()), int(label)


@pytest.mark.parametrize("pairs", ["next", "order"])
def test_pairs_are_balanced_and_independent_of_micro_batch_count(tmp_path, pairs):
    corpus = write_corpus(tmp_path, [3, 9, 12, 20, 31, 60] * 40, vocab_size=5000)
    batches = MaskedBatches(
        corpus, seed=0, batch_tokens=20000, mask_rate=0.15, whole_words=False, eval_tokens=1, pairs=pairs
    )
    sequences = list(iter_pairs(batches.get_training_batch(1, 0, 1)))
    micro_batches = (batches.get_training_batch(1, index, 7) for index in range(7))
    assert Counter(sequences) == Counter(pair for batch in micro_batches for pair in iter_pairs(batch))
    assert {label for _, second, label in sequences if not second} == {-100}
    labelled = [(first, second, label) for first, second, label in sequences if second]
    assert np.mean([label for *_, label in labelled]) == pytest.approx(0.5, abs=0.05)
    for first, second, label in labelled:
        assert (first[0], first[-1], second[-1]) == (CLS, SEP, SEP)
        assert len(first + second) <= 60
        assert ((second[0] - first[-2]) % 4995 == 1) == (label == 0)  # Each document has consecutive token ids.
        assert ((first[1] - second[-2]) % 4995 == 1) == (label == 1 and pairs == "order")


def test_pairs_are_split_at_sentence_boundaries(tmp_path):
    lines = [f"Printer {index} is jammed. It beeps {index} times! Is paper {index} left?" for index in range(50)]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    recipe = {"corpus": {"files": str(tmp_path / "text.txt")}, "pretrain": {"pairs": "next"}}
    with pytest.raises(UserError, match=r"pretrain\.pairs"):
        synthetic_data.make_pipeline_with_corpus(tmp_path, model={}, **recipe)
    pipeline = synthetic_data.make_pipeline_with_corpus(tmp_path, model={"architecture": "bert"}, **recipe)
    batches = synthetic_data.begin_stage(pipeline, "pretrain").workload.data.build_batch_source()
    tokenizer = Tokenizer.from_file(str(tmp_path / "run/corpus/tokenizer/tokenizer.json"))
    pairs = list(iter_pairs(batches.get_training_batch(1, 0, 1)))
    assert {tokenizer.id_to_token(first[-2]) for first, *_ in pairs} == {".", "!"}
    assert {tokenizer.id_to_token(second[0]) for _, second, _ in pairs} == {"it", "is"}


def compute_hf_pretraining_loss(model, batch):
    inputs, token_mask = distributed_helpers.pad_sequences(batch.input_ids, batch.lengths)
    labels = np.full(len(batch.input_ids), -100)
    labels[batch.target_positions] = batch.labels

    def pad_values(values, fill_value):
        return torch.full(token_mask.shape, fill_value).masked_scatter(token_mask, torch.from_numpy(values))

    return model(
        **inputs,
        token_type_ids=pad_values(batch.token_type_ids, 0),
        labels=pad_values(labels, -100),
        next_sentence_label=torch.from_numpy(batch.pair_labels),
    ).loss


@pytest.mark.parametrize(("pairs", "zero"), [("next", 3), ("order", 2)])
def test_training_matches_bert_for_pretraining_across_resume(tmp_path, pairs, zero):
    hf_model = BertForPreTraining(distributed_helpers.make_hf_model("bert").config)
    model = distributed_helpers.write_model(tmp_path / "model", hf_model)
    job = distributed_helpers.make_pretrain_job(
        tmp_path / "stage", write_corpus(tmp_path / "corpus"), model, steps=4, batch_tokens=150, pairs=pairs
    )
    train_job(job, 2, distributed_helpers.RecordingChannel(stop_after=2), zero=zero, micro_batch_tokens=20)
    train_job(job, 1)
    assert_matches_reference_loop(job, compute_hf_pretraining_loss, BertForPreTraining)
    terms = {"train/mlm", "train/pair_loss", "train/pair_accuracy", "eval/loss", "eval/pair_loss", "eval/pair_accuracy"}
    assert terms <= set(distributed_helpers.read_step_metrics(job)[-1])
    for model_class in (AutoModelForMaskedLM, BertForNextSentencePrediction):
        _, loading_info = model_class.from_pretrained((job.directory / "model").uri, output_loading_info=True)
        assert not loading_info["missing_keys"]
