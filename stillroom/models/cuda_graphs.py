"""Replays a module's forward and backward passes as CUDA graphs, one pair for each input shape."""

from typing import Any

import torch
from torch import Tensor, nn

from stillroom.common.torch_internals import stop_allocating_to_pool

WARMUP_PASSES = 2


class GraphedModule:
    """Calls `module`, which maps one tensor to a tuple of tensors, through CUDA graphs.

    The graphs share their memory, so a call's outputs and its backward pass must be used before the next call.
    Gradients reach the parameters through autograd, so accumulation and DeepSpeed's hooks work as without graphs.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = {name: value for name, value in module.named_parameters() if value.requires_grad}
        self.sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.flat_gradient = torch.empty(sum(self.sizes), device="cuda")
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self._graphs: dict[tuple[torch.Size, bool], _GraphPair] = {}

    def __call__(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return `module(inputs)`. The first call with each shape and training mode captures the graphs."""
        key = (inputs.shape, self.module.training)
        if key not in self._graphs:
            self._graphs[key] = self._capture_graphs(inputs)
        outputs: tuple[Tensor, ...] = _ReplayFunction.apply(self._graphs[key], inputs, *self.parameters.values())
        return outputs

    def _capture_graphs(self, inputs: Tensor) -> "_GraphPair":
        generator = torch.cuda.default_generators[inputs.device.index]
        generator_state = generator.clone_state()
        # A capture must not change the dropout masks of its step, which a resumed run has to repeat.
        with torch.random.fork_rng([inputs.device]), torch.cuda.stream(torch.cuda.current_stream()):
            try:
                graphs = _GraphPair(self, inputs)
            except Exception:  # torch leaves the stream, the generator and the allocator in capture mode.
                generator.graphsafe_set_state(generator_state)
                stop_allocating_to_pool(inputs.device, self.memory_pool)
                raise
        torch.cuda.current_stream().wait_stream(self.stream)
        return graphs


class _GraphPair:
    """The forward and backward graphs of `owner.module` for the shape of `inputs`, and their static tensors."""

    def __init__(self, owner: GraphedModule, inputs: Tensor) -> None:
        self.inputs = inputs.clone()
        self._flat_gradient, self._sizes = owner.flat_gradient, owner.sizes
        self._shapes = [parameter.shape for parameter in owner.parameters.values()]
        # The parameters' own autograd nodes belong to the default stream, which cannot take part in a capture.
        aliases: dict[str, Tensor] = {
            name: nn.Parameter(parameter.detach()) for name, parameter in owner.parameters.items()
        }

        def run_forward() -> tuple[Tensor, ...]:
            with (
                torch.set_grad_enabled(bool(aliases)),
                torch.autocast("cuda", torch.bfloat16, torch.is_autocast_enabled(), cache_enabled=False),
            ):
                return tuple(torch.func.functional_call(owner.module, aliases, (self.inputs,)))

        def run_backward(outputs: tuple[Tensor, ...], output_gradients: list[Tensor]) -> None:
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(outputs, list(aliases.values()), output_gradients)
                torch.cat([gradient.flatten() for gradient in gradients], out=self._flat_gradient)

        owner.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(owner.stream):
            for _ in range(WARMUP_PASSES):
                outputs = run_forward()
                self.output_gradients = [torch.zeros_like(output) for output in outputs]
                if aliases:
                    run_backward(outputs, self.output_gradients)
        # NCCL's watchdog thread makes CUDA calls during the capture.
        options: dict[str, Any] = {"stream": owner.stream, "capture_error_mode": "thread_local"}
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.forward_graph, owner.memory_pool, **options):
            outputs = run_forward()
        if aliases:
            with torch.cuda.graph(self.backward_graph, owner.memory_pool, **options):
                run_backward(outputs, self.output_gradients)
        self.outputs = [output.detach() for output in outputs]

    def copy_gradients(self) -> list[Tensor]:
        """Return each parameter's gradient from the last backward replay, in memory that autograd may keep."""
        parts = self._flat_gradient.clone().split_with_sizes(self._sizes)
        return [part.view(shape) if len(shape) > 1 else part for part, shape in zip(parts, self._shapes, strict=True)]


class _ReplayFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _GraphPair, inputs: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.graphs = graphs
        graphs.inputs.copy_(inputs)
        graphs.forward_graph.replay()
        return tuple(output.detach() for output in graphs.outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        graphs: _GraphPair = ctx.graphs
        for static_gradient, gradient in zip(graphs.output_gradients, output_gradients, strict=True):
            static_gradient.copy_(gradient)
        graphs.backward_graph.replay()
        return None, None, *graphs.copy_gradients()
