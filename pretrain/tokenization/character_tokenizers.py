"""Tokenizers that learn no words: a token is a byte, a character, or a run of k letters."""

import string
from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from stillroom.common.errors import UserError

DEFAULT_VOCAB_SIZE = 16384
"""The default maximum size. DNA has 4,096 6-mers."""


def build_byte_tokenizer(special_tokens: list[str]) -> Tokenizer:
    """Return a tokenizer with `special_tokens` and the 256 bytes."""
    tokenizer = Tokenizer(
        models.BPE(build_vocabulary([*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]), [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def build_character_tokenizer(special_tokens: list[str], characters: Counter[str], size: int) -> Tokenizer:
    """Return a tokenizer with `special_tokens` and the most frequent `characters`, up to `size` tokens."""
    return _build_split_tokenizer([*special_tokens, *sort_by_frequency(characters)][:size], r"[\s\S]")


def build_kmer_tokenizer(
    special_tokens: list[str], characters: Counter[str], size: int, k: int, texts: Iterable[str]
) -> Tokenizer:
    """Return a tokenizer of up to `size` tokens: `special_tokens`, `characters` and the `k`-mers of `texts`.

    The k-mers do not overlap, or a masked one could be read from its neighbors. A rare one is split into letters.
    """
    letters = sorted({letter.upper() if letter.isascii() else letter for letter in characters})
    kmer_counts: Counter[str] = Counter()
    for word in (word for text in texts for word in text.upper().split()):
        kmer_counts.update(word[start : start + k] for start in range(0, len(word) - k + 1, k))
    if sum(count for _, count in kmer_counts.most_common(size)) < 0.8 * kmer_counts.total():
        raise UserError(
            f"The text has {len(kmer_counts):,} distinct runs of {k} letters: "
            "lower vocabulary.k, or raise vocabulary.size"
        )
    tokenizer = _build_split_tokenizer(
        [*dict.fromkeys([*special_tokens, *letters, *sort_by_frequency(kmer_counts)])][:size], rf"\S{{1,{k}}}|\s"
    )
    # Lower case only marks the repeats in a genome. The library has no normalizer for upper case.
    replacements = [
        normalizers.Replace(letter.lower(), letter) for letter in letters if letter in string.ascii_uppercase
    ]
    tokenizer.normalizer = normalizers.Sequence(replacements)
    return tokenizer


def _build_split_tokenizer(tokens: list[str], pattern: str) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(build_vocabulary(tokens), unk_token="[UNK]", continuing_subword_prefix=""))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def sort_by_frequency(counts: Counter[str]) -> list[str]:
    """Return the keys of `counts` by descending count, then alphabetically."""
    return sorted(counts, key=lambda token: (-counts[token], token))


def build_vocabulary(tokens: list[str]) -> dict[str, int]:
    """Map each of `tokens` to its index."""
    return {token: index for index, token in enumerate(tokens)}
