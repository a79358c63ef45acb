"""The recovery of a model that fails the int8 parity check."""

import numpy as np
import pytest
import torch

import stillroom
from stillroom.export import quantization_training
from stillroom.export.bundle_writer import write_bundle
from stillroom.export.network import build_onnx_model
from stillroom.export.quantization import QuantizationConfig
from stillroom.export.settings import ExportSettings
from stillroom.inference.onnx_backend import OnnxBackend
from tests import synthetic_data
from tests.bundle_fixtures import make_examples


def test_model_with_outliers_in_most_matrices_is_exported_entirely_in_int8(tmp_path, monkeypatch):
    monkeypatch.setattr("stillroom.export.bundle_writer.MIN_PARITY_EXAMPLES", 0)
    hf_model = synthetic_data.make_task_model(tmp_path / "model", "bert", "embed")
    with torch.no_grad():  # Huge activations that have no effect in float.
        for layer in hf_model.encoder.layer:
            layer.intermediate.dense.bias[0] = layer.attention.self.value.bias[0] = 1000
            layer.output.dense.weight[:, 0] = layer.attention.output.dense.weight[:, 0] = 0
    hf_model.save_pretrained(tmp_path / "model")
    reference_model, examples = stillroom.load(tmp_path / "model"), make_examples("embed", 30)
    expected = reference_model(examples)
    result = write_bundle(reference_model, examples, examples, ExportSettings(), tmp_path / "bundle")
    assert (result.precision, result.float_matrices) == ("int8", [])
    assert reference_model.task.compute_agreement(expected, stillroom.load(tmp_path / "bundle")(examples)) >= 0.99
    np.testing.assert_array_equal(reference_model(examples)[0]["embedding"], expected[0]["embedding"])


@pytest.mark.parametrize(
    ("model_type", "task_type"),
    [("bert", "fill"), ("modernbert", "tag"), pytest.param("esm", "tag", marks=pytest.mark.slow)],
)
def test_quantization_aware_steps_lower_the_error_of_the_onnx_graph(tmp_path, monkeypatch, model_type, task_type):
    # With 3-bit weights, the rounding error is large enough to correct in a few steps.
    monkeypatch.setattr("stillroom.export.graph.MAX_QUANTIZED_WEIGHT", 4)
    monkeypatch.setattr(quantization_training, "MAX_QUANTIZED_WEIGHT", 4)
    monkeypatch.setattr(quantization_training, "LEARNING_RATE", 2e-3)
    torch.manual_seed(0)
    synthetic_data.make_task_model(tmp_path, model_type, task_type)
    predictor = stillroom.load(tmp_path)
    model, windows = predictor.backend.model, predictor.prepare_batch(make_examples(task_type, 150)).flat_windows
    expected = np.vstack(predictor.backend.run_windows(windows))

    def measure_error(channel_scales):
        graph = build_onnx_model(model, QuantizationConfig("by token", channel_scales=channel_scales))
        return np.square(np.vstack(OnnxBackend(graph, predictor.task).run_windows(windows)) - expected).mean()

    with quantization_training.train_for_quantization(model, windows, frozenset()) as recovery:
        trained_error = measure_error(recovery.channel_scales)
    assert recovery.step_count and trained_error < 0.9 * measure_error(recovery.channel_scales)
