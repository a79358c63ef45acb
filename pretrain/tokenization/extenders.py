"""Adds whole words to each type of tokenizer.

`add_tokens` would cut "revit" out of "revitalize" and leave a stray space token before it. Here a new token only
ever stands for a whole word, and everything is expressed in tokenizer.json, so no code has to travel with a model.

A *form* is a term as one token spells it: " Revit" and "Revit" are two forms where tokens carry their space.
"""

import json
import re
from abc import ABC, abstractmethod
from itertools import count, groupby
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from stillroom.common.errors import UserError
from stillroom.common.writing_systems import HANGUL_LETTERS, TERM_BOUNDARY_LETTERS, UNSPACED_LETTERS

WORD_END_MARKER = "\u2063"
"""An invisible character that ends a token which must not match the start of a longer word. Decoding drops it."""

_UNSPACED_LETTER = f"[{TERM_BOUNDARY_LETTERS}]"
_HANGUL_LETTER = f"[{HANGUL_LETTERS}]"
_WORD_CHARACTER = rf"[\p{{L}}\p{{N}}\p{{M}}&&[^{TERM_BOUNDARY_LETTERS}]]"
"""In Oniguruma's syntax. A Korean letter, or one of a script without spaces, is a word boundary."""
_LLAMA_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]"
_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _is_placeholder(form: str) -> bool:
    return bool(re.fullmatch(r" ?\[.+\]", form))


def _build_word_pattern(words: list[str]) -> str:
    """A pattern for whole words, the longest first, grouped by first letter so that most are never tried."""
    groups = groupby(sorted(words, key=lambda word: (word[0], -len(word), word)), key=lambda word: word[0])
    choices = (f"{re.escape(first)}(?:{'|'.join(re.escape(word[1:]) for word in group)})" for first, group in groups)
    pattern = f"(?:{'|'.join(choices)})(?!{_WORD_CHARACTER})"
    if not re.search(_HANGUL_LETTER, "".join(words)):
        return pattern
    not_inside_korean_word = f"(?!(?<={_HANGUL_LETTER}){_HANGUL_LETTER})"
    return f"{not_inside_korean_word}{pattern}{not_inside_korean_word}"


class TokenizerExtender(ABC):
    """Adds tokens to `spec`, the JSON form of `tokenizer`. `has_unspaced_text` describes the corpus."""

    word_pattern = rf"[^\W\d_{TERM_BOUNDARY_LETTERS}][^\W_{TERM_BOUNDARY_LETTERS}]*+"
    """What mining counts as a word, besides a Korean word."""

    def __init__(self, tokenizer: Tokenizer, has_unspaced_text: bool) -> None:
        self.has_unspaced_text = has_unspaced_text
        self.base_tokenizer = tokenizer
        self.spec: dict[str, Any] = json.loads(tokenizer.to_str())
        self._stems: set[str] = set()

    def add_stems(self, terms: list[str]) -> None:
        """Let the Korean words among `terms` match inside longer words, since particles follow them without a space."""
        for term in terms:
            if re.search(_HANGUL_LETTER, term):
                normalized = self._normalize_text(term)
                self._stems |= {term, normalized, *normalized.split()}

    def _needs_boundary(self, form: str) -> bool:
        is_stem = form.strip() in self._stems and re.search(_HANGUL_LETTER, form)
        return not (_is_placeholder(form) or is_stem or re.search(f"[{UNSPACED_LETTERS}]", form))

    def get_forms(self, term: str) -> list[str]:
        """Return the spellings of `term` as a token. The one after a space comes first."""
        return [f" {self._normalize_text(term)}", self._normalize_text(term)]

    def get_form_in_text(self, word: str, after_space: bool) -> str:
        """Return the form of `word` that applies if it is, or is not, `after_space`."""
        return self.get_forms(word)[0 if after_space else -1]

    def get_base_token_ids(self, form: str) -> list[int]:
        """Return the ids of `form` in the base tokenizer."""
        return list(self.base_tokenizer.encode(form, add_special_tokens=False).ids)

    def is_single_token(self, form: str) -> bool:
        """Return whether the base tokenizer already encodes `form` as one known token."""
        pieces = self.get_base_token_ids(form)
        return len(pieces) == 1 and self.base_tokenizer.id_to_token(pieces[0]) not in ("[UNK]", "<unk>")

    @abstractmethod
    def add_forms(self, forms: list[str]) -> list[int]:
        """Add `forms` to `spec`, and return their ids."""

    def _normalize_text(self, text: str) -> str:
        return (
            str(self.base_tokenizer.normalizer.normalize_str(text)).strip() if self.base_tokenizer.normalizer else text
        )

    def _find_unused_ids(self) -> list[int]:
        special = {token["content"] for token in self.spec["added_tokens"] if token["special"]}
        vocabulary = self.base_tokenizer.get_vocab().items()
        return sorted(i for token, i in vocabulary if re.fullmatch(r"\[unused\d+\]", token) and token not in special)

    def _allocate_ids(self, id_count: int, slots: list[int]) -> list[int]:
        """Takes `[unusedN]` slots, then ids past the end."""
        new_ids = count(max(self.base_tokenizer.get_vocab().values()) + 1)
        ids = [*slots[:id_count], *(next(new_ids) for _ in range(id_count - len(slots)))]
        allocated_ids = set(ids)
        self.spec["added_tokens"] = [token for token in self.spec["added_tokens"] if token["id"] not in allocated_ids]
        self.spec["model"]["vocab"] = {t: i for t, i in self.spec["model"]["vocab"].items() if i not in allocated_ids}
        return ids

    def _add_matched_token(self, content: str, index: int, *, single_word: bool, normalized: bool) -> None:
        flags = {"single_word": single_word, "normalized": normalized, "lstrip": False, "rstrip": False}
        self.spec["added_tokens"].append({"id": index, "content": content, "special": False, **flags})
        self.spec["added_tokens"].sort(key=lambda token: token["id"])

    def _append_step(self, part: str, step: dict[str, Any]) -> None:
        steps = [self.spec[part], step] if self.spec[part] else [step]
        self.spec[part] = {"type": "Sequence", f"{part}s": steps}

    def _strip_marker_on_decode(self) -> None:
        self._append_step("decoder", {"type": "Replace", "pattern": {"String": WORD_END_MARKER}, "content": ""})


class WordPieceExtender(TokenizerExtender):
    """Matches whole words before WordPiece sees the text."""

    def get_forms(self, term: str) -> list[str]:
        """Return the spellings of `term` as a token. The one after a space comes first."""
        return [self._normalize_text(term) if self._needs_boundary(term) else term]

    def add_forms(self, forms: list[str]) -> list[int]:
        """Add `forms` to `spec`, and return their ids."""
        slots = self._find_unused_ids() if not self._normalize_text(WORD_END_MARKER) else []
        ids = self._allocate_ids(len(forms), slots)
        for position, (form, index) in enumerate(zip(forms, ids, strict=True)):
            # A slot has to be in the vocabulary, where WordPiece would take it for the start of longer words.
            content = form + WORD_END_MARKER if position < len(slots) and not _is_placeholder(form) else form
            if position < len(slots):
                self.spec["model"]["vocab"][content] = index
            self._add_matched_token(
                content, index, single_word=self._needs_boundary(form), normalized=not _is_placeholder(form)
            )
        words = [form for form in forms if self._needs_boundary(form)]
        if words and self.has_unspaced_text:  # `single_word` takes an adjacent kana or Thai letter as part of the word.
            term = _build_word_pattern(words)
            for boundary in (
                rf"(?<={_UNSPACED_LETTER})(?={term})",
                rf"(?<!{_WORD_CHARACTER}){term}\K(?={_UNSPACED_LETTER})",
            ):
                self._append_step("normalizer", {"type": "Replace", "pattern": {"Regex": boundary}, "content": " "})
        if slots:
            self._strip_marker_on_decode()
        return ids


class ByteBpeExtender(TokenizerExtender):
    """Uses `ignore_merges`, under which a word that is in the vocabulary as a whole is one token."""

    word_pattern = rf"[^\W\d_{TERM_BOUNDARY_LETTERS}]++"

    def add_forms(self, forms: list[str]) -> list[int]:
        """Add `forms` to `spec`, and return their ids."""
        model = self.spec["model"]
        # Ids of added tokens are counted from the end of the vocabulary, which is about to move.
        model["vocab"] |= {token["content"]: token["id"] for token in self.spec["added_tokens"]}
        ids = self._allocate_ids(len(forms), self._find_unused_ids())
        byte_encoder = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        unsplit_terms = []
        for form, index in zip(forms, ids, strict=True):
            if not self._needs_boundary(form):
                model["vocab"][form] = index
                self._add_matched_token(form, index, single_word=False, normalized=True)
                continue
            model["ignore_merges"] = True
            model["vocab"][byte_encoder.pre_tokenize_str(form)[0][0]] = index
            if self.has_unspaced_text or len(self.base_tokenizer.pre_tokenizer.pre_tokenize_str(form)) > 1:
                unsplit_terms.append(form.lstrip())
        if unsplit_terms:
            self._prevent_splitting(sorted(set(unsplit_terms)))
        return ids

    def _prevent_splitting(self, terms: list[str]) -> None:
        """Stops the split into words from cutting terms such as "log4j" or "Civil 3D"."""
        steps = self.spec["pre_tokenizer"]
        if steps["type"] == "ByteLevel":
            if steps["add_prefix_space"]:  # Behind a split it would put a space before every word.
                self._append_step(
                    "normalizer", {"type": "Replace", "pattern": {"Regex": r"\A(?=[^ ])"}, "content": " "}
                )
            split = {"type": "Split", "pattern": {"Regex": _BYTE_LEVEL_WORDS}, "behavior": "Isolated", "invert": False}
            to_bytes = steps | {"use_regex": False, "add_prefix_space": False}
            steps = self.spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, to_bytes]}
        pattern = steps["pretokenizers"][0]["pattern"]
        term, word_pattern = _build_word_pattern(terms), pattern["Regex"]
        if self.has_unspaced_text:  # End a run of letters where a term follows an unspaced letter.
            word_pattern = word_pattern.replace(r"\p{L}+", rf"\p{{L}}(?:(?!(?<={_UNSPACED_LETTER}){term})\p{{L}})*")
        # Llama 3's pattern, which EuroBERT uses, joins a word to the punctuation or vowel sign before it.
        word_pattern = word_pattern.replace(_LLAMA_WORD_PREFIX + "?", f"(?:{_LLAMA_WORD_PREFIX}(?!{term}))?")
        pattern["Regex"] = rf" ?(?<!{_WORD_CHARACTER}){term}|{word_pattern}"


class UnigramExtender(TokenizerExtender):
    """The normalizer puts a mark after each whole term, and only the new piece ends in it."""

    def get_forms(self, term: str) -> list[str]:
        """Return the spellings of `term` as a token. The one after a space comes first."""
        # Unigram tokenizers split at spaces first, so each word of a term becomes a token.
        return [
            form
            for word in self._normalize_text(term).replace(WORD_END_MARKER, "").split()
            for form in (f" {word}", word)
        ]

    def get_base_token_ids(self, form: str) -> list[int]:
        """Return the ids of `form` in the base tokenizer."""
        if form.startswith(" "):
            return super().get_base_token_ids(form.lstrip())
        return [token.id for token in self.base_tokenizer.model.tokenize(self._normalize_text(f"({form}")[1:])]

    def add_forms(self, forms: list[str]) -> list[int]:
        """Add `forms` to `spec`, and return their ids."""
        vocabulary = self.spec["model"]["vocab"]
        vocabulary += [
            [token["content"], -1000.0] for token in self.spec["added_tokens"] if token["id"] >= len(vocabulary)
        ]
        ids = list(range(len(vocabulary), len(vocabulary) + len(forms)))
        vocabulary += [
            [form.replace(" ", "▁") + (WORD_END_MARKER if self._needs_boundary(form) else ""), -1.0] for form in forms
        ]
        patterns = []
        for after_space, start in ((True, r"(?<!\S)"), (False, rf"(?<=\S)(?<!{_WORD_CHARACTER})")):
            if words := [
                form.lstrip() for form in forms if self._needs_boundary(form) and form.startswith(" ") == after_space
            ]:
                patterns.append(start + _build_word_pattern(words))
        if patterns:
            after_term = {"Regex": rf"(?:{'|'.join(patterns)})\K"}
            self._append_step("normalizer", {"type": "Replace", "pattern": after_term, "content": WORD_END_MARKER})
            self._strip_marker_on_decode()
        return ids


def create_extender(tokenizer: Tokenizer, has_unspaced_text: bool) -> TokenizerExtender:
    """Return the extender for `tokenizer`; `has_unspaced_text` describes the corpus."""
    model_type = type(tokenizer.model).__name__
    if model_type == "WordPiece":
        return WordPieceExtender(tokenizer, has_unspaced_text)
    if model_type == "Unigram":
        return UnigramExtender(tokenizer, has_unspaced_text)
    extender = ByteBpeExtender(tokenizer, has_unspaced_text)
    steps = extender.spec["pre_tokenizer"] or {}
    if model_type == "BPE" and [step.get("type") for step in steps.get("pretokenizers", [steps])] in (
        ["ByteLevel"],
        ["Split", "ByteLevel"],
    ):
        return extender
    raise UserError("Only WordPiece, byte-level BPE and Unigram tokenizers can be extended: remove `vocabulary`")
