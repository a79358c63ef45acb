"""Recovers the texts and labels from which `pairing.build_pairs` made a stored run's pairs, for an update."""

from collections import Counter

from stillroom.common.writing_systems import SPACED_WORD
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example

MIN_MATCHED_FRACTION = 0.6
"""A label names a group if at least this fraction of its examples is classified into the group."""


def restore_labelled_texts(splits: dict[str, list[Example]], group_names: dict[int, str]) -> dict[str, list[Example]]:
    """Return the labelled text of each pair in `splits`. The groups of the training split have `group_names`."""
    training_texts = {example.text for example in splits["train"]}

    def is_excerpt_pair(example: Example) -> bool:
        return example.passage not in training_texts and _get_words(example.text) <= _get_words(example.passage)

    # A held-out text's partner is a training text with its label.
    names_by_text = {
        example.passage if is_excerpt_pair(example) else example.text: group_names.get(example.label)
        or f"group {example.label}"
        for example in splits["train"]
    }
    restored: dict[str, list[Example]] = {name: [] for name in splits}
    for name, examples in splits.items():
        for example in examples:
            is_own_passage = is_excerpt_pair(example) and (name == "train" or example.passage not in names_by_text)
            label = names_by_text.get(example.passage, f"{name} group {example.label}")
            restored[name].append(Example(example.passage if is_own_passage else example.text, label=label))
    return restored


def infer_group_names(training_pairs: list[Example], new_examples: list[Example]) -> dict[int, str]:
    """Name the groups of `training_pairs` by the labels of similar `new_examples`. Version 0.4.0 stored no names."""
    from stillroom.tasks.tfidf import predict_labels

    if not new_examples:
        return {}
    grouped = [Example(example.text, label=str(example.label)) for example in training_pairs]
    predictions = predict_labels(TaskConfig(kind="", max_length=0), grouped, new_examples)
    totals = Counter(example.label for example in new_examples)
    matches = Counter(
        (int(prediction["label"]), example.label) for prediction, example in zip(predictions, new_examples, strict=True)
    )
    names: dict[int, str] = {}
    for group, label in sorted(matches, key=lambda match: (matches[match] / totals[match[1]], matches[match])):
        if matches[group, label] >= MIN_MATCHED_FRACTION * totals[label]:
            names[group] = label  # a later match is a closer one
    return names


def _get_words(text: str) -> set[str]:
    return {word.strip() for word in SPACED_WORD.findall(text)}
