"""The `wandb:` section of a recipe."""

from typing import Literal

from stillroom.common.settings import Settings


class WandbSettings(Settings):
    """Where and what to log."""

    project: str = "stillroom"
    """The W&B project."""
    entity: str | None = None
    """The user or team. Default: your account's."""
    group: str | None = None
    """Groups the runs of a recipe's stages. Default: the last part of `output`."""
    name: str | None = None
    """Each stage's run is named `NAME-STAGE`. Default: `group`."""
    tags: list[str] = []
    """Tags for each run."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """Default: `WANDB_MODE` if set, otherwise online with a key and offline without."""
    log_models: bool = False
    """Upload each stage's model as an artifact, linked to its parent model."""
    log_examples: bool = False
    """Upload the report's filled-in masks. They quote your text; nothing else that is sent does."""
