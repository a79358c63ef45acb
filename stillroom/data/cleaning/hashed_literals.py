"""Replaces the literal text of a regular expression with salted hashes, and restores it where a text contains it.

A literal that does not occur in a text cannot take part in a match. So the pattern in which the literals that do occur
are restored, and the others never match, finds exactly what the original pattern finds in that text.
"""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_LITERAL_LENGTH = 32
"""Longer literals are hashed in parts, which bounds the number of window lengths to search."""

_NEVER_MATCHES = r"(?:\b\B)"
# A hashed literal is a comment, so that the pattern is still a valid regular expression.
_HASHED_LITERAL = re.compile(
    re.escape(_NEVER_MATCHES)
    + r"\(\?#salt=(?P<salt>\w+) length=(?P<length>\d+) filter=(?P<filter>\d+)"
    + r" hash=(?P<hash>\w+) case=(?P<case>[\d:,-]*)\)"
)
_PATTERN_TOKEN = re.compile(
    r"""(?P<comment>\(\?\#[^)]*\))
      | (?P<literal>(?:\\[^A-Za-z0-9]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|[^\\\[(){|.^$*+?])(?![*+?{]))
      | \\(?:N\{[^}]*\}|x..|u.{4}|U.{8}|[0-9]{1,3}|.) | \[\^?\]?(?:\\.|[^\]\\])*\] | \{\d*,?\d*\}
      | \(\?(?:P<\w+>|P=\w+\)|\(\w+\)|<?[=!]|>|[a-zA-Z-]*[:)]) | .""",
    re.S | re.X,
)
_FILTER_MULTIPLIER = 0x9E3779B1
_FILTER_BITS = 16


def has_hashed_literals(pattern: str) -> bool:
    """Return whether `pattern` is a result of `hash_literals` that contains a hash."""
    return bool(_HASHED_LITERAL.search(pattern))


def hash_literals(pattern: str) -> str:
    """Return `pattern` without comments, and with each literal of two or more letters or digits hashed."""
    if has_hashed_literals(pattern):
        return pattern
    # The salt is derived from the pattern, so that the same settings always give the same file.
    salt = hashlib.blake2b(pattern.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()
    is_verbose = bool(re.search(r"\(\?[a-zA-Z]*x", pattern))
    parts: list[str] = []
    literal_tokens: list[str] = []
    for token in _PATTERN_TOKEN.finditer(pattern):
        is_literal = token["literal"] and not (is_verbose and _is_verbose_syntax(token))
        if is_literal:
            literal_tokens.append(token[0])
        elif not token["comment"]:
            parts += [_hash_literal(literal_tokens, salt), token[0]]
            literal_tokens = []
    return "".join([*parts, _hash_literal(literal_tokens, salt)])


def _is_verbose_syntax(token: re.Match[str]) -> bool:
    """Return whether, under `(?x)`, `token` is ignored or has a quantifier after whitespace."""
    return token[0].isspace() or token[0] == "#" or bool(re.compile(r"\s+[*+?{]").match(token.string, token.end()))


def _hash_literal(tokens: list[str], salt: str) -> str:
    literal = "".join(chr(int(token[2:], 16)) if len(token) > 2 else token[-1] for token in tokens)
    if sum(map(str.isalnum, literal)) < 2:
        return "".join(tokens)
    part_count = math.ceil(len(literal) / MAX_LITERAL_LENGTH)
    parts = [
        literal[index * len(literal) // part_count : (index + 1) * len(literal) // part_count]
        for index in range(part_count)
    ]
    return "".join(_format_hashed_literal(part, salt) for part in parts)


def _format_hashed_literal(literal: str, salt: str) -> str:
    folded = _fold_case(literal)
    case_offsets = ",".join(
        f"{index}:{ord(original) - ord(lower)}"
        for index, (original, lower) in enumerate(zip(literal, folded, strict=True))
        if original != lower
    )
    *_, (_, filters) = _iter_window_filters(folded, len(folded), salt)
    return (
        f"{_NEVER_MATCHES}(?#salt={salt} length={len(literal)} filter={filters[0]} "
        f"hash={_compute_hash(folded, salt)} case={case_offsets})"
    )


class HashedPattern:
    """A `pattern` that `hash_literals` returned."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        literals = list(_HASHED_LITERAL.finditer(pattern))
        self._salt = literals[0]["salt"]
        self._hashes = {literal["hash"] for literal in literals}
        self._filters_by_length: dict[int, list[int]] = defaultdict(list)
        for literal in literals:
            self._filters_by_length[int(literal["length"])].append(int(literal["filter"]))
        self._pattern_without_literals = self._substitute_literals({})

    def restore_pattern(self, text: str) -> str:
        """Return a regular expression that matches in `text` exactly as the original pattern does."""
        import numpy as np

        folded = _fold_case(text)
        literals_by_hash = {}
        for length, filters in _iter_window_filters(folded, max(self._filters_by_length), self._salt):
            if length in self._filters_by_length:
                starts = np.flatnonzero(np.isin(filters, self._filters_by_length[length]))
                for window in {folded[start : start + length] for start in starts.tolist()}:
                    if (digest := _compute_hash(window, self._salt)) in self._hashes:
                        literals_by_hash[digest] = window
        return self._substitute_literals(literals_by_hash) if literals_by_hash else self._pattern_without_literals

    def _substitute_literals(self, literals_by_hash: dict[str, str]) -> str:
        def restore_literal(match: re.Match[str]) -> str:
            if match["hash"] not in literals_by_hash:
                return _NEVER_MATCHES
            code_points = list(map(ord, literals_by_hash[match["hash"]]))
            for index, offset in re.findall(r"(\d+):(-?\d+)", match["case"]):
                code_points[int(index)] += int(offset)
            return re.escape("".join(map(chr, code_points)))

        return _HASHED_LITERAL.sub(restore_literal, self._pattern)


def _iter_window_filters(text: str, max_length: int, salt: str) -> Iterator[tuple[int, "NDArray[np.uint32]"]]:
    """For each length up to `max_length`, yield a 16-bit rolling hash of every window of `text` of that length."""
    import numpy as np  # Settings modules import this module, and must load quickly.

    code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    state = np.full(len(code_points), int(salt[:8], 16), np.uint32)
    for length in range(1, min(max_length, len(text)) + 1):
        state = (state[: len(text) - length + 1] ^ code_points[length - 1 :]) * np.uint32(_FILTER_MULTIPLIER)
        yield length, state >> (32 - _FILTER_BITS)


def _compute_hash(folded_literal: str, salt: str) -> str:
    data = folded_literal.encode("utf-8", "surrogatepass")
    return hashlib.blake2b(data, digest_size=16, salt=bytes.fromhex(salt)).hexdigest()


def _fold_case(text: str) -> str:
    """Return `text` in lowercase, with the same length, so that `(?i)` patterns find their literals."""
    return text.lower() if text.isascii() else "".join(map(_fold_character, text))


@lru_cache(1 << 14)
def _fold_character(character: str) -> str:
    uppercase = character.upper()
    return (uppercase if len(uppercase) == 1 else character).lower()[0]
