"""The `workspace` command."""

from typing import Annotated

import typer


def workspace(
    project: Annotated[str, typer.Argument(help="The W&B project.")],
    entity: Annotated[str | None, typer.Option(help="The W&B user or team.")] = None,
) -> None:
    """Create or update a W&B workspace with Stillroom's charts."""
    from stillroom.training.tracking.workspace import save_workspace

    print(save_workspace(project, entity))
