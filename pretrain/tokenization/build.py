"""Builds a run's tokenizer: trained on the corpus, copied from a model, or copied and extended."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from stillroom.common.errors import UserError
from stillroom.common.writing_systems import TERM_BOUNDARY_LETTERS
from stillroom.models.architectures import get_architecture
from stillroom.models.source import ModelSource
from stillroom.models.vocabulary_extension import write_source_token_ids
from stillroom.pretrain.tokenization import character_tokenizers, training
from stillroom.pretrain.tokenization.document_frequency import TextBatches
from stillroom.pretrain.tokenization.extenders import create_extender
from stillroom.pretrain.tokenization.mining import mine_terms
from stillroom.pretrain.tokenization.settings import CHARACTER_LEVEL_TYPES, VocabularySettings
from stillroom.pretrain.tokenization.tokenizer_io import TokenizerFiles

SAMPLE_CHARACTER_COUNT = 300_000
"""Tokens per word are measured on this much text."""


def build_tokenizer(
    output_directory: Path,
    *,
    base: ModelSource | None,
    architecture: str,
    settings: VocabularySettings | None,
    placeholders: list[str],
    texts: TextBatches,
    max_length: int,
    causal: bool = False,
) -> dict[str, Any]:
    """Write a tokenizer to `output_directory`, and return its statistics for stats.json.

    Args:
        output_directory: Receives the tokenizer's files.
        base: The tokenizer to start from, or None to train one.
        architecture: The `model_type` of the model that will use it.
        settings: The `vocabulary` section. Without one, `base` is not extended.
        placeholders: The redaction placeholders, each of which becomes one token.
        texts: The training documents.
        max_length: The minimum `model_max_length`.
        causal: Whether the model is a decoder.
    """
    should_extend = settings is not None or base is None
    settings = settings or VocabularySettings()
    has_words = settings.kind not in CHARACTER_LEVEL_TYPES
    terms = [*placeholders, *settings.terms] if should_extend and has_words else []
    training_texts = _strip_placeholders(placeholders, texts) if has_words else texts
    if base:
        with base.open_directory() as base_directory:
            files = TokenizerFiles.from_directory(base_directory, base.name, causal)
    else:
        files = _train_on_corpus(architecture, settings, training_texts, reserved_count=2 * len(terms) + settings.add)
    if causal:
        files.make_causal()
    original = files.tokenizer
    original.encode_special_tokens = True
    sample = _sample_texts(texts)
    added_ids: dict[str, int] = {}
    source_ids: dict[int, list[int]] = {}
    if terms or settings.add:
        has_unspaced_text = bool(re.search(f"[{TERM_BOUNDARY_LETTERS}]", "".join(sample)))
        extender = create_extender(original, has_unspaced_text)
        extender.add_stems(terms)
        for term in terms:
            is_encodable = any(map(extender.get_base_token_ids, extender.get_forms(term)))
            if term in files.special_tokens.values() or not is_encodable:
                raise UserError(f"vocabulary.terms: {term!r} is a special token, or is encoded as no tokens")
        forms = list(dict.fromkeys(form for term in terms for form in extender.get_forms(term)))
        forms = [form for form in forms if not extender.is_single_token(form)]
        if settings.add:
            forms += mine_terms(extender, training_texts, settings.add, set(forms), settings.min_documents)
        if forms:
            added_ids = dict(zip(forms, extender.add_forms(forms), strict=True))
            source_ids = {token_id: extender.get_base_token_ids(form) for form, token_id in added_ids.items()}
            files.tokenizer = Tokenizer.from_str(json.dumps(extender.spec))
    files.write_directory(output_directory, has_token_types=architecture in ("bert", "electra"), max_length=max_length)
    if base and source_ids:
        write_source_token_ids(output_directory, source_ids)
    if base:
        _check_coverage(files, sample)
    before = _compute_tokens_per_word(original, sample)
    return {
        "size": files.tokenizer.get_vocab_size(),
        "tokens_per_word_before": before,
        "tokens_per_word_after": _compute_tokens_per_word(files.tokenizer, sample) if added_ids else before,
        "tokens_added": len(added_ids),
        "terms_added": list(dict.fromkeys(form.strip() for form in added_ids)),
    }


def _train_on_corpus(
    architecture: str, settings: VocabularySettings, texts: TextBatches, reserved_count: int
) -> TokenizerFiles:
    min_size = training.MIN_VOCAB_SIZE + reserved_count
    if settings.size and settings.size < min_size:
        raise UserError(f"vocabulary.size must be at least {min_size} to hold the alphabet, terms and placeholders")
    characters = training.count_characters(texts)
    if not characters:
        raise UserError("There is no text to train a tokenizer on")
    if settings.kind in CHARACTER_LEVEL_TYPES:
        default_size = character_tokenizers.DEFAULT_VOCAB_SIZE
    else:
        default_size = training.get_default_vocab_size(characters.total())
    size = max(training.MIN_VOCAB_SIZE, (settings.size or default_size) - reserved_count)
    tokenizer_type = settings.kind or get_architecture(architecture).default_tokenizer_type
    return training.train_tokenizer(tokenizer_type, size, texts, characters, settings)


def _strip_placeholders(placeholders: list[str], texts: TextBatches) -> TextBatches:
    """Remove `placeholders` from `texts`. They are added as tokens, so they must not contribute merges."""
    if not placeholders:
        return texts
    pattern = re.compile("|".join(map(re.escape, placeholders)))

    def iter_batches() -> Iterator[list[str]]:
        return ([pattern.sub(" ", text) for text in batch] for batch in texts())

    return iter_batches


def _sample_texts(texts: TextBatches) -> list[str]:
    sample, remaining_count = [], SAMPLE_CHARACTER_COUNT
    for batch in texts():
        for text in batch:
            sample.append(text[: SAMPLE_CHARACTER_COUNT // 10])
            remaining_count -= len(sample[-1])
            if remaining_count <= 0:
                return sample
    return sample


def _check_coverage(files: TokenizerFiles, sample: list[str]) -> None:
    encodings = files.tokenizer.encode_batch_fast(sample[:100], add_special_tokens=False)
    ids = [token_id for encoding in encodings for token_id in encoding.ids]
    unknown_id = files.tokenizer.token_to_id(files.special_tokens.get("unk_token", ""))
    has_overlong_words = sum(map(len, sample[:100])) > 100 * len(ids)  # WordPiece encodes a longer word as one [UNK]
    if has_overlong_words and unknown_id is not None and ids.count(unknown_id) > 0.9 * len(ids):
        raise UserError(
            "The tokenizer encodes almost all of this text as its unknown token. Choose a model for its language, "
            "or train one from scratch; for DNA, with vocabulary.kind: kmer"
        )


def _compute_tokens_per_word(tokenizer: Tokenizer, texts: list[str]) -> float:
    tokens = sum(map(len, tokenizer.encode_batch_fast(texts, add_special_tokens=False)))
    return round(tokens / max(1, sum(len(text.split()) for text in texts)), 3)
