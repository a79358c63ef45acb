"""Split sequences into segment pairs, half of them negative, for next-sentence and sentence-order prediction."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillroom.common.hashing import generate_random_bits
from stillroom.pretrain.batching.stream import TokenSpan
from stillroom.pretrain.batching.vocabulary_info import VocabularyInfo

# The first two are BERT's label values.
POSITIVE_PAIR_LABEL = 0
NEGATIVE_PAIR_LABEL = 1
IGNORED_PAIR_LABEL = -100
PAIR_SPECIAL_TOKEN_COUNT = 3


class _Pair(NamedTuple):
    ids: NDArray[np.int64]
    random_bits: NDArray[np.uint64]
    second_segment_start: int
    label: int


def make_pairs(
    span: TokenSpan, vocabulary: VocabularyInfo, pair_type: str, max_length: int
) -> tuple[TokenSpan, NDArray[np.int64], NDArray[np.int64]]:
    """Return the sequences of `span` as `[CLS] first [SEP] second [SEP]`, their token type ids, and their labels.

    A negative pair has its segments swapped if `pair_type` is "order", and otherwise the second segment of another
    sequence. `vocabulary` gives the sentence and word boundaries, and no pair exceeds `max_length` tokens.
    """
    max_content_length = max_length - PAIR_SPECIAL_TOKEN_COUNT
    sequences = zip(span.split_by_sequence(span.ids), span.split_by_sequence(span.random_bits), strict=True)
    pairs = [
        _make_pair(ids, bits, None if pair_type == "order" else span.partners[index], vocabulary, max_content_length)
        for index, (ids, bits) in enumerate(sequences)
    ]
    pairs.sort(key=lambda pair: len(pair.ids))
    paired_span = TokenSpan(
        np.concatenate([pair.ids for pair in pairs]),
        np.array([len(pair.ids) for pair in pairs]),
        np.concatenate([pair.random_bits for pair in pairs]),
    )
    token_type_ids = np.concatenate([np.arange(len(pair.ids)) >= pair.second_segment_start for pair in pairs])
    return paired_span, token_type_ids.astype(np.int64), np.array([pair.label for pair in pairs])


def _make_pair(
    ids: NDArray[np.int64],
    bits: NDArray[np.uint64],
    partner_ids: NDArray[np.int64] | None,
    vocabulary: VocabularyInfo,
    max_content_length: int,
) -> _Pair:
    """The random bits of the two special tokens, which are never masked, choose the split index and the label."""
    content = ids[1:-1][:max_content_length]
    if len(content) < 2:
        return _Pair(ids, bits, len(ids), IGNORED_PAIR_LABEL)
    split_indices = _find_split_indices(content, vocabulary)
    split_index, label = split_indices[int(bits[0]) % len(split_indices)], int(bits[-1]) % 2
    first, second = content[:split_index], content[split_index:]
    if label == NEGATIVE_PAIR_LABEL:
        if partner_ids is None:
            first, second = second, first
        elif len(partner := partner_ids[1:-1][:max_content_length]) < 2 or np.array_equal(partner, content):
            label = POSITIVE_PAIR_LABEL
        else:
            # The replacement is as close in length as possible, so that the length does not reveal the label.
            partner_splits = _find_split_indices(partner, vocabulary)
            partner_split = partner_splits[np.abs(len(partner) - partner_splits - len(second)).argmin()]
            second = partner[partner_split:][: max_content_length - split_index]
    cls_token, sep_token = ids[:1], ids[-1:]
    pair_ids = np.concatenate([cls_token, first, sep_token, second, sep_token])
    return _Pair(pair_ids, generate_random_bits(int(bits[0]), np.arange(len(pair_ids))), len(first) + 2, label)


def _find_split_indices(ids: NDArray[np.int64], vocabulary: VocabularyInfo) -> NDArray[np.int64]:
    """Return the sentence boundaries in `ids`, or else the word boundaries, or else all token boundaries."""
    joins_left, joins_right = vocabulary.word_continuation_masks
    left_ids, right_ids = ids[:-1], ids[1:]
    is_word_boundary = ~(joins_left[right_ids] & joins_right[left_ids])
    is_sentence_boundary = vocabulary.is_sentence_end[left_ids] & ~vocabulary.is_sentence_end[right_ids]
    for is_boundary in (is_sentence_boundary & is_word_boundary, is_word_boundary):
        if is_boundary.any():
            return np.flatnonzero(is_boundary) + 1
    return np.arange(1, len(ids))
