"""Find the occurrences of a word in a corpus, and group them by their contextual embeddings."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import regex
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score

from stillroom.common.writing_systems import is_inside_word
from stillroom.tasks.task import Array

CONTEXT_CHARACTERS = 100
MAX_OCCURRENCES = 200
MIN_OCCURRENCES_TO_STANDARDIZE = 10
MAX_SENSES = 4
MIN_OCCURRENCES_PER_SENSE = 4


class WordOccurrence(NamedTuple):
    """A word as it was written, with its context."""

    before: str
    word: str
    after: str


def find_occurrences(word: str, texts: Iterable[str]) -> list[WordOccurrence]:
    """Find `word` in `texts`, ignoring case. Matches inside words count only if there are no others, as in DNA."""
    pattern = regex.compile(regex.escape(word), regex.V1 | regex.IGNORECASE)
    word_matches: dict[WordOccurrence, None] = {}
    substring_matches: dict[WordOccurrence, None] = {}
    for text in texts:
        context_end = 0
        for match in pattern.finditer(text):
            is_complete_word = not any(is_inside_word(text, offset) for offset in match.span())
            if is_complete_word and match.start() >= context_end:
                word_matches[_extract_occurrence(match)] = None
                context_end = match.end() + CONTEXT_CHARACTERS
            elif len(substring_matches) < MAX_OCCURRENCES:
                substring_matches[_extract_occurrence(match)] = None
            if len(word_matches) == MAX_OCCURRENCES:
                return list(word_matches)
    return list(word_matches or substring_matches)


def _extract_occurrence(match: Any) -> WordOccurrence:
    start, end = match.span()
    before = match.string[max(0, start - CONTEXT_CHARACTERS) : start]
    after = match.string[end : end + CONTEXT_CHARACTERS]
    # Drop the partial words at both ends.
    before = regex.sub(r"^\S{0,30}\s", "", before) if start > CONTEXT_CHARACTERS else before
    after = regex.sub(r"\s\S{0,30}$", "", after) if len(after) == CONTEXT_CHARACTERS else after
    return WordOccurrence(before, match[0], after)


def normalize_embeddings(vectors: Array, corpus_count: int) -> Array:
    """Scale `vectors` to unit length, after standardizing them by the first `corpus_count` if those are enough."""
    if corpus_count >= MIN_OCCURRENCES_TO_STANDARDIZE:
        corpus_vectors = vectors[:corpus_count]
        vectors = (vectors - corpus_vectors.mean(0)) / (corpus_vectors.std(0) + 1e-6)
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))


def find_nearest_occurrences(
    occurrences: list[WordOccurrence], vectors: Array, target: Array, top_k: int
) -> list[dict[str, Any]]:
    """Return the `top_k` of `occurrences` whose unit `vectors` are most similar to `target`."""
    similarity = vectors @ target
    return [
        occurrences[index]._asdict() | {"similarity": float(similarity[index])}
        for index in np.argsort(-similarity)[:top_k]
    ]


def cluster_word_senses(occurrences: list[WordOccurrence], vectors: Array, top_k: int) -> list[dict[str, Any]]:
    """Cluster `occurrences` by their `vectors`, and return the `top_k` most central of each cluster, largest first."""
    cluster_counts = range(2, min(MAX_SENSES, len(np.unique(vectors, axis=0)) // MIN_OCCURRENCES_PER_SENSE) + 1)
    clusterings = [KMeans(count, n_init=5, random_state=0).fit_predict(vectors) for count in cluster_counts]
    labels = max(clusterings, key=partial(silhouette_score, vectors), default=np.zeros(len(occurrences), int))
    clusters = sorted((np.flatnonzero(labels == label) for label in np.unique(labels)), key=len, reverse=True)
    senses = []
    for cluster in clusters:
        by_centrality = cluster[np.argsort(-vectors[cluster] @ vectors[cluster].mean(0))]
        senses.append(
            {"count": len(cluster), "uses": [occurrences[index]._asdict() for index in by_centrality[:top_k]]}
        )
    return senses
