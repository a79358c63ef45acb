"""Reversible layers, which store no activations: the backward pass reconstructs each layer's inputs from its outputs.

A layer is two residual blocks over two streams, `a += attention(b)` and then `b += feed_forward(a)`. Each block runs
in segments of bounded size, so only the streams and their gradients grow with the sequence length.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn


class BlockSegment(NamedTuple):
    """Adds `function(input_stream[input_positions])` to `output_stream[output_positions]`."""

    input_positions: Tensor
    output_positions: Tensor
    function: Callable[[Tensor], Tensor]


class ReversibleBlock(Protocol):
    """One residual block, whose parameters are those of `module`."""

    module: nn.Module

    def prepare_forward(self, stream: Tensor) -> None:
        """Store the discrete choices made from `stream`, which rounding could change in the backward pass."""

    def iter_segments(self) -> Iterable[BlockSegment]:
        """Yield the block's segments, identically in the forward and backward passes."""


def run_reversible_blocks(inputs: Tensor, blocks: list[ReversibleBlock], output_positions: Tensor) -> Tensor:
    """Run `blocks` on two copies of `inputs`, and return both streams, concatenated, at `output_positions`."""
    parameters = [parameter for block in blocks for parameter in block.module.parameters()]
    outputs: Tensor = _ReversibleFunction.apply(inputs, blocks, output_positions, *parameters)
    return outputs


class _ReversibleFunction(torch.autograd.Function):
    """Returns the parameter gradients, so each reaches ZeRO once. transformers nests a backward pass instead."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, blocks: list[ReversibleBlock], output_positions: Tensor, *_: Tensor
    ) -> Tensor:
        streams = [inputs.clone(), inputs.clone()]
        ctx.streams = streams
        ctx.blocks = blocks
        ctx.output_positions = output_positions
        ctx.seed = int(torch.randint(1 << 62, ()))
        ctx.is_autocast_enabled = torch.is_autocast_enabled(inputs.device.type)
        with _fork_rng(inputs.device):
            for index, block in enumerate(blocks):
                output_stream, input_stream = streams[index % 2], streams[1 - index % 2]
                block.prepare_forward(input_stream)
                _set_seed(ctx.seed + index, inputs.device)
                for segment in block.iter_segments():
                    outputs = segment.function(input_stream.index_select(0, segment.input_positions))
                    output_stream.index_add_(0, segment.output_positions, outputs.float())
        return torch.cat([stream.index_select(0, output_positions) for stream in streams], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        streams, device = ctx.streams, gradient.device
        ctx.streams = None  # They are reconstructed in place, and freed when this function returns.
        stream_gradients = [
            torch.zeros_like(streams[0]).index_add_(0, ctx.output_positions, half) for half in gradient.chunk(2, 1)
        ]
        parameter_gradients: list[Tensor] = []
        with _fork_rng(device):
            for index, block in reversed(list(enumerate(ctx.blocks))):
                output_index, input_index = index % 2, 1 - index % 2
                parameters = list(block.module.parameters())
                block_gradients = [torch.zeros_like(parameter) for parameter in parameters]
                _set_seed(ctx.seed + index, device)
                for segment in block.iter_segments():
                    inputs = streams[input_index].index_select(0, segment.input_positions).requires_grad_()
                    autocast = torch.autocast(device.type, torch.bfloat16, ctx.is_autocast_enabled, cache_enabled=False)
                    with torch.enable_grad(), autocast:
                        outputs = segment.function(inputs).float()
                    output_gradient = stream_gradients[output_index].index_select(0, segment.output_positions)
                    input_gradient, *gradients = torch.autograd.grad(outputs, [inputs, *parameters], output_gradient)
                    streams[output_index].index_add_(0, segment.output_positions, outputs.detach(), alpha=-1)
                    stream_gradients[input_index].index_add_(0, segment.input_positions, input_gradient)
                    for total, segment_gradient in zip(block_gradients, gradients, strict=True):
                        total.add_(segment_gradient)
                parameter_gradients = block_gradients + parameter_gradients
        return stream_gradients[0].add_(stream_gradients[1]), None, None, *parameter_gradients


def _fork_rng(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _set_seed(seed: int, device: torch.device) -> None:
    """Seed the generator of `device`, so that a block's dropout masks are equal in both passes."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
