"""Builds the ONNX graph of a model on the general path, by tracing its transformers class.

The trace has a placeholder node for each linear layer and embedding table. It therefore holds almost no weights, and
one trace serves every quantization: `GraphBuilder` replaces the placeholders as it copies the nodes.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import onnx
import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel

from stillroom.common.errors import UserError
from stillroom.export.graph import OPSET_VERSION, GraphBuilder, to_numpy
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.model_io import create_model, read_config
from stillroom.models.padding import replace_forward
from stillroom.models.source import ModelSource
from stillroom.tasks.model import TaskModel

PLACEHOLDER_DOMAIN = "stillroom"
MASK_ROWS_INPUT = "mask_rows"
"""For a masked language model: the indices of the mask tokens in the flattened batch."""
SAMPLE_LENGTHS = (7, 5, 4)

type PaddedFunction = Callable[[PreTrainedModel, dict[str, Tensor]], Tensor]

_traces: "WeakKeyDictionary[TaskModel, onnx.GraphProto]" = WeakKeyDictionary()


def add_traced_model(graph: GraphBuilder, model: TaskModel, inputs: dict[str, str]) -> str:
    """Add the transformers model in `model` to `graph`, and return the value that `Task.run_padded` computes.

    `inputs` maps the model's argument names to values. A masked language model returns only the rows of its masks.
    """
    if model.task.output_level == "mask":
        is_mask = graph.add_op("Equal", graph.add_op("Reshape", inputs["input_ids"], [-1]), model.task.mask_id)
        inputs = inputs | {MASK_ROWS_INPUT: graph.add_op("Squeeze", graph.add_op("NonZero", is_mask), [0])}
    hf_model = cast(PreTrainedModel, model.inner)
    if model not in _traces:
        _traces[model] = _trace_model(hf_model, model.task.run_padded, list(inputs))
    trace, modules = _traces[model], _list_weight_modules(hf_model)
    norm_inputs = {node.input[0] for node in trace.node if node.op_type == "LayerNormalization"}
    values = {"": ""} | inputs
    for tensor in trace.initializer:
        values[tensor.name] = graph.add_constant(onnx.numpy_helper.to_array(tensor))
    for node in trace.node:
        operands = [values[name] for name in node.input]
        if node.domain == PLACEHOLDER_DOMAIN:
            module = modules[onnx.helper.get_node_attr_value(node, "index")]
            if isinstance(module, nn.Linear):
                outputs = [graph.add_linear(operands[0], module)]
            else:
                outputs = [graph.add_embedding_lookup(to_numpy(module.weight), operands[0])]
        elif node.op_type == "Add" and node.output[0] in norm_inputs:
            outputs = [graph.add_op("Sum", *operands)]  # See `GraphBuilder.add_residual_norm`.
        else:
            outputs = graph.add_node_copy(node, operands)
        values.update(zip(node.output, outputs, strict=True))
        values[""] = ""
    graph.mark_hidden_states(values[trace.output[1].name])
    return values[trace.output[0].name]


def check_traceable(source: ModelSource, dimensions: ModelDimensions) -> None:
    """Raise `UserError` unless a one-layer model with the config of `source`, which has `dimensions`, can be traced."""
    config = read_config(source)
    config.update(dimensions.architecture.build_resized_entries(config.to_dict(), replace(dimensions, layers=1)))
    config.update({"num_hidden_layers": 1})
    model = create_model(config, should_initialize=False, auto_model_class=AutoModel)
    _trace_model(model, lambda encoder, inputs: encoder(**inputs)[0], ["input_ids", "attention_mask"])


def _list_weight_modules(model: PreTrainedModel) -> list[nn.Linear | nn.Embedding]:
    """Subclasses may compute something else, so they are traced."""
    return [module for module in model.modules() if type(module) is nn.Linear or type(module) is nn.Embedding]


def _trace_placeholder(module: nn.Linear | nn.Embedding, index: int, input: Tensor) -> Tensor:
    if isinstance(module, nn.Linear):
        shape = (*input.shape[:-1], module.out_features)
    else:
        shape = (*input.shape, module.embedding_dim)
    return torch.onnx.ops.symbolic(
        f"{PLACEHOLDER_DOMAIN}::Module", (input,), {"index": index}, dtype=torch.float32, shape=shape, version=1
    )


class _TracedModule(nn.Module):
    """Maps the inputs with `input_names` to the result of `run_padded` on `model`, and to its last hidden states."""

    def __init__(self, model: PreTrainedModel, run_padded: PaddedFunction, input_names: list[str]) -> None:
        super().__init__()
        self.hf_model, self._run_padded, self._input_names = model, run_padded, input_names

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
        inputs = dict(zip(self._input_names, tensors, strict=True))
        mask_rows, hidden_states = inputs.pop(MASK_ROWS_INPUT, None), []

        def select_rows(_: nn.Module, __: Any, output: Any) -> None:
            hidden_states.append(output.last_hidden_state)
            if mask_rows is not None:
                output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, mask_rows)[None]

        with self.hf_model.base_model.register_forward_hook(select_rows):
            outputs = self._run_padded(self.hf_model, inputs)
        return outputs if mask_rows is None else outputs[0], hidden_states[0]


def _trace_model(model: PreTrainedModel, run_padded: PaddedFunction, input_names: list[str]) -> onnx.GraphProto:
    module = _TracedModule(model, run_padded, input_names).eval()
    attention_mask = (torch.arange(max(SAMPLE_LENGTHS)) < torch.tensor(SAMPLE_LENGTHS)[:, None]).long()
    samples = {"attention_mask": attention_mask, MASK_ROWS_INPUT: torch.tensor([1, 2])}
    tensors = [samples.get(name, torch.zeros_like(attention_mask)).to(model.device) for name in input_names]
    dynamic_shapes = [dict.fromkeys(range(tensor.ndim), torch.export.Dim.DYNAMIC) for tensor in tensors]
    with ExitStack() as stack:
        stack.enter_context(_use_eager_attention(model))
        stack.enter_context(_silence_exporter())
        for index, weight_module in enumerate(_list_weight_modules(model)):
            stack.enter_context(replace_forward(weight_module, partial(_trace_placeholder, weight_module, index)))
        try:
            program: Any = torch.onnx.export(
                module,
                (tensors,),
                input_names=input_names,
                opset_version=OPSET_VERSION,
                dynamic_shapes=(dynamic_shapes,),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error.__cause__ or error).strip().splitlines()[0][:200]
            raise UserError(
                f"A {model.config.model_type} model cannot be exported, because torch.onnx cannot trace it "
                f"for inputs of any length ({reason}). Remove `export`, or name another model in distill.student"
            ) from None
    return cast(onnx.GraphProto, program.model_proto.graph)


@contextmanager
def _use_eager_attention(model: PreTrainedModel) -> Iterator[None]:
    """Eager attention builds its mask without reading its values, and exports no guard against empty rows."""
    implementation, model.config._attn_implementation = model.config._attn_implementation, "eager"
    try:
        yield
    finally:
        model.config._attn_implementation = implementation


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """torch and onnxscript log each operator library that is not installed, and each placeholder without a schema."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
