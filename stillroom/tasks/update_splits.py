"""Joins an update's new examples to the splits of the earlier run. A text never moves from one split to another."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import orjson

from stillroom.common.errors import UserError
from stillroom.data.overlap import normalize_text
from stillroom.tasks.examples import Example
from stillroom.tasks.settings import SPLITS
from stillroom.tasks.splitting import get_single_label, split_examples

Splits = dict[str, list[Example]]

HELD_OUT_DIVISORS = {"test": 10, "validation": 20}
"""One in so many new examples is held out. The earlier examples make a minimum size unnecessary."""
MAX_HELD_OUT = {"test": 10_000, "validation": 2000}
MIN_EXAMPLES_TO_TEST_NEW_LABELS = 5


@dataclass
class UpdateSplitter:
    """Assigns the examples of `new` to splits, given the `earlier` ones. Both are modified in place."""

    new: Splits
    earlier: Splits
    get_split_key: Callable[[Example], str]
    notes: list[str]
    anchored: list[Example] = field(default_factory=list, init=False)
    """New training examples on a text that the earlier model was trained on, so that they cannot be held out."""

    def reconcile_examples(self) -> None:
        """Leave in `new["train"]` only the examples on texts that the earlier run did not have."""
        for name in SPLITS:
            if not self._has_same_label_form(self.new[name], self.earlier[name]):
                raise UserError(
                    f"The examples of task.{name} and those of `update_from` have different forms of label. "
                    "An update needs the earlier run's form"
                )
        self._drop_repeated_examples()
        self._route_known_texts()
        replaced_count = 0
        for name in SPLITS:
            replacements = set(map(_get_input_key, self.new[name] + (self.anchored if name == "train" else [])))
            kept = [example for example in self.earlier[name] if _get_input_key(example) not in replacements]
            replaced_count += len(self.earlier[name]) - len(kept)
            self.earlier[name] = kept
        if replaced_count:
            self.notes.append(f"{replaced_count:,} earlier examples get the label that the new files give their text")

    def hold_out_examples(self, names: Iterable[str], known_labels: Collection[str]) -> None:
        """Move new training examples into the splits `names`. Labels that are not `known_labels` get their share."""
        known = set(known_labels)
        keys = {self._get_key(example) for example in self.new["train"] if not known.issuperset(example.label_names)}
        novel = [example for example in self.new["train"] if self._get_key(example) in keys]
        familiar = [example for example in self.new["train"] if self._get_key(example) not in keys]
        for name in names:
            if self._has_same_label_form(novel + familiar, self.earlier[name]):
                min_size = int(name == "test" and len(novel) >= MIN_EXAMPLES_TO_TEST_NEW_LABELS)
                novel, familiar = self._hold_out(novel, name, min_size), self._hold_out(familiar, name, 0)
        self.new["train"] = novel + familiar

    def join_splits(self) -> Splits:
        """Return the earlier examples of each split, followed by the new ones."""
        new = self.new | {"train": self.anchored + self.new["train"]}
        return {name: self.earlier[name] + new[name] for name in SPLITS}

    def _hold_out(self, examples: list[Example], name: str, min_size: int) -> list[Example]:
        size = max(min(len(examples) // HELD_OUT_DIVISORS[name], MAX_HELD_OUT[name]), min_size)
        if not size:
            return examples
        remaining, held_out = split_examples(examples, size, self.get_split_key, get_single_label)
        self.new[name] += held_out
        return remaining

    def _drop_repeated_examples(self) -> None:
        known = {name: set(map(_get_example_key, self.earlier[name])) for name in SPLITS}
        known["train"] |= known["validation"] | known["test"]
        for name in SPLITS:
            examples = [example for example in self.new[name] if _get_example_key(example) not in known[name]]
            if repeated_count := len(self.new[name]) - len(examples):
                self.notes.append(f"{repeated_count:,} rows of task.{name} are already in the earlier run")
            self.new[name] = examples

    def _route_known_texts(self) -> None:
        split_by_key = {self._get_key(example): name for name in SPLITS for example in self.earlier[name]}
        moved: Splits = {name: [] for name in SPLITS}
        for name, destinations in (("train", SPLITS), ("validation", ("test",))):
            remaining: list[Example] = []
            for example in self.new[name]:
                destination = split_by_key.get(self._get_key(example), "")
                (moved[destination] if destination in destinations else remaining).append(example)
            self.new[name] = remaining
        self.anchored = moved.pop("train")
        for name, examples in moved.items():
            if examples:
                self.notes.append(f"{len(examples):,} new rows have an earlier {name} text, so no model trains on them")
            if self._has_same_label_form(examples, self.earlier[name]):
                self.new[name] += examples

    def _get_key(self, example: Example) -> str:
        return normalize_text(self.get_split_key(example))

    @staticmethod
    def _has_same_label_form(first: list[Example], second: list[Example]) -> bool:
        return not (first and second) or type(first[0].label) is type(second[0].label)


def drop_labels(examples: list[Example], names: Collection[str]) -> list[Example]:
    """Remove the labels `names` from `examples`. An example whose single label is one of them is left out."""
    kept = []
    for example in examples:
        if isinstance(example.label, list):
            items = [item for item in example.label if (item if isinstance(item, str) else item[2]) not in names]
            kept.append(example._replace(label=items))
        elif example.label not in names:
            kept.append(example)
    return kept


def _get_input_key(example: Example) -> tuple[str, ...]:
    return tuple(map(normalize_text, example.texts))


def _get_example_key(example: Example) -> tuple[tuple[str, ...], bytes]:
    label = sorted(example.label) if isinstance(example.label, list) else example.label
    return _get_input_key(example), orjson.dumps(label)
