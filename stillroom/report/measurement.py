"""Measures a model's size and latency, and caches its test predictions."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import orjson

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.export.network import build_onnx_model
from stillroom.export.quantization import QuantizationConfig
from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.inference.predictor import Predictor
from stillroom.inference.torch_backend import TorchBackend
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Prediction

LATENCY_SAMPLE_SIZE = 100
LATENCY_ROUND_COUNT = 3
LATENCY_BUDGET_SECONDS = 3
MIN_LATENCY_MEASUREMENTS = 30
FLOAT32_BYTES = 4


def measure_model_cost(predictor: Predictor, examples: Sequence[Example]) -> dict[str, Any]:
    """Return the size of `predictor` and its median latency for one of `examples`, from raw text to prediction.

    A torch model is timed as an fp32 ONNX graph, so that all models use one runtime, unless it cannot be exported.
    """
    backend = predictor.backend
    if not isinstance(backend, TorchBackend):
        parameter_count = predictor.bundle_metadata["parameters"]
        return {"parameters": parameter_count, "latency_ms": _measure_latency_ms(predictor, examples)}
    sizes = {"parameters": backend.parameter_count, "bytes": FLOAT32_BYTES * backend.parameter_count}
    try:
        graph = build_onnx_model(backend.model, QuantizationConfig())
    except UserError:
        return sizes | {"latency_ms": _measure_latency_ms(predictor, examples), "latency_in": "torch"}
    onnx_predictor = replace(predictor, backend=OnnxBackend(graph, predictor.task))
    return sizes | {"latency_ms": _measure_latency_ms(onnx_predictor, examples)}


def _measure_latency_ms(predictor: Predictor, examples: Sequence[Example]) -> float:
    """Every model gets the same inputs in the same random order, so any prefix of them is a fair sample."""
    indices = np.random.default_rng(0).permutation(len(examples))[:LATENCY_SAMPLE_SIZE]
    inputs = [examples[index] for index in indices.tolist()]
    if predictor.task.is_bi_encoder:
        inputs = [Example(example.text) for example in inputs]
    predictor.predict(inputs[0])  # warm-up
    durations: list[float] = []
    for example in islice(cycle(inputs), LATENCY_ROUND_COUNT * len(inputs)):
        start_time = time.perf_counter()
        predictor.predict(example)
        durations.append(time.perf_counter() - start_time)
        if sum(durations) > LATENCY_BUDGET_SECONDS and len(durations) >= min(len(inputs), MIN_LATENCY_MEASUREMENTS):
            break
    return 1000 * statistics.median(durations)


def load_or_compute_predictions(
    predictor: Predictor, examples: Sequence[Example], cache_path: StoragePath, cache_key: float
) -> list[Prediction]:
    """Return the predictions of `predictor` for `examples`, from `cache_path` if it was written with `cache_key`.

    The cache saves running the teacher again for the report on another student.
    """
    if cache_path.exists() and (cached := orjson.loads(cache_path.read_bytes()))["made_from"] == cache_key:
        return [
            {key: np.array(value) if "embedding" in key else value for key, value in prediction.items()}
            for prediction in cached["predictions"]
        ]
    predictions = predictor.predict_cleaned(examples)
    content = {"made_from": cache_key, "predictions": predictions}
    cache_path.write_bytes(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY))
    return predictions
