"""Select the prediction targets of a batch: masked tokens (80/10/10, by token or by word), or each next token."""

import numpy as np
from numpy.typing import NDArray

from stillroom.models.batch import MaskedBatch
from stillroom.pretrain.batching.stream import TokenSpan
from stillroom.pretrain.batching.vocabulary_info import VocabularyInfo


def build_dummy_batch(vocabulary: VocabularyInfo) -> MaskedBatch:
    """Return a batch of one token of `vocabulary` and no targets, for a rank that has no sequence in this step."""
    no_targets = np.empty(0, np.int64)
    return MaskedBatch(vocabulary.regular_ids[:1], np.array([1]), no_targets, no_targets, token_count=0)


def build_causal_batch(span: TokenSpan) -> MaskedBatch:
    """Return a batch in which each token of `span`, except the last of a sequence, predicts the next."""
    positions = np.delete(np.arange(len(span.ids)), np.cumsum(span.lengths) - 1)
    return MaskedBatch(span.ids, span.lengths, positions, span.ids[positions + 1], token_count=len(span.ids))


def build_masked_batch(span: TokenSpan, vocabulary: VocabularyInfo, mask_rate: float, whole_words: bool) -> MaskedBatch:
    """Mask the fraction `mask_rate` of the regular `vocabulary` tokens in `span`, or with `whole_words` of its words.

    Of a token's 64 random bits, the top 24 select it, the next 16 choose between the mask token, a random token and no
    change, and the low 24 choose the random token.
    """
    selection_bits = span.random_bits >> np.uint64(40)
    if whole_words:
        selection_bits = selection_bits[_find_word_starts(span, vocabulary)]
    positions = np.flatnonzero((selection_bits < mask_rate * (1 << 24)) & ~vocabulary.is_special[span.ids])
    labels, bits = span.ids[positions], span.random_bits[positions]
    uniform = (bits >> np.uint64(24)).astype(np.uint16) / (1 << 16)
    random_indices = (bits & np.uint64(0xFFFFFF)) * np.uint64(len(vocabulary.regular_ids)) >> np.uint64(24)
    unmasked_ids = np.where(uniform < 0.9, vocabulary.regular_ids[random_indices], labels)
    input_ids = span.ids.copy()
    input_ids[positions] = np.where(uniform < 0.8, vocabulary.mask_id, unmasked_ids)
    return MaskedBatch(input_ids, span.lengths, positions, labels, token_count=len(input_ids), target_bits=bits)


def _find_word_starts(span: TokenSpan, vocabulary: VocabularyInfo) -> NDArray[np.int64]:
    """Return, for each token, the position of the first token of its word."""
    joins_left, joins_right = vocabulary.word_continuation_masks
    continues_word = joins_left[span.ids] & np.roll(joins_right[span.ids], 1)
    continues_word[np.cumsum(span.lengths) - span.lengths] = False
    return np.maximum.accumulate(np.where(continues_word, 0, np.arange(len(continues_word))))
