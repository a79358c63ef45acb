"""Attention heads that pruning has deactivated.

transformers derives the attention width from the hidden size, so a stored model has all its heads, and the pruned ones
come last with zero weights. Training, prediction and export remove them from the loaded model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from stillroom.models.architectures import PACKED_ARCHITECTURES


def remove_inactive_heads(model: PreTrainedModel) -> None:
    """Remove the trailing heads of `model` whose output weights are zero in every layer. Its outputs do not change."""
    architecture = PACKED_ARCHITECTURES.get(model.config.model_type)
    if architecture is None or not architecture.can_remove_heads:
        return
    layers = _list_layers(model)
    weights = torch.cat([layer.get_parameter(f"{architecture.attention_output_path}.weight") for layer in layers])
    is_active = weights.unflatten(1, (-1, get_head_size(model))).any(2).any(0)
    active_count = 1 + max(is_active.nonzero().flatten().tolist(), default=0)
    if active_count < len(is_active):
        keep_first_heads(model, active_count, active_count)


def restore_inactive_heads(model: PreTrainedModel) -> None:
    """Undo `remove_inactive_heads`, so that the weights of `model` have the shapes that its config implies."""
    if (head_count := count_heads(model)) < model.config.num_attention_heads:
        keep_first_heads(model, head_count, model.config.num_attention_heads)


def keep_first_heads(model: PreTrainedModel, active_count: int, head_count: int) -> None:
    """Give each layer of `model` its first `active_count` heads, followed by zero heads up to `head_count`."""
    for layer in _list_layers(model):
        select_heads(model, layer, torch.arange(active_count), head_count)


def count_heads(model: PreTrainedModel) -> int:
    """Return the number of heads in a layer of `model`, which is lower than its config's after their removal."""
    architecture = PACKED_ARCHITECTURES.get(model.config.model_type)
    if architecture is None or not architecture.can_remove_heads:
        return int(model.config.num_attention_heads)
    weight = _list_layers(model)[0].get_parameter(f"{architecture.attention_output_path}.weight")
    return weight.shape[1] // get_head_size(model)


def get_head_size(model: PreTrainedModel) -> int:
    """Return the number of dimensions in each attention head of `model`."""
    return int(model.config.hidden_size // model.config.num_attention_heads)


@torch.no_grad()
def select_heads(model: PreTrainedModel, layer: nn.Module, head_indices: Tensor, head_count: int) -> None:
    """Give `layer` of `model` the heads at `head_indices`, followed by zero heads up to a total of `head_count`."""
    architecture, head_size = PACKED_ARCHITECTURES[model.config.model_type], get_head_size(model)
    fused_count = 3 // len(architecture.query_key_value_paths)

    def select_columns(weight: Tensor, block_count: int) -> Tensor:
        heads = weight.unflatten(-1, (block_count, -1, head_size))[..., head_indices.to(weight.device), :]
        return F.pad(heads, (0, 0, 0, head_count - len(head_indices))).flatten(-3)

    for path in architecture.query_key_value_paths:
        for parameter in layer.get_submodule(path).parameters():
            parameter.data = select_columns(parameter.t(), fused_count).t().contiguous()
    output_weight = layer.get_parameter(f"{architecture.attention_output_path}.weight")
    output_weight.data = select_columns(output_weight, 1).contiguous()


def _list_layers(model: PreTrainedModel) -> list[nn.Module]:
    return list(model.base_model.get_submodule(PACKED_ARCHITECTURES[model.config.model_type].layers_path).children())
