"""Builds an ONNX graph from torch modules, using ONNX Runtime's fused operators."""

from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper
from torch import Tensor, nn

from stillroom.common.errors import UserError
from stillroom.export.quantization import MAX_INT8, MAX_QUANTIZED_WEIGHT, QuantizationConfig, quantize_rows
from stillroom.tasks.projection_head import TruncateDimensions
from stillroom.tasks.task import Array

OPSET_VERSION = 20
ONNX_RUNTIME_DOMAIN = "com.microsoft"
ONNX_RUNTIME_OPERATORS = {"MatMulIntegerToFloat", "MultiHeadAttention", "RotaryEmbedding"}
ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "GELU": ("Gelu", {}),
    "GELUActivation": ("Gelu", {}),
    "GELUTanh": ("Gelu", {"approximate": "tanh"}),
    "NewGELUActivation": ("Gelu", {"approximate": "tanh"}),
    "ReLU": ("Relu", {}),
    "Sigmoid": ("Sigmoid", {}),
    "Tanh": ("Tanh", {}),
    "L2Normalize": ("LpNormalization", {}),
}
"""The ONNX operator and its attributes, by torch class name."""
MAX_GRAPH_BYTES = 2_100_000_000
HIDDEN_STATES_NAME = "hidden_states"


def to_numpy(tensor: Tensor) -> Array:
    """Return `tensor` as a NumPy array."""
    return tensor.detach().cpu().numpy()


class GraphBuilder:
    """Builds a graph that is quantized according to `quantization`. Methods take and return value names."""

    def __init__(self, quantization: QuantizationConfig) -> None:
        self.quantization = quantization
        self._model = helper.make_model(
            onnx.GraphProto(name="stillroom"),
            opset_imports=[helper.make_opsetid("", OPSET_VERSION), helper.make_opsetid(ONNX_RUNTIME_DOMAIN, 1)],
            ir_version=9,
        )
        self._graph = self._model.graph
        self._constant_bytes = 0
        self._constant_names: dict[tuple[Any, ...], str] = {}

    def add_input(self, name: str) -> str:
        """Add an int64 graph input `name` of shape (batch, length)."""
        self._graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["batch", "length"]))
        return name

    def serialize_with_output(self, value: str, name: str, shape: list[str | int]) -> bytes:
        """Expose `value` as the graph output `name` with `shape`, and return the serialized model."""
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return bytes(self._model.SerializeToString())

    def add_op(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        """Add a single-output node of `op_type` with `attributes`.

        Each of `operands` is a value name, an array that becomes a constant, or None for an omitted input.
        """
        return self._add_node(op_type, operands, 1, attributes)[0]

    def add_split(self, value: str, part_count: int) -> list[str]:
        """Split `value` into `part_count` equal parts along its last axis."""
        return self._add_node("Split", (value,), part_count, {"axis": -1, "num_outputs": part_count})

    def add_node_copy(self, node: onnx.NodeProto, operands: list[str]) -> list[str]:
        """Add a node with the operator and attributes of `node` on `operands`, and return its outputs."""
        outputs = self._add_node(node.op_type, tuple(operands), len(node.output), {})
        self._graph.node[-1].attribute.extend(node.attribute)
        return outputs

    def mark_hidden_states(self, value: str) -> None:
        """Give `value`, the encoder's last states of all tokens, the name by which `stillroom inspect` finds it."""
        self._graph.node.append(helper.make_node("Identity", [value], [HIDDEN_STATES_NAME]))

    def _add_node(
        self, op_type: str, operands: tuple[Any, ...], output_count: int, attributes: dict[str, Any]
    ) -> list[str]:
        output_names = [f"{op_type}_{len(self._graph.node)}_{index}" for index in range(output_count)]
        while operands and operands[-1] is None:  # ONNX Runtime's optimizer crashes on an unnamed last operand
            operands = operands[:-1]
        input_names = [self._resolve_operand(operand) for operand in operands]
        domain = ONNX_RUNTIME_DOMAIN if op_type in ONNX_RUNTIME_OPERATORS else ""
        self._graph.node.append(helper.make_node(op_type, input_names, output_names, domain=domain, **attributes))
        return output_names

    def _resolve_operand(self, operand: Any) -> str:
        if operand is None:
            return ""
        return operand if isinstance(operand, str) else self.add_constant(np.asarray(operand))

    def add_constant(self, constant: Array) -> str:
        """Store `constant` in the graph, unless it has an equal one, as where ALBERT's layers share their weights."""
        constant = np.asarray(constant, order="C")
        key = (constant.dtype, constant.shape, xxhash.xxh3_128_digest(constant.reshape(-1).view(np.uint8).data))
        if key not in self._constant_names:
            self._constant_bytes += constant.nbytes
            if self._constant_bytes > MAX_GRAPH_BYTES:
                raise UserError("The model exceeds the 2 GB limit of an ONNX file. Distill it first")
            self._constant_names[key] = f"constant_{len(self._graph.initializer)}"
            self._graph.initializer.append(numpy_helper.from_array(constant, self._constant_names[key]))
        return self._constant_names[key]

    def add_embedding_lookup(self, table: Array, indices: str) -> str:
        """Gather the rows of `table` at `indices`."""
        if self.quantization.input_scaling == "float":
            return self.add_op("Gather", table, indices)
        quantized_table, scales = quantize_rows(table, MAX_INT8)
        rows = self.add_op("Cast", self.add_op("Gather", quantized_table, indices), to=onnx.TensorProto.FLOAT)
        return self.add_op("Mul", rows, self.add_op("Gather", scales[:, None], indices))

    def add_float_weight(self, linear: nn.Module) -> str:
        """Add the weight of `linear` as a float constant. If it is stored in int8, it is expanded once on loading."""
        weight = to_numpy(linear.get_parameter("weight"))
        if self.quantization.input_scaling == "float" or linear in self.quantization.float_modules:
            return self.add_constant(weight)
        quantized_weight, scales = quantize_rows(weight, MAX_INT8)
        return self.add_op("Mul", self.add_op("Cast", quantized_weight, to=onnx.TensorProto.FLOAT), scales[:, None])

    def add_linear(self, value: str, *layers: nn.Module) -> str:
        """Apply the linear `layers` to `value` as one matrix product, concatenating their outputs."""
        linears = [layer for layer in layers if isinstance(layer, nn.Linear)]
        weight = np.concatenate([to_numpy(linear.weight) for linear in linears])
        bias = None if linears[0].bias is None else np.concatenate([to_numpy(linear.bias) for linear in linears])
        quantization = self.quantization
        if quantization.input_scaling == "float" or quantization.float_modules.intersection(layers):
            return self._add_bias(self.add_op("MatMul", value, weight.T), bias)
        if quantization.input_scaling == "fixed" and layers[0] in quantization.input_ranges:
            low, high = quantization.input_ranges[layers[0]]
            input_scale = max(high - low, 1e-6) / 255
            return self._add_int8_matmul(value, input_scale, round(-low / input_scale), weight, bias)
        if (channel_scales := quantization.channel_scales.get(layers[0])) is not None:
            value, weight = self.add_op("Mul", value, 1 / channel_scales), weight * channel_scales
        token_max = self.add_op("Max", self.add_op("ReduceMax", self.add_op("Abs", value), [-1]), np.float32(1e-12))
        product = self._add_int8_matmul(self.add_op("Div", value, token_max), 1 / MAX_INT8, 128, weight, None)
        return self._add_bias(self.add_op("Mul", product, token_max), bias)

    def _add_int8_matmul(self, value: str, scale: float, zero_point: int, weight: Array, bias: Array | None) -> str:
        quantized_weight, weight_scales = quantize_rows(weight, MAX_QUANTIZED_WEIGHT)
        input_scale, input_zero_point = np.float32(scale), np.uint8(zero_point)
        quantized_input = self.add_op("QuantizeLinear", value, input_scale, input_zero_point)
        operands = quantized_input, quantized_weight.T, input_scale, weight_scales, input_zero_point, None, bias
        return self.add_op("MatMulIntegerToFloat", *operands)

    def _add_bias(self, value: str, bias: Array | None) -> str:
        return value if bias is None else self.add_op("Add", value, bias)

    def add_residual_norm(self, value: str, residual: str, norm: nn.Module) -> str:
        """Apply `norm` to the sum of `value` and `residual`."""
        # ONNX Runtime would fuse an `Add` with the norm, into an operator that is ten times slower than the two.
        return self.add_module(norm, self.add_op("Sum", value, residual))

    def add_module(self, module: nn.Module, value: str) -> str:
        """Apply the leaf `module` to `value`."""
        if isinstance(module, nn.Dropout | nn.Identity):
            return value
        if isinstance(module, nn.Linear):
            return self.add_linear(value, module)
        if isinstance(module, TruncateDimensions):
            return self.add_op("Slice", value, [0], [module.size], [-1])
        if isinstance(module, nn.LayerNorm):
            bias = None if module.bias is None else to_numpy(module.bias)
            return self.add_op("LayerNormalization", value, to_numpy(module.weight), bias, epsilon=module.eps)
        class_name = type(module).__name__
        if class_name not in ACTIVATIONS:
            raise UserError(f"A model with a {class_name} module cannot be exported")
        op_type, attributes = ACTIVATIONS[class_name]
        return self.add_op(op_type, value, **attributes)
