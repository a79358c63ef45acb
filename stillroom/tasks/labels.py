"""The base classes of label parsers, and the parser of tags and spans. A task type selects its parser."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, override

from stillroom.common.errors import UserError
from stillroom.data.readers.rows import format_column_names
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.label_cells import INTEGRAL_DECIMAL, normalize_spelling
from stillroom.tasks.settings import LabelType, TaskSettings
from stillroom.tasks.tagging import OUTSIDE_TAG, is_entity_scheme, list_span_names, tags_to_word_spans

MAX_LABELS = 50_000


@dataclass
class LabelParser:
    """The parser for a reader whose labels are already final."""

    settings: TaskSettings
    model_config: TaskConfig | None
    """The task of the recipe's model, if that is already fine-tuned for this task type."""
    notes: list[str]
    """Messages for the user are appended to this."""
    label_type: LabelType = "one"
    allows_unknown_labels: bool = False
    """Whether the files may have labels that a model without fine-tuning lacks, as in an evaluation."""
    is_update: bool = False
    """Whether the model keeps its labels and their spellings, and the files may add labels."""

    def parse_splits(self, splits: dict[str, list[Example]]) -> None:
        """Replace the raw labels in `splits`."""

    def get_label_names(self, example: Example) -> list[str]:
        """Return the label names that occur in the parsed `example`."""
        return []

    def list_known_names(self) -> list[str]:
        """Return the label names, in the form of `get_label_names`, that the model keeps whatever the files have."""
        return self.model_config.labels if self.model_config and (self.is_update or not self.settings.finetune) else []

    def get_model_labels(self, train: list[Example]) -> list[str]:
        """Return the names of the model's outputs, given the parsed `train` examples."""
        return self.model_config.labels if self.model_config else []


class NamedLabelParser(LabelParser, ABC):
    """Infers the label format from the first split that has labels, and merges spelling variants of names."""

    _has_decimal_names = False
    """Whether names such as 2.1 occur, beside which 2.0 is not a misspelling of 2."""

    @abstractmethod
    def _infer_format(self, examples: list[Example]) -> None: ...

    @abstractmethod
    def _parse_label(self, example: Example) -> Any: ...

    @abstractmethod
    def _build_model_labels(self, names: list[str], example_count: int) -> list[str]: ...

    @override
    def parse_splits(self, splits: dict[str, list[Example]]) -> None:
        labelled = ([example for example in examples if example.label is not None] for examples in splits.values())
        self._infer_format(next(filter(None, labelled), []))
        for examples in splits.values():
            examples[:] = [
                example if example.label is None else example._replace(label=self._parse_label(example))
                for example in examples
            ]
        if self.label_type != "number":
            self._merge_spellings(splits)

    @override
    def get_model_labels(self, train: list[Example]) -> list[str]:
        """Return the labels for `train`. A model that already has them keeps their order, and therefore its head."""
        existing = super().get_model_labels(train)
        if not self.settings.finetune:
            return existing
        if self.label_type == "number":
            return existing if self.is_update else (self.settings.label or ["value"])[:1]
        names = {name for example in train for name in self.get_label_names(example)}
        if self.is_update:
            names = names.union(self.list_known_names()).difference(self.settings.drop_labels or ())
            labels = self._build_model_labels(sorted(names), len(train) + len(existing))
            indices = {label: index for index, label in enumerate(existing)}
            return sorted(labels, key=lambda label: indices.get(label, len(existing)))
        labels = self._build_model_labels(sorted(names), len(train))
        by_spelling = {normalize_spelling(label): label for label in labels}
        existing_spellings = [normalize_spelling(label) for label in existing]
        if len(existing) == len(labels) == len(by_spelling) and by_spelling.keys() == set(existing_spellings):
            return [by_spelling[spelling] for spelling in existing_spellings]
        return labels

    def _check_label_count(self, labels: list[str]) -> None:
        min_count = 1 if self.label_type == "several" else 2
        if not min_count <= len(labels) <= MAX_LABELS:
            raise UserError(f"A task needs {min_count} to {MAX_LABELS:,} labels, and task.train has {len(labels):,}")

    @property
    def _fixed_labels(self) -> list[str]:
        """The labels of a model that is used without fine-tuning."""
        return self.model_config.labels if self.model_config and not self.settings.finetune else []

    def _resolve_name(self, label: str) -> str:
        """Map an index to its name. A spreadsheet or pandas may have turned the label 3 into 3.0."""
        match, known_labels = INTEGRAL_DECIMAL.fullmatch(label), super().list_known_names()
        if match and label not in known_labels and (match[1] in known_labels or not self._has_decimal_names):
            label = match[1]
        names = self.settings.names
        if not names and label not in self._fixed_labels:
            names = self._fixed_labels
            is_index = label.isdecimal() and int(label) < len(names) and not any(map(str.isdecimal, names))
            if self.allows_unknown_labels and not is_index:
                return label
        if names and label.isdecimal():
            if int(label) >= len(names):
                raise UserError(f"There is a label {label}, but only {len(names)} names: {format_column_names(names)}")
            return names[int(label)]
        return label

    def _merge_spellings(self, splits: dict[str, list[Example]]) -> None:
        """The model's spelling takes precedence, and then the most frequent one of the earliest split."""
        fixed_names = self.list_known_names()
        names = list(fixed_names)
        for examples in splits.values():
            counts = Counter(name for example in examples for name in self.get_label_names(example))
            names += [name for name, _ in counts.most_common()]
        groups: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys(names):
            groups[normalize_spelling(name)].append(name)
        merged = {name: group[0] if self.settings.merge_labels else name for group in groups.values() for name in group}
        if variants := [" = ".join(map(repr, group)) for group in groups.values() if len(group) > 1]:
            action = "are taken as one" if self.settings.merge_labels else "are kept apart"
            self.notes.append(
                f"Labels that differ only in case, spacing or typography {action}: {format_truncated_list(variants)}"
            )
            for examples in splits.values():
                examples[:] = [example._replace(label=_rename_label(example.label, merged)) for example in examples]
        unknown = sorted(set(merged.values()) - set(fixed_names))
        if fixed_names and unknown and not (self.allows_unknown_labels or self.is_update):
            raise UserError(
                f"The model has no label {format_truncated_list(map(repr, unknown))}. "
                f"Its labels are {format_column_names(fixed_names)}"
            )


class SpanLabelParser(NamedLabelParser):
    """Parses a tag per word, or character spans, into (start, end, name) spans."""

    _has_entity_labels = True

    @override
    def get_label_names(self, example: Example) -> list[str]:
        return [span[2] for span in example.label or ()]

    @override
    def _infer_format(self, examples: list[Example]) -> None:
        tags = {self._resolve_name(tag) for example in examples if example.words for tag in example.label}
        if tags and all(map(str.isdecimal, tags)):
            raise UserError("The tags are numbers. Give their names in task.names, such as [O, B-PER, I-PER]")
        self._has_entity_labels = is_entity_scheme(super().list_known_names() if self.is_update else tags)

    @override
    def _parse_label(self, example: Example) -> list[tuple[int, int, str]]:
        if example.words is None:
            return [(start, end, name.strip()) for start, end, name in example.label]
        spans = tags_to_word_spans([self._resolve_name(tag) for tag in example.label], self._has_entity_labels)
        return [(example.words[first][0], example.words[stop - 1][1], name) for first, stop, name in spans]

    @override
    def list_known_names(self) -> list[str]:
        return list_span_names(super().list_known_names())

    @override
    def _build_model_labels(self, names: list[str], example_count: int) -> list[str]:
        if self._has_entity_labels:
            names = [OUTSIDE_TAG, *(f"{prefix}-{name}" for name in names for prefix in "BI")]
        self._check_label_count(names)
        return names


def format_truncated_list(items: Iterable[str], max_count: int = 20) -> str:
    """Join the first `max_count` of `items` with commas, and state how many more there are."""
    items = list(items)
    listing = ", ".join(item[:120] for item in items[:max_count])
    return f"{listing} and {len(items) - max_count:,} more" if len(items) > max_count else listing


def _rename_label(label: Any, new_names: dict[str, str]) -> Any:
    """`label` is None, a name, a list of names or a list of spans."""
    if not isinstance(label, list):
        return new_names.get(label)
    renamed = (new_names[item] if isinstance(item, str) else (*item[:2], new_names[item[2]]) for item in label)
    return list(dict.fromkeys(renamed))
