"""Contract tests: each private torch API still behaves as `torch_internals.py` assumes."""

import pytest
import torch
import torch.nn.functional as F

from stillroom.common import torch_internals

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@needs_onednn
def test_onednn_operators_match_autograd():
    torch.manual_seed(0)
    inputs, output_gradient, bias = torch.randn(40, 8), torch.randn(40, 6), torch.randn(6)
    weight = torch.randn(6, 8, requires_grad=True)
    expected_output = F.linear(inputs, weight, bias)
    expected_output.backward(output_gradient)
    with torch.no_grad():
        torch.testing.assert_close(torch_internals.compute_onednn_linear(inputs, weight, bias), expected_output)
        torch.testing.assert_close(torch_internals.compute_onednn_weight_gradient(inputs, output_gradient), weight.grad)


@pytest.fixture
def compile_with_counter():
    """Yields a function that compiles `function` and returns it with the list of its graphs."""

    def compile_with_counter(function, **options):
        graphs = []

        def record_graph(graph, _):
            graphs.append(graph)
            return graph

        return torch.compile(function, backend=record_graph, **options), graphs

    original_limit = torch._dynamo.config.recompile_limit
    yield compile_with_counter
    torch_internals.set_recompile_limit(original_limit)
    torch.compiler.reset()


def test_recompile_limit_bounds_graph_count(compile_with_counter):
    torch_internals.set_recompile_limit(2)
    function, graphs = compile_with_counter(lambda tensor: tensor + 1, dynamic=False)
    for row_count in (2, 3, 4):
        function(torch.zeros(row_count))
    assert len(graphs) == 2


def test_dynamic_rows_compile_once(compile_with_counter):
    function, graphs = compile_with_counter(lambda tensor: tensor * 2)
    for row_count in (5, 7, 9):
        tensor = torch.zeros(row_count, 3)
        torch_internals.mark_rows_dynamic(tensor)
        function(tensor)
    assert len(graphs) == 1


@pytest.mark.parametrize("radius", [None, 4])
def test_flash_attention_operator_accepts_packed_arguments(radius):
    """The meta device checks the schema and the shapes. tests/gpu checks the values."""
    query = torch.empty(24, 2, 16, dtype=torch.bfloat16, device="meta")
    offsets = torch.empty(4, dtype=torch.int32, device="meta")
    output = torch_internals.compute_flash_attention(query, query, query, offsets, 12, 0.25, 0.1, radius, False)
    assert (output.shape, output.dtype) == (query.shape, query.dtype)
