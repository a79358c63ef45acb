"""The resolved configuration of fine-tuning."""

from stillroom.training.config import TrainingConfig


class FinetuneConfig(TrainingConfig):
    """`FinetuneSettings` with the defaults applied."""

    head_rate: float
    fit_head: bool = False
    hard_negatives: int = 0
