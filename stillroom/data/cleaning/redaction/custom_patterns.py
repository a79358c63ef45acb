"""Runs the recipe's regular expressions, with a timeout so that none can hang a worker."""

import re
import time
from functools import lru_cache
from typing import Any

import re2
import regex

from stillroom.common.errors import UserError
from stillroom.data.cleaning.hashed_literals import HashedPattern, has_hashed_literals
from stillroom.data.cleaning.redaction.spans import Spans

TIMEOUT_SECONDS_PER_DOCUMENT = 5.0
TIMEOUT_SECONDS_PER_CHARACTER = 1e-5

_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{,(?=\d+\})", re.S)
_UNICODE_CLASSES = {r"\w": r"\pL\pN_", r"\d": r"\p{Nd}", r"\s": r"\s\pZ"}


class CustomPattern:
    """The regular expression `pattern` from `redact.patterns.<name>`, with clear or hashed literals."""

    def __init__(self, name: str, pattern: str) -> None:
        self.name = name
        self._pattern = pattern
        self._hashed_pattern = HashedPattern(pattern) if has_hashed_literals(pattern) else None

    def find_spans(self, text: str) -> Spans:
        """Yield the non-empty matches in `text`, or raise `UserError` if the search times out."""
        compiled = _compile_pattern(
            self._hashed_pattern.restore_pattern(text) if self._hashed_pattern else self._pattern
        )
        timeout = TIMEOUT_SECONDS_PER_DOCUMENT + TIMEOUT_SECONDS_PER_CHARACTER * len(text)
        deadline = time.process_time() + timeout
        options = {"timeout": timeout} if isinstance(compiled, regex.Pattern) else {}
        try:
            for match in compiled.finditer(text, **options):
                if time.process_time() > deadline:
                    raise TimeoutError
                if match.end() > match.start():
                    yield match.span()
        except TimeoutError:
            raise UserError(
                f"The pattern redact.patterns.{self.name} timed out after {timeout:.0f} s on a document of "
                f"{len(text):,} characters. Bound its quantifiers, for example {{1,40}} instead of +"
            ) from None


@lru_cache(256)
def _compile_pattern(pattern: str) -> Any:
    """Compile with RE2, which runs in linear time, unless `pattern` needs a feature that only `regex` has."""
    # In RE2, `\b` is ASCII-only, and `\W` inside a class has no Unicode equivalent.
    needs_unicode_boundary = not pattern.isascii() and re.search(r"\\b(?!\\B)", pattern)
    if needs_unicode_boundary or re.search(r"\[[^\]]*\\W", pattern):
        return regex.compile(pattern)
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(_ESCAPE_OR_CLASS.sub(_translate_to_re2, pattern), options)
    except re2.error:
        return regex.compile(pattern)


def _translate_to_re2(match: re.Match[str]) -> str:
    """Return the RE2 syntax that means what the matched escape, class or quantifier means in Python."""
    token = match[0]
    if token.startswith("["):
        return re.sub(r"\\.", lambda escape: _UNICODE_CLASSES.get(escape[0], escape[0]), token)
    if token.lower() in _UNICODE_CLASSES:
        negation = "^" if token.isupper() else ""
        return f"[{negation}{_UNICODE_CLASSES[token.lower()]}]"
    return "{0," if token == "{," else token
