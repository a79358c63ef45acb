"""Activation-based importance scores for a teacher's layers, hidden channels, attention heads and MLP neurons."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stillroom.finetune.batches import TaskBatch
from stillroom.models.batch import MaskedBatch
from stillroom.models.encoder import PackedEncoder


@dataclass(frozen=True)
class ImportanceScores:
    """Scores for structured pruning. Higher is more important."""

    layers: list[float]
    """Per layer: the mean cosine distance between its input and output hidden states."""
    channels: Tensor
    """Per hidden channel: its relative standard deviation after each LayerNorm, summed."""
    attention: list[Tensor]
    """Per layer: the contribution of each head dimension to the attention output."""
    neurons: list[Tensor]
    """Per layer: the contribution of each MLP neuron to the MLP output."""


@torch.no_grad()
def measure_importance(teacher: PackedEncoder, batches: Iterable[MaskedBatch | TaskBatch]) -> ImportanceScores:
    """Run `teacher` on the calibration `batches` and score its components with forward hooks."""
    totals: dict[nn.Module, Any] = defaultdict(float)

    def record_cosine_distance(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        before, after = (states[0] - states[0].mean(0) for states in (inputs[0], output))
        totals[layer] += (1 - torch.cosine_similarity(before, after, dim=-1)).mean()

    def record_channel_std(norm: nn.Module, _: tuple[Tensor, ...], output: Tensor) -> None:
        # DeBERTa also normalizes its relative embeddings, and ELECTRA's embeddings may have another size.
        if output.ndim == 3 and output.shape[2] == teacher.model.config.hidden_size:
            totals[norm] += output[0].std(0, correction=0)

    def record_input_contribution(linear: nn.Linear, inputs: tuple[Tensor, ...], _: Tensor) -> None:
        output_dim = 1 if isinstance(linear, Conv1D) else 0  # Conv1D stores its weight transposed.
        totals[linear] += inputs[0][0].std(0, correction=0) * linear.weight.norm(dim=output_dim)

    layers, architecture = list(teacher.layers), teacher.architecture
    norms = [module for module in teacher.model.base_model.modules() if isinstance(module, nn.LayerNorm)]
    attention_outputs = [layer.get_submodule(architecture.attention_output_path) for layer in layers]
    mlp_outputs = [layer.get_submodule(architecture.mlp_output_path) for layer in layers]
    hooks = [layer.register_forward_hook(record_cosine_distance) for layer in layers]
    hooks += [norm.register_forward_hook(record_channel_std) for norm in norms]
    hooks += [linear.register_forward_hook(record_input_contribution) for linear in attention_outputs + mlp_outputs]
    for batch in batches:
        teacher.encode_tokens(batch.input_ids, batch.lengths)
    for hook in hooks:
        hook.remove()
    norms = [norm for norm in norms if norm in totals]  # an embedding model's projection head has not run
    attention_scores = [totals[linear].cpu() for linear in attention_outputs]
    if architecture.shared_head_table_path:  # All layers must retain the same heads.
        attention_scores = [torch.stack([scores / scores.mean() for scores in attention_scores]).sum(0)] * len(layers)
    return ImportanceScores(
        layers=[float(totals[layer]) for layer in layers],
        channels=torch.stack([totals[norm] / totals[norm].mean() for norm in norms]).sum(0).cpu(),
        attention=attention_scores,
        neurons=[totals[linear].cpu() for linear in mlp_outputs],
    )
