"""Selects the fastest quantization whose predictions match the torch model's."""

import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from torch import nn

from stillroom.common.errors import NonRetryableError
from stillroom.export.network import build_onnx_model
from stillroom.export.quantization import QuantizationConfig, calibrate_model
from stillroom.export.quantization_training import train_for_quantization
from stillroom.export.settings import ExportSettings
from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.inference.predictor import Predictor
from stillroom.inference.torch_backend import get_torch_backend
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Prediction, Task, TrainableTask

logger = logging.getLogger(__name__)

FLOAT_MATRIX_FRACTIONS = (0, 1 / 8, 1 / 4)
LAST_RESORT_FLOAT_MATRIX_FRACTIONS = (1 / 2, 1)
"""These lose most of int8's speed, so quantization-aware training is tried first."""


@dataclass(frozen=True)
class ParityResult:
    """A comparison of an ONNX graph with the torch model. The fields are stored by name in config.json."""

    precision: str
    input_scaling: str
    float_matrices: list[str]
    """The matrices that an int8 bundle keeps in float."""
    texts: int
    """The number of held-out examples, without augmented copies."""
    agreement: float
    """On the held-out examples: the lower of the agreement on single inputs and on batches."""
    labelled_texts: int
    loss: float | None
    """The drop in the primary metric on the labelled examples, or None if there are none."""
    augmented_texts: int
    combined_agreement: float
    """On the held-out examples and their augmented copies together."""
    quantization_aware_steps: int = 0

    def format_summary(self) -> str:
        """Return the result, with the sample size of each figure, as a sentence without a final period."""
        summary = self.precision
        if self.float_matrices:
            summary += f" with {len(self.float_matrices)} matrices kept in float"
        if self.quantization_aware_steps:
            summary += f", after {self.quantization_aware_steps} quantization-aware steps,"
        summary += f" agrees on {self.agreement:.1%} of the predictions for {self.texts:,} texts"
        if self.loss is not None:
            summary += (
                f"; its score on {self.labelled_texts:,} labelled texts changes by {-100 * self.loss:+z.2f} points"
            )
        if self.augmented_texts:
            summary += (
                f"; with {self.augmented_texts:,} augmented copies added, which are not independent examples, "
                f"it agrees on {self.combined_agreement:.1%}"
            )
        return summary


class _Comparison(NamedTuple):
    agreement: float
    combined_agreement: float
    metric_drop: float | None


@dataclass(frozen=True)
class _ParityCheck:
    """The first `held_out_count` of `examples` are held-out examples, and the others are augmented copies."""

    task: Task
    examples: list[Example]
    held_out_count: int
    expected: list[Prediction]

    @property
    def labelled_indices(self) -> list[int]:
        """The indices of the examples that the primary metric is computed on."""
        return [index for index in range(self.held_out_count) if self.examples[index].label is not None]

    def measure_parity(self, candidate: Predictor, min_agreement: float) -> _Comparison:
        """Return the worse of the batched and the single-input results of `candidate`.

        Single inputs are slow, so they run only if the batches reach `min_agreement`.
        """
        batched = self._compare_predictions(candidate.predict_cleaned(self.examples))
        if min(batched.agreement, batched.combined_agreement) < min_agreement:
            return batched
        single = self._compare_predictions([candidate.predict_cleaned([example])[0] for example in self.examples])
        return _Comparison(
            min(batched.agreement, single.agreement),
            min(batched.combined_agreement, single.combined_agreement),
            max((drop for drop in (batched.metric_drop, single.metric_drop) if drop is not None), default=None),
        )

    def _compare_predictions(self, actual: list[Prediction]) -> _Comparison:
        task, expected, indices = self.task, self.expected, self.labelled_indices
        metric_drop = None
        if indices and isinstance(task, TrainableTask):
            examples = [self.examples[index] for index in indices]
            expected_score = task.compute_metrics(examples, [expected[index] for index in indices]).score
            metric_drop = expected_score - task.compute_metrics(examples, [actual[index] for index in indices]).score
        agreement = task.compute_agreement(expected[: self.held_out_count], actual[: self.held_out_count])
        return _Comparison(agreement, task.compute_agreement(expected, actual), metric_drop)


def select_quantization(
    reference_model: Predictor,
    held_out_examples: list[Example],
    augmented_examples: list[Example],
    calibration_examples: list[Example],
    settings: ExportSettings,
) -> tuple[bytes, ParityResult]:
    """Return the first graph that matches `reference_model` within `settings`, and its result.

    It must match on `held_out_examples`, both alone and together with `augmented_examples`.
    Input ranges are measured on `calibration_examples`.
    """
    task, model = reference_model.task, get_torch_backend(reference_model).model
    examples = held_out_examples + augmented_examples
    check = _ParityCheck(task, examples, len(held_out_examples), reference_model.predict_cleaned(examples))
    module_names = {module: name.removeprefix("inner.model.") for name, module in model.named_modules()}
    # A trained task's output layer is tiny, so it always stays in float.
    output_layers = frozenset(model.head[-1:] if isinstance(task, TrainableTask) else ())
    int8_configs = _generate_int8_configs(reference_model, calibration_examples, output_layers)
    for config, step_count in chain(int8_configs if settings.precision == "int8" else (), [(QuantizationConfig(), 0)]):
        graph = build_onnx_model(model, config)
        # A fixed range can clip inputs that differ from these examples, so it needs a safety margin.
        min_agreement = (1 + settings.agreement) / 2 if config.input_scaling == "fixed" else settings.agreement
        candidate = Predictor(task, OnnxBackend(graph, task))
        agreement, combined_agreement, metric_drop = check.measure_parity(candidate, min_agreement)
        result = ParityResult(
            precision="fp32" if config.input_scaling == "float" else "int8",
            input_scaling=config.input_scaling,
            float_matrices=sorted(module_names[module] for module in config.float_modules - output_layers),
            texts=len(held_out_examples),
            agreement=agreement,
            labelled_texts=len(check.labelled_indices),
            loss=metric_drop,
            augmented_texts=len(augmented_examples),
            combined_agreement=combined_agreement,
            quantization_aware_steps=step_count,
        )
        if min(agreement, combined_agreement) >= min_agreement and (metric_drop or 0) <= settings.loss + 1e-9:
            int8_configs.close()  # Restores the reference model's weights.
            return graph, result
        if config.input_scaling == "by token":
            logger.info(f"Parity check failed: {result.format_summary()}")
    raise NonRetryableError(f"The exported model differs from the torch model even in float: {result.format_summary()}")


def _generate_int8_configs(
    reference_model: Predictor, calibration_examples: list[Example], output_layers: frozenset[nn.Module]
) -> Generator[tuple[QuantizationConfig, int], None, None]:
    """Yield the candidate configurations, cheapest first, each with the number of quantization-aware steps so far."""
    windows = list(chain.from_iterable(reference_model.task.encode(calibration_examples)))
    backend = get_torch_backend(reference_model)
    input_ranges, layers_by_error = calibrate_model(backend, windows)
    layers_by_error = [layer for layer in layers_by_error if layer not in output_layers]

    def generate_configs(fractions: tuple[float, ...]) -> Iterator[QuantizationConfig]:
        for float_count in sorted({int(len(layers_by_error) * fraction) for fraction in fractions}):
            yield QuantizationConfig("by token", float_modules=output_layers.union(layers_by_error[:float_count]))

    yield QuantizationConfig("fixed", input_ranges, output_layers), 0
    yield from ((config, 0) for config in generate_configs(FLOAT_MATRIX_FRACTIONS))
    with train_for_quantization(backend.model, windows, output_layers) as recovery:
        for config in generate_configs(FLOAT_MATRIX_FRACTIONS):
            yield replace(config, channel_scales=recovery.channel_scales), recovery.step_count
    yield from ((config, 0) for config in generate_configs(LAST_RESORT_FLOAT_MATRIX_FRACTIONS))
