"""The `run` command."""

import stillroom
from stillroom.cli.options import Overrides, Overwrite, RecipeFile, Until, report_interrupt_as_resumable


def run(recipe: RecipeFile, overrides: Overrides = None, until: Until = None, overwrite: Overwrite = False) -> None:
    """Run every stage of a recipe. Run it again to resume."""
    with report_interrupt_as_resumable():
        stillroom.run(recipe, overrides or [], until=until, overwrite=overwrite)
