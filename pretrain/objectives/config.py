"""The resolved configuration of the stages that train on the corpus."""

import math
from typing import Literal

from stillroom.training.config import TrainingConfig

MAX_EVALUATION_COUNT = 20
TRAINING_TO_EVALUATION_TIME_RATIO = 20
STEP_TO_FORWARD_COST_RATIO = 3


class MlmConfig(TrainingConfig):
    """`MlmSettings` with the defaults applied."""

    mask_rate: float = 0.0
    """0 for a decoder, which predicts every next token."""
    whole_words: bool
    eval_tokens: int

    @property
    def default_eval_interval(self) -> int:
        """At most 20 evaluations, which take about a twentieth of the training time."""
        interval_within_budget = (
            TRAINING_TO_EVALUATION_TIME_RATIO * self.eval_tokens / STEP_TO_FORWARD_COST_RATIO / self.batch_tokens
        )
        return math.ceil(max(self.steps / MAX_EVALUATION_COUNT, interval_within_budget))


class PretrainConfig(MlmConfig):
    """`PretrainSettings` with the defaults applied."""

    objective: Literal["mlm", "rtd", "contrastive"] = "mlm"
    pairs: Literal["next", "order", False] = False
