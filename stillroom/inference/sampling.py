"""Token sampling settings for decoders."""

from typing import Any, Self

from pydantic import Field, PositiveInt, ValidationError

from stillroom.common.errors import UserError
from stillroom.common.settings import Settings


class SamplingSettings(Settings):
    """Decoding is greedy unless `temperature` or `top_k` is set."""

    max_new_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: PositiveInt | None = None
    seed: int = 0

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self | None:
        """Validate the values of `options` that are not None. Return None if there are none."""
        specified = {key: value for key, value in options.items() if value is not None}
        try:
            return cls(**specified) if specified else None
        except ValidationError as error:
            raise UserError("; ".join(f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors())) from None

    @property
    def is_random(self) -> bool:
        """Whether tokens are sampled instead of chosen greedily."""
        if self.temperature is None:
            return self.top_k is not None
        return self.temperature > 0
