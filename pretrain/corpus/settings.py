"""The `corpus:` section of a recipe."""

import re
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.data.readers.settings import InputSettings

DOMAIN_SOURCE = "domain"
REPLAY_SOURCE = "replay"
DEFAULT_SOURCE_WEIGHT = 0.2


class SourceSettings(InputSettings):
    """An additional source of text, and its weight in the training mixture."""

    weight: float = Field(DEFAULT_SOURCE_WEIGHT, gt=0, lt=1)
    """This source's fraction of the training tokens. `corpus.files` gets the remainder."""

    @model_validator(mode="before")
    @classmethod
    def _expand_files_shorthand(cls, value: Any) -> Any:
        return {"files": value} if isinstance(value, str | list) else value


class CorpusSettings(CleaningSettings, InputSettings):
    """The input files of the corpus stage, and how they are cleaned, deduplicated and split."""

    max_length: int | None = Field(None, ge=8)
    """Tokens in a sequence; longer documents are split. Default: 512, or the model's limit if that is lower."""
    heldout: float | None = Field(None, gt=0, le=0.5)
    """The fraction of each source's documents held out for evaluation. Default: 0.03, but at most 8 MB of text."""
    deduplicate: Literal["near", "exact", False] = "near"
    """Drop `near` and exact duplicates, only `exact`, or none (`false`). Copies of held-out text are always dropped."""
    replay: SourceSettings | None = None
    """General text to mix in, which limits forgetting: files, or a section with the keys of a source."""
    sources: dict[str, SourceSettings] = Field({})
    """More sources by name. Each is mixed in by its weight and evaluated separately."""

    @field_validator("deduplicate", mode="before")
    @classmethod
    def _map_true_to_near(cls, value: Any) -> Any:
        return "near" if value is True else value

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        for name in self.sources:
            if name == DOMAIN_SOURCE or (name == REPLAY_SOURCE and self.replay):
                reserved_key = "files" if name == DOMAIN_SOURCE else name
                raise ValueError(f"the source name {name} is reserved for corpus.{reserved_key}")
            if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
                raise ValueError(f"the source name {name!r} must be up to 40 letters, digits, _ and -")
        if self.get_source_weights()[DOMAIN_SOURCE] < 1e-9:
            raise ValueError("the weights of replay and sources must sum to less than 1: corpus.files gets the rest")
        return self

    def get_sources(self) -> dict[str, InputSettings]:
        """Return all sources by name. Of two duplicates, the one in the earlier source is kept."""
        return {DOMAIN_SOURCE: self, **self._get_additional_sources()}

    def get_source_weights(self) -> dict[str, float]:
        """Return each source's fraction of the training tokens, by name."""
        others = {name: source.weight for name, source in self._get_additional_sources().items()}
        return {DOMAIN_SOURCE: 1 - sum(others.values()), **others}

    def map_files(self, function: Callable[[str], str]) -> Self:
        """Return a copy with `function` applied to every file pattern of every source."""

        def map_source(source: Any) -> Any:
            return source.model_copy(update={"files": [function(pattern) for pattern in source.files]})

        update: dict[str, Any] = {"files": map_source(self).files}
        if self.replay:
            update["replay"] = map_source(self.replay)
        if self.sources:
            update["sources"] = {name: map_source(source) for name, source in self.sources.items()}
        return self.model_copy(update=update)

    def _get_additional_sources(self) -> dict[str, SourceSettings]:
        sources = dict(sorted(self.sources.items()))
        if self.replay:
            sources[REPLAY_SOURCE] = self.replay
        return sources
