"""The ONNX form of `tasks.pooling`, for right-padded batches."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from stillroom.export.graph import GraphBuilder
from stillroom.tasks.config import PoolingMode


def add_pooling(graph: GraphBuilder, hidden: str, mask: str, positions: str, modes: Sequence[PoolingMode]) -> str:
    """Add pooling to `graph`, and return the vectors in the shape (batch, 1, len(modes) * hidden size).

    Args:
        graph: The graph.
        hidden: The token states, of shape (batch, length, hidden size).
        mask: 1 for the tokens to pool and 0 for the others, of shape (batch, length).
        positions: The integers from 0 to length - 1.
        modes: The pooling modes, whose results are concatenated.
    """
    mask = graph.add_op("Cast", mask, to=TensorProto.FLOAT)
    vectors = []
    for mode in modes:
        if mode == "max":
            is_pooled = graph.add_op("Cast", graph.add_op("Unsqueeze", mask, [2]), to=TensorProto.BOOL)
            vectors.append(graph.add_op("ReduceMax", graph.add_op("Where", is_pooled, hidden, np.float32(-1e30)), [1]))
        else:
            weights = _add_token_weights(graph, mask, positions, mode)
            vectors.append(graph.add_op("MatMul", graph.add_op("Unsqueeze", weights, [1]), hidden))
    return vectors[0] if len(vectors) == 1 else graph.add_op("Concat", *vectors, axis=-1)


def _add_token_weights(graph: GraphBuilder, mask: str, positions: str, mode: PoolingMode) -> str:
    """Every mode except `max` is a weighted sum of the token states."""
    if mode in ("cls", "lasttoken"):
        counts = graph.add_op("CumSum", mask, 1, reverse=int(mode == "lasttoken"))
        is_first = graph.add_op("Cast", graph.add_op("Equal", counts, np.float32(1)), to=TensorProto.FLOAT)
        return graph.add_op("Mul", mask, is_first)
    weights = mask
    if mode == "weightedmean":
        weights = graph.add_op(
            "Mul", mask, graph.add_op("Cast", graph.add_op("Add", positions, 1), to=TensorProto.FLOAT)
        )
    total = graph.add_op("ReduceSum", weights, [1])
    return graph.add_op("Div", weights, graph.add_op("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total)
