"""Extract attention weights and hidden states from a model directory or a bundle."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
import onnxruntime
import torch

from stillroom.export.graph import HIDDEN_STATES_NAME
from stillroom.tasks.model import has_token_types
from stillroom.tasks.task import Array, Task, Window, softmax
from stillroom.tasks.task_model_io import load_task_model

MAX_ATTENTION_TOKENS = 128


class ActivationExtractor(Protocol):
    """Runs a model on one window."""

    max_attention_tokens: int
    """The longest window whose attention is shown."""

    def compute_attention(self, window: Window) -> list[Array]:
        """Return, for each layer, the weights for `window` with shape (heads, queries, keys)."""

    def compute_hidden_states(self, window: Window) -> Array:
        """Return the last hidden state that the model computes for every token of `window`."""


def _build_model_inputs(window: Window, has_token_type_ids: bool) -> dict[str, Array]:
    ids = np.array([window.ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if has_token_type_ids:
        inputs["token_type_ids"] = (np.arange(ids.size) >= window.pair_start).astype(np.int64)[np.newaxis]
    return inputs


class TorchActivationExtractor:
    """An `ActivationExtractor` for a Hugging Face model directory."""

    def __init__(self, directory: Path, task: Task, name: str) -> None:
        """Load the model for `task` from `directory`. `name` identifies it in error messages."""
        self._model = load_task_model(directory, task, name, eager=True)
        # Beyond one chunk, a Reformer returns its attention sorted by hash bucket.
        self.max_attention_tokens: int = getattr(self._model.config, "lsh_attn_chunk_length", MAX_ATTENTION_TOKENS)

    @torch.no_grad()
    def _run_module(self, module: torch.nn.Module, window: Window, **options: bool) -> Any:
        inputs = _build_model_inputs(window, has_token_types(self._model.config))
        return module(**{name: torch.from_numpy(array) for name, array in inputs.items()}, **options)

    def compute_attention(self, window: Window) -> list[Array]:
        """Return the attention weights of each layer for `window`."""
        outputs = self._run_module(self._model.base_model, window, output_attentions=True)
        return [layer[0].numpy() for layer in outputs.attentions]

    def compute_hidden_states(self, window: Window) -> Array:
        """Return the last layer's output for `window`."""
        return np.asarray(self._run_module(self._model.base_model, window).last_hidden_state[0])

    def compute_next_token_logits(self, window: Window) -> Array:
        """Return a decoder's logits for the token after `window`."""
        return np.asarray(self._run_module(self._model, window).logits[0, -1])


class OnnxActivationExtractor:
    """An `ActivationExtractor` for a bundle, whose graph it extends with intermediate outputs."""

    max_attention_tokens = MAX_ATTENTION_TOKENS

    def __init__(self, directory: Path) -> None:
        """Load the graph in the bundle `directory`."""
        model = onnx.load(directory / "model.onnx")
        self._attention_nodes = [node for node in model.graph.node if node.op_type == "MultiHeadAttention"]
        self._layer_norm_outputs = [node.output[0] for node in model.graph.node if node.op_type == "LayerNormalization"]
        del self._layer_norm_outputs[1 + 2 * len(self._attention_nodes) :]  # The rest belong to the head.
        # MultiHeadAttention takes the query and key as inputs 0 and 1, and an optional bias as input 5.
        self._attention_inputs = sorted(
            {name for node in self._attention_nodes for name in (*node.input[:2], *node.input[5:])}
        )
        # A traced graph has unfused attention, and names its last hidden states.
        self._softmax_outputs = [node.output[0] for node in model.graph.node if node.op_type == "Softmax"]
        if any(HIDDEN_STATES_NAME in node.output for node in model.graph.node):
            self._layer_norm_outputs = [HIDDEN_STATES_NAME]
        names = self._attention_inputs + self._softmax_outputs + self._layer_norm_outputs
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
        onnxruntime.disable_telemetry_events()
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def _run_session(self, names: list[str], window: Window) -> dict[str, Array]:
        inputs = _build_model_inputs(window, has_token_type_ids=len(self._session.get_inputs()) > 2)
        return dict(zip(names, self._session.run(names, inputs), strict=True))

    def compute_attention(self, window: Window) -> list[Array]:
        """Recompute each layer's weights for `window`, since the fused operator does not return them."""
        if not self._attention_nodes:
            return [weights[0] for weights in self._run_session(self._softmax_outputs, window).values()]
        values, layers = self._run_session(self._attention_inputs, window), []
        for node in self._attention_nodes:
            head_count = onnx.helper.get_node_attr_value(node, "num_heads")
            query, key = (np.stack(np.split(values[name][0], head_count, -1)) for name in node.input[:2])
            bias = sum(values[name][0] for name in node.input[5:])
            scale = next(
                (attribute.f for attribute in node.attribute if attribute.name == "scale"), key.shape[-1] ** -0.5
            )
            weights = softmax(query @ key.mT * scale + bias)
            # A classifier's last layer attends to its input states directly, with a row for each head.
            layers.append(weights.swapaxes(0, 1) if node.input[1] == node.input[2] else weights)
        return layers

    def compute_hidden_states(self, window: Window) -> Array:
        """Return the last states that cover all of `window`. A classifier's last layer covers only the first token."""
        outputs = self._run_session(self._layer_norm_outputs, window).values()
        return np.asarray([output[0] for output in outputs if output.shape[:-1] == (1, len(window.ids))][-1])
