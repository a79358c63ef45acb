"""The per-token properties of a vocabulary that masking needs."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.common.writing_systems import UNSPACED_CHARACTERS

# In a script without spaces, each token counts as a word.
WORD_BOUNDARY = re.compile(rf"[\s{UNSPACED_CHARACTERS}]")
SENTENCE_ENDS = (".", "?", "!", "\n", "。", "？", "！")


class VocabularyInfo:
    """Boolean arrays, indexed by token id, for one tokenizer."""

    def __init__(self, tokenizer_directory: Path) -> None:
        """Load the tokenizer in `tokenizer_directory`."""
        self.tokenizer = Tokenizer.from_file(str(tokenizer_directory / "tokenizer.json"))
        config = (StoragePath.parse(tokenizer_directory) / "tokenizer_config.json").read_json()
        self._mask_id: int | None = self.tokenizer.token_to_id(config["mask_token"]) if "mask_token" in config else None
        self.size: int = max(self.tokenizer.get_vocab().values()) + 1
        self.is_special = np.zeros(self.size, bool)
        for token_id, token in self.tokenizer.get_added_tokens_decoder().items():
            self.is_special[token_id] = token.special
        if self._mask_id is not None:
            self.is_special[self._mask_id] = True
        self.regular_ids = np.flatnonzero(~self.is_special)

    @property
    def mask_id(self) -> int:
        """The id of the mask token. Raises `UserError` if the tokenizer has none."""
        if self._mask_id is None:
            raise UserError("The tokenizer has no mask token, so it cannot train a masked language model")
        return self._mask_id

    @cached_property
    def is_sentence_end(self) -> NDArray[np.bool_]:
        """Whether each token ends with sentence-final punctuation or a line break."""
        tokens = self.tokenizer.decode_batch([[token_id] for token_id in range(self.size)])
        return np.array([token.rstrip(" ").endswith(SENTENCE_ENDS) for token in tokens])

    @cached_property
    def word_continuation_masks(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Whether each token can share a word with the one on its left, and with the one on its right."""
        model, ids = self.tokenizer.model, range(self.size)
        if isinstance(model, models.WordPiece) and model.continuing_subword_prefix:
            prefix = model.continuing_subword_prefix
            joins_left = [(self.tokenizer.id_to_token(token_id) or "").startswith(prefix) for token_id in ids]
            return np.array(joins_left) & ~self.is_special, ~self.is_special
        # Decoders drop a leading space, so each token is decoded after the mask token.
        mask_length = len(self.tokenizer.decode([self.mask_id], skip_special_tokens=False))
        decoded_texts = self.tokenizer.decode_batch(
            [[self.mask_id, token_id] for token_id in ids], skip_special_tokens=False
        )
        joins_left = [not WORD_BOUNDARY.match(text[mask_length:]) for text in decoded_texts]
        joins_right = [text[mask_length:] == " " or not WORD_BOUNDARY.match(text[-1]) for text in decoded_texts]
        return np.array(joins_left) & ~self.is_special, np.array(joins_right) & ~self.is_special
