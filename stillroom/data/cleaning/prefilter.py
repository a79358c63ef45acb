"""A fast test of which slower steps could match in a text."""

from collections.abc import Iterable

import re2


class Prefilter:
    """Searches for all RE2 `patterns` in one linear pass, many times faster than a single Python pattern."""

    def __init__(self, patterns: Iterable[str]) -> None:
        options = re2.Options()
        options.max_mem = 32 << 20
        self._pattern_set = re2.Set.SearchSet(options)
        for pattern in patterns:
            self._pattern_set.Add(pattern)
        self._pattern_set.Compile()

    def match_patterns(self, text: str) -> list[int]:
        """Return the indices of the patterns that match somewhere in `text`."""
        return self._pattern_set.Match(text.encode("utf-8", "surrogatepass")) or []
