"""Holding out training examples, independently of their order and of the seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable

import xxhash

from stillroom.data.overlap import normalize_text
from stillroom.tasks.examples import Example


def get_validation_size(example_count: int) -> int:
    """Return 5% of `example_count`, from 32 to 2,000, but at most 20% and at least 1."""
    return max(min(example_count // 20, 2000), min(example_count // 5, 32), 1)


def get_test_size(example_count: int) -> int:
    """Return 10% of `example_count`, from 1 to 10,000."""
    return max(min(example_count // 10, 10_000), 1)


def split_examples(
    examples: list[Example], size: int, get_key: Callable[[Example], str], get_stratum: Callable[[Example], str | None]
) -> tuple[list[Example], list[Example]]:
    """Return the remaining examples and the held-out ones.

    Args:
        examples: The examples to split.
        size: The approximate number to hold out.
        get_key: Examples with the same normalized key, such as duplicates or questions on one passage, stay together.
        get_stratum: Each stratum is held out in proportion to its size, and keeps at least one remaining example.
    """
    totals = Counter(map(get_stratum, examples))
    quotas = {stratum: math.ceil(total * size / len(examples)) for stratum, total in totals.items()}
    held_out_counts: Counter[str | None] = Counter()
    held_out: set[int] = set()
    for group in _group_examples(examples, get_key):
        counts = Counter(get_stratum(examples[index]) for index in group)
        is_within_quota = all(held_out_counts[stratum] < quotas[stratum] for stratum in counts)
        leaves_examples = all(held_out_counts[stratum] + count < totals[stratum] for stratum, count in counts.items())
        if is_within_quota and leaves_examples and len(group) <= max(2 * size, 20):
            held_out_counts.update(counts)
            held_out.update(group)
            if len(held_out) >= size:
                break
    remaining = [example for index, example in enumerate(examples) if index not in held_out]
    return remaining, [examples[index] for index in sorted(held_out)]


def assign_folds(
    examples: list[Example],
    fold_count: int,
    get_key: Callable[[Example], str],
    get_stratum: Callable[[Example], str | None],
) -> list[int]:
    """Return the index, below `fold_count`, of the fold that holds out each of `examples`.

    Examples with the same normalized `get_key` share a fold, and each `get_stratum` is spread evenly over the folds.
    """
    folds, fold_sizes = [0] * len(examples), [0] * fold_count
    stratum_sizes: dict[str | None, list[int]] = defaultdict(lambda: [0] * fold_count)
    for group in sorted(_group_examples(examples, get_key), key=len, reverse=True):
        sizes = stratum_sizes[min((get_stratum(examples[index]) for index in group), key=str)]
        _, _, fold = min(zip(sizes, fold_sizes, range(fold_count), strict=True))
        sizes[fold] += len(group)
        fold_sizes[fold] += len(group)
        for index in group:
            folds[index] = fold
    return folds


def get_single_label(example: Example) -> str | None:
    """Return the label of `example` if it is one name, by which splits are stratified."""
    return example.label if isinstance(example.label, str) else None


def _group_examples(examples: list[Example], get_key: Callable[[Example], str]) -> list[list[int]]:
    """Return the indices of the examples of each normalized key, in the order of the keys' hashes."""
    groups: dict[int, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        groups[xxhash.xxh3_64_intdigest(normalize_text(get_key(example)).encode())].append(index)
    return [groups[key] for key in sorted(groups)]
