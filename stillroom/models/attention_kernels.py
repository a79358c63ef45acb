"""Triton kernels for attention in which every token attends to one contiguous range of the packed batch.

The kernels tile the token stream without regard to sequence boundaries, and mask by range. Their launch grid therefore
depends on the token count alone, short sequences share a tile, and a sliding window visits only the keys in it.
The backward pass uses no atomic additions, so it is deterministic.

Inputs are (tokens, heads, head size) with a given token stride; outputs are contiguous. The token count is a multiple
of `BLOCK`. A program owns `BLOCK` tokens of one head, and iterates over the other operand `STEP` tokens at a time.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_range(starts, ends, tokens, BEFORE: tl.constexpr, AFTER: tl.constexpr):
    """Return each token's sequence bounds, narrowed to `BEFORE` and `AFTER` tokens around it (-1: unlimited)."""
    start, end = tl.load(starts + tokens).to(tl.int32), tl.load(ends + tokens).to(tl.int32)
    if BEFORE >= 0:
        start = tl.maximum(start, tokens - BEFORE)
    if AFTER >= 0:
        end = tl.minimum(end, tokens + AFTER + 1)
    return start, end


@triton.jit
def _load_rows(tensor, tokens, stride, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Load this program's head at `tokens`, zero-padded to `WIDTH` channels."""
    channels = tl.arange(0, WIDTH)[None, :]
    pointers = tensor + tl.program_id(0) * HEAD_SIZE + tokens[:, None] * stride + channels
    if HEAD_SIZE == WIDTH:  # noqa: SIM108
        rows = tl.load(pointers)
    else:
        rows = tl.load(pointers, channels < HEAD_SIZE, 0.0)
    return rows


@triton.jit
def _store_rows(tensor, tokens, rows, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr):
    channels = tl.arange(0, WIDTH)[None, :]
    pointers = tensor + tl.program_id(0) * HEAD_SIZE + tokens[:, None] * (HEADS * HEAD_SIZE) + channels
    tl.store(pointers, rows.to(tensor.dtype.element_ty), channels < HEAD_SIZE)


@triton.jit
def _compute_keep_mask(seed, query_tokens, key_tokens, DROPOUT: tl.constexpr):
    """Hash (seed, head, query, key) into the dropout mask, so that the backward pass can recompute it."""
    bits = tl.load(seed).to(tl.uint32) + tl.program_id(0).to(tl.uint32) * 0x632BE5AB
    bits = bits + query_tokens.to(tl.uint32) * 0x1E3779B1
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    bits = bits ^ (key_tokens.to(tl.uint32) * 0x45D9F3B5)
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return (bits >> 8).to(tl.int32) >= int(DROPOUT * (1 << 24))


@triton.jit
def compute_output(
    output, log_sums, queries, keys, values, starts, ends, seed, query_stride, key_stride, value_stride, token_count,
    scale, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, BEFORE: tl.constexpr,
    AFTER: tl.constexpr, DROPOUT: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Write the attention `output`, and each query's base-2 log-sum-exp to `log_sums` (heads, tokens)."""
    query_tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = _load_range(starts, ends, query_tokens, BEFORE, AFTER)
    query = _load_rows(queries, query_tokens, query_stride, HEAD_SIZE, WIDTH)
    maximum = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    accumulator = tl.zeros([BLOCK, WIDTH], tl.float32)
    for first_key in range(tl.min(start), tl.max(end), STEP):
        key_tokens = first_key + tl.arange(0, STEP)
        clamped_tokens = tl.minimum(key_tokens, token_count - 1)
        key = _load_rows(keys, clamped_tokens, key_stride, HEAD_SIZE, WIDTH)
        value = _load_rows(values, clamped_tokens, value_stride, HEAD_SIZE, WIDTH)
        is_visible = (key_tokens[None, :] >= start[:, None]) & (key_tokens[None, :] < end[:, None])
        scores = tl.where(is_visible, tl.dot(query, tl.trans(key)) * (scale * LOG2_E), float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, correction = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
        total, maximum = total * correction + tl.sum(weights, 1), new_maximum
        if DROPOUT > 0:
            weights = tl.where(
                _compute_keep_mask(seed, query_tokens[:, None], key_tokens[None, :], DROPOUT), weights, 0.0
            )
        accumulator = tl.dot(weights.to(value.dtype), value, accumulator * correction[:, None])
    _store_rows(output, query_tokens, accumulator / (total * (1 - DROPOUT))[:, None], HEADS, HEAD_SIZE, WIDTH)
    tl.store(log_sums + tl.program_id(0) * token_count + query_tokens, maximum + tl.log2(total))


@triton.jit
def compute_query_gradient(
    query_gradients, deltas, output, output_gradients, log_sums, queries, keys, values, starts, ends, seed,
    query_stride, key_stride, value_stride, token_count, scale, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, DROPOUT: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """Write `query_gradients`, and the dot product of each output with its gradient to `deltas` (heads, tokens)."""
    query_tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = _load_range(starts, ends, query_tokens, BEFORE, AFTER)
    query = _load_rows(queries, query_tokens, query_stride, HEAD_SIZE, WIDTH)
    output_gradient = _load_rows(output_gradients, query_tokens, HEADS * HEAD_SIZE, HEAD_SIZE, WIDTH)
    output_rows = _load_rows(output, query_tokens, HEADS * HEAD_SIZE, HEAD_SIZE, WIDTH)
    delta = tl.sum(output_gradient.to(tl.float32) * output_rows.to(tl.float32), 1)
    tl.store(deltas + tl.program_id(0) * token_count + query_tokens, delta)
    log_sum = tl.load(log_sums + tl.program_id(0) * token_count + query_tokens)
    accumulator = tl.zeros([BLOCK, WIDTH], tl.float32)
    for first_key in range(tl.min(start), tl.max(end), STEP):
        key_tokens = first_key + tl.arange(0, STEP)
        clamped_tokens = tl.minimum(key_tokens, token_count - 1)
        key = _load_rows(keys, clamped_tokens, key_stride, HEAD_SIZE, WIDTH)
        value = _load_rows(values, clamped_tokens, value_stride, HEAD_SIZE, WIDTH)
        is_visible = (key_tokens[None, :] >= start[:, None]) & (key_tokens[None, :] < end[:, None])
        weights = tl.where(is_visible, tl.exp2(tl.dot(query, tl.trans(key)) * (scale * LOG2_E) - log_sum[:, None]), 0.0)
        weight_gradient = tl.dot(output_gradient, tl.trans(value))
        if DROPOUT > 0:
            is_kept = _compute_keep_mask(seed, query_tokens[:, None], key_tokens[None, :], DROPOUT)
            weight_gradient = tl.where(is_kept, weight_gradient * (1 / (1 - DROPOUT)), 0.0)
        accumulator = tl.dot((weights * (weight_gradient - delta[:, None])).to(key.dtype), key, accumulator)
    _store_rows(query_gradients, query_tokens, accumulator * scale, HEADS, HEAD_SIZE, WIDTH)


@triton.jit
def compute_key_value_gradients(
    key_gradients, value_gradients, deltas, output_gradients, log_sums, queries, keys, values, starts, ends, seed,
    query_stride, key_stride, value_stride, token_count, scale, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, DROPOUT: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """Write `key_gradients` and `value_gradients`. Scores are transposed: a row is a key."""
    key_tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = _load_range(starts, ends, key_tokens, AFTER, BEFORE)
    key = _load_rows(keys, key_tokens, key_stride, HEAD_SIZE, WIDTH)
    value = _load_rows(values, key_tokens, value_stride, HEAD_SIZE, WIDTH)
    key_accumulator = tl.zeros([BLOCK, WIDTH], tl.float32)
    value_accumulator = tl.zeros([BLOCK, WIDTH], tl.float32)
    for first_query in range(tl.min(start), tl.max(end), STEP):
        query_tokens = first_query + tl.arange(0, STEP)
        clamped_tokens = tl.minimum(query_tokens, token_count - 1)
        query = _load_rows(queries, clamped_tokens, query_stride, HEAD_SIZE, WIDTH)
        output_gradient = _load_rows(output_gradients, clamped_tokens, HEADS * HEAD_SIZE, HEAD_SIZE, WIDTH)
        log_sum = tl.load(log_sums + tl.program_id(0) * token_count + clamped_tokens)
        delta = tl.load(deltas + tl.program_id(0) * token_count + clamped_tokens)
        is_visible = (query_tokens[None, :] >= start[:, None]) & (query_tokens[None, :] < end[:, None])
        weights = tl.where(is_visible, tl.exp2(tl.dot(key, tl.trans(query)) * (scale * LOG2_E) - log_sum[None, :]), 0.0)
        weight_gradient = tl.dot(value, tl.trans(output_gradient))
        kept_weights = weights
        if DROPOUT > 0:
            is_kept = _compute_keep_mask(seed, query_tokens[None, :], key_tokens[:, None], DROPOUT)
            kept_weights = tl.where(is_kept, weights, 0.0)
            weight_gradient = tl.where(is_kept, weight_gradient * (1 / (1 - DROPOUT)), 0.0)
        value_accumulator = tl.dot(kept_weights.to(key.dtype), output_gradient, value_accumulator)
        key_accumulator = tl.dot((weights * (weight_gradient - delta[None, :])).to(key.dtype), query, key_accumulator)
    _store_rows(key_gradients, key_tokens, key_accumulator * scale, HEADS, HEAD_SIZE, WIDTH)
    _store_rows(value_gradients, key_tokens, value_accumulator * (1 / (1 - DROPOUT)), HEADS, HEAD_SIZE, WIDTH)
