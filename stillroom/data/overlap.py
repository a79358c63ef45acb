"""Find given texts inside documents, ignoring case, whitespace and punctuation."""

from collections.abc import Iterable
from itertools import accumulate

import regex
import xxhash

NON_ALPHANUMERIC = regex.compile(r"[^\p{L}\p{M}\p{N}]+")
SENTENCE_END = regex.compile(r"\n|[.!?][\"')]*\s|[。！？]")
MIN_SUBSTRING_LENGTH = 20
MAX_COLUMN_SPLITS = 3


def _extract_alphanumerics(text: str) -> str:
    return str(NON_ALPHANUMERIC.sub("", text).casefold())


def normalize_text(text: str) -> str:
    """Return the case-folded letters and digits of `text`, or the stripped `text` if it has none."""
    return _extract_alphanumerics(text) or text.strip()


def _hash_text(normalized: str) -> int:
    return xxhash.xxh3_64_intdigest(normalized.encode())


class TextIndex:
    """A set of texts to search for. It stores only hashes, so it is cheap to send to workers."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._document_hashes: set[int] = set()
        self._substring_hashes: set[int] = set()
        self._lengths_by_prefix: dict[int, tuple[int, ...]] = {}
        for text in texts:
            normalized, paragraphs = normalize_text(text), text.split("\n\n", MAX_COLUMN_SPLITS)
            self._document_hashes.add(_hash_text(normalized))
            if len(normalized) >= MIN_SUBSTRING_LENGTH:
                self._substring_hashes.add(_hash_text(normalized))
                prefix = _hash_text(normalized[:MIN_SUBSTRING_LENGTH])
                self._lengths_by_prefix[prefix] = tuple({*self._lengths_by_prefix.get(prefix, ()), len(normalized)})
            # The text may be several joined columns, of which a document contains only the first or the last.
            for index in range(1, len(paragraphs)):
                parts = map(normalize_text, ("".join(paragraphs[:index]), "".join(paragraphs[index:])))
                self._document_hashes.update(_hash_text(part) for part in parts if len(part) >= MIN_SUBSTRING_LENGTH)

    def find_matches(self, document: str) -> set[int]:
        """Return the hashes of the texts that equal `document` or, unless short, a run of its sentences or lines."""
        if not self._document_hashes:
            return set()
        sentences = [_extract_alphanumerics(sentence) for sentence in SENTENCE_END.split(document)]
        normalized, boundaries = "".join(sentences), {0, *accumulate(map(len, sentences))}
        matches = {_hash_text(normalized or document.strip())} & self._document_hashes
        for start in boundaries:
            lengths = self._lengths_by_prefix.get(_hash_text(normalized[start : start + MIN_SUBSTRING_LENGTH]), ())
            for length in lengths:
                if start + length in boundaries:
                    matches |= {_hash_text(normalized[start : start + length])} & self._substring_hashes
        return matches
