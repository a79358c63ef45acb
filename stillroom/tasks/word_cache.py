"""Tokenizes with a cache of words, which is several times faster than running BERT's tokenizer on each text."""

from itertools import chain
from typing import Self, cast

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

MAX_CACHED_WORDS = 50_000
MAX_CACHED_WORD_CHARACTERS = 40


class WordCache:
    """Gives the ids that `tokenizer` gives for a single text. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids_by_word: dict[str, list[int]] = {}
        encoding = tokenizer.encode("a")
        start, stop = encoding.sequence_ids.index(0), len(encoding) - encoding.sequence_ids[::-1].index(0)
        self._prefix, self._suffix = encoding.ids[:start], encoding.ids[stop:]

    @classmethod
    def create(cls, tokenizer: Tokenizer) -> Self | None:
        """Return a cache for `tokenizer`, or None unless a word's tokens are independent of the text beyond a space."""
        is_supported = (
            isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and isinstance(tokenizer.model, models.WordPiece)
            and all(token.content.split() == [token.content] for token in tokenizer.get_added_tokens_decoder().values())
        )
        return cls(tokenizer) if is_supported else None

    def encode_text(self, text: str) -> list[int]:
        """Return the ids of `text`, with special tokens."""
        words = text.replace("\n", " ").split(" ")  # `split()` also splits at characters that the normalizer deletes
        word_ids = list(map(self._ids_by_word.get, words))
        if None in word_ids:
            new_ids = self._encode_words({word: [] for word, ids in zip(words, word_ids, strict=True) if ids is None})
            word_ids = [new_ids[word] if ids is None else ids for word, ids in zip(words, word_ids, strict=True)]
        return [*self._prefix, *chain.from_iterable(word_ids), *self._suffix]  # type: ignore[arg-type]

    def _encode_words(self, ids_by_word: dict[str, list[int]]) -> dict[str, list[int]]:
        """Fill the empty lists of `ids_by_word`, cache them, and return it."""
        words = list(ids_by_word)
        encoding = self._tokenizer.encode(words, is_pretokenized=True, add_special_tokens=False)
        for token_id, word_index in zip(encoding.ids, encoding.word_ids, strict=True):
            ids_by_word[words[cast(int, word_index)]].append(token_id)
        if len(self._ids_by_word) >= MAX_CACHED_WORDS:
            self._ids_by_word = {}
        self._ids_by_word.update({word: ids_by_word[word] for word in words if len(word) <= MAX_CACHED_WORD_CHARACTERS})
        return ids_by_word
