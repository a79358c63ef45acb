"""Decides whether a task has so few labels that cross-validation replaces its held-out splits."""

from collections.abc import Collection, Sequence

from stillroom.tasks.examples import Example
from stillroom.tasks.splitting import get_test_size, get_validation_size

DEFAULT_FOLD_COUNT = 3
"""Each fold trains one more teacher, so the default is the smallest count whose models see most of the examples."""
MAX_HELD_OUT_FRACTION = 0.15
MIN_EXAMPLES_PER_LABEL = 20
"""Below this, a test split has at most one example of a typical label."""
MAX_EXAMPLES = 2000
NO_FOLD = -1
"""The fold index of an example that every model trains on."""


def get_default_fold_count(examples: Sequence[Example], missing_splits: Collection[str]) -> int:
    """Return the number of folds for the training `examples`, or 0 to hold the `missing_splits` out of them."""
    if not 0 < len(examples) <= MAX_EXAMPLES:
        return 0
    held_out_count = get_test_size(len(examples)) if "test" in missing_splits else 0
    if "validation" in missing_splits:
        held_out_count += get_validation_size(len(examples) - held_out_count)
    label_count = len({name for example in examples for name in example.label_names})
    has_small_labels = "test" in missing_splits and len(examples) < MIN_EXAMPLES_PER_LABEL * label_count
    is_costly = held_out_count > MAX_HELD_OUT_FRACTION * len(examples)
    return DEFAULT_FOLD_COUNT if is_costly or has_small_labels else 0
