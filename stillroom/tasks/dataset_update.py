"""Builds the dataset of an update from the task's new files and the examples that the earlier run stored."""

from collections import Counter
from dataclasses import replace

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.cross_validation import NO_FOLD
from stillroom.tasks.dataset import ALL_SPLITS, TaskDataset
from stillroom.tasks.dataset_builder import DatasetBuilder, Splits
from stillroom.tasks.examples import Example, redact_example
from stillroom.tasks.labelled_names import ENTITY_TYPES
from stillroom.tasks.labels import format_truncated_list
from stillroom.tasks.settings import SPLITS, TaskSettings
from stillroom.tasks.types import get_trainable_task_class
from stillroom.tasks.update_splits import UpdateSplitter, drop_labels


def build_update_dataset(
    settings: TaskSettings, cleaner: Cleaner, max_length: int, model_config: TaskConfig, earlier: TaskDataset
) -> TaskDataset:
    """Return the splits of `earlier`, extended by the examples in the files of `settings`.

    Args:
        settings: The update's `task` section.
        cleaner: Cleans the new texts. It also redacts the earlier ones, which may have been cleaned by fewer rules.
        max_length: The maximum number of tokens in a window.
        model_config: The task of the earlier teacher.
        earlier: The examples that the earlier run stored.
    """
    builder = get_trainable_task_class(settings.kind).dataset_builder(settings, cleaner, model_config)
    builder.label_parser.is_update = True
    stored = {name: getattr(earlier, name) for name in ALL_SPLITS}
    builder.has_earlier_labels = not earlier.is_plain
    new, new_unlabelled = builder.read_labelled_splits()
    restored = builder.restore_splits(stored, earlier.is_plain, earlier.group_names, new["train"])
    old = {name: [_redact_example(builder, example) for example in examples] for name, examples in restored.items()}
    unlabelled = old.pop("unlabelled") + new_unlabelled
    _remove_dropped_labels(builder, new, old)

    splitter = UpdateSplitter(new, old, builder.get_split_key, builder.notes)
    splitter.reconcile_examples()
    if not (new["train"] or splitter.anchored or settings.drop_labels):
        raise UserError(
            f"task.train has no training example that the run in `update_from` lacks. {'. '.join(builder.notes)}"
        )
    unset_splits = [name for name in ("test", "validation") if not getattr(settings, name)]
    splitter.hold_out_examples([name for name in unset_splits if old[name]], _list_label_names(old["train"]))
    # A run that was cross-validated has no held-out examples to continue, and only new ones are unseen by its model.
    folds = builder.split_training_examples(new, [name for name in unset_splits if not old[name]])
    _mark_unchecked_labels(builder, new["train"] + splitter.anchored, old)
    splits = splitter.join_splits()
    if folds:
        folds = [NO_FOLD] * (len(splits["train"]) - len(folds)) + folds

    labels = builder.label_parser.get_model_labels(splits["train"])
    if new_labels := [label for label in labels if label not in model_config.labels]:
        builder.notes.append(f"New labels: {format_truncated_list(map(repr, new_labels))}")
    if builder.has_span_labels and (redact := builder.cleaner.settings.redact):
        builder.unredacted_types = [value_type for value_type in ENTITY_TYPES if value_type in redact.keep]
    dataset = TaskDataset.from_splits(builder, splits | {"unlabelled": unlabelled}, labels, max_length, folds)
    return replace(dataset, earlier_sizes={name: len(old[name]) for name in SPLITS})


def _redact_example(builder: DatasetBuilder, example: Example) -> Example:
    if builder.has_span_labels:
        return redact_example(builder.cleaner, example)[0]
    return redact_example(builder.cleaner, example._replace(label=None))[0]._replace(label=example.label)


def _list_label_names(examples: list[Example]) -> list[str]:
    return list(dict.fromkeys(name for example in examples for name in example.label_names))


def _mark_unchecked_labels(builder: DatasetBuilder, new_examples: list[Example], old: Splits) -> None:
    """An earlier text may have a new entity type or a further label that nobody looked for, so it is no negative.

    A label that most `new_examples` have as one of several needs the earlier ones as negatives all the same.
    """
    known = set(builder.label_parser.list_known_names())
    counts = Counter(name for example in new_examples for name in example.label_names if name not in known)
    names = [name for name, count in counts.items() if builder.has_span_labels or 2 * count <= len(new_examples)]
    if not (names and known and isinstance(new_examples[0].label, list)):
        return
    for examples in old.values():
        examples[:] = [example._replace(unchecked_labels=(*example.unchecked_labels, *names)) for example in examples]


def _remove_dropped_labels(builder: DatasetBuilder, new: Splits, old: Splits) -> None:
    if not (names := set(builder.settings.drop_labels or ())):
        return
    known = [*builder.label_parser.list_known_names(), *_list_label_names(old["train"])]
    if unknown := sorted(names.difference(known)):
        raise UserError(
            f"task.drop_labels has {format_truncated_list(map(repr, unknown))}, which the run in `update_from` lacks. "
            f"Its labels are {format_truncated_list(dict.fromkeys(known))}"
        )
    for splits in (new, old):
        for name in SPLITS:
            splits[name] = drop_labels(splits[name], names)
