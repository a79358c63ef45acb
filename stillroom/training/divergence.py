"""Detects a loss that diverges, or that never improves on chance level."""

import math
from collections import deque
from statistics import fmean

MAX_SPIKE_STEPS = 10
MAX_SPIKE_STEPS_AT_END = 3  # a run may end on one or two outlier batches, but not on more
REFERENCE_LOSS_SMOOTHING = 0.02
MIN_PLATEAU_WINDOW_STEPS = 40
PLATEAU_LOSS_FRACTION = 0.97
FRESH_STARTS_FILE = "fresh-starts.json"
"""Lists the reason for each restart of a stage from step 0."""


class DivergenceError(Exception):
    """The loss exploded or became non-finite. `step` is the first step with a bad loss."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(step, reason)
        self.step = step
        self.reason = reason


class PlateauError(Exception):
    """The loss is still at chance level halfway through training."""


class PlateauDetector:
    """Requires the moving average of the loss to be below `chance_level_loss` from half of `total_steps` onward."""

    def __init__(self, chance_level_loss: float | None, total_steps: int) -> None:
        self._chance_level_loss = chance_level_loss
        self._first_checked_step = max(total_steps / 2, 2 * MIN_PLATEAU_WINDOW_STEPS)
        self._recent_losses: deque[float] = deque(maxlen=max(MIN_PLATEAU_WINDOW_STEPS, total_steps // 10))

    def check_step(self, step: int, loss: float) -> None:
        """Record the `loss` of `step`, and raise `PlateauError` if the moving average is at chance level."""
        self._recent_losses.append(loss)
        is_window_full = len(self._recent_losses) == self._recent_losses.maxlen
        if not self._chance_level_loss or step < self._first_checked_step or not is_window_full:
            return
        mean_loss = fmean(self._recent_losses)
        if mean_loss > PLATEAU_LOSS_FRACTION * self._chance_level_loss:
            raise PlateauError(
                f"the mean loss was {mean_loss:.3g} at step {step}, and chance level is {self._chance_level_loss:.3g}"
            )


class DivergenceDetector:
    """Detects a non-finite step, or a loss above `2 * reference_loss + 1` for `MAX_SPIKE_STEPS` consecutive steps.

    `reference_loss` is an exponential moving average of the losses outside spikes.
    """

    def __init__(self, reference_loss: float) -> None:
        self.reference_loss = reference_loss
        self._spike_start_step: int | None = None

    @property
    def is_stable(self) -> bool:
        """Whether the last checked step was outside a spike, so that its state is safe to checkpoint."""
        return self._spike_start_step is None

    def check_step(self, step: int, loss: float, gradient_norm: float, is_last_step: bool) -> None:
        """Record the `loss` and `gradient_norm` of `step`, and raise `DivergenceError` if training has diverged.

        A shorter spike counts as divergence if `is_last_step`.
        """
        if not math.isfinite(loss + gradient_norm):
            quantity = "gradient" if math.isfinite(loss) else "loss"
            raise DivergenceError(self._spike_start_step or step, f"the {quantity} was not finite at step {step}")
        if step == 1:
            self.reference_loss = max(self.reference_loss, loss)
        if loss <= 2 * self.reference_loss + 1:
            self.reference_loss += REFERENCE_LOSS_SMOOTHING * (loss - self.reference_loss)
            self._spike_start_step = None
            return
        if self._spike_start_step is None:
            self._spike_start_step = step
        max_spike_steps = MAX_SPIKE_STEPS_AT_END if is_last_step else MAX_SPIKE_STEPS
        if step - self._spike_start_step + 1 >= max_spike_steps:
            reason = f"the loss exploded from {self.reference_loss:.3g} to {loss:.3g} by step {step}"
            raise DivergenceError(self._spike_start_step, reason)
