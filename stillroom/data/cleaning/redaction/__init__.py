"""Finds personal data and secrets in text. docs/redaction.md describes the rules."""

from stillroom.data.cleaning.redaction.redactor import Redactor

__all__ = ["Redactor"]
