"""The part of a task type that reads, cleans, validates and splits labelled files.

The server imports this module, so the file readers are imported only inside methods.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import RedactionType
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.cross_validation import get_default_fold_count
from stillroom.tasks.examples import Example
from stillroom.tasks.labelled_names import ENTITY_TYPES, find_labelled_types
from stillroom.tasks.settings import SPLITS, TaskSettings
from stillroom.tasks.splitting import assign_folds, get_single_label, get_test_size, get_validation_size, split_examples

if TYPE_CHECKING:
    from stillroom.data.readers.input_file import InputFile
    from stillroom.data.readers.rows import MalformedRow
    from stillroom.tasks.labels import LabelParser

Splits = dict[str, list[Example]]


class DatasetBuilder(ABC):
    """Builds the splits of one `task` section. A task type subclasses it and implements at least `read_file`.

    Args:
        settings: The `task` section.
        cleaner: Cleans the texts.
        model_config: The task of the recipe's model, if that is already fine-tuned for this task type.
    """

    setting_keys: ClassVar[tuple[str, ...]] = ()
    """The members of `settings.TASK_SPECIFIC_KEYS` that this task type accepts."""
    reports_empty_label_lists: ClassVar[bool] = True
    """Whether examples whose label is an empty list are unusual enough for a note."""
    has_span_labels: ClassVar[bool] = False
    """Whether a label is a list of (start, end, name) spans of the passage, which may point at names."""

    def __init__(self, settings: TaskSettings, cleaner: Cleaner, model_config: TaskConfig | None) -> None:
        self.settings, self.cleaner, self.model_config = settings, cleaner, model_config
        self.notes: list[str] = []
        """Messages for the user about the files."""
        self.unredacted_types: list[RedactionType] = []
        """The types that `read_splits` left in the texts because the labels point at them."""
        self.has_earlier_labels = False
        """Whether this is an update of a run whose examples were more than plain texts."""
        self.group_names: dict[int, str] = {}
        """The label that `finalize_splits` replaced by each group index in the training split."""
        self.label_parser = self.create_label_parser()

    @abstractmethod
    def read_file(self, file: "InputFile") -> "Iterable[Example | MalformedRow]":
        """Return the examples in `file`, with labels in the form that the label parser expects."""

    def create_label_parser(self) -> "LabelParser":
        """Return the parser of the labels from `read_file`. The default leaves them unchanged."""
        from stillroom.tasks.labels import LabelParser

        return LabelParser(self.settings, self.model_config, self.notes)

    def clean_example(self, example: Example) -> Example:
        """Clean `example` after its label is parsed. The default is for a `read_file` that cleans the texts itself."""
        return example

    def has_text(self, example: Example) -> bool:
        """Return whether the cleaned `example` has the text that the task needs."""
        return all(text.strip() for text in example.texts)

    def get_split_key(self, example: Example) -> str:
        """Return the text of `example` by which related examples are kept in the same split."""
        return example.text

    def finalize_splits(self, splits: Splits) -> Splits:
        """Return `splits`, which include `unlabelled`, in the form that is stored and encoded."""
        return splits

    def restore_splits(
        self, splits: Splits, is_plain: bool, group_names: dict[int, str], new_examples: list[Example]
    ) -> Splits:
        """Undo `finalize_splits` for the stored `splits` of a run that is updated with `new_examples`.

        `is_plain` and `group_names` are those of that run's `TaskDataset`.
        """
        return splits

    def get_config_fields(self, splits: Splits) -> dict[str, Any]:
        """Return the task-specific `TaskConfig` fields for the final `splits`."""
        return {}

    @classmethod
    def get_source_texts(cls, example: Example, config: TaskConfig, is_plain: bool) -> tuple[str, ...]:
        """Return the texts of `example` that came from the user's file, and not from `finalize_splits`.

        `config` and `is_plain` are those of the `TaskDataset`.
        """
        return example.texts

    def read_splits(self, keep_locations: bool = False) -> Splits:
        """Return the examples in the files of each split, cleaned and with parsed labels.

        They have a `location` only with `keep_locations`.
        """
        from stillroom.tasks.readers.example_reader import read_examples

        splits: Splits = {}
        for name, source in self.settings.get_sources().items():
            splits[name], notes = read_examples(source, self.read_file, keep_locations)
            self.notes += notes
        self.label_parser.parse_splits(splits)
        if self.has_span_labels and self.cleaner.settings.redact:
            self._keep_labelled_types(splits)
        for name, examples in splits.items():
            splits[name] = list(filter(self.has_text, map(self.clean_example, examples)))
            if empty_count := len(examples) - len(splits[name]):
                self.notes.append(f"{empty_count:,} rows of task.{name} have no text and are left out")
        return {name: splits.get(name, []) for name in SPLITS}

    def read_labelled_splits(self) -> tuple[Splits, list[Example]]:
        """Return the labelled examples in the files of each split, and the unlabelled ones of the training files."""
        splits = self.read_splits()
        splits["train"], unlabelled = self.separate_unlabelled("train", splits["train"])
        for name in ("validation", "test"):
            splits[name], _ = self.separate_unlabelled(name, splits[name])
        if self.settings.finetune and not splits["train"]:
            raise UserError("No example of task.train has both a text and a label")
        return splits, unlabelled

    def _keep_labelled_types(self, splits: Splits) -> None:
        if self.settings.finetune:
            examples = (example for examples in splits.values() for example in examples)
            self.unredacted_types, reason = find_labelled_types(self.cleaner, examples), "the labels point at them"
        else:
            self.unredacted_types, reason = list(ENTITY_TYPES), "the model may have been trained to mark them"
        if self.unredacted_types:
            self.cleaner = Cleaner(self.cleaner.settings.with_kept_types(self.unredacted_types))
            value_types = " and ".join(
                {"NAME": "names", "ADDRESS": "addresses"}[value_type] for value_type in self.unredacted_types
            )
            self.notes.append(f"The examples and the model's input keep {value_types} unredacted, because {reason}")

    def separate_unlabelled(self, name: str, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        """Divide the `examples` of the split `name` into those to train or score on, and the unlabelled ones."""
        unlabelled = [example for example in examples if example.label is None]
        if unlabelled:
            consequence = "only distillation uses them" if name == "train" else "they are left out"
            self.notes.append(f"{len(unlabelled):,} rows of task.{name} have an empty label; {consequence}")
        if self.reports_empty_label_lists and (empty_count := sum(example.label == [] for example in examples)):
            self.notes.append(f"{empty_count:,} rows of task.{name} have an empty label, which counts as having none")
        return [example for example in examples if example.label is not None], unlabelled

    def split_training_examples(self, splits: Splits, missing_splits: list[str]) -> list[int]:
        """Move training examples of `splits` into its `missing_splits`, or cross-validate instead.

        Returns:
            The fold of each training example, or an empty list without cross-validation.
        """
        settings, fold_count = self.settings, self.settings.folds
        if fold_count is None and settings.finetune and "folds" in self.setting_keys:
            fold_count = get_default_fold_count(splits["train"], missing_splits)
        if fold_count and not missing_splits:
            self.notes.append("task.folds has no effect, because the task has validation and test examples")
        elif fold_count:
            folds = assign_folds(splits["train"], fold_count, self.get_split_key, get_single_label)
            if len(set(folds)) < fold_count:
                raise UserError(f"task.train has too few distinct texts for {fold_count} folds. Add more")
            return folds
        for name, get_size in (("test", get_test_size), ("validation", get_validation_size)):
            if name not in missing_splits or not splits["train"]:
                continue
            size = get_size(len(splits["train"]))
            splits["train"], splits[name] = split_examples(splits["train"], size, self.get_split_key, get_single_label)
            if not splits[name]:
                raise UserError(f"task.train has too few distinct texts to hold some out. Add more, or set task.{name}")
        return []

    def note_unseen_labels(self, splits: Splits) -> None:
        """Add a note for the labels in the held-out `splits` that no training example has."""
        from stillroom.tasks.labels import format_truncated_list

        get_names = self.label_parser.get_label_names
        trained = {label for example in splits["train"] for label in get_names(example)}
        for name in ("validation", "test"):
            unseen = Counter(label for example in splits[name] for label in get_names(example) if label not in trained)
            if unseen:
                listing = format_truncated_list(f"{label!r} ({count:,})" for label, count in unseen.most_common())
                self.notes.append(f"Labels that only the {name} examples have, so no model can learn them: {listing}")
