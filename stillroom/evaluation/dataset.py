"""Reads the examples of an evaluation once, so that every model is scored on the same ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import override

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MalformedRow
from stillroom.evaluation.settings import DataOptions
from stillroom.inference.records import JoinedCells, join_cells
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.dataset_builder import DatasetBuilder
from stillroom.tasks.examples import Example
from stillroom.tasks.label_cells import normalize_spelling
from stillroom.tasks.readers.example_reader import read_examples
from stillroom.tasks.readers.tables import read_table_examples
from stillroom.tasks.settings import ExampleSettings, TaskSettings
from stillroom.tasks.splitting import assign_folds, get_single_label
from stillroom.tasks.task import TrainableTask


class _CellPreservingCleaner(Cleaner):
    """Leaves the cells of a table as they are, for each model to clean as it does in production."""

    @override
    def clean_and_join(self, cells: Sequence[str]) -> str:
        return join_cells(cells)


@dataclass
class LabelledFiles:
    """The rows of the evaluation files, with parsed labels and with locations."""

    builder: DatasetBuilder
    rows: list[Example]

    @classmethod
    def from_options(cls, options: DataOptions, tasks: Sequence[TrainableTask], cleaner: Cleaner) -> "LabelledFiles":
        """Read the files of `options` for the models of `tasks`, whose labels get the same spelling.

        `cleaner` is applied only to plain documents, in which a secret can span several examples.
        """
        task, model_config = tasks[-1], _merge_model_labels(tasks)
        builder_class = task.dataset_builder
        for key in ("pair", "names", "separator"):
            if getattr(options, key) and key not in builder_class.setting_keys:
                raise UserError(f"--{key} does not apply to a model of the kind `{task.config.kind}`")
        settings = TaskSettings(
            kind=task.config.variant or task.config.kind,
            test=options.files,
            finetune=False,
            label_type=task.config.label_type if "label_type" in builder_class.setting_keys else None,
            merge_labels=len(set(map(normalize_spelling, model_config.labels))) == len(model_config.labels),
            **{key: getattr(options, key) for key in ("text", "pair", "label", "names", "separator", "encoding")},
        )
        cleaning = CleaningSettings(redact=False) if builder_class.has_span_labels else cleaner.settings
        builder = builder_class(settings, _CellPreservingCleaner(cleaning), model_config)
        builder.label_parser.allows_unknown_labels = True
        return cls(builder, builder.read_splits(keep_locations=True)["test"])

    def select_examples(self, task: TrainableTask) -> list[Example]:
        """Return the rows that can be scored, in the form that `task` scores, and with their locations."""
        examples, _ = self.builder.separate_unlabelled("test", self.rows)
        if not examples:
            raise UserError("No row of --data has both a text and a label. If the labels are in a column, set --label")
        documents: list[Example] = []
        if task.is_bi_encoder and examples[0].pair is None and examples[0].label is not None:
            # A text that was both a query and a document would find itself.
            folds = assign_folds(examples, 2, self.builder.get_split_key, get_single_label)
            documents = [example for example, fold in zip(examples, folds, strict=True) if fold == 1]
            examples = [example for example, fold in zip(examples, folds, strict=True) if fold == 0]
            self.builder.notes.append("Half of the texts are queries, which must find one of the rest with their label")
        splits = {"train": documents, "validation": [], "test": examples, "unlabelled": []}
        final_examples = self.builder.finalize_splits(splits)["test"]
        located = [final._replace(location=row.location) for final, row in zip(final_examples, examples, strict=False)]
        return located + final_examples[len(examples) :]  # the task may have added some, such as negatives

    @property
    def notes(self) -> list[str]:
        """Messages for the user about the files."""
        return [note.replace("task.test", "--data") for note in self.builder.notes]


def _merge_model_labels(tasks: Sequence[TrainableTask]) -> TaskConfig:
    """Give the later model's labels the first one's spelling, and return a configuration with the labels of both."""
    first_labels, config = tasks[0].config.labels, tasks[-1].config
    spellings = {normalize_spelling(label): label for label in first_labels}
    renamed = [spellings.get(normalize_spelling(label), label) for label in config.labels]
    if len(spellings) == len(first_labels) and len(set(renamed)) == len(renamed):
        config.labels = renamed
    return config.model_copy(update={"labels": list(dict.fromkeys(first_labels + config.labels))})


def select_model_columns(example: Example, read_columns: list[str], model_columns: list[str] | None) -> Example:
    """Return `example`, whose text joins `read_columns`, with only `model_columns` if it has them all."""
    if not (isinstance(example.text, JoinedCells) and model_columns and set(model_columns) <= set(read_columns)):
        return example
    cells = example.text.cells
    return example._replace(text=join_cells([cells[read_columns.index(name)] for name in model_columns]))


def read_plain_texts(options: DataOptions, cleaner: Cleaner) -> tuple[list[Example], list[str]]:
    """Return the documents in the files of `options`, cleaned with the settings of `cleaner`, and notes on them."""
    if options.pair or options.label or options.names or options.separator:
        raise UserError("A language model is scored on text alone. Remove --pair, --label, --names and --separator")
    settings = ExampleSettings(text=options.text, encoding=options.encoding)

    def read_file(file: InputFile) -> Iterator[Example | MalformedRow]:
        file_cleaner = Cleaner(cleaner.settings.adapt_to_format(file.format))
        return read_table_examples(file, settings, file_cleaner, requires_labels=False)

    examples, notes = read_examples(settings.to_input_settings(options.files), read_file, keep_locations=True)
    if not (examples := [example._replace(label=None) for example in examples if example.text.strip()]):
        raise UserError(f"There is no text in {', '.join(options.files)}")
    return examples, notes
