"""The `submit` command."""

from pathlib import Path
from typing import Annotated

import typer

from stillroom.cli.options import Overrides, Overwrite, RecipeFile, Until


def submit(
    recipe: RecipeFile,
    overrides: Overrides = None,
    address: Annotated[str | None, typer.Option(metavar="URL", help="A Ray Jobs API.")] = None,
    cluster: Annotated[Path | None, typer.Option(metavar="FILE", help="The `ray up` file of a cluster.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the job.")] = False,
    until: Until = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a recipe on a cluster, as a Ray job."""
    from stillroom.pipeline.recipe import load_recipe

    validated_recipe = load_recipe(recipe, overrides or [])  # first, so that an error precedes the slow imports
    from stillroom.common.logs import log_to_console
    from stillroom.pipeline.submit import submit_recipe

    run_options = ["--overwrite"] if overwrite else []
    if until:
        run_options += ["--until", until]
    with log_to_console():
        raise typer.Exit(submit_recipe(validated_recipe, address, cluster, detach, run_options))
