"""Temperature scaling. The temperature is folded into the output layer, so every runtime gives calibrated scores."""

import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stillroom.tasks.model import get_output_layer
from stillroom.tasks.task import Array, TrainableTask

LOG_TEMPERATURE_STD = 0.5
"""The prior's standard deviation. Without a prior, validation examples with no error would drive every score to 1."""
MAX_LOG_TEMPERATURE = math.log(20)
LOG_TEMPERATURE_TOLERANCE = 1e-3


def fit_temperature(task: TrainableTask, outputs: Tensor, targets: Tensor, lengths: Array) -> float:
    """Return the most probable divisor of `outputs`, the logits of windows of `lengths`, given their `targets`."""
    from scipy.optimize import minimize_scalar

    def compute_negative_log_posterior(log_temperature: float) -> float:
        loss_sum = float(task.compute_loss(outputs * math.exp(-log_temperature), targets, lengths))
        return loss_sum + (log_temperature / LOG_TEMPERATURE_STD) ** 2 / 2

    result = minimize_scalar(
        compute_negative_log_posterior,
        bounds=(-MAX_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE),
        options={"xatol": LOG_TEMPERATURE_TOLERANCE},
    )
    return math.exp(result.x)


@torch.no_grad()
def apply_temperature(model: PreTrainedModel, temperature: float) -> None:
    """Divide the logits of `model` by `temperature`, which changes its scores and none of its decisions."""
    for parameter in get_output_layer(model).parameters():
        parameter.data = parameter.data / temperature
