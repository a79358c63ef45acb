"""Build a `TaskDataset` from files in the working directory."""

from pathlib import Path

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.settings import TaskSettings
from tests.synthetic_data import write_table


def read_dataset(kind="classify", model_config=None, **settings):
    return TaskDataset.from_settings(
        TaskSettings(kind=kind, **{"folds": 0} | settings), Cleaner(CleaningSettings()), 64, model_config
    )


def read_unsplit(name, kind="classify", **settings):
    """Use the file `name` for every split, so that `train` has all its examples in order."""
    return read_dataset(kind, train=name, validation=name, test=name, **settings)


def write_labels(labels, name="a.csv"):
    rows = [(f"text {index} of {name}", label) for index, label in enumerate(labels)]
    return write_table(Path(name), ["text", "label"], rows)
