"""The `vocabulary:` section of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from stillroom.common.errors import UserError
from stillroom.common.settings import Settings

TokenizerType = Literal["wordpiece", "bpe", "unigram", "bytes", "characters", "kmer"]
CHARACTER_LEVEL_TYPES = ("bytes", "characters", "kmer")


class VocabularySettings(Settings):
    """How the tokenizer is trained or extended."""

    terms: list[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]] = []
    """Words that each become one token, such as product names."""
    add: int = Field(0, ge=0, le=100_000)
    """How many more words to take from the corpus: those that save the most tokens."""
    min_documents: int = Field(10, ge=1)
    """A token is learned only from this many distinct documents. Lowering it lets rare names into the tokenizer."""
    kind: TokenizerType | None = None
    """For a new tokenizer. Default: `wordpiece` for BERT and ELECTRA, `unigram` for DeBERTa, else byte `bpe`."""
    size: int | None = Field(None, ge=300, le=1_000_000)
    """The maximum size of a tokenizer trained on the corpus. Default: follows the amount of text, up to 32,768."""
    k: int = Field(6, ge=2, le=12)
    """Letters in a token of kind `kmer`."""

    @model_validator(mode="after")
    def _check_keys_match_kind(self) -> Self:
        if self.kind in CHARACTER_LEVEL_TYPES and (self.terms or self.add):
            raise ValueError(f"a tokenizer of kind {self.kind} has no words, so it takes no `terms` and no `add`")
        if self.k != 6 and self.kind != "kmer":
            raise ValueError("k is for `kind: kmer`")
        return self

    def reject_training_keys(self, tokenizer: str) -> None:
        """Raise `UserError` if a key for training is set, although the pretrained `tokenizer` is used."""
        for key in ("kind", "size"):
            if getattr(self, key):
                raise UserError(
                    f"vocabulary.{key} is for a tokenizer trained on the corpus, not for that of {tokenizer}. "
                    "Remove the key, or use vocabulary.terms and vocabulary.add to extend it"
                )
