"""The learning-rate schedule."""

import math
from dataclasses import dataclass
from typing import Self

from stillroom.training.config import TrainingConfig


@dataclass(frozen=True)
class Schedule:
    """The length, the evaluation interval and the learning-rate curve of a stage."""

    config: TrainingConfig
    steps: int
    batch_tokens: int
    learning_rate: float
    """The peak learning rate. A rollback lowers it below `config.learning_rate`."""
    warmup_steps: int
    eval_every: int

    @classmethod
    def from_config(cls, config: TrainingConfig) -> Self:
        """Return the schedule that `config` describes."""
        eval_every = config.eval_every or config.default_eval_interval
        return cls(config, config.steps, config.batch_tokens, config.learning_rate, config.warmup_steps, eval_every)

    @property
    def last_stable_step(self) -> int | None:
        """The last step before the `wsd` decay, up to which a longer run is identical. `None` for other schedules."""
        if self.config.schedule != "wsd":
            return None
        return self.steps - math.ceil(self.steps * self.config.decay_fraction)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of `step`, where the first step is 1."""
        warmup_factor = min(1, step / max(self.warmup_steps, 1))
        decay_start = self.warmup_steps if self.last_stable_step is None else self.last_stable_step
        decay_steps = max(0, self.steps - decay_start) + 1  # the extra step keeps the last learning rate above zero
        progress = max(0, step - decay_start) / decay_steps
        decay_factors = {
            "wsd": 1 - math.sqrt(progress),
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
        }
        return self.learning_rate * warmup_factor * decay_factors[self.config.schedule]
