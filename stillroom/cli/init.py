"""The `init` command."""

from pathlib import Path
from typing import Annotated

import typer

from stillroom.cli.options import Encoding


def init(
    files: Annotated[list[str], typer.Argument(help="Files, directories or globs with your text.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The recipe to write.")] = Path("recipe.yaml"),
    encoding: Encoding = None,
) -> None:
    """Sample some files, show how they will be cleaned, and write a recipe for them."""
    from stillroom.common.logs import log_to_console
    from stillroom.pipeline.recipe_generation import write_recipe

    with log_to_console():
        write_recipe(files, output, encoding)
