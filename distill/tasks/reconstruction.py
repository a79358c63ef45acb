"""Layer-wise reconstruction: refit a pruned student's output matrices so that its states match its source's.

The remaining heads and neurons are correlated with the pruned ones, so a least-squares fit restores much of their
contribution before any training. The blocks are fitted in order, and each also corrects the errors of earlier ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillroom.finetune.batches import TaskBatch
from stillroom.models.attention_heads import get_head_size, select_heads
from stillroom.models.encoder import PackedEncoder
from stillroom.tasks.model import has_token_types

RIDGE = 0.01
"""Relative to each input's variance. It pulls the weights towards their sliced values."""

type BlockHook = Callable[[int, bool, nn.Linear, Tensor, Tensor], None]
"""Receives a layer index, whether the block is attention, its output matrix, that matrix's input and the residual."""


@torch.no_grad()
def reconstruct_student(
    student: PackedEncoder,
    source: PackedEncoder,
    source_layers: Sequence[int],
    channels: Tensor,
    active_heads: int | None,
    batch: TaskBatch,
) -> None:
    """Refit `student`, which has the `source_layers` and hidden `channels` of `source`, on the tokens of `batch`.

    If `active_heads` is set, only that many heads of each layer are retained: those that restore the most.
    """
    targets: dict[tuple[int, bool], Tensor] = {}
    head_indices: list[Tensor] = []

    def record_target(index: int, is_attention: bool, linear: nn.Linear, inputs: Tensor, residual: Tensor) -> None:
        if index in source_layers:
            states = residual + F.linear(inputs, linear.weight, linear.bias)
            targets[source_layers.index(index), is_attention] = states[:, channels.to(states.device)]

    def fit_block(index: int, is_attention: bool, linear: nn.Linear, inputs: Tensor, residual: Tensor) -> None:
        outputs = targets.pop((index, is_attention)) - residual
        columns = torch.arange(inputs.shape[1], device=inputs.device)
        if is_attention and active_heads:
            columns_by_head = columns.view(-1, get_head_size(student.model))
            head_indices.append(_select_heads(inputs, outputs, columns_by_head, active_heads))
            columns = columns_by_head[head_indices[-1]].flatten()
        _fit_linear(linear, inputs, outputs, columns)

    for encoder, hook in ((source, record_target), (student, fit_block)):
        token_type_ids = batch.token_type_ids if has_token_types(encoder.model.config) else None
        with _hook_blocks(encoder, hook):
            encoder.encode_tokens(batch.input_ids, batch.lengths, None, token_type_ids)
    for layer, indices in zip(student.layers, head_indices, strict=False):
        select_heads(student.model, layer, indices, student.model.config.num_attention_heads)


@contextmanager
def _hook_blocks(encoder: PackedEncoder, hook: BlockHook) -> Iterator[None]:
    """Call `hook` before the output matrix of each attention and MLP block of `encoder` runs."""
    architecture = encoder.architecture
    residual: list[Tensor] = []
    # ModernBERT normalizes a block's input, and the other families its output.
    mlp_entry_path = architecture.norm_paths[1] if architecture.has_rotary_positions else architecture.mlp_input_path

    def record_residual(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        residual[:] = [inputs[0].flatten(0, -2)]

    def make_linear_hook(index: int, is_attention: bool) -> Callable[[Any, tuple[Tensor, ...]], None]:
        return lambda linear, inputs: hook(index, is_attention, linear, inputs[0].flatten(0, -2), residual[0])

    with ExitStack() as stack:
        for index, layer in enumerate(encoder.layers):
            hooks = {
                layer: record_residual,
                layer.get_submodule(mlp_entry_path): record_residual,
                layer.get_submodule(architecture.attention_output_path): make_linear_hook(index, True),
                layer.get_submodule(architecture.mlp_output_path): make_linear_hook(index, False),
            }
            for module, module_hook in hooks.items():
                stack.enter_context(module.register_forward_pre_hook(module_hook))
        yield


def _compute_moments(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the regularized Gram matrix of `inputs` and their products with `outputs`, in float64."""
    gram = (inputs.T @ inputs).double()
    variances = gram.diagonal()
    variances += RIDGE * (variances + variances.mean()) + 1e-9
    return gram, (inputs.T @ outputs).double()


def _select_heads(inputs: Tensor, outputs: Tensor, columns_by_head: Tensor, count: int) -> Tensor:
    """Greedily select the `count` heads whose columns of `inputs` explain the most variance of `outputs`."""
    gram, products = _compute_moments(inputs - inputs.mean(0), outputs)
    selected: list[int] = []

    def compute_explained_variance(head: int) -> float:
        columns = columns_by_head[head]
        return float((torch.linalg.solve(gram[columns][:, columns], products[columns]) * products[columns]).sum())

    for _ in range(count):
        selected.append(max(set(range(len(columns_by_head))) - set(selected), key=compute_explained_variance))
        columns = columns_by_head[selected[-1]]
        coefficients = torch.linalg.solve(gram[columns][:, columns], gram[columns]).T
        gram, products = gram - coefficients @ gram[columns], products - coefficients @ products[columns]
    return torch.tensor(sorted(selected), device=inputs.device)


def _fit_linear(linear: nn.Linear, inputs: Tensor, outputs: Tensor, columns: Tensor) -> None:
    """Fit `linear` to map the `columns` of `inputs` to `outputs`. Its other columns become zero."""
    inputs, weight, bias = inputs[:, columns], linear.weight[:, columns], cast(Tensor | None, linear.bias)
    centered = inputs if bias is None else inputs - inputs.mean(0)
    gram, products = _compute_moments(centered, outputs - centered @ weight.T)
    weight += torch.linalg.solve(gram, products).T.float()
    linear.weight.zero_()[:, columns] = weight
    if bias is not None:
        bias.copy_(outputs.mean(0) - weight @ inputs.mean(0))
