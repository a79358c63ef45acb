"""Runs a transformers model that has no packed path on padded groups of sequences with similar lengths."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from stillroom.common.arrays import concatenate_ranges
from stillroom.models.packing import to_device

MAX_PADDING_TOKENS = {"cpu": 256, "cuda": 4096}
"""One more forward and backward pass costs about as much as this many tokens."""

type Ids = NDArray[np.int64]


def pad_inputs(
    model: PreTrainedModel, input_ids: Ids, token_type_ids: Ids | None, lengths: Ids, device: torch.device
) -> dict[str, Tensor]:
    """Return the packed `input_ids` and `token_type_ids` of `lengths` as right-padded inputs of `model` on `device`."""
    is_token = np.arange(lengths.max()) < lengths[:, None]
    inputs = {
        "attention_mask": is_token.astype(np.int64),
        "input_ids": np.full(is_token.shape, model.config.pad_token_id or 0),
    }
    inputs["input_ids"][is_token] = input_ids
    if token_type_ids is not None:
        inputs["token_type_ids"] = np.zeros(is_token.shape, np.int64)
        inputs["token_type_ids"][is_token] = token_type_ids
    return {name: to_device(array, device) for name, array in inputs.items()}


def group_sequences(lengths: Ids, max_padding_tokens: float) -> list[Ids]:
    """Split the indices of `lengths` into ascending groups that each need at most `max_padding_tokens` of padding."""
    groups: list[list[int]] = []
    padding_count = 0
    for index in np.argsort(-lengths, kind="stable").tolist():
        if groups:
            padding_count += lengths[groups[-1][0]] - lengths[index]
        if not groups or padding_count > max_padding_tokens:
            groups.append([])
            padding_count = 0
        groups[-1].append(index)
    return [np.sort(group) for group in groups]


def run_padded_groups(
    model: PreTrainedModel,
    run_group: Callable[[dict[str, Tensor]], Sequence[Tensor]],
    input_ids: Ids,
    token_type_ids: Ids | None,
    lengths: Ids,
    device: torch.device,
    can_split: bool,
) -> list[Tensor]:
    """Return the outputs of `run_group` for a packed batch, with one row for each sequence or for each real token.

    Args:
        model: The model whose padding id is used.
        run_group: Maps padded inputs to tensors of shape (sequences, size) or (sequences, length, size).
        input_ids: The concatenated token ids.
        token_type_ids: Their token types, if the model takes them.
        lengths: The length of each sequence.
        device: The device of the model.
        can_split: Whether `run_group` may be called more than once. Under ZeRO-3, all ranks must make the same calls.
    """
    groups = group_sequences(lengths, MAX_PADDING_TOKENS[device.type] if can_split else np.inf)
    starts = np.cumsum(lengths) - lengths
    token_groups = [concatenate_ranges(starts[group], lengths[group]) for group in groups]
    group_outputs = []
    for group, tokens in zip(groups, token_groups, strict=True):
        type_ids = None if token_type_ids is None else token_type_ids[tokens]
        group_outputs.append(run_group(pad_inputs(model, input_ids[tokens], type_ids, lengths[group], device)))

    padded_lengths = np.concatenate([np.full(len(group), lengths[group].max()) for group in groups])
    sequence_rows = np.argsort(np.concatenate(groups))
    token_rows = concatenate_ranges((np.cumsum(padded_lengths) - padded_lengths)[sequence_rows], lengths)
    results = []
    for outputs in zip(*group_outputs, strict=True):
        rows = to_device(token_rows if outputs[0].ndim == 3 else sequence_rows, device)
        results.append(torch.cat([output.flatten(0, -2) for output in outputs]).index_select(0, rows))
    return results


@contextmanager
def replace_forward(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """Make `module` call `function` instead of its `forward` method, inside this context."""
    module.forward = function
    try:
        yield
    finally:
        del module.forward
