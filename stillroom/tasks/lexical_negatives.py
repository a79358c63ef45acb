"""Mines hard negatives for a reranker: the wrong passages that a TF-IDF search returns first for a query."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from stillroom.common.writing_systems import WORD

MAX_BLOCK_QUERIES = 4096
"""Queries are searched in blocks, among their block's passages, so that the time is linear in their number."""
MAX_INDEXED_CHARACTERS = 4000
DUPLICATE_COSINE = 0.9
"""A passage that is this similar to a relevant one is probably relevant too, and is not used."""


def mine_negatives(positives: Mapping[str, Sequence[str]], count: int) -> Iterator[tuple[str, list[str]]]:
    """Yield each query of `positives` with up to `count` passages of other queries, the most similar first."""
    queries = list(positives)
    block_count = -(-len(queries) // MAX_BLOCK_QUERIES)
    for block_index in range(block_count):
        yield from _mine_block({query: positives[query] for query in queries[block_index::block_count]}, count)


def _mine_block(positives: Mapping[str, Sequence[str]], count: int) -> Iterator[tuple[str, list[str]]]:
    passages = list(dict.fromkeys(passage for relevant in positives.values() for passage in relevant))
    passage_indices = {passage: index for index, passage in enumerate(passages)}
    vectorizer = TfidfVectorizer(tokenizer=WORD.findall, token_pattern=None, sublinear_tf=True, dtype=np.float32)
    passage_vectors = vectorizer.fit_transform(passage[:MAX_INDEXED_CHARACTERS] for passage in passages)
    query_vectors = vectorizer.transform(query[:MAX_INDEXED_CHARACTERS] for query in positives)
    postings = passage_vectors.T.tocsr()
    for query_vector, (query, relevant) in zip(query_vectors, positives.items(), strict=True):
        relevant_indices = [passage_indices[passage] for passage in relevant]
        is_excluded = (passage_vectors[relevant_indices] @ postings).toarray().max(0) >= DUPLICATE_COSINE
        is_excluded[relevant_indices] = True
        ranking = np.argsort(-(query_vector @ postings).toarray()[0], kind="stable")
        yield query, [passages[index] for index in ranking[~is_excluded[ranking]][:count]]
