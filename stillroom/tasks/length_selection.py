"""Chooses the input length of a new classifier: the shortest at which a linear model predicts the labels as well."""

from collections.abc import Sequence
from random import Random

import numpy as np
from scipy import sparse

from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, Task
from stillroom.tasks.types import create_task

CANDIDATE_LENGTHS = (128, 256)
MAX_EXAMPLES_FOR_SHORTEST_LENGTH = 10_000
"""With more examples, a model learns from evidence that is too weak for a sample to reveal."""
SAMPLE_SIZE = 1500
MIN_TOKEN_SAVING = 0.2
"""A length that removes a smaller fraction of the tokens is not considered."""
MAX_LOST_GAIN = 0.05
"""The fraction of the linear model's gain over a constant prediction that a shorter length may lose."""
RIDGE_PENALTY = 1.0


def select_max_length(task: Task, examples: Sequence[Example]) -> int:
    """Return the shortest sufficient length for the labelled `examples`, or the `max_length` of `task` if none is.

    Each length is scored by the leave-one-out error of ridge regression on TF-IDF features of the tokens it keeps.
    """
    candidates = CANDIDATE_LENGTHS[len(examples) > MAX_EXAMPLES_FOR_SHORTEST_LENGTH :]
    sample = Random(0).sample(examples, min(len(examples), SAMPLE_SIZE))
    full_ids = _encode_examples(task, sample)
    lengths = np.array([len(ids) for ids in full_ids])
    candidates = tuple(
        length for length in candidates if np.minimum(lengths, length).sum() <= (1 - MIN_TOKEN_SAVING) * lengths.sum()
    )
    if not candidates:
        return task.config.max_length
    targets = _build_centered_targets(task.config, sample)
    full_errors = _compute_leave_one_out_errors(full_ids, targets)
    gain = max(0.0, np.square(targets).sum(1).mean() - full_errors.mean())
    for length in candidates:
        shortened_task = create_task(task.config.model_copy(update={"max_length": length}), task.tokenizer)
        increases = _compute_leave_one_out_errors(_encode_examples(shortened_task, sample), targets) - full_errors
        if increases.mean() <= MAX_LOST_GAIN * gain + increases.std() / np.sqrt(len(sample)):
            return length
    return task.config.max_length


def _encode_examples(task: Task, examples: Sequence[Example]) -> list[list[int]]:
    return [windows[0].ids for windows in task.encode(examples)]


def _build_centered_targets(config: TaskConfig, examples: Sequence[Example]) -> Array:
    """Return a row per example: its number, or an indicator for each label that occurs in `examples`."""
    if config.label_type == "number":
        targets = np.array([[example.label] for example in examples], float)
    else:
        label_lists = [example.label if isinstance(example.label, list) else [example.label] for example in examples]
        names, columns = np.unique([label for labels in label_lists for label in labels], return_inverse=True)
        targets = np.zeros((len(examples), len(names)))
        targets[np.repeat(np.arange(len(examples)), [len(labels) for labels in label_lists]), columns] = 1
    centered: Array = targets - targets.mean(0)
    return centered


def _compute_leave_one_out_errors(token_ids: list[list[int]], targets: Array) -> Array:
    """Return each row's squared error on `targets`, for kernel ridge regression that is fitted on the other rows."""
    rows = np.repeat(np.arange(len(token_ids)), [len(ids) for ids in token_ids])
    features = sparse.csr_array((np.ones(len(rows)), (rows, np.concatenate(token_ids))))
    document_counts = np.bincount(features.indices)[features.indices]
    features.data = (1 + np.log(features.data)) * np.log((1 + len(token_ids)) / document_counts)
    kernel = (features @ features.T).toarray()
    norms = np.sqrt(kernel.diagonal())
    inverse = np.linalg.inv(kernel / norms / norms[:, None] + RIDGE_PENALTY * np.eye(len(kernel)))
    errors: Array = np.square(inverse @ targets / inverse.diagonal()[:, None]).sum(1)
    return errors
