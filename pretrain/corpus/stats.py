"""Corpus statistics: counted by the workers, merged into stats.json, and summarized for the terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillroom.data.cleaning.cleaner import CleaningResult
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MalformedRow, SkippedRow, format_location
from stillroom.pretrain.corpus.removal_stats import RemovalStatistics

MALFORMED_ROW_REASON = "broken row"
SKIPPED_ROW_REASON = "totals row or unread sheet"
MAX_STORED_MALFORMED_ROWS = 1000
MAX_LOGGED_MALFORMED_ROWS = 10
PERCENTILES = (50, 90, 95, 99)
SUGGESTED_LENGTHS = [2**power for power in range(5, 14)]


@dataclass
class CorpusStatistics:
    """What was read, changed, dropped and kept in one part of a corpus."""

    counts: Counter[str] = field(default_factory=Counter)
    file_counts: Counter[str] = field(default_factory=Counter)
    change_counts: Counter[str] = field(default_factory=Counter)
    drop_counts: Counter[str] = field(default_factory=Counter)
    length_counts: Counter[int] = field(default_factory=Counter)
    removals: RemovalStatistics = field(default_factory=RemovalStatistics)
    malformed_rows: list[tuple[str, int, str]] = field(default_factory=list)
    """File name, line and message."""

    @classmethod
    def merge_all(cls, parts: Iterable["CorpusStatistics"]) -> "CorpusStatistics":
        """Return the sum of `parts`."""
        total = cls()
        for part in parts:
            total.merge_from(part)
        return total

    def merge_from(self, other: "CorpusStatistics") -> None:
        """Add the counts of `other`."""
        self.counts.update(other.counts)
        self.file_counts.update(other.file_counts)
        self.change_counts.update(other.change_counts)
        self.drop_counts.update(other.drop_counts)
        self.length_counts.update(other.length_counts)
        self.removals.merge_from(other.removals)
        self.malformed_rows = sorted(self.malformed_rows + other.malformed_rows)[:MAX_STORED_MALFORMED_ROWS]

    def add_malformed_row(self, file: InputFile, row: MalformedRow) -> None:
        """Count `row` of `file` as read and dropped."""
        self.counts["read"] += 1
        self.drop_counts[SKIPPED_ROW_REASON if isinstance(row, SkippedRow) else MALFORMED_ROW_REASON] += 1
        self.malformed_rows.append((file.name, row.line, f"{format_location(file, row.line)}: {row.reason}"))

    def add_cleaned_document(self, document: CleaningResult, file: InputFile, line: int) -> None:
        """Count what cleaning did to `document`, which starts at `line` of `file`."""
        self.removals.add_document(document, file, line)
        if document.removals:
            self.change_counts.update(removal.rule for removal in document.removals)
            self.counts["changed"] += 1
        if document.drop_reason:
            self.drop_counts[document.drop_reason] += 1

    def add_kept_documents(self, split: str, lengths: NDArray[np.int64], max_length: int) -> None:
        """Count documents of `split` with these `lengths` in tokens. Those above `max_length` are split in parts."""
        self.counts[split] += len(lengths)
        self.counts["split"] += int((lengths > max_length).sum())
        unique_lengths, counts = np.unique(lengths, return_counts=True)
        self.length_counts.update(dict(zip(unique_lengths.tolist(), counts.tolist(), strict=True)))

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of stats.json that each source has too."""
        counts = self.counts
        lengths, document_counts = np.array(sorted(self.length_counts.items())).T
        cumulative_fractions = np.cumsum(document_counts) / document_counts.sum()
        percentiles = {
            f"p{percent}": int(lengths[np.searchsorted(cumulative_fractions, percent / 100)]) for percent in PERCENTILES
        }
        counts_by_power = np.bincount(np.ceil(np.log2(lengths)).astype(int), document_counts)
        sufficient_lengths = [length for length in SUGGESTED_LENGTHS if length >= percentiles["p95"]]
        return {
            "files": _sort_counts(self.file_counts),
            "read": counts["read"],
            "kept": counts["train"] + counts["heldout"],
            "dropped": _sort_counts(self.drop_counts),
            "changed": counts["changed"],
            "changes": _sort_counts(self.change_counts),
            "removed": self.removals.to_dict(),
            "documents": {name: counts[name] for name in ("train", "heldout", "split")},
            "tokens": {name: counts[f"{name} tokens"] for name in ("text", "train", "heldout")},
            "lengths": {"min": int(lengths[0]), **percentiles, "max": int(lengths[-1])},
            "histogram": {str(1 << power): int(count) for power, count in enumerate(counts_by_power) if count},
            "suggested_max_length": min(sufficient_lengths, default=SUGGESTED_LENGTHS[-1]),
        }


def _sort_counts(counts: Counter[str]) -> dict[str, int]:
    positive = [(name, count) for name, count in counts.items() if count > 0]
    return dict(sorted(positive, key=lambda item: (-item[1], item[0])))


def format_counts(counts: dict[str, int]) -> str:
    """Format the non-zero `counts` as "name 1,234, other name 5"."""
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)


def describe_malformed_rows(statistics: CorpusStatistics) -> Iterator[str]:
    """Yield a log line for each of the first malformed rows in `statistics`."""
    for _, _, message in statistics.malformed_rows[:MAX_LOGGED_MALFORMED_ROWS]:
        yield f"Skipped {message}"
    total_count = statistics.drop_counts[MALFORMED_ROW_REASON] + statistics.drop_counts[SKIPPED_ROW_REASON]
    remaining_count = total_count - MAX_LOGGED_MALFORMED_ROWS
    if remaining_count > 0:
        yield f"Skipped {remaining_count:,} more rows: see broken_rows in stats.json"


def limit_suggested_length(stats: dict[str, Any], length_limit: int | None) -> dict[str, Any]:
    """Return `stats` with no `suggested_max_length` above the model's `length_limit`, if it has one."""
    limited = stats | {
        "suggested_max_length": min(stats["suggested_max_length"], length_limit or SUGGESTED_LENGTHS[-1])
    }
    if "sources" in stats:
        limited["sources"] = {
            name: limit_suggested_length(part, length_limit) for name, part in stats["sources"].items()
        }
    return limited


def describe_statistics(stats: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of a summary of `stats`, the content of stats.json."""
    yield f"Read {stats['read']:,} documents and kept {stats['kept']:,} (files: {format_counts(stats['files'])})"
    if stats["dropped"]:
        yield f"Dropped {sum(stats['dropped'].values()):,}: {format_counts(stats['dropped'])}"
    if stats["changes"]:
        yield f"Changed {stats['changed']:,}: {format_counts(stats['changes'])}"
    if removed := stats.get("removed"):  # Version 0.4.0 did not record it.
        character_counts = {rule: totals["characters"] for rule, totals in removed.items()}
        yield f"Characters removed: {format_counts(character_counts)}. stats.json lists the largest removals"
    for name, source in stats["sources"].items():
        label = f"{name} (weight {source['weight']:g})" if len(stats["sources"]) > 1 else "Tokens"
        tokens, heldout_count = source["tokens"], source["documents"]["heldout"]
        yield f"{label}: {tokens['train']:,} to train on, {tokens['heldout']:,} held out in {heldout_count:,} documents"
    tokenizer = stats["tokenizer"]
    if tokenizer["tokens_added"]:
        yield (
            f"Vocabulary: {tokenizer['size']:,} tokens, {tokenizer['tokens_added']:,} of them added; "
            f"tokens per word from {tokenizer['tokens_per_word_before']} to {tokenizer['tokens_per_word_after']}"
        )
    lengths = stats["lengths"]
    yield (
        f"Length in tokens: median {lengths['p50']:,}, 95% within {lengths['p95']:,}, longest {lengths['max']:,}. "
        f"max_length {stats['max_length']} splits {stats['documents']['split']:,} documents; "
        f"suggested: {stats['suggested_max_length']}"
    )
