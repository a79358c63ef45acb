"""`stillroom submit`: upload a recipe, its local inputs and this copy of Stillroom to a Ray cluster, and run it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stillroom.cluster.remote_command import submit_command
from stillroom.pipeline.job_archive import JobArchive
from stillroom.pipeline.recipe import Recipe

RECIPE_FILE_NAME = ".recipe.yaml"


def submit_recipe(
    recipe: Recipe,
    address: str | None = None,
    cluster_file: Path | None = None,
    detach: bool = False,
    run_options: Sequence[str] = (),
) -> int:
    """Run `recipe` as a Ray job, and return the exit status of its `stillroom run`.

    Args:
        recipe: The recipe, with its overrides applied.
        address: The URL of a Jobs API. Give either this or `cluster_file`.
        cluster_file: The `ray up` file of a running cluster.
        detach: Return 0 as soon as the cluster accepts the job.
        run_options: Command-line options for `stillroom run`.
    """
    arguments, write_archive = ["run", RECIPE_FILE_NAME, *run_options], partial(write_input_archive, recipe)
    return submit_command(arguments, write_archive, address, cluster_file, detach=detach).exit_status


def write_input_archive(recipe: Recipe, path: Path) -> None:
    """Write `recipe` and its inputs with relative paths to the zip file `path`."""
    archive = JobArchive()
    archive.add_text(RECIPE_FILE_NAME, archive.add_recipe_inputs(recipe).to_yaml())
    archive.write(path)
