"""Initializes a student on the general path, which has fewer layers than its source and the same width."""

import torch
from transformers import PreTrainedModel


@torch.no_grad()
def initialize_by_depth(student: PreTrainedModel, source: PreTrainedModel) -> None:
    """Copy the lowest layers of `source`, and its weights outside the layers, into `student` of the same class.

    A weight whose shape depends on the depth, such as that of ESM's contact head, keeps its initial value.
    """
    source_weights = source.state_dict()
    for name, tensor in student.state_dict().items():
        if source_weights[name].shape == tensor.shape:
            tensor.copy_(source_weights[name])
