"""The words that data augmentation substitutes for the words of the training texts.

They are a masked language model's suggestions and the nearest neighbors in the teacher's embeddings. Each common token
that the texts lack is also assigned to its nearest word, so that the student is trained on it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from stillroom.common.writing_systems import SPACED_WORD
from stillroom.distill.tasks.transfer import Substitutes, split_word
from stillroom.inference.predictor import Predictor
from stillroom.tasks.examples import Example
from stillroom.tasks.types.fill_mask import MASK_PLACEHOLDER

MAX_SOURCE_WORDS = 8000
MAX_VOCABULARY_WORDS = 24_000
COVERED_VOCABULARY_WORDS = 6000
NEIGHBOR_COUNT = 6
SIMILARITY_CHUNK_SIZE = 1024
SUGGESTION_COUNT = 6
MAX_MASKED_WORDS_READ = 24_000
"""The masked language model reads this many words in all, whatever the size of the training set."""
MAX_MASKS_PER_WORD = 4
MASK_FRACTION = 0.2
EXCERPT_WORDS = 32


def find_substitutes(
    texts: Sequence[str],
    tokenizer: Tokenizer,
    embeddings: Tensor,
    masked_model: Predictor | None,
    max_new_words: int | None = None,
) -> Substitutes:
    """Return substitutes for the words of `texts`.

    Args:
        texts: The training texts.
        tokenizer: The teacher's tokenizer.
        embeddings: The teacher's token embeddings.
        masked_model: Suggests words in context, if there is such a model.
        max_new_words: Words that the texts lack come from this many most frequent ones. None sets no limit.
    """
    words_by_text = [SPACED_WORD.findall(text) for text in dict.fromkeys(texts)]
    counts = Counter(split_word(word)[1] for words in words_by_text for word in words)
    source_words = [word for word, _ in counts.most_common(MAX_SOURCE_WORDS) if word]
    encodings = tokenizer.encode_batch_fast([f" {word}" for word in counts], add_special_tokens=False)
    token_ids = {word: encoding.ids for word, encoding in zip(counts, encodings, strict=True)}
    used_ids = {token_id for ids in token_ids.values() for token_id in ids}
    vocabulary = {
        word: token_id
        for rank, (word, token_id) in enumerate(_list_vocabulary_words(tokenizer, set("".join(counts).lower())).items())
        if max_new_words is None or rank < max_new_words or token_id in used_ids
    }
    if not (source_words and vocabulary):
        return Substitutes({}, {})
    vocabulary_words, embeddings = list(vocabulary), embeddings.detach().float().cpu()
    vocabulary_vectors = embeddings[list(vocabulary.values())]
    center = vocabulary_vectors.mean(0)
    vocabulary_vectors = F.normalize(vocabulary_vectors - center)
    word_vectors = F.normalize(torch.stack([(embeddings[token_ids[word]] - center).sum(0) for word in source_words]))

    similar: dict[str, list[str]] = defaultdict(list)
    for word, indices in zip(
        source_words, _find_nearest(word_vectors, vocabulary_vectors, NEIGHBOR_COUNT + 1), strict=True
    ):
        similar[word] += [vocabulary_words[index] for index in indices]
    for word, suggestion in _suggest_words(words_by_text, masked_model) if masked_model else ():
        if suggestion in vocabulary:
            similar[word].append(suggestion)

    unseen: dict[str, list[str]] = defaultdict(list)
    nearest_words = _find_nearest(vocabulary_vectors[:COVERED_VOCABULARY_WORDS], word_vectors, 1)
    for unseen_word, (index,) in zip(vocabulary_words, nearest_words, strict=False):
        if vocabulary[unseen_word] not in used_ids:
            unseen[source_words[index]].append(unseen_word)
    others = {word: [other for other in words if other.lower() != word.lower()] for word, words in similar.items()}
    return Substitutes({word: words for word, words in others.items() if words}, dict(unseen))


def _list_vocabulary_words(tokenizer: Tokenizer, alphabet: set[str]) -> dict[str, int]:
    """Return the id of each token that is an entire word of the characters in `alphabet`, most frequent first."""
    token_ids = sorted(tokenizer.get_vocab().values())  # Tokenizers assign ids by descending frequency.
    decoded = (text.strip() for text in tokenizer.decode_batch([[token_id] for token_id in token_ids]))
    words = [word for word in dict.fromkeys(decoded) if word.isalnum() and alphabet.issuperset(word.lower())]
    encodings = tokenizer.encode_batch_fast([f" {word}" for word in words], add_special_tokens=False)
    single_tokens = [
        (encoding.ids[0], word) for word, encoding in zip(words, encodings, strict=True) if len(encoding) == 1
    ]
    return {word: token_id for token_id, word in sorted(single_tokens)[:MAX_VOCABULARY_WORDS]}


def _find_nearest(queries: Tensor, keys: Tensor, count: int) -> list[list[int]]:
    chunks = [(chunk @ keys.T).topk(min(count, len(keys))).indices for chunk in queries.split(SIMILARITY_CHUNK_SIZE)]
    return cast(list[list[int]], torch.cat(chunks).tolist())


def _suggest_words(words_by_text: list[list[str]], masked_model: Predictor) -> list[tuple[str, str]]:
    """Return (masked word, suggestion) pairs. The words that have been masked least often are masked next."""
    excerpts = [
        words[start : start + EXCERPT_WORDS] for words in words_by_text for start in range(0, len(words), EXCERPT_WORDS)
    ]
    Random(0).shuffle(excerpts)
    mask_counts: Counter[str] = Counter({"": MAX_MASKS_PER_WORD})
    examples, masked_words, remaining_count = [], [], MAX_MASKED_WORDS_READ
    for words in excerpts:
        parts = [split_word(word) for word in words]
        order = np.argsort([mask_counts[core] for _, core, _ in parts], kind="stable")
        candidates = sorted(order[: max(1, round(MASK_FRACTION * len(words)))].tolist())
        indices = [index for index in candidates if mask_counts[parts[index][1]] < MAX_MASKS_PER_WORD]
        if not indices:
            continue
        masked_words.append([parts[index][1] for index in indices])
        mask_counts.update(masked_words[-1])
        for index in indices:
            words[index] = f"{parts[index][0]}{MASK_PLACEHOLDER}{parts[index][2]}"
        examples.append(Example("".join(words).strip()))
        if (remaining_count := remaining_count - len(words)) <= 0:
            break
    predictions = masked_model.stream_examples(examples, top=SUGGESTION_COUNT)
    return [
        (word, suggestion["token"])
        for words, prediction in zip(masked_words, predictions, strict=True)
        if len(words) == len(prediction["masks"])  # The text itself can contain a mask token, or be truncated.
        for word, suggestions in zip(words, prediction["masks"], strict=True)
        for suggestion in suggestions
    ]
