"""Building the text pairs that embedding models train on, and grouping the pairs that are not mutual negatives."""

import math
from collections import defaultdict
from random import Random

from stillroom.common.writing_systems import SPACED_WORD
from stillroom.tasks.examples import Example

MAX_EXCERPT_WORDS = 20
WORD_KEEP_PROBABILITY = 0.7
MAX_PARTNER_ATTEMPTS = 8


def sample_excerpt(text: str, rng: Random) -> str:
    """Return a pseudo-query for `text`: a run of its words, sampled with `rng`, with some of them dropped."""
    words = SPACED_WORD.findall(text)
    size = min(MAX_EXCERPT_WORDS, math.ceil(len(words) * rng.uniform(0.2, 0.6)))
    start = rng.randrange(len(words) - size + 1)
    return "".join(word for word in words[start : start + size] if rng.random() < WORD_KEEP_PROBABILITY).strip() or text


def make_excerpt_pair(text: str, rng: Random) -> Example:
    """Return the pair of an excerpt of `text`, sampled with `rng`, and `text`."""
    return Example(sample_excerpt(text, rng), text)


def build_pairs(examples: list[Example], partners: list[Example]) -> list[Example]:
    """Return `examples` as pairs whose label is a group index. Pairs that share a text or a label form a group.

    A labelled text is paired with one of `partners` that has its label, and any other single text with an excerpt.
    """
    rng, texts_by_label = Random(0), defaultdict(list)
    for partner in partners:
        texts_by_label[partner.label].append(partner.text)
    groups: dict[object, int] = {}
    pairs: list[Example] = []
    for text, pair, label, *_ in examples:
        if pair is None and label is not None and texts_by_label[label]:
            candidates = (rng.choice(texts_by_label[label]) for _ in range(MAX_PARTNER_ATTEMPTS))
            pair = next((candidate for candidate in candidates if candidate != text), None)
        if pair is None:
            text, pair = sample_excerpt(text, rng), text
        keys = [text, pair] if label is None else [(label,)]  # the tuple distinguishes a label from an equal text
        group = next((groups[key] for key in keys if key in groups), len(pairs))
        groups |= dict.fromkeys(keys, group)
        pairs.append(Example(text, pair, group))
    return pairs
