"""Find the offsets at which a text can be split without changing its token ids."""

import re
import string
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}
WHITESPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
ALPHANUMERIC_BYTES = list((string.ascii_letters + string.digits).encode())
NON_WHITESPACE_BYTES = sorted({*range(256)} - {*range(33), *range(0x7F, 0x8B), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF})
"""The bytes that are not the last UTF-8 byte of any whitespace character."""
SCAN_BYTES = 1 << 18


class WordBoundaries:
    """The safe split points of one tokenizer. An unrecognized type of tokenizer has none."""

    def __init__(self, tokenizer_config: dict[str, Any]) -> None:
        """Derive the split rules from `tokenizer_config`, the content of tokenizer.json."""
        added_tokens = [token for token in tokenizer_config["added_tokens"] if not token["special"]]
        whitespace, splits_at_punctuation = _get_split_rules(
            tokenizer_config, any(token["rstrip"] for token in added_tokens)
        )
        added_characters = set("".join(token["content"] for token in added_tokens))
        if any(token["single_word"] for token in added_tokens):
            added_characters.add("_")  # An underscore is not a word boundary for such tokens.
        self._is_boundary = np.zeros((256, 256), bool)  # Indexed by the bytes after and before the offset.
        self._is_boundary[np.ix_(list(whitespace), NON_WHITESPACE_BYTES)] = True
        if splits_at_punctuation:
            punctuation = [ord(character) for character in string.punctuation if character not in added_characters]
            self._is_boundary[np.ix_(punctuation, ALPHANUMERIC_BYTES)] = True
        self._is_fine_boundary = np.zeros_like(self._is_boundary)
        if splits_at_punctuation and _flatten_components(tokenizer_config["pre_tokenizer"])[0]["type"] != "ByteLevel":
            separators = [
                ord(character) for character in string.punctuation + " \n" if character not in added_characters
            ]
            self._is_fine_boundary[np.ix_(range(33, 127), separators)] = True
        first_words = [token["content"].split()[0] for token in added_tokens if re.search(r"\S\s", token["content"])]
        self._phrase_pattern = re.compile("|".join(rf"{re.escape(word)}\s" for word in first_words), re.IGNORECASE)

    @property
    def has_fine_boundaries(self) -> bool:
        """Whether a word can be split further, after its leading whitespace and punctuation."""
        return bool(self._is_fine_boundary.any())

    def find_offsets(
        self, texts: pa.LargeStringArray, data: NDArray[np.uint8], text_offsets: NDArray[np.int64], is_fine: bool
    ) -> NDArray[np.int64]:
        """Return the split offsets in `data`, the concatenated bytes of `texts`, including all `text_offsets`.

        With `is_fine`, `texts` are words, and the offsets are those within them.
        """
        is_boundary = self._is_fine_boundary if is_fine else self._is_boundary
        is_split = np.zeros(len(data) + 1, bool)
        for start in range(1, len(data), SCAN_BYTES):
            part = data[start - 1 : start + SCAN_BYTES].astype(np.uint16)
            is_split[start : start + len(part) - 1] = is_boundary.take(part[1:] << 8 | part[:-1])
        if self._phrase_pattern.pattern:  # A text that may contain a multi-word added token is not split.
            for index, text in enumerate(texts.to_pylist()):
                if self._phrase_pattern.search(text):
                    is_split[text_offsets[index] : text_offsets[index + 1]] = False
        is_split[text_offsets] = True
        return np.flatnonzero(is_split)


def _flatten_components(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component is None:
        return []
    children = component.get("normalizers", component.get("pretokenizers"))
    return [component] if children is None else [step for part in children for step in _flatten_components(part)]


def _get_split_rules(tokenizer_config: dict[str, Any], has_rstrip_token: bool) -> tuple[bytes, bool]:
    """Return the whitespace bytes before which the tokenizer always splits, and whether it does before punctuation."""
    normalizers = {step["type"] for step in _flatten_components(tokenizer_config["normalizer"])}
    pre_tokenizers = _flatten_components(tokenizer_config["pre_tokenizer"])
    first = pre_tokenizers[0] if pre_tokenizers else {"type": None}
    if first["type"] in WHITESPACE_SPLITTERS and all(step.get("prepend_scheme") != "first" for step in pre_tokenizers):
        if normalizers <= LOCAL_NORMALIZERS:
            return b" \n", first["type"] == "BertPreTokenizer"
        if normalizers == {"Precompiled"}:
            return b" ", False
    if has_rstrip_token:
        return b"", False
    if first["type"] == "ByteLevel" and first["use_regex"] and normalizers <= {"NFC"}:
        return (b" ", False) if first["add_prefix_space"] else (b" \n", True)
    if first["type"] == "Metaspace" and first["split"] and normalizers <= {"NFC", "NFKC", "Lowercase"}:
        return b" ", False
    return b"", False
