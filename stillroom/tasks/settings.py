"""The `task:` section of a recipe."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from stillroom.common.settings import OneOrMore
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.data.readers.settings import FileSettings, InputSettings
from stillroom.training.settings import Fraction, TrainingSettings

LabelType = Literal["one", "several", "number"]
Pooling = Literal["mean", "cls"]
SPLITS = ("train", "validation", "test")
TASK_SPECIFIC_KEYS = (
    "folds",
    "pair",
    "label_type",
    "separator",
    "names",
    "pooling",
    "abstain",
    "truncation",
    "hard_negatives",
)
"""The keys that only some task types accept. `types.validate_task_settings` checks them, and `kind`."""


class ExampleSettings(FileSettings):
    """How to read examples from a file."""

    text: OneOrMore | None = None
    """The column that holds the text, or several to join. Default: `text`; for `tag` also `tokens` or `words`."""
    pair: OneOrMore | None = None
    """The column or columns of a second text: a hypothesis for `classify`, otherwise what `text` should find."""
    label: OneOrMore | None = None
    """The label's column, or a 0/1 column for each label. In CoNLL, a column's number or CoNLL-U name."""
    separator: str | None = Field(None, min_length=1)
    """The separator between several labels in one cell. Default: `,`, `;` or `|`, if the cells are such lists."""
    names: list[str] | None = None
    """The names of the labels 0, 1, 2 and so on."""

    def to_input_settings(self, files: list[str]) -> InputSettings:
        """Return the settings that read `files` in this section's format and encoding."""
        return InputSettings(files=files, format=self.format, encoding=self.encoding)


class FinetuneSettings(TrainingSettings):
    """The training keys of the `task` section."""

    schedule: Literal["wsd", "linear", "cosine"] = "linear"
    """The learning-rate schedule after the warmup. Only `wsd` lets you lengthen a run later."""
    head_rate: PositiveFloat = 10
    """The multiplier of `learning_rate` for the task's output layer."""
    dropout: Fraction | None = None
    """Every dropout rate of the model. Default: the model's rates."""
    early_stopping: bool | None = None
    """End training once validation has stopped improving. Default: if no length is set and `schedule` is not `wsd`."""
    fit_head: bool | None = None
    """Fit a classifier's new output layer on the frozen encoder before step 1. Default: for a pretrained model."""
    hard_negatives: int | None = Field(None, ge=0, le=31)
    """How many similar but wrong texts are mined for each pair. Default: 3 for `embed` and `rerank`."""

    @model_validator(mode="after")
    def _validate_early_stopping(self) -> Self:
        if self.early_stopping and self.schedule == "wsd":
            raise ValueError("`early_stopping` needs the `linear` or `cosine` schedule: a `wsd` run can be lengthened")
        return self


class TaskSettings(FinetuneSettings, ExampleSettings):
    """The `task` section."""

    kind: str
    """The task type: `classify`, `tag`, `embed`, `rerank` or `answer`."""
    train: OneOrMore | None = None
    """The examples: files, directories or globs, as for `corpus.files`."""
    validation: OneOrMore | None = None
    """Examples on which the best checkpoint is chosen. Default: 5% of `train`, from 32 to 2,000."""
    test: OneOrMore | None = None
    """Examples that only the report sees. Default: 10% of `train`, up to 10,000."""
    folds: int | None = Field(None, ge=0, le=20)
    """[Cross-validation](tasks.md#few-labels) replaces the missing splits; 0 disables it. Default: 3 for few labels."""
    drop_labels: OneOrMore | None = None
    """With `update_from`: the labels to retire, with their examples and output rows."""
    replay: NonNegativeFloat | None = None
    """With `update_from`: the number of earlier examples to [replay](updating.md) per new one. Default: 1 to 3."""
    label_type: LabelType | None = None
    """Whether an example has `one` label, `several`, or a `number`. Default: inferred from the labels."""
    merge_labels: bool = True
    """Merge labels that differ only in letter case or spacing, under the most frequent spelling."""
    balance: bool = True
    """[Repeat the examples of rare labels](tasks.md#rare-labels) in training, so that the model learns them."""
    metric: str | None = None
    """The validation metric, or `loss`, that chooses the checkpoint. Default: [the primary one](tasks.md#training)."""
    max_length: int | None = Field(None, ge=16)
    """The maximum tokens in an input. Default: up to 512 (`answer`: 384); [less](tasks.md#long-texts) if enough."""
    truncation: Literal["end", "middle"] | None = None
    """The part of a longer text that is dropped. Default: the `middle` for a new classifier of single texts."""
    pooling: Pooling | None = None
    """How `embed` pools token states into one vector. Default: the model's pooling, or `mean`."""
    abstain: bool | None = None
    """Whether `answer` may predict that there is no answer. Default: if some of the examples have none."""
    finetune: bool = True
    """`false` uses `model`, which is already fine-tuned for this task, unchanged as the teacher."""
    cleaning: CleaningSettings | None = None
    """How texts are cleaned, in training and in use. Default: as the corpus is."""

    @model_validator(mode="after")
    def _validate_train_files(self) -> Self:
        if self.finetune and not self.train:
            raise ValueError("`train` is missing: name the files with your examples")
        if self.folds == 1:
            raise ValueError("`folds` must be at least 2, or 0 to hold out fixed splits")
        if self.folds and not self.finetune:
            raise ValueError("`folds` has no effect with `finetune: false`")
        return self

    def get_sources(self) -> dict[str, InputSettings]:
        """Return the files of each split that has any."""
        return {split: self.to_input_settings(files) for split in SPLITS if (files := getattr(self, split))}

    def map_files(self, function: Callable[[str], str]) -> Self:
        """Return a copy with `function` applied to each file pattern."""
        patterns = {split: list(map(function, source.files)) for split, source in self.get_sources().items()}
        return self.model_copy(update=patterns)
