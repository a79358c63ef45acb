"""Language-modelling batches as a pure function of (seed, step).

Step `s` covers the token stream from `(s - 1) * batch_tokens` to `s * batch_tokens`, with each source advancing in
proportion to its weight. A micro-batch is a slice of that range, so the world size cannot change what a step contains.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from stillroom.common.hashing import derive_key
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.models.batch import MaskedBatch
from stillroom.pretrain.batching.masking import build_causal_batch, build_dummy_batch, build_masked_batch
from stillroom.pretrain.batching.pairs import make_pairs
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.batching.stream import TokenSpan, TokenStream
from stillroom.pretrain.batching.vocabulary_info import VocabularyInfo

EVALUATION_MASK_RATE = 0.15
MIN_EVALUATION_TOKENS = 2048
"""A smaller held-out split is read repeatedly, with different masks."""
EMPTY_SPAN = TokenSpan(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint64))


class MaskedBatches:
    """The training and evaluation batches of a corpus."""

    def __init__(
        self,
        corpus: StoragePath,
        *,
        seed: int,
        batch_tokens: int,
        mask_rate: float | None,
        whole_words: bool,
        eval_tokens: int,
        pairs: str | None = None,
    ) -> None:
        """Open `corpus` for steps of `batch_tokens` tokens, ordered and masked according to `seed`.

        `mask_rate` is the fraction of tokens, or with `whole_words` of words, to predict; None selects next-token
        prediction. An evaluation reads at most `eval_tokens` of each source. `pairs` is "next", "order" or None.
        """
        self._seed = seed
        self._batch_tokens = batch_tokens
        self._mask_rate = mask_rate
        self._whole_words = whole_words
        self._eval_tokens = eval_tokens
        self._pairs = pairs
        index = ShardIndex.load(corpus)
        index.verify_tokenizer(corpus)
        self._max_length = index.max_length
        with open_local_copy(corpus / "tokenizer") as tokenizer_directory:
            self._vocabulary = VocabularyInfo(tokenizer_directory)
        open_stream = partial(TokenStream, corpus, with_partners=pairs == "next")
        self._training_streams = [
            (open_stream(source.train, derive_key(seed, name)), source.weight) for name, source in index.sources.items()
        ]
        # The key omits the seed, so that every run on this corpus is evaluated on the same masks.
        self._heldout_streams = {
            "eval" if source_index == 0 else f"eval/{name}": open_stream(source.heldout, derive_key("heldout", name))
            for source_index, (name, source) in enumerate(index.sources.items())
            if source.heldout
        }

    def get_training_batch(self, step: int, micro_batch_index: int, micro_batch_count: int) -> MaskedBatch:
        """Return micro-batch `micro_batch_index` of the `micro_batch_count` that `step` has over all ranks."""
        global_index = (step - 1) * micro_batch_count + micro_batch_index
        start = global_index * self._batch_tokens // micro_batch_count
        stop = (global_index + 1) * self._batch_tokens // micro_batch_count
        spans = [
            span
            for stream, weight in self._training_streams
            for span in stream.read_range(int(start * weight), int(stop * weight))
        ]
        return replace(self._build_batch(spans, self._mask_rate, self._whole_words), seed=derive_key(self._seed, step))

    def get_evaluation_batches(
        self, rank: int, world_size: int, micro_batch_tokens: int
    ) -> dict[str, Iterator[MaskedBatch]]:
        """Return, by metric prefix, the batches of about `micro_batch_tokens` for `rank` among `world_size` ranks."""
        return {
            prefix: self._iterate_evaluation_batches(stream, rank, world_size, micro_batch_tokens)
            for prefix, stream in self._heldout_streams.items()
        }

    def _iterate_evaluation_batches(
        self, stream: TokenStream, rank: int, world_size: int, micro_batch_tokens: int
    ) -> Iterator[MaskedBatch]:
        # Only sequences that end inside the range are read, so it must be as long as the longest sequence.
        token_count = min(stream.epoch_tokens, self._eval_tokens)
        token_count = max(token_count, MIN_EVALUATION_TOKENS, stream.max_sequence_length)
        batch_count = math.ceil(token_count / (world_size * micro_batch_tokens)) * world_size
        mask_rate = None if self._mask_rate is None else EVALUATION_MASK_RATE
        for index in range(rank, batch_count, world_size):
            spans = stream.read_range(index * token_count // batch_count, (index + 1) * token_count // batch_count)
            yield self._build_batch(list(spans), mask_rate, whole_words=False)

    def _build_batch(self, spans: list[TokenSpan], mask_rate: float | None, whole_words: bool) -> MaskedBatch:
        span = TokenSpan.concatenate_by_length([EMPTY_SPAN, *spans])
        if not len(span.ids):
            return build_dummy_batch(self._vocabulary)
        if mask_rate is None:
            return build_causal_batch(span)
        if not self._pairs:
            return build_masked_batch(span, self._vocabulary, mask_rate, whole_words)
        span, token_type_ids, pair_labels = make_pairs(span, self._vocabulary, self._pairs, self._max_length)
        batch = build_masked_batch(span, self._vocabulary, mask_rate, whole_words)
        return replace(batch, token_type_ids=token_type_ids, pair_labels=pair_labels)
