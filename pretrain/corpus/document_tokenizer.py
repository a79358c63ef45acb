"""Tokenize documents to the same ids as the tokenizer does, but several times faster.

Most tokenizers process words independently of each other. Each distinct word is therefore tokenized once, and Arrow
assembles the documents from the results.
"""

import json
import math
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tokenizers import Tokenizer

from stillroom.pretrain.batching.shards import Sequences
from stillroom.pretrain.corpus.words import WordBoundaries

BATCH_BYTES = 16 << 20
ENCODE_CALL_BYTES = 1 << 17
"""Encoding needs about 100 times the size of its input in memory."""
MAX_BACKTRACK_TOKENS = 32
WORD_CACHE_BYTES = 16 << 20


class DocumentTokenizer:
    """Turns documents into training sequences."""

    def __init__(self, tokenizer_json: str, end_token: str | None = None) -> None:
        """Wrap the tokenizer in `tokenizer_json`. If it adds no special tokens, `end_token` ends each document."""
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        tokenizer_config = json.loads(tokenizer_json)
        self._boundaries = WordBoundaries(tokenizer_config)
        added_tokens = tokenizer_config["added_tokens"]
        probe = self._tokenizer.encode("a")
        text_indices = [index for index, sequence_id in enumerate(probe.sequence_ids) if sequence_id is not None]
        self._prefix_ids, self._suffix_ids = probe.ids[: text_indices[0]], probe.ids[text_indices[-1] + 1 :]
        self._end_token_id = (
            self._tokenizer.token_to_id(end_token) if end_token and not self.special_token_count else None
        )
        model = tokenizer_config["model"]
        unknown_id = model.get("unk_id", self._tokenizer.token_to_id(model.get("unk_token") or ""))
        self._special_tokens = {token["id"]: token["content"] for token in added_tokens if token["special"]}
        self._special_tokens.pop(unknown_id, None)
        self._unknown_id = unknown_id or 0
        self._cached_words = pa.array([], pa.large_string())
        self._cached_word_ids = pa.array([], pa.large_list(pa.uint32()))
        vocabulary = self._tokenizer.get_vocab()
        prefix = model.get("continuing_subword_prefix")
        self._is_word_start = np.zeros(max(vocabulary.values()) + 1, bool)
        self._is_word_start[list(vocabulary.values())] = [
            not token.startswith(prefix) if prefix else token.startswith(("Ġ", "Ċ", "▁", " ")) for token in vocabulary
        ]

    @property
    def special_token_count(self) -> int:
        """The number of special tokens around each sequence."""
        return len(self._prefix_ids) + len(self._suffix_ids)

    def encode_texts(self, texts: pa.LargeStringArray) -> Sequences:
        """Return the token ids of each of `texts`, without special tokens."""
        parts = [self._encode_by_word(batch) for batch in _split_batches(texts, BATCH_BYTES)]
        return _concatenate_sequences(parts)

    def build_sequences(self, documents: Sequences, max_length: int) -> Sequences:
        """Split `documents` at word boundaries into even parts of at most `max_length`, and add the special tokens.

        A decoder's end token follows each document, not each part.
        """
        if self._end_token_id is not None:
            ends = np.unique(documents.offsets)
            documents = Sequences(np.insert(documents.ids, ends[1:], self._end_token_id), ends + np.arange(len(ends)))
        capacity = max_length - self.special_token_count
        long_indices = np.flatnonzero(documents.lengths > capacity).tolist()
        split_offsets = chain.from_iterable(
            self._find_split_offsets(documents, index, capacity) for index in long_indices
        )
        offsets = np.union1d(documents.offsets, np.fromiter(split_offsets, np.int64))
        sequence_offsets = offsets + self.special_token_count * np.arange(len(offsets))
        ids, is_text = np.empty(sequence_offsets[-1], np.uint32), np.ones(sequence_offsets[-1], bool)
        for positions, tokens in (
            (sequence_offsets[:-1], self._prefix_ids),
            (sequence_offsets[1:] - len(self._suffix_ids), self._suffix_ids),
        ):
            for index, token in enumerate(tokens):
                ids[positions + index], is_text[positions + index] = token, False
        ids[is_text] = documents.ids
        return Sequences(ids, sequence_offsets)

    def _find_split_offsets(self, documents: Sequences, index: int, capacity: int) -> Iterator[int]:
        start, end = documents.offsets[index : index + 2].tolist()
        while end - start > capacity:
            part_count = math.ceil((end - start) / capacity)
            target = start + math.ceil((end - start) / part_count)
            earliest = target - min(MAX_BACKTRACK_TOKENS, (target - start) // 3)
            word_starts = np.flatnonzero(self._is_word_start[documents.ids[earliest : target + 1]])
            start = earliest + int(word_starts[-1]) if len(word_starts) else target
            yield start

    def _encode_by_word(self, texts: pa.LargeStringArray, is_fine: bool = False) -> Sequences:
        text_offsets = _get_offsets(texts)
        data = np.frombuffer(texts.buffers()[2], np.uint8)[text_offsets[0] : text_offsets[-1]]
        text_offsets = text_offsets - text_offsets[0]
        word_offsets = self._boundaries.find_offsets(texts, data, text_offsets, is_fine)
        words = pa.LargeStringArray.from_buffers(len(word_offsets) - 1, pa.py_buffer(word_offsets), pa.py_buffer(data))
        words = words.dictionary_encode()
        if self._boundaries.has_fine_boundaries and len(words) and not is_fine:
            # The same word follows many indentations and punctuation marks. Splitting only distinct words is cheaper.
            unique_ids = _to_list_array(self._encode_by_word(words.dictionary, is_fine=True))
        else:
            unique_ids = self._encode_unique_words(words.dictionary)
        tokens = unique_ids.take(words.indices)
        return Sequences(
            tokens.values.to_numpy(), tokens.offsets.to_numpy()[np.searchsorted(word_offsets, text_offsets)]
        )

    def _encode_unique_words(self, unique_words: pa.LargeStringArray) -> pa.LargeListArray:
        """The cache keeps the words of the first batches, which include the frequent ones."""
        new_words = unique_words.filter(pc.invert(pc.is_in(unique_words, self._cached_words)))
        encoded = self._encode_directly(new_words)
        words = pa.concat_arrays([self._cached_words, new_words])
        ids = pa.concat_arrays([self._cached_word_ids, _to_list_array(encoded)])
        if words.nbytes < WORD_CACHE_BYTES:
            self._cached_words, self._cached_word_ids = words, ids
        return ids.take(pc.index_in(unique_words, words))

    def _encode_directly(self, texts: pa.LargeStringArray) -> Sequences:
        parts = []
        for batch in _split_batches(texts, ENCODE_CALL_BYTES):
            encodings: list[Any] = self._tokenizer.encode_batch_fast(batch.to_pylist(), add_special_tokens=False)
            ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32)
            if np.isin(ids, list(self._special_tokens)).any():  # Unigram has `<s>` among its regular pieces.
                id_lists = [
                    list(chain.from_iterable(map(self._expand_special_token, encoding.ids))) for encoding in encodings
                ]
                ids, encodings = np.fromiter(chain.from_iterable(id_lists), np.uint32), id_lists
            parts.append(Sequences(ids, np.cumsum([0, *map(len, encodings)])))
        return _concatenate_sequences(parts)

    def _expand_special_token(self, token_id: int) -> list[int]:
        """Spell out a special token that occurs in the text, so that it is not mistaken for a control token."""
        if token_id not in self._special_tokens:
            return [token_id]
        characters = self._special_tokens[token_id]
        return [self._tokenizer.token_to_id(character) or self._unknown_id for character in characters]


def _to_list_array(sequences: Sequences) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(sequences.offsets, sequences.ids)


def _get_offsets(texts: pa.LargeStringArray) -> NDArray[np.int64]:
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)


def _split_batches(texts: pa.LargeStringArray, max_bytes: int) -> Iterator[pa.LargeStringArray]:
    """Yield evenly sized slices of `texts`, each of about `max_bytes` at most."""
    if len(texts):
        offsets = _get_offsets(texts)
        batch_count = (offsets[-1] - offsets[0]) // max_bytes + 1
        target_offsets = np.linspace(offsets[0], offsets[-1], batch_count + 1)[1:-1]
        boundaries = np.unique([0, *np.searchsorted(offsets, target_offsets), len(texts)]).tolist()
        yield from (texts[start:end] for start, end in pairwise(boundaries))


def _concatenate_sequences(parts: list[Sequences]) -> Sequences:
    ids = np.concatenate([np.empty(0, np.uint32), *(part.ids for part in parts)])
    return Sequences(ids, np.cumsum(np.concatenate([[0], *(part.lengths for part in parts)]), dtype=np.int64))
