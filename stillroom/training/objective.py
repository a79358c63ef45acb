"""The interface between the training loop and the model with its loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stillroom.common.fast_path_config import FastPathConfig


@dataclass(frozen=True)
class BuildContext:
    """Describes the worker in which an objective is built."""

    device: torch.device
    should_load_weights: bool
    """True only on rank 0 of a new run. Elsewhere the parameters will be overwritten and can stay uninitialized."""
    activation_checkpointing: bool = False
    fast_path: FastPathConfig | None = None
    """The stage's fast path. The loop applies it to the objective; any other model is built on the plain path."""
    send_heartbeat: Callable[[], None] = lambda: None
    """Long-running preparation must call this periodically, or the supervisor treats it as a stall."""
    bf16: bool = False
    zero_stage: int = 0
    checkpoint_parameter_names: frozenset[str] = frozenset()
    """The parameters in the checkpoint that is being resumed, if any."""


class Objective[BatchT](nn.Module, ABC):
    """Returns item counts and summed loss terms. The loop divides each sum by its count over the global batch.

    Every parameter of this module is trained and checkpointed, so a frozen model must not be a submodule.
    """

    loss_weights: dict[str, float]
    """The weight of each term in the loss. Other terms are only reported."""

    @abstractmethod
    def count_loss_items(self, batch: BatchT, /) -> dict[str, int]:
        """Return, for each term that `forward` produces in the current mode, the number of items in `batch`."""

    @abstractmethod
    def forward(self, batch: BatchT, /) -> dict[str, Tensor]:
        """Return each term, summed over the items in `batch`."""

    def prepare_step(self, step: int, micro_batches: list[BatchT], forward: Callable[[BatchT], Any], /) -> None:
        """Inspect this rank's `micro_batches` before `step`. Calling `forward` on them uses its dropout masks."""

    def set_fast_path(self, config: FastPathConfig | None, /) -> bool:
        """Use the fast path with `config`, or the plain path with None. Return whether the fast path is on."""
        return False

    def compute_check_outputs(self, batch: BatchT, /) -> Tensor:
        """Return values for `batch` on which the fast and the plain path must agree. It must use no collective."""
        terms = self(batch)
        return torch.stack([terms[name] * weight for name, weight in self.loss_weights.items()]).sum()

    def compute_metrics(self, means: dict[str, float], /) -> dict[str, float]:
        """Return the evaluation metrics that are not sums, given the `means` of the terms. Called on every rank."""
        return {}

    def get_selection_metric(self, metrics: dict[str, float], /) -> float | None:
        """Return the value in an evaluated step's `metrics` that the saved model maximizes. `None` saves the last."""
        return None

    def get_lr_multiplier(self, parameter: Tensor, /) -> float:
        """Return the factor by which the learning rate of `parameter` is scaled."""
        return 1

    @abstractmethod
    def export_model(self, weights: dict[str, Tensor], output_directory: Path, /) -> None:
        """Write the trained model to `output_directory`, given this module's unsharded `weights` by name."""
