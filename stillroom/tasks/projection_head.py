"""The layers that an embedding model applies after pooling, stored as sentence-transformers stores them."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from stillroom.common.errors import UserError
from stillroom.tasks.config import ProjectionLayer, TaskConfig
from stillroom.tasks.sentence_transformers_io import read_projection_layers

WEIGHTS_FILE = "model.safetensors"
LEGACY_WEIGHTS_FILE = "pytorch_model.bin"


class L2Normalize(nn.Module):
    """Scales each row to unit length."""

    def forward(self, vectors: Tensor) -> Tensor:
        """Normalize `vectors` along the last axis."""
        return nn.functional.normalize(vectors, dim=-1)


class TruncateDimensions(nn.Module):
    """Keeps the first `size` dimensions of each row."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, vectors: Tensor) -> Tensor:
        """Truncate `vectors` along the last axis."""
        return vectors[..., : self.size]


def build_projection_head(config: TaskConfig, hidden_size: int) -> nn.Sequential:
    """Return the randomly initialized layers of `config.embedding`, for an encoder of `hidden_size`."""
    head, size = nn.Sequential(), hidden_size * len(config.pooling_modes)
    for layer in config.embedding.layers:
        head.append(_build_layer(layer, size))
        size = layer.out_features or size
    if config.embedding.truncate_dim:
        head.append(TruncateDimensions(config.embedding.truncate_dim))
    return head


def _build_layer(layer: ProjectionLayer, input_size: int) -> nn.Module:
    """The submodule names are the prefixes of the keys in the layer's weights file."""
    match layer.type:
        case "Dense":
            linear = nn.Linear(input_size, layer.out_features, layer.bias)
            return nn.Sequential(OrderedDict(linear=linear, activation=getattr(nn, layer.activation)()))
        case "LayerNorm":
            return nn.Sequential(OrderedDict(norm=nn.LayerNorm(input_size)))
        case "Dropout":
            return nn.Dropout(layer.dropout)
        case "Normalize":
            return L2Normalize()


def load_projection_head(head: nn.Sequential, config: TaskConfig, directory: Path, name: str) -> bool:
    """Load `head` from the model `name` in `directory`, if that has the layers of `config` at the same sizes.

    Returns:
        Whether the weights were loaded.
    """
    if not head.state_dict():
        return True
    stored_layers = read_projection_layers(directory, name)
    if [layer for layer, _ in stored_layers] != config.embedding.layers:
        return False
    weights = {
        f"{index}.{key}": tensor
        for index, (_, layer_directory) in enumerate(stored_layers)
        if head[index].state_dict()
        for key, tensor in _read_weights(layer_directory, name).items()
    }
    expected_shapes = {key: tensor.shape for key, tensor in head.state_dict().items()}
    if {key: tensor.shape for key, tensor in weights.items()} != expected_shapes:
        return False
    head.load_state_dict(weights)
    return True


def _read_weights(directory: Path, name: str) -> dict[str, Tensor]:
    try:
        if (directory / LEGACY_WEIGHTS_FILE).exists() and not (directory / WEIGHTS_FILE).exists():
            return dict(torch.load(directory / LEGACY_WEIGHTS_FILE, map_location="cpu", weights_only=True))
        return safetensors.torch.load_file(directory / WEIGHTS_FILE)
    except Exception as error:  # each file format has its own error types
        raise UserError(f"Cannot read the weights of {directory.name} in {name}: {error}") from None


def save_projection_head(head: nn.Sequential, layer_directories: Sequence[Path]) -> None:
    """Write the weights of each layer of `head` into the corresponding one of `layer_directories`."""
    for layer, directory in zip(head, layer_directories, strict=False):  # `TruncateDimensions` has no directory
        if weights := layer.state_dict():
            safetensors.torch.save_file(weights, directory / WEIGHTS_FILE)
