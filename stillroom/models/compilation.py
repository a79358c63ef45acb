"""How the fast path calls `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stillroom.common.torch_internals import mark_rows_dynamic, set_recompile_limit

RECOMPILE_LIMIT = 256
"""Layers share their code, but each layer type, model, capacity and mode is a variant. The default limit is 8."""
COMPILER_BACKEND = "inductor"
MIN_DYNAMIC_ROWS = 2
"""The compiler specializes on smaller sizes."""


def compile_static[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` as one graph for each input shape."""
    set_recompile_limit(RECOMPILE_LIMIT)
    return torch.compile(function, backend=COMPILER_BACKEND, fullgraph=True, dynamic=False)


def compile_with_dynamic_rows[R](function: Callable[..., R]) -> Callable[..., R]:
    """Compile `function` once for any number of rows, which is the first dimension of all its tensor arguments."""
    compiled = compile_static(function)

    def call_compiled(*arguments: Any) -> R:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if len(tensors[0]) < MIN_DYNAMIC_ROWS:
            return function(*arguments)
        for tensor in tensors:
            mark_rows_dynamic(tensor)
        return compiled(*arguments)

    return call_compiled
