"""The attention of a classifier's last layer, which has one query, without computing any token's key or value.

A head's score for the state h is q·(K h + b) = (Kᵀq)·h + q·b, and the softmax ignores the last term. Its output is
Σ a (V h + c) = V (Σ a h) + c. Both projections therefore run once per text instead of once per token.
"""

from torch import nn

from stillroom.export.graph import GraphBuilder, to_numpy


def add_first_token_attention(
    graph: GraphBuilder,
    query: str,
    hidden: str,
    key_padding_mask: str,
    key_layer: nn.Module,
    value_layer: nn.Module,
    head_count: int,
) -> str:
    """Add the attention to `graph`, and return the context in the shape (batch, 1, heads * head size).

    Args:
        graph: The graph.
        query: The first token's query, in the shape of the context.
        hidden: The layer's input, of shape (batch, length, hidden size).
        key_padding_mask: 1 for real tokens and 0 for padding, of shape (batch, length).
        key_layer: The linear layer that would compute the keys.
        value_layer: The linear layer that would compute the values.
        head_count: The number of heads.
    """
    head_size = len(key_layer.get_parameter("weight")) // head_count
    key_heads, value_heads = (
        graph.add_op("Reshape", graph.add_float_weight(layer), [head_count, head_size, -1])
        for layer in (key_layer, value_layer)
    )

    def multiply_heads(vectors: str, matrices: str) -> str:
        product = graph.add_op("MatMul", graph.add_op("Transpose", vectors, perm=[1, 0, 2]), matrices)
        return graph.add_op("Transpose", product, perm=[1, 0, 2])

    # The heads share their keys and values, so they run as the queries of one wide head.
    queries = multiply_heads(graph.add_op("Reshape", query, [0, head_count, head_size]), key_heads)
    operands = queries, hidden, hidden, None, key_padding_mask
    mean_states = graph.add_op("MultiHeadAttention", *operands, num_heads=1, scale=head_size**-0.5)
    context = multiply_heads(mean_states, graph.add_op("Transpose", value_heads, perm=[0, 2, 1]))
    context = graph.add_op("Reshape", context, [0, 1, head_count * head_size])
    if value_layer.bias is None:
        return context
    return graph.add_op("Add", context, to_numpy(value_layer.get_parameter("bias")))
