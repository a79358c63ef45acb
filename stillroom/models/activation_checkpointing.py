"""Activation checkpointing for any transformers model."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel


def enable_activation_checkpointing(model: PreTrainedModel) -> None:
    """Recompute each layer of `model` in the backward pass, also where transformers does not, as in MPNet."""
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return
    layers = next(module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
