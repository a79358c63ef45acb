"""The `export:` section of a recipe."""

from typing import Literal

from pydantic import Field

from stillroom.common.settings import Settings


class ExportSettings(Settings):
    """Settings of the export stage: quantization and its parity thresholds."""

    precision: Literal["int8", "fp32"] = "int8"
    """With `int8`, matrices stay in float as needed to meet `agreement` and `loss`."""
    agreement: float = Field(0.99, ge=0, le=1)
    """The minimum fraction of held-out predictions that must match the torch model's, both singly and in batches."""
    loss: float = Field(0.003, ge=0, le=1)
    """The maximum allowed drop in the primary metric."""
