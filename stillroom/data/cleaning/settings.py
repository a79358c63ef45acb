"""The recipe keys that control how each document is cleaned."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any, Literal, Self

from pydantic import (
    SerializationInfo,
    SerializerFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from stillroom.common.settings import Settings
from stillroom.data.cleaning.hashed_literals import hash_literals

RedactionType = Literal["NAME", "ADDRESS", "ID", "EMAIL", "PHONE", "CARD", "IBAN", "IP", "SECRET"]

MAX_SUFFIXED_NAME_LENGTH = 36
"""Leaves room for a suffix within the 40 characters of a pattern's name."""
SHARED_OUTPUT_CONTEXT = {"should_hash_literals": True}
"""The `model_dump` context for settings that are written to a model, a bundle, a card or a tracker."""


class RedactSettings(Settings):
    """Which values redaction replaces."""

    patterns: dict[str, str] = {}
    """Additional regular expressions by name: `SERIAL: '\\d{3}-\\d{8}'` replaces each match with `[SERIAL]`."""
    keep: list[RedactionType] = []
    """Built-in types to leave in the text: NAME, ADDRESS, ID, EMAIL, PHONE, CARD, IBAN, IP or SECRET."""

    @model_validator(mode="before")
    @classmethod
    def _drop_null_keys(cls, values: Any) -> Any:
        """YAML reads a key without a value as null, which selects its default."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    @field_validator("patterns")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, str]) -> dict[str, str]:
        for name, pattern in patterns.items():
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", name):
                raise ValueError(f"the name {name!r} must be up to 40 letters, digits, _ or -, such as SERIAL")
            if name.upper() in ("CLS", "SEP", "PAD", "MASK", "UNK"):
                raise ValueError(f"[{name}] is a special token of the model: choose another name")
            try:
                compiled = re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise ValueError(f"{name} is not a regular expression: {error}") from None
            if compiled.fullmatch(""):
                raise ValueError(f"{name} matches the empty string: it must require at least one character")
        return patterns

    @field_serializer("patterns")
    def _serialize_patterns(self, patterns: dict[str, str], info: SerializationInfo) -> dict[str, str]:
        if info.context != SHARED_OUTPUT_CONTEXT:
            return patterns
        return {name: hash_literals(pattern) for name, pattern in patterns.items()}


class CleaningSettings(Settings):
    """The cleaning steps that are applied to each document."""

    html: bool = True
    """Convert an HTML document to its text. Text that only mentions or quotes tags is unchanged."""
    mail: bool = True
    """Remove a mail's headers, quoted replies, signature and boilerplate."""
    redact: RedactSettings | None = RedactSettings()
    """Replace personal data with placeholders such as `[EMAIL]`. Only `false` turns it off."""
    drop_junk: bool = True
    """Drop documents with no letter or digit, and those that are binary, Base64 or one repeated character."""

    @field_validator("redact", mode="before")
    @classmethod
    def _parse_redact_switch(cls, value: Any) -> Any:
        """Map `false` to None, and both `true` and a key without a value to the defaults."""
        if value is False:
            return None
        return {} if value is None or value is True else value

    @field_serializer("redact", mode="wrap")
    def _serialize_redact_switch(self, value: RedactSettings | None, handler: SerializerFunctionWrapHandler) -> Any:
        return False if value is None else handler(value)

    def adapt_to_format(self, file_format: str | None) -> Self:
        """Return the settings for `file_format`: code is neither HTML nor mail, and FASTA has no personal data."""
        update: dict[str, Any] = {"html": False, "mail": False} if file_format in ("code", "fasta") else {}
        if file_format == "fasta" and self.redact == RedactSettings():
            update["redact"] = None
        return self.model_copy(update=update)

    def with_patterns_from(self, other: "CleaningSettings") -> Self:
        """Return a copy that also applies the `redact.patterns` of `other`, unless redaction is off here.

        If both have different patterns under one name, that of `other` gets a numeric suffix, as in `SERIAL_2`.
        """
        if self.redact is None or other.redact is None:
            return self
        patterns = other.redact.patterns | self.redact.patterns
        for name, pattern in other.redact.patterns.items():
            if patterns[name] != pattern:
                candidates = (f"{name[:MAX_SUFFIXED_NAME_LENGTH]}_{index}" for index in count(2))
                patterns[next(candidate for candidate in candidates if candidate not in patterns)] = pattern
        redact = self.redact.model_copy(update={"patterns": patterns})
        return self.model_copy(update={"redact": redact})

    def with_kept_types(self, value_types: Iterable[RedactionType]) -> Self:
        """Return a copy that also leaves values of `value_types` in the text."""
        if self.redact is None:
            return self
        redact = self.redact.model_copy(update={"keep": list(dict.fromkeys([*self.redact.keep, *value_types]))})
        return self.model_copy(update={"redact": redact})
