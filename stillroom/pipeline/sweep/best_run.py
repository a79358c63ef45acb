"""Turns the best trial's directory into an ordinary run, which has every stage that the trial shared."""

import os
from contextlib import suppress
from pathlib import Path

from stillroom.common.run_layout import FINGERPRINT_FILE
from stillroom.common.storage import StoragePath
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.stage_directory import MANIFEST_FILE
from stillroom.pipeline.sweep.results import format_values
from stillroom.pipeline.sweep.trials import Trial, name_wandb_runs

RECIPE_FILE = "recipe.yaml"


def assemble_run(trial: Trial) -> Recipe:
    """Copy the finished stages of `trial` into its directory, write its recipe there, and return that recipe."""
    for name, directory in trial.pipeline.stage_directories.items():
        target = trial.directory / name
        if directory.has_manifest and not (target / MANIFEST_FILE).exists():
            _copy_stage(directory.path, target)
    recipe = name_wandb_runs(trial.pipeline.recipe, format_values(trial.values))
    recipe = recipe.model_copy(update={"output": trial.directory.uri})
    (trial.directory / RECIPE_FILE).write_bytes(recipe.to_yaml().encode())
    return recipe


def _copy_stage(source: StoragePath, target: StoragePath) -> None:
    """The manifest is last, so that an interrupted copy is repeated. W&B's files stay behind, to be synced once."""
    names = [name for name in source.list_files() if not name.startswith("wandb/")]
    for name in sorted(names, key=lambda name: (name == MANIFEST_FILE, name != FINGERPRINT_FILE)):
        (target / name).delete()
        if source.is_local:  # A hard link is safe, since a stage replaces its files and never edits them.
            Path((target / name).parent.uri).mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # not every mounted file system has them
                os.link((source / name).uri, (target / name).uri)
                continue
        (source / name).copy_to(target / name)
