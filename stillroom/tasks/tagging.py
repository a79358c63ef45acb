"""Tagging schemes: converting between a tag per word and character spans."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillroom.common.writing_systems import WORD
from stillroom.tasks.examples import Example

OUTSIDE_TAG = "O"
TAG_PREFIX = re.compile(r"([BIESLU])(?:[-_](.+))?", re.DOTALL)


def is_entity_scheme(tags: Iterable[str]) -> bool:
    """Return whether `tags` mark entities, as opposed to labelling each word, as parts of speech do."""
    names = {tag.strip().upper() for tag in tags}
    return OUTSIDE_TAG in names or all(TAG_PREFIX.fullmatch(name) and len(name) > 2 for name in names)


def extract_entities(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return (start word, end word, name) of each entity in `tags`, in the IO, IOB1, BIO, BIOES or BILOU scheme."""
    entities: list[tuple[int, int, str]] = []
    is_open = False
    for index, tag in enumerate(tags):
        if tag.upper() == OUTSIDE_TAG:
            is_open = False
            continue
        match = TAG_PREFIX.fullmatch(tag[:1].upper() + tag[1:])
        prefix, name = (match[1], match[2] or "entity") if match else ("I", tag)
        if is_open and prefix in "IEL" and entities[-1][2].casefold() == name.casefold():
            entities[-1] = (entities[-1][0], index + 1, entities[-1][2])
        else:
            entities.append((index, index + 1, name))
        is_open = prefix in "BI"
    return entities


def list_span_names(tags: list[str]) -> list[str]:
    """Return the names of the spans that a model with the outputs `tags` can predict."""
    if not is_entity_scheme(tags):
        return tags
    return list(dict.fromkeys(name for tag in tags for _, _, name in extract_entities([tag])))


def tags_to_word_spans(tags: Sequence[str], has_entity_labels: bool) -> list[tuple[int, int, str]]:
    """Return (start word, end word, name) of each entity in `tags`, or without `has_entity_labels` of each word."""
    if has_entity_labels:
        return extract_entities(tags)
    return [(index, index + 1, tag) for index, tag in enumerate(tags)]


def get_word_offsets(example: Example) -> NDArray[np.int64]:
    """Return the start and end offset of each word of `example`, in the shape (words, 2)."""
    return np.array(example.words or [word.span() for word in WORD.finditer(example.text)], int).reshape(-1, 2)


def spans_to_tags(offsets: NDArray[Any], spans: Iterable[Sequence[int | str]], has_entity_labels: bool) -> list[str]:
    """Return the tag of each word or token at `offsets` from the `spans` it overlaps; BIO if `has_entity_labels`."""
    tags = [OUTSIDE_TAG] * len(offsets)
    for start, end, name in sorted(map(tuple, spans), reverse=True):
        first, stop = np.searchsorted(offsets[:, 1], start, "right"), np.searchsorted(offsets[:, 0], end)
        for index in range(first, stop):
            prefix = "B" if index == first else "I"
            tags[index] = f"{prefix}-{name}" if has_entity_labels else str(name)
    return tags


def build_span_prediction(
    text: str, word_offsets: NDArray[Any], tags: list[str], scores: NDArray[Any], has_entity_labels: bool
) -> dict[str, Any]:
    """Return the prediction for `text` whose words at `word_offsets` have `tags` with probabilities `scores`.

    With `has_entity_labels`, consecutive words are merged into entities.
    """
    entities = []
    for first, stop, name in tags_to_word_spans(tags, has_entity_labels):
        start, end = int(word_offsets[first, 0]), int(word_offsets[stop - 1, 1])
        score = float(scores[first:stop].mean())
        entities.append({"label": name, "text": text[start:end], "start": start, "end": end, "score": score})
    return {"entities": entities, "score": float(scores.min(initial=1))}
