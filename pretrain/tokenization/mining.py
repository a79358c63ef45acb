"""Finds the words of a corpus that would save the most tokens."""

import re
from collections import Counter
from functools import cache

from stillroom.common.writing_systems import HANGUL_LETTERS, TERM_BOUNDARY_LETTERS
from stillroom.pretrain.tokenization.document_frequency import DocumentSets, TextBatches, index_chunks
from stillroom.pretrain.tokenization.extenders import TokenizerExtender

MAX_TERM_LENGTH = 40
MIN_OCCURRENCES = 3
"""The embedding of a rarer token would hardly be trained."""

_HASH = re.compile(r"\d{4}|^(?=.*\d)[0-9a-f]{6,}$")


def mine_terms(
    extender: TokenizerExtender, texts: TextBatches, max_count: int, excluded_forms: set[str], min_documents: int
) -> list[str]:
    """Return up to `max_count` forms for `extender` found in `min_documents` of `texts`, except `excluded_forms`."""
    # A word that is adjacent to "_" or a digit is part of an identifier, which the new token would not match.
    word_character = rf"[^\W{TERM_BOUNDARY_LETTERS}]"
    korean_word = rf"(?<!\w)[{HANGUL_LETTERS}]++(?!\w)"
    pattern = re.compile(rf"((?<!{word_character}){extender.word_pattern}(?!{word_character})|{korean_word})")

    @cache
    def get_form(word: str, after_space: bool) -> str | None:
        is_candidate = 1 < len(word) <= MAX_TERM_LENGTH and not _HASH.search(word) and extender.get_forms(word)
        return extender.get_form_in_text(word, after_space) if is_candidate else None

    chunk_counts = Counter(chunk for batch in texts() for text in batch for chunk in text.split())
    form_counts: Counter[str] = Counter()
    form_documents = DocumentSets[str](min_documents)
    for chunk_with_whitespace, document_ids in index_chunks(texts, min_documents).ids.items():
        chunk = chunk_with_whitespace.lstrip()
        count = chunk_counts.pop(chunk, 0)  # Count a chunk once, whatever whitespace precedes it.
        for match in pattern.finditer(chunk):
            if form := get_form(match[1], match.start() == 0):
                form_counts[form] += count
                form_documents.add_documents(form, document_ids)
    savings = {
        form: count * (len(extender.get_base_token_ids(form)) - 1)
        for form, count in form_counts.items()
        if count >= MIN_OCCURRENCES and form_documents.is_frequent(form) and form not in excluded_forms
    }
    return sorted((form for form in savings if savings[form] > 0), key=lambda form: (-savings[form], form))[:max_count]
