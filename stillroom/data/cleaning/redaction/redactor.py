"""Applies the built-in rules and the recipe's patterns to a text."""

import re
from collections.abc import Sequence
from functools import cache

from stillroom.data.cleaning.prefilter import Prefilter
from stillroom.data.cleaning.redaction import (
    caseless_names,
    identifiers,
    keys,
    names,
    network_addresses,
    passwords,
    payment_numbers,
    phone_numbers,
    street_addresses,
)
from stillroom.data.cleaning.redaction.custom_patterns import CustomPattern
from stillroom.data.cleaning.redaction.normalization import NormalizedText
from stillroom.data.cleaning.redaction.spans import MASK_CHARACTER, RedactionRule
from stillroom.data.cleaning.settings import RedactSettings

type Value = tuple[int, int, str]
"""The start offset, end offset and type of a value to redact."""

RULE_GROUPS = [
    [
        *keys.RULES,
        *passwords.RULES,
        *network_addresses.EMAIL_RULES,
        *payment_numbers.RULES,
        *network_addresses.IP_RULES,
    ],
    [*identifiers.RULES, *phone_numbers.RULES],
    [*street_addresses.RULES, *names.RULES, *caseless_names.RULES],
]
"""Each group has one prefilter: a single automaton for all rules would exceed RE2's state cache.

If two rules find the same span, the type that occurs first here is reported.
"""

_LINE_BLOCK = re.compile(r"(?:[^\n]++\n*+){1,6}")


class Redactor:
    """Finds the values that `settings` selects for redaction."""

    def __init__(self, settings: RedactSettings) -> None:
        groups = [tuple(rule for rule in group if rule.value_type not in settings.keep) for group in RULE_GROUPS]
        self._rule_groups = [(rules, _build_prefilter(rules)) for rules in groups if rules]
        self._custom_patterns = [CustomPattern(name, pattern) for name, pattern in settings.patterns.items()]
        self._value_types = list(
            dict.fromkeys([*settings.patterns, *(rule.value_type for rules in groups for rule in rules)])
        )
        self.placeholders = [f"[{value_type}]" for value_type in self._value_types]
        self._placeholder_pattern = re.compile(rf"\[(?:{'|'.join(self._value_types)})\]")

    def find_values(self, text: str) -> list[Value]:
        """Return the sorted, disjoint values in `text`. Overlapping matches are merged, so no part of one remains."""
        candidates = self._find_candidates(text)
        if len(candidates) < 2:
            return candidates
        candidates.sort(key=lambda value: (value[0], -value[1], self._value_types.index(value[2])))
        values = candidates[:1]
        for start, end, value_type in candidates[1:]:
            previous_start, previous_end, previous_type = values[-1]
            if start < previous_end:
                values[-1] = (previous_start, max(previous_end, end), previous_type)
            else:
                values.append((start, end, value_type))
        return values

    def _find_candidates(self, original: str) -> list[Value]:
        normalized = NormalizedText(original)
        text = normalized.text
        candidates = self._find_custom_values(text) if text != original else []
        if "[" in text:
            text = self._placeholder_pattern.sub(lambda match: MASK_CHARACTER * len(match[0]), text)
        for rules, prefilter in self._rule_groups:
            if rule_indices := prefilter.match_patterns(text):
                candidates += _apply_rules(text, rules, rule_indices, prefilter)
        if len(text) != len(original):
            candidates = [
                (*normalized.get_original_span(start, end), value_type) for start, end, value_type in candidates
            ]
        return candidates + self._find_custom_values(original)

    def _find_custom_values(self, text: str) -> list[Value]:
        return [(*span, pattern.name) for pattern in self._custom_patterns for span in pattern.find_spans(text)]


@cache
def _build_prefilter(rules: tuple[RedactionRule, ...]) -> Prefilter:
    """Return a prefilter that all redactors share, because RE2 builds its automaton gradually during searches."""
    return Prefilter(rule.prefilter_pattern for rule in rules)


def _apply_rules(
    text: str, rules: Sequence[RedactionRule], rule_indices: list[int], prefilter: Prefilter
) -> list[Value]:
    """Run the `rules` at `rule_indices` on `text`. Per-line rules search only lines that `prefilter` matches."""
    line_rule_indices = {index for index in rule_indices if rules[index].is_per_line} if "\n" in text else set()
    searches = [(rules[index], 0, len(text)) for index in rule_indices if index not in line_rule_indices]
    for block in _LINE_BLOCK.finditer(text) if line_rule_indices else ():
        if len(block[0]) < len(text) and line_rule_indices.isdisjoint(prefilter.match_patterns(block[0])):
            continue
        start = block.start()
        for line in block[0].split("\n"):
            for index in prefilter.match_patterns(line) if line else ():
                if index in line_rule_indices:
                    searches.append((rules[index], start, start + len(line)))
            start += len(line) + 1
    return [(*span, rule.value_type) for rule, start, end in searches for span in rule.find_spans(text, start, end)]
