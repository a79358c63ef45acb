"""Structured pruning: initialize a student from the most important components of its teacher."""

import math

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from stillroom.distill.importance import ImportanceScores
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.encoder import PackedEncoder


@torch.no_grad()
def initialize_from_teacher(
    student: PreTrainedModel,
    dimensions: ModelDimensions,
    teacher: PackedEncoder,
    importance: ImportanceScores,
    keep_first_layers: bool,
) -> Tensor:
    """Copy slices of `teacher`'s weights into `student`, and return the indices of the retained hidden channels.

    `dimensions` are the student's. Components are selected by `importance`; with `keep_first_layers`, the lowest
    layers are retained instead of the highest-scoring ones.
    """
    architecture, config = teacher.architecture, teacher.model.config
    channels = _select_top_indices(importance.channels, dimensions.hidden)
    layer_prefix = f"{architecture.layers_path}."
    if student.base_model is not student:
        layer_prefix = f"{student.base_model_prefix}.{layer_prefix}"
    teacher_parameters = dict(teacher.model.named_parameters()) | _prune_embedding_channels(student, teacher.model)
    if table_path := architecture.shared_head_table_path:
        name = f"{layer_prefix.removesuffix(f'{architecture.layers_path}.')}{table_path}.weight"
        head_dims = _select_head_dimensions(importance.attention[0].view(config.num_attention_heads, -1), dimensions)
        heads = head_dims[:: dimensions.hidden // dimensions.heads] // (
            config.hidden_size // config.num_attention_heads
        )
        teacher_parameters[name] = teacher_parameters[name][:, heads]
    for name, parameter in student.named_parameters():
        if not name.startswith(layer_prefix):
            _copy_slice(parameter, teacher_parameters[name], channels, channels)

    teacher_layers = select_teacher_layers(teacher.model, importance, dimensions.layers, keep_first_layers)
    fused_qkv_count = 3 // len(architecture.query_key_value_paths)
    fused_mlp_count = 2 if architecture.has_gated_mlp else 1
    for student_index, teacher_index in enumerate(teacher_layers):
        head_scores = importance.attention[teacher_index].view(config.num_attention_heads, -1)
        head_dims = _select_head_dimensions(head_scores, dimensions)
        neuron_scores = importance.neurons[teacher_index]
        neurons = _select_top_indices(neuron_scores, dimensions.intermediate)
        qkv_rows = _tile_indices(head_dims, config.hidden_size, fused_qkv_count)
        mlp_rows = _tile_indices(neurons, len(neuron_scores), fused_mlp_count)
        projection_paths = architecture.query_key_value_paths + architecture.position_projection_paths
        indices_by_module = dict.fromkeys(projection_paths, (qkv_rows, channels)) | {
            architecture.attention_output_path: (channels, head_dims),
            architecture.mlp_input_path: (mlp_rows, channels),
            architecture.mlp_output_path: (channels, neurons),
        }
        layer = student.get_submodule(f"{layer_prefix}{student_index}")
        for name, parameter in layer.named_parameters():
            module_path = name.rpartition(".")[0]
            rows, columns = indices_by_module.get(module_path, (channels, channels))
            if parameter.ndim == 2 and isinstance(layer.get_submodule(module_path), Conv1D):
                rows, columns = columns, rows
            _copy_slice(parameter, teacher_parameters[f"{layer_prefix}{teacher_index}.{name}"], rows, columns)
    return channels


def select_teacher_layers(
    teacher: PreTrainedModel, importance: ImportanceScores, count: int, keep_first_layers: bool
) -> tuple[int, ...]:
    """Return the indices of `count` layers of `teacher`: the lowest if `keep_first_layers`, else by `importance`."""
    if keep_first_layers:
        return tuple(range(count))
    layer_types = getattr(teacher.config, "layer_types", None) or [""] * len(importance.layers)
    return select_layers(importance.layers, layer_types, count)


def _prune_embedding_channels(student: PreTrainedModel, teacher: PreTrainedModel) -> dict[str, Tensor]:
    """If `teacher` projects its embeddings to the hidden size, return its weights cut to `student`'s embedding size."""
    teacher_size = getattr(teacher.config, "embedding_size", None)
    if teacher_size in (None, teacher.config.hidden_size) or teacher_size == student.config.embedding_size:
        return {}
    weights = {}
    for name, parameter in student.named_parameters():
        weight: Tensor = teacher.get_parameter(name)
        for dim, size in enumerate(parameter.shape):
            if (size, weight.shape[dim]) == (student.config.embedding_size, teacher_size):
                weights[name] = weight = weight.narrow(dim, 0, size)
    return weights


def select_layers(scores: list[float], layer_types: list[str], count: int) -> tuple[int, ...]:
    """Return the `count` layer indices, ascending, with the highest sum of `scores`.

    Their `layer_types` must equal those of the first `count` layers. Layer 0 is always retained, because only it
    was trained on the embeddings' output.
    """
    best_by_count: dict[int, tuple[float, tuple[int, ...]]] = {1: (0.0, (0,))}
    for index in range(1, len(scores)):
        for selected_count, (total, indices) in list(best_by_count.items()):
            if selected_count < count and layer_types[selected_count] == layer_types[index]:
                candidate = (total + scores[index], (*indices, index))
                best_by_count[selected_count + 1] = max(best_by_count.get(selected_count + 1, candidate), candidate)
    return best_by_count[count][1]


def _select_head_dimensions(scores: Tensor, student: ModelDimensions) -> Tensor:
    """Select entire heads if the head sizes are equal, else evenly spaced dimensions, which preserves rotary pairs."""
    teacher_head_count, teacher_head_size = scores.shape
    student_head_size = student.hidden // student.heads
    fits_teacher_heads = student_head_size <= teacher_head_size and student.heads <= teacher_head_count
    dims_per_head = student_head_size if fits_teacher_heads else teacher_head_size
    heads = _select_top_indices(scores.norm(dim=1), math.ceil(student.hidden / dims_per_head))
    offsets = torch.arange(dims_per_head) * teacher_head_size // dims_per_head
    return (heads[:, None] * teacher_head_size + offsets).flatten()[: student.hidden]


def _select_top_indices(scores: Tensor, count: int) -> Tensor:
    return scores.topk(count).indices.sort().values


def _tile_indices(indices: Tensor, block_size: int, block_count: int) -> Tensor:
    """Repeat `indices` for each of the `block_count` matrices that a fused weight stacks."""
    return torch.cat([indices + block_size * block for block in range(block_count)])


def _copy_slice(target: Tensor, source: Tensor, rows: Tensor, columns: Tensor) -> None:
    for dim, indices in zip(range(source.ndim), (rows, columns), strict=False):
        if source.shape[dim] != target.shape[dim]:
            # After several pooling modes, a projection head reads one block of the hidden channels for each mode.
            block_count = target.shape[dim] // len(indices)
            tiled_indices = _tile_indices(indices, source.shape[dim] // block_count, block_count)
            source = source.index_select(dim, tiled_indices.to(source.device))
    target.copy_(source)
