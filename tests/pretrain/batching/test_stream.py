from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillroom.pretrain.batching.masked_batches import MaskedBatches
from stillroom.pretrain.batching.shards import ShardIndex, SourceShards, map_shard, write_shard
from stillroom.pretrain.batching.stream import TokenStream
from tests import distributed_helpers


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return distributed_helpers.write_corpus(
        tmp_path_factory.mktemp("corpus"), distributed_helpers.UNEVEN_LENGTHS * 9, vocab_size=5000, shards=9
    )


def build_batches(corpus, seed=0, batch_tokens=100, **options):
    options = {"mask_rate": 0.3, "whole_words": False, "eval_tokens": 1} | options
    return MaskedBatches(corpus, seed=seed, batch_tokens=batch_tokens, **options)


def split_sequences(ids, lengths):
    return [tuple(part) for part in np.split(ids, np.cumsum(lengths))[:-1]]


def count_masked_sequences(batches):
    """Count the (input ids, labels) pairs in `batches`."""
    counts = Counter()
    for batch in filter(lambda batch: batch.token_count, batches):
        labels = np.full(len(batch.input_ids), -1)
        labels[batch.target_positions] = batch.labels
        counts.update(
            zip(split_sequences(batch.input_ids, batch.lengths), split_sequences(labels, batch.lengths), strict=True)
        )
    return counts


@given(st.lists(st.floats(0, 1), max_size=12), st.integers(0, 1000))
def test_epoch_contains_each_sequence_once_for_any_partition(corpus, fractions, epoch):
    shards = ShardIndex.load(corpus).sources["domain"].train
    stream = TokenStream(corpus, shards, key=1)
    offsets = [int((epoch + fraction) * stream.epoch_tokens) for fraction in sorted([0, *fractions, 1])]
    read = [
        row
        for pair in pairwise(offsets)
        for part in stream.read_range(*pair)
        for row in split_sequences(part.ids, part.lengths)
    ]
    stored = [map_shard(corpus, shard) for shard in shards]
    assert Counter(read) == Counter(row for shard in stored for row in split_sequences(shard.ids, shard.lengths))


@given(st.integers(1, 10**9), st.integers(2, 40), st.integers(60, 3000))
def test_step_is_independent_of_micro_batch_count(corpus, step, micro_batch_count, batch_tokens):
    batches = build_batches(corpus, batch_tokens=batch_tokens)
    full_batch = batches.get_training_batch(step, 0, 1)
    assert count_masked_sequences(
        batches.get_training_batch(step, micro_batch_index, micro_batch_count)
        for micro_batch_index in range(micro_batch_count)
    ) == count_masked_sequences([full_batch])
    assert abs(full_batch.token_count - batch_tokens) < max(distributed_helpers.UNEVEN_LENGTHS)


def test_order_and_masks_differ_by_epoch_and_by_seed(corpus):
    epoch = ShardIndex.load(corpus).epoch_tokens
    first = count_masked_sequences([build_batches(corpus, batch_tokens=epoch).get_training_batch(1, 0, 3)])
    for seed, step in [(0, 2), (1, 1)]:
        other = count_masked_sequences([build_batches(corpus, seed, epoch).get_training_batch(step, 0, 3)])
        assert (first & other).total() < first.total() / 4


@pytest.mark.parametrize(("world_size", "micro_batch_tokens"), [(2, 100), (3, 64), (200, 4096)])
def test_evaluation_is_independent_of_world_size_seed_and_mask_rate(corpus, world_size, micro_batch_tokens):
    expected = count_masked_sequences(build_batches(corpus).get_evaluation_batches(0, 1, 4096)["eval"])
    other = build_batches(corpus, seed=5, mask_rate=0.5)
    batches_by_rank = [
        list(other.get_evaluation_batches(rank, world_size, micro_batch_tokens)["eval"]) for rank in range(world_size)
    ]
    assert count_masked_sequences(batch for rank_batches in batches_by_rank for batch in rank_batches) == expected
    assert len({len(rank_batches) for rank_batches in batches_by_rank}) == 1


def test_sources_are_mixed_by_weight_and_evaluated_separately(tmp_path):
    corpus = distributed_helpers.write_corpus(tmp_path, [10] * 50)
    index = ShardIndex.load(corpus)
    shards = [write_shard(corpus, "replay", distributed_helpers.make_sequences([7] * 500))]
    index.sources["domain"].weight = 0.75
    index.sources["replay"] = SourceShards(weight=0.25, train=shards, heldout=shards)
    index.save(corpus)
    batches = build_batches(corpus, batch_tokens=2800)
    assert Counter(batches.get_training_batch(3, 0, 1).lengths.tolist()) == {10: 210, 7: 100}
    assert set(next(batches.get_evaluation_batches(0, 1, 500)["eval/replay"]).lengths) == {7}
