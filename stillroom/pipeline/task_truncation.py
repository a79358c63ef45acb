"""Decides how much of a long text a task's models read, and which part."""

from stillroom.pipeline.inputs import Inputs
from stillroom.pretrain.tokenization.tokenizer_io import TokenizerFiles
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.settings import TaskSettings
from stillroom.tasks.task import TrainableTask
from stillroom.tasks.truncation import TAIL_FRACTIONS
from stillroom.tasks.types import create_task


def resolve_truncation(dataset: TaskDataset, settings: TaskSettings, inputs: Inputs) -> None:
    """Set `tail_fraction` and `max_length` in the configuration of `dataset`, where `settings` leave them open.

    A model in `inputs` that is already fine-tuned keeps its truncation, and one from scratch drops the end.
    """
    config = dataset.config
    if settings.truncation:
        config.tail_fraction = TAIL_FRACTIONS[settings.truncation]
    elif inputs.existing_task:
        config.tail_fraction = inputs.existing_task.tail_fraction
    if inputs.existing_task or inputs.model is None:
        return
    with inputs.model.open_directory() as directory:
        task = create_task(config, TokenizerFiles.from_directory(directory, inputs.model.name).tokenizer)
    if not (isinstance(task, TrainableTask) and task.has_adaptive_truncation):
        return
    config.tail_fraction = TAIL_FRACTIONS[settings.truncation or "middle"]
    if settings.max_length is None:
        from stillroom.tasks.length_selection import select_max_length  # imports SciPy

        if (max_length := select_max_length(task, dataset.train)) < config.max_length:
            dataset.notes.append(
                f"The models read {max_length} tokens of each text, because a linear model predicts the training "
                f"labels no better from {config.max_length}. Set task.max_length to read more"
            )
            config.max_length = max_length
