"""The positive pairs that a corpus provides without labels, for adapting a sentence encoder."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from random import Random

from stillroom.common.hashing import derive_key
from stillroom.common.storage import StoragePath
from stillroom.common.writing_systems import SPACED_WORD
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.corpus.texts import read_corpus_texts
from stillroom.tasks.examples import Example

MAX_TITLE_WORDS = 40
MIN_BODY_WORDS = 5
MIN_SPLIT_WORDS = 48
"""A shorter document without a title is paired with a similar document, because its halves share too little."""
SECTION_WORDS = 300
"""A long document gives a pair for each section of about this size."""
QUERY_WORDS, PASSAGE_WORDS = (8, 24), 48
TITLE_PROBABILITY = 0.7
MAX_SAMPLE_COUNT = 4
"""The number of times that new pairs are drawn from a small corpus."""
MAX_DOCUMENT_CHARACTERS = 200_000_000
"""Over all samples. The pairs, which the driver holds in memory, have a fraction of that."""


def build_training_pairs(corpus: StoragePath, index: ShardIndex, seed: int) -> tuple[list[Example], int]:
    """Return pairs from the training documents of `corpus`, and the number of epochs that they make up.

    The sources in `index` contribute in proportion to their weights, as far as their text lasts. `seed` selects the
    spans.
    """
    documents: list[str] = []
    max_characters = float(MAX_DOCUMENT_CHARACTERS)
    for source_index, (name, source) in enumerate(index.sources.items()):
        documents += _take_characters(read_corpus_texts(corpus, name, "train"), max_characters * source.weight)
        if source_index == 0:
            max_characters = sum(map(len, documents)) / source.weight
    sample_count = max(1, min(MAX_SAMPLE_COUNT, int(MAX_DOCUMENT_CHARACTERS / max_characters)))
    rngs = (Random(derive_key(seed, "pairs", sample_index)) for sample_index in range(sample_count))
    return [pair for rng in rngs for pair in sample_pairs(documents, rng)], sample_count


def build_validation_pairs(corpus: StoragePath, max_pair_count: int) -> list[Example]:
    """Return at most `max_pair_count` pairs from the held-out documents of `corpus`."""
    pairs = sample_pairs(read_corpus_texts(corpus, split="heldout"), Random(0))
    return list(islice(pairs, max_pair_count))


def sample_pairs(documents: Iterable[str], rng: Random) -> Iterator[Example]:
    """Yield for each of `documents` its title and body, or two spans that `rng` selects.

    A label is the document's number, from 1, so that pairs of one document are not mutual negatives.
    A document that is too short to split is paired with itself under the negated number.
    """
    for group, document in enumerate(documents, 1):
        first_line, _, body = document.strip().partition("\n")
        title_words, body_words = SPACED_WORD.findall(first_line), SPACED_WORD.findall(f" {body}")
        has_title = len(title_words) <= MAX_TITLE_WORDS and len(body_words) >= MIN_BODY_WORDS
        words = title_words + body_words
        if not has_title and len(words) < MIN_SPLIT_WORDS:
            yield Example(document, document, -group)
            continue
        section_count = math.ceil(len(words) / SECTION_WORDS)
        for start, stop in pairwise(len(words) * index // section_count for index in range(section_count + 1)):
            section = words[start:stop]
            if has_title and start == 0 and (len(section) < MIN_SPLIT_WORDS or rng.random() < TITLE_PROBABILITY):
                query, passage = title_words, _sample_span(section[len(title_words) :], PASSAGE_WORDS, rng)
            else:
                query, passage = _sample_disjoint_spans(section, rng)
            yield Example("".join(query).strip(), "".join(passage).strip(), group)


def _sample_disjoint_spans(words: list[str], rng: Random) -> tuple[list[str], list[str]]:
    query_size = min(rng.randint(*QUERY_WORDS), len(words) // 3)
    start = rng.randrange(len(words) - query_size + 1)
    remaining = max(words[:start], words[start + query_size :], key=len)
    return words[start : start + query_size], _sample_span(remaining, PASSAGE_WORDS, rng)


def _sample_span(words: list[str], size: int, rng: Random) -> list[str]:
    start = rng.randrange(max(1, len(words) - size + 1))
    return words[start : start + size]


def _take_characters(documents: Iterator[str], max_characters: float) -> list[str]:
    """Return the first of `documents`, up to and including the one that reaches `max_characters`."""
    taken, character_count = [], 0
    for document in documents:
        taken.append(document)
        character_count += len(document)
        if character_count >= max_characters:
            break
    return taken
