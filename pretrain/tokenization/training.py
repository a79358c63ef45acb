"""Trains a tokenizer deterministically, which the library's trainers do not guarantee."""

import math
import string
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import regex
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from stillroom.pretrain.tokenization import character_tokenizers
from stillroom.pretrain.tokenization.character_tokenizers import build_vocabulary
from stillroom.pretrain.tokenization.document_frequency import TextBatches, index_chunks, prune_rare_merges
from stillroom.pretrain.tokenization.settings import CHARACTER_LEVEL_TYPES, VocabularySettings
from stillroom.pretrain.tokenization.tokenizer_io import TokenizerFiles

SPECIAL_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
MIN_VOCAB_SIZE = 270
"""Enough for the 256 bytes and the special tokens."""
MERGE_OVERSAMPLING = 1.5
"""This many times the requested tokens are trained, to replace those that occur in too few documents."""

_SPECIAL_TOKEN_LIST = list(SPECIAL_TOKENS.values())
_UNIGRAM_WORD = r"▁?(?:\w+|[^\w▁]+)"
_SEGMENT = regex.compile(r".{1,500}(?=\s|\Z)|.{500}", regex.S)


def get_default_vocab_size(character_count: int) -> int:
    """Return a size proportional to the square root of `character_count`: 6,016 for 1 MB, 32,768 from 30 MB."""
    return min(32768, max(512, 64 * round(6 * math.sqrt(character_count) / 64)))


def count_characters(texts: TextBatches) -> Counter[str]:
    """Return the frequency of each character in `texts`."""
    counts: Counter[str] = Counter()
    for batch in texts():
        totals = np.bincount(np.frombuffer("".join(batch).encode("utf-32-le"), np.uint32))
        counts.update({chr(code_point): int(totals[code_point]) for code_point in np.flatnonzero(totals)})
    return counts


def train_tokenizer(
    tokenizer_type: str, size: int, texts: TextBatches, characters: Counter[str], settings: VocabularySettings
) -> TokenizerFiles:
    """Train a tokenizer of `kind` with at most `size` tokens on `texts`, whose character counts are `characters`.

    `settings` supplies `k` and `min_documents`.
    """
    match tokenizer_type:
        case "bytes":
            tokenizer = character_tokenizers.build_byte_tokenizer(_SPECIAL_TOKEN_LIST)
        case "characters":
            tokenizer = character_tokenizers.build_character_tokenizer(_SPECIAL_TOKEN_LIST, characters, size)
        case "kmer":
            tokenizer = character_tokenizers.build_kmer_tokenizer(
                _SPECIAL_TOKEN_LIST, characters, size, settings.k, chain.from_iterable(texts())
            )
        case "bpe":
            tokenizer = _train_byte_bpe(size, texts, settings.min_documents)
        case "wordpiece":
            tokenizer = _train_wordpiece(size, texts, characters, settings.min_documents)
        case _:
            tokenizer = _train_unigram(size, texts, characters, settings.min_documents)
    # In a subword tokenizer, the mask replaces a word together with its leading space.
    has_words = tokenizer_type not in CHARACTER_LEVEL_TYPES
    tokenizer.add_special_tokens(
        [AddedToken(token, lstrip=has_words and token == "[MASK]", normalized=False) for token in _SPECIAL_TOKEN_LIST]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, _SPECIAL_TOKEN_LIST.index(token)) for token in ("[CLS]", "[SEP]")],
    )
    return TokenizerFiles(tokenizer, dict(SPECIAL_TOKENS))


def _iter_segments(texts: TextBatches) -> Iterator[list[str]]:
    """Split long words, because training time is quadratic in the length of a word."""
    return ([segment for text in batch for segment in _SEGMENT.findall(text)] for batch in texts())


def _train_merges(
    pipeline: Tokenizer, size: int, texts: TextBatches, alphabet: list[str], min_documents: int, prefix: str = ""
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the BPE tokens and merges for the normalizer and pre-tokenizer of `pipeline`."""
    options: dict[str, Any] = {"continuing_subword_prefix": prefix} if prefix else {}
    # The trainer breaks ties by token id, and numbers the prefixed letters in hash order unless they are given.
    prefixed_letters = [prefix + letter for letter in alphabet] if prefix else []
    trainer = trainers.BpeTrainer(
        vocab_size=int(size * MERGE_OVERSAMPLING),
        min_frequency=max(2, min_documents),
        special_tokens=_SPECIAL_TOKEN_LIST + prefixed_letters,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
        **options,
    )
    learner = Tokenizer.from_str(pipeline.to_str())
    learner.train_from_iterator(_iter_segments(texts), trainer)
    learner.encode_special_tokens = True
    return prune_rare_merges(learner, index_chunks(texts, min_documents), size)


def _select_alphabet(tokenizer: Tokenizer, characters: Counter[str], max_size: int) -> list[str]:
    counts: Counter[str] = Counter()
    printable = dict.fromkeys(string.ascii_letters + string.digits + string.punctuation + " ", characters.total())
    for character, count in (characters + Counter(printable)).items():
        for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(character)):
            counts.update(dict.fromkeys(word, count))
    return sorted(character_tokenizers.sort_by_frequency(counts)[:max_size])


def _train_byte_bpe(size: int, texts: TextBatches, min_documents: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokens, merges = _train_merges(tokenizer, size, texts, sorted(pre_tokenizers.ByteLevel.alphabet()), min_documents)
    tokenizer.model = models.BPE(build_vocabulary(tokens), merges)
    return tokenizer


def _train_wordpiece(size: int, texts: TextBatches, characters: Counter[str], min_documents: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    # Stripping accents would also strip the vowels of Indic scripts and Thai.
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True, strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    alphabet = _select_alphabet(tokenizer, characters, size * 3 // 4)
    # Punctuation and Chinese characters are always separate words, so they need no "##" form.
    unused = {f"##{letter}" for letter in alphabet if _is_isolated_character(tokenizer, letter)}
    tokens, _ = _train_merges(tokenizer, size + len(unused), texts, alphabet, min_documents, "##")
    tokens = [token for token in tokens if token not in unused][:size]
    tokenizer.model = models.WordPiece(build_vocabulary(tokens), unk_token="[UNK]")
    return tokenizer


def _is_isolated_character(tokenizer: Tokenizer, letter: str) -> bool:
    return len(tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(f"a{letter}"))) > 1


def _train_unigram(size: int, texts: TextBatches, characters: Counter[str], min_documents: int) -> Tokenizer:
    """Run hard EM over BPE's tokens. `UnigramTrainer` sums floats in hash order, so it is not deterministic."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(r"\s+"), " ")])
    tokenizer.decoder = decoders.Metaspace()
    split = pre_tokenizers.Split(Regex(_UNIGRAM_WORD), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), split])
    alphabet = _select_alphabet(tokenizer, characters, size * 3 // 4)
    bpe_tokens, _ = _train_merges(tokenizer, 2 * size, texts, alphabet, min_documents)
    candidates = set(bpe_tokens) - set(_SPECIAL_TOKEN_LIST) - set(alphabet)
    words: Counter[str] = Counter()
    for chunk, count in Counter(chunk for batch in texts() for text in batch for chunk in text.split()).items():
        for word in regex.findall(_UNIGRAM_WORD, "▁" + tokenizer.normalizer.normalize_str(chunk).replace(" ", "▁")):
            words[word] += count
    counts = Counter(dict.fromkeys(candidates, 1))
    piece_count = size - len(_SPECIAL_TOKEN_LIST) - len(alphabet)
    for size_factor in (2, 1.6, 1.3, 1.1, 1, 1):
        ranked = sorted(candidates, key=lambda piece: (-counts[piece], piece))
        candidates = set(ranked[: int(piece_count * size_factor)])
        log_total = math.log(counts.total() + size)
        pieces = sorted([*alphabet, *candidates])
        scores = [(piece, round(math.log(counts[piece] + 1) - log_total, 4)) for piece in pieces]
        # With this score, a text that contains the string "[MASK]" is never encoded as the mask token.
        special_scores = [(token, -1000.0) for token in _SPECIAL_TOKEN_LIST]
        tokenizer.model = models.Unigram(special_scores + scores, _SPECIAL_TOKEN_LIST.index("[UNK]"))
        tokens = _SPECIAL_TOKEN_LIST + pieces
        counts = Counter()
        encodings = Tokenizer(tokenizer.model).encode_batch_fast(list(words))
        for count, encoding in zip(words.values(), encodings, strict=True):
            for token_id in encoding.ids:
                counts[tokens[token_id]] += count
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer
