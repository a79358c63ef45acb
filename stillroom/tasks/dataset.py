"""`TaskDataset`: a task's splits and configuration, and their stored form."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import orjson

from stillroom.common.storage import StoragePath
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings, RedactionType
from stillroom.data.overlap import TextIndex, normalize_text
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.dataset_builder import DatasetBuilder, Splits
from stillroom.tasks.examples import Example
from stillroom.tasks.settings import SPLITS, TaskSettings
from stillroom.tasks.types import get_trainable_task_class

ALL_SPLITS = (*SPLITS, "unlabelled")


def write_examples(file: StoragePath, examples: Iterable[Example]) -> None:
    """Write `examples` to `file` as JSON Lines, each as an array of its text, pair, label and words.

    Any `unchecked_labels` follow those.
    """
    rows = (
        (example.text, example.pair, example.label, example.words, *example.unchecked_labels) for example in examples
    )
    with file.stage_for_write() as path, path.open("wb") as stream:
        stream.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)


def load_examples(file: StoragePath) -> list[Example]:
    """Read a `file` that `write_examples` wrote."""
    rows = map(orjson.loads, file.read_bytes().splitlines())
    return [Example(text, pair, label, words, unchecked_labels=tuple(rest)) for text, pair, label, words, *rest in rows]


@dataclass
class TaskDataset:
    """The cleaned examples of a task, by split."""

    config: TaskConfig
    train: list[Example]
    validation: list[Example]
    test: list[Example]
    unlabelled: list[Example]
    notes: list[str]
    """Messages for the user about the files."""
    is_plain: bool
    """Whether the files held texts with no label and no pair."""
    unredacted_types: list[RedactionType] | None = None
    """The types that are not redacted because span labels point at them; None if stored before names were redacted."""
    folds: list[int] = field(default_factory=list)
    """With cross-validation, the index of the fold that holds out each training example."""
    group_names: dict[int, str] = field(default_factory=dict)
    """The label behind each group index of the training examples, where labelled texts were made into pairs."""
    earlier_sizes: dict[str, int] = field(default_factory=dict)
    """In an update, the number of examples at the start of each split that come from the earlier run."""

    @classmethod
    def from_settings(
        cls, settings: TaskSettings, cleaner: Cleaner, max_length: int, model_config: TaskConfig | None
    ) -> "TaskDataset":
        """Read the files of a `task` section.

        Args:
            settings: The `task` section.
            cleaner: Cleans the texts.
            max_length: The maximum number of tokens in a window.
            model_config: The task of the recipe's model, if that is already fine-tuned for this task type.
        """
        builder = get_trainable_task_class(settings.kind).dataset_builder(settings, cleaner, model_config)
        splits, unlabelled = builder.read_labelled_splits()
        labels = builder.label_parser.get_model_labels(splits["train"])
        folds = builder.split_training_examples(splits, [name for name in ("test", "validation") if not splits[name]])
        return cls.from_splits(builder, splits | {"unlabelled": unlabelled}, labels, max_length, folds)

    @classmethod
    def from_splits(
        cls, builder: DatasetBuilder, splits: Splits, labels: list[str], max_length: int, folds: list[int]
    ) -> "TaskDataset":
        """Finalize the `splits` that `builder` read, for a model with `labels` and windows of `max_length` tokens.

        `folds` is the value of that field.
        """
        settings = builder.settings
        task_class = get_trainable_task_class(settings.kind)
        if settings.finetune:
            builder.note_unseen_labels(splits)
        is_plain = not settings.pair and all(example.label is None for example in splits["train"] + splits["test"])
        splits = builder.finalize_splits(splits)
        config_fields = {
            "kind": task_class.kind,
            "variant": task_class.variant,
            "max_length": max_length,
            "labels": labels,
            "label_type": builder.label_parser.label_type,
            "text": settings.text,
            "pair": settings.pair,
        }
        config = TaskConfig.model_validate(config_fields | builder.get_config_fields(splits))
        dataset = cls(
            config,
            train=splits["train"],
            validation=splits["validation"],
            test=splits["test"],
            unlabelled=splits["unlabelled"],
            notes=builder.notes,
            is_plain=is_plain,
            unredacted_types=builder.unredacted_types,
            folds=folds,
            group_names=builder.group_names,
        )
        if overlap_count := sum(dataset.is_in_training):
            dataset.notes.append(f"{overlap_count:,} of the {len(dataset.test):,} test texts also occur in training")
        return dataset

    @property
    def fold_count(self) -> int:
        """The number of folds, or 0 without cross-validation."""
        return max(self.folds, default=-1) + 1

    def select_fold(self, fold_index: int) -> "TaskDataset":
        """Return the dataset in which the examples of the fold `fold_index` form the missing held-out splits."""
        held_out = [example for example, fold in zip(self.train, self.folds, strict=True) if fold == fold_index]
        train = [example for example, fold in zip(self.train, self.folds, strict=True) if fold != fold_index]
        return replace(self, train=train, validation=self.validation or held_out, test=self.test or held_out, folds=[])

    @cached_property
    def is_in_training(self) -> list[bool]:
        """For each test example, whether a training example has the same normalized text."""
        keys = [self._get_overlap_key(example) for example in self.test]
        shared_keys = set(keys).intersection(map(self._get_overlap_key, self.train))
        return [key in shared_keys for key in keys]

    def _get_overlap_key(self, example: Example) -> str:
        return " ".join(map(normalize_text, self._get_source_texts(example)))

    def _get_source_texts(self, example: Example) -> tuple[str, ...]:
        builder_class = get_trainable_task_class(self.config.variant or self.config.kind).dataset_builder
        return builder_class.get_source_texts(example, self.config, self.is_plain)

    def build_text_set(self, examples: list[Example]) -> TextIndex:
        """Index the texts that must be excluded from unlabelled text for `examples` to remain unseen."""
        texts = [text for example in examples for text in self._get_source_texts(example)]
        if self.unredacted_types:  # The corpus has placeholders where these texts have names.
            cleaner = Cleaner(CleaningSettings())
            texts = [cleaner.clean_text(text).text for text in texts]
        return TextIndex(texts)

    @property
    def split_sizes(self) -> dict[str, int]:
        """The number of examples in each split."""
        return {split: len(getattr(self, split)) for split in ALL_SPLITS}

    def describe(self) -> list[str]:
        """Return a summary line and the notes."""
        sizes = ", ".join(f"{size:,} {split}" for split, size in self.split_sizes.items() if size)
        label_count = f"; {len(self.config.labels):,} labels" if self.config.labels else ""
        label_summaries = {
            "one": label_count,
            "several": f"{label_count}, several to a text",
            "number": "; the labels are numbers",
        }
        lines = [f"Examples: {sizes or 'none'}{label_summaries[self.config.label_type]}"]
        if self.earlier_sizes:
            counts = {split: len(getattr(self, split)) - size for split, size in self.earlier_sizes.items()}
            lines.append(f"New in this update: {', '.join(f'{count:,} {split}' for split, count in counts.items())}")
        if self.folds:
            replaced = " and ".join(split for split in ("validation", "test") if not getattr(self, split))
            lines.append(
                f"The final model trains on every example, and {self.fold_count}-fold cross-validation replaces the "
                f"{replaced} examples. task.folds: 0 holds them out instead, which is faster"
            )
        return [*lines, *self.notes]

    def save(self, directory: StoragePath) -> None:
        """Write the dataset into `directory`. task.json is written last, and marks it as complete."""
        for split in ALL_SPLITS:
            write_examples(directory / f"{split}.jsonl", getattr(self, split))
        record = {
            "spec": self.config.to_dict(),
            "notes": self.notes,
            "is_plain": self.is_plain,
            "unredacted_kinds": self.unredacted_types,
            "folds": self.folds,
            "group_names": list(self.group_names.items()),
            "earlier_sizes": self.earlier_sizes,
        }
        (directory / "task.json").write_json(record)

    @classmethod
    def load(cls, directory: StoragePath) -> "TaskDataset":
        """Read the dataset that `save` wrote into `directory`."""
        record = (directory / "task.json").read_json()
        splits = {split: load_examples(directory / f"{split}.jsonl") for split in ALL_SPLITS}
        return cls(
            TaskConfig(**record["spec"]),
            train=splits["train"],
            validation=splits["validation"],
            test=splits["test"],
            unlabelled=splits["unlabelled"],
            notes=record["notes"],
            is_plain=record["is_plain"],
            unredacted_types=record.get("unredacted_kinds"),
            folds=record.get("folds", []),
            group_names=dict(record.get("group_names", [])),
            earlier_sizes=record.get("earlier_sizes", {}),
        )
