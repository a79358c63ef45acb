import random

import numpy as np
import pytest
from tokenizers import Tokenizer

from stillroom.common.hashing import generate_random_bits
from stillroom.pretrain.batching.masking import build_masked_batch
from stillroom.pretrain.batching.stream import TokenSpan
from stillroom.pretrain.batching.vocabulary_info import VocabularyInfo
from stillroom.pretrain.tokenization.build import build_tokenizer
from stillroom.pretrain.tokenization.settings import VocabularySettings
from tests import distributed_helpers


def build_span(ids, lengths):
    return TokenSpan(np.array(ids), np.array(lengths), generate_random_bits(7, np.arange(len(ids))))


@pytest.mark.parametrize("rate", [0.15, 0.3])
def test_masking_follows_rate_and_80_10_10_and_skips_special_tokens(tmp_path, rate):
    distributed_helpers.write_tokenizer(tmp_path, 1000)
    span = build_span(distributed_helpers.make_sequences([50] * 4000, 1000).ids, [50] * 4000)
    batch = build_masked_batch(span, VocabularyInfo(tmp_path), rate, whole_words=False)
    inputs_at_targets = batch.input_ids[batch.target_positions]
    assert len(batch.target_positions) / (48 * 4000) == pytest.approx(rate, abs=0.003)
    assert np.mean(inputs_at_targets == distributed_helpers.MASK) == pytest.approx(0.8, abs=0.007)
    assert np.mean(inputs_at_targets == batch.labels) == pytest.approx(0.1, abs=0.007)
    assert batch.labels.min() > distributed_helpers.MASK and inputs_at_targets.min() == distributed_helpers.MASK
    assert len(set(inputs_at_targets[inputs_at_targets != batch.labels].tolist())) > 900
    restored = batch.input_ids.copy()
    restored[batch.target_positions] = batch.labels
    assert np.array_equal(restored, span.ids)


@pytest.mark.parametrize("tokenizer_type", ["wordpiece", "bpe", "unigram"])
def test_whole_word_masking_selects_all_or_no_tokens_of_word(tmp_path, tokenizer_type):
    rng = random.Random(0)
    words = ["".join(rng.choices("aeioubdgklmnprsté", k=rng.randint(2, 12))) for _ in range(3000)]
    texts = [" ".join(rng.choices(words, k=20)) for _ in range(1000)]
    options = {"base": None, "architecture": "bert", "placeholders": [], "max_length": 512}
    build_tokenizer(
        tmp_path, settings=VocabularySettings(kind=tokenizer_type, size=500), texts=lambda: iter([texts]), **options
    )
    encodings = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(texts)
    span = build_span(
        [token_id for encoding in encodings for token_id in encoding.ids], [len(encoding) for encoding in encodings]
    )
    selected_positions = set(
        build_masked_batch(span, VocabularyInfo(tmp_path), 0.15, whole_words=True).target_positions.tolist()
    )
    outcomes_by_word = {}
    for position, word in enumerate(
        (text_index, word) for text_index, encoding in enumerate(encodings) for word in encoding.word_ids
    ):
        outcomes_by_word.setdefault(word, set()).add(position in selected_positions)
    assert len(span.ids) > 2 * len(outcomes_by_word), "most words must have several tokens"
    assert all(len(outcomes) == 1 for outcomes in outcomes_by_word.values())
    assert not any(True in outcomes for (_, word), outcomes in outcomes_by_word.items() if word is None)
    assert np.mean(
        [True in outcomes for (_, word), outcomes in outcomes_by_word.items() if word is not None]
    ) == pytest.approx(0.15, abs=0.01)
    neighbours = [
        outcomes_by_word[text_index, 0] == outcomes_by_word[text_index, 1] == {True} for text_index in range(len(texts))
    ]
    assert np.mean(neighbours) < 0.05, "words must be selected independently"
