"""Counts the distinct documents in which words and BPE merges occur, so that no rare word becomes a token."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, islice

from tokenizers import Tokenizer

type TextBatches = Callable[[], Iterator[list[str]]]
"""Returns a new iterator over batches of documents at each call."""

MIN_CORPUS_DOCUMENTS = 100
PASSAGE_CHARACTERS = 4000
"""In a corpus of fewer than `MIN_CORPUS_DOCUMENTS`, such as one book, a passage of this length counts as a document."""

_CHUNK = re.compile(r"\s{0,100}\S{1,500}")
_PASSAGE = re.compile(rf".{{1,{PASSAGE_CHARACTERS}}}\S{{0,100}}", re.S)
_ENCODING_BATCH_SIZE = 50_000


class DocumentSets[Key: Hashable]:
    """For each key, the ids of the documents that contain it. A set stops growing at `min_documents` ids."""

    def __init__(self, min_documents: int) -> None:
        self.min_documents = min_documents
        self.ids: dict[Key, set[int]] = defaultdict(set)

    def add_documents(self, key: Key, document_ids: set[int]) -> None:
        """Record that `key` occurs in `document_ids`."""
        if not self.is_frequent(key):
            self.ids[key] |= document_ids

    def is_frequent(self, key: Key) -> bool:
        """Return whether `key` occurs in at least `min_documents` documents."""
        return len(self.ids[key]) >= self.min_documents


def index_chunks(texts: TextBatches, min_documents: int) -> DocumentSets[str]:
    """Index each run of non-whitespace in `texts`, with its leading whitespace, up to `min_documents` documents."""
    chunks = DocumentSets[str](min_documents)
    frequent_chunks: set[str] = set()
    for document_id, document in enumerate(_iter_distinct_documents(texts)):
        for chunk in set(_CHUNK.findall(document)) - frequent_chunks:
            document_ids = chunks.ids[chunk]
            document_ids.add(document_id)
            if len(document_ids) == min_documents:
                frequent_chunks.add(chunk)
    return chunks


def _iter_distinct_documents(texts: TextBatches) -> Iterator[str]:
    has_few_documents = len(list(islice(chain.from_iterable(texts()), MIN_CORPUS_DOCUMENTS))) < MIN_CORPUS_DOCUMENTS
    seen_hashes = set()
    for text in chain.from_iterable(texts()):
        for document in _PASSAGE.findall(text) if has_few_documents else [text]:
            if hash(document) not in seen_hashes:
                seen_hashes.add(hash(document))
                yield document


def prune_rare_merges(
    tokenizer: Tokenizer, chunks: DocumentSets[str], max_size: int
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return up to `max_size` tokens of the BPE `tokenizer`, and their merges, that apply in enough of `chunks`."""
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary, prefix = model["vocab"], model["continuing_subword_prefix"] or ""
    merges = [(left, right, left + right.removeprefix(prefix)) for left, right in model["merges"]]
    token_documents = DocumentSets[int](chunks.min_documents)
    chunk_texts = list(chunks.ids)
    for start in range(0, len(chunk_texts), _ENCODING_BATCH_SIZE):
        batch = chunk_texts[start : start + _ENCODING_BATCH_SIZE]
        for chunk, encoding in zip(batch, tokenizer.encode_batch_fast(batch), strict=True):
            for token_id in encoding.ids:
                token_documents.add_documents(token_id, chunks.ids[chunk])
    for left, right, merged in reversed(merges):  # A token also occurs wherever it was merged further.
        for part in (left, right):
            token_documents.add_documents(vocabulary[part], token_documents.ids[vocabulary[merged]])
    merged_tokens = {merged for *_, merged in merges}
    tokens = dict.fromkeys(token for token in sorted(vocabulary, key=vocabulary.get) if token not in merged_tokens)
    kept_merges = []
    for left, right, merged in merges:
        is_within_size = merged in tokens or len(tokens) < max_size
        if is_within_size and left in tokens and right in tokens and token_documents.is_frequent(vocabulary[merged]):
            tokens[merged] = None
            kept_merges.append((left, right))
    return list(tokens), kept_merges
