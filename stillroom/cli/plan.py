"""The `plan` command."""

from typing import Annotated

import typer

from stillroom.cli.options import Overrides, RecipeFile


def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    gpu: Annotated[str | None, typer.Option(metavar="TYPE", help="Such as H100. Default: this machine.")] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="The number of GPUs. Default: compute.workers.")] = None,
    price: Annotated[float | None, typer.Option(min=0, help="Dollars per GPU-hour.")] = None,
) -> None:
    """Check a recipe without training, and estimate its memory, time and cost."""
    from stillroom.pipeline.recipe import load_recipe

    validated_recipe = load_recipe(recipe, overrides or [])  # first, so that an error precedes the slow imports
    from stillroom.pipeline.plan import show_plan

    show_plan(validated_recipe, gpu, gpus, price)
