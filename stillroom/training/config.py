"""The resolved configuration of a training stage. `settings.py` holds what the user wrote."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from stillroom.common.errors import UserError
from stillroom.training.settings import TrainingSettings

DEFAULT_EVALUATION_COUNT = 5
EVALUATIONS_BEFORE_EARLY_STOP = 2


class TrainingConfig(BaseModel):
    """Training settings after the defaults have been derived from the model and the data. No field is `None`.

    Each field has the name and meaning of a recipe key. A field with a default may stay unset in the recipe; it is
    then stored as `null`.
    """

    model_config = ConfigDict(frozen=True, extra="ignore")

    steps: int
    batch_tokens: int
    learning_rate: float
    schedule: Literal["wsd", "linear", "cosine"]
    warmup_steps: int
    decay_fraction: float
    weight_decay: float
    betas: tuple[float, float]
    epsilon: float
    clip_norm: float
    eval_every: int = 0
    """0 selects `default_eval_interval`."""
    checkpoint_every: int = 0
    """0 selects time-based checkpoints."""
    dropout: float | Literal["inherit"] = "inherit"
    """`inherit` keeps the rates in the model's configuration."""
    early_stopping_steps: int = 0
    """Training ends early after this many steps without a better evaluation. 0 disables that. It has no recipe key."""

    @classmethod
    def from_settings(cls, settings: TrainingSettings, section: str, defaults: dict[str, Any]) -> Self:
        """Combine the values in `settings` with `defaults` for the keys that the user left unset.

        Raises:
            UserError: The warmup is longer than the run. The message names the recipe's `section`.
        """
        config = cls.model_validate(defaults | settings.model_dump(exclude_none=True))
        if config.warmup_steps > config.steps:
            raise UserError(
                f"{section}.warmup_steps is {config.warmup_steps}, but the run has only {config.steps} steps"
            )
        return config

    @property
    def default_eval_interval(self) -> int:
        """The number of steps between evaluations if `eval_every` is unset."""
        interval = math.ceil(self.steps / DEFAULT_EVALUATION_COUNT)
        if self.early_stopping_steps:
            return min(interval, math.ceil(self.early_stopping_steps / EVALUATIONS_BEFORE_EARLY_STOP))
        return interval

    @property
    def dropout_override(self) -> float | None:
        """The rate that replaces the model's dropout rates, in the form that the model constructors take."""
        return None if self.dropout == "inherit" else self.dropout

    def to_stored(self, settings: TrainingSettings) -> dict[str, Any]:
        """Return the `resolved` entry of `fingerprint.json`: every key of `settings`, with the length as `steps`."""
        resolved_values = self.model_dump(mode="json", exclude_unset=True)
        return settings.model_dump(mode="json") | {"epochs": None, "tokens": None} | resolved_values

    def restore_from(self, stored: dict[str, Any]) -> Self:
        """Return the configuration that `to_stored` wrote as `stored`, with this one's bookkeeping intervals.

        A field that `stored` lacks gets its class default, which is the behaviour of the versions without that field.
        """
        bookkeeping_keys = {*TrainingSettings.BOOKKEEPING_KEYS}
        required_keys = {key for key, field in type(self).model_fields.items() if field.is_required()}
        stored_values = {key: stored[key] for key in stored.keys() - bookkeeping_keys if stored[key] is not None}
        current_values = self.model_dump(include=bookkeeping_keys | required_keys, exclude_unset=True)
        return self.model_validate(current_values | stored_values)
