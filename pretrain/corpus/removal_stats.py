"""How much text each cleaning rule removed, and where its largest removals are."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stillroom.data.cleaning.cleaner import CleaningResult
from stillroom.data.cleaning.removals import Removal, mask_excerpt
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import format_location

MAX_LARGEST_REMOVALS = 5


class _LargeRemoval(NamedTuple):
    """Sorts largest first, then by position, so that the result is independent of the order of processing."""

    negated_character_count: int
    file_name: str
    line: int
    location: str
    excerpt: str


@dataclass
class _RuleTotals:
    document_count: int = 0
    character_count: int = 0
    largest: list[_LargeRemoval] = field(default_factory=list)


@dataclass
class RemovalStatistics:
    """Totals by cleaning rule. They hold masked excerpts only."""

    _totals: defaultdict[str, _RuleTotals] = field(default_factory=lambda: defaultdict(_RuleTotals))

    def add_document(self, document: CleaningResult, file: InputFile, line: int) -> None:
        """Count what cleaning removed from `document`, which starts at `line` of `file`."""
        removals = document.removals
        if document.drop_reason and document.text:
            removals = [*removals, Removal(f"junk: {document.drop_reason}", len(document.text))]
        for rule in {removal.rule for removal in removals}:
            self._totals[rule].document_count += 1
        for rule, character_count, excerpt in removals:
            totals = self._totals[rule]
            totals.character_count += character_count
            rank = (-character_count, file.name, line)
            if len(totals.largest) < MAX_LARGEST_REMOVALS or rank <= totals.largest[-1][:3]:
                insort(totals.largest, _LargeRemoval(*rank, format_location(file, line), mask_excerpt(excerpt)))
                del totals.largest[MAX_LARGEST_REMOVALS:]

    def merge_from(self, other: "RemovalStatistics") -> None:
        """Add the totals of `other`."""
        for rule, other_totals in other._totals.items():
            totals = self._totals[rule]
            totals.document_count += other_totals.document_count
            totals.character_count += other_totals.character_count
            totals.largest = sorted(totals.largest + other_totals.largest)[:MAX_LARGEST_REMOVALS]

    def to_dict(self) -> dict[str, Any]:
        """Return the `removed` entry of stats.json, with the rule that removed the most characters first."""
        return {
            rule: {
                "documents": totals.document_count,
                "characters": totals.character_count,
                "largest": [
                    {"characters": -item.negated_character_count, "location": item.location, "excerpt": item.excerpt}
                    for item in totals.largest
                ],
            }
            for rule, totals in sorted(self._totals.items(), key=lambda item: (-item[1].character_count, item[0]))
        }


def describe_removals(removed: Mapping[str, Any], max_examples: int) -> Iterator[str]:
    """Yield a line for each rule in `removed`, as `to_dict` returns it, and for its `max_examples` largest removals."""
    for rule, totals in removed.items():
        noun = "document" if totals["documents"] == 1 else "documents"
        yield f"{rule}: {totals['characters']:,} characters in {totals['documents']:,} {noun}"
        for removal in totals["largest"][:max_examples]:
            excerpt = f": {removal['excerpt']}" if removal["excerpt"] else ""
            yield f"  {removal['characters']:,} characters at {removal['location']}{excerpt}"
