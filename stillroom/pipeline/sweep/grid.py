"""Expands `key=a,b,c` arguments into one validated recipe for each trial."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random
from typing import Any

from pydantic import BaseModel, PositiveInt

from stillroom.common.errors import UserError
from stillroom.pipeline.recipe import Recipe, load_recipe
from stillroom.pipeline.recipe_yaml import read_recipe_file, split_value_list
from stillroom.pipeline.sweep.results import format_values

MAX_TRIALS = 256
SHARED_SECTIONS = ("output", "compute", "wandb", "export", "report")
"""These do not change a trained model, so all trials have the same values."""


class SweepOptions(BaseModel):
    """The options of `stillroom.sweep` that apply where the trials run."""

    parallel: PositiveInt | None = None
    early_stopping: bool = True
    until: str | None = None
    overwrite: bool = False


class TrialSpec(BaseModel):
    """A trial's `recipe`, and its `values` of the swept keys as the user spelled them."""

    values: dict[str, str]
    recipe: Recipe


def expand_grid(
    source: str | Path | dict[str, Any], arguments: Iterable[str], sample_count: int | None = None
) -> list[TrialSpec]:
    """Return a trial for each combination of the values in `arguments`, or for `sample_count` random ones.

    Args:
        source: The recipe's YAML file, or its contents.
        arguments: `key=a,b,c` strings. A key with one value is an override for all trials.
        sample_count: The number of combinations to draw. A larger count includes the draws of a smaller one.
    """
    contents = source if isinstance(source, dict) else read_recipe_file(Path(source))
    overrides, axes = _parse_arguments(arguments)
    trials = []
    for combination in _select_combinations(list(axes.values()), sample_count):
        values = dict(zip(axes, combination, strict=True))
        try:
            recipe = load_recipe(contents, [*overrides, *(f"{key}={value}" for key, value in values.items())])
        except UserError as error:
            raise UserError(f"With {format_values(values)}:\n{error}") from None
        trials.append(TrialSpec(values=values, recipe=recipe))
    return trials


def _parse_arguments(arguments: Iterable[str]) -> tuple[list[str], dict[str, list[str]]]:
    overrides: list[str] = []
    axes: dict[str, list[str]] = {}
    seen_keys = set()
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key in seen_keys:
            raise UserError(f"{key} is given twice. List its values once, as {key}=a,b,c")
        seen_keys.add(key)
        values = split_value_list(text, f"The values of {key}") if "," in text else [text]
        if len(values) == 1:
            overrides.append(argument)
        elif key.partition(".")[0] in SHARED_SECTIONS:
            raise UserError(f"{key} does not change a trained model, so it cannot be swept. Give it one value")
        elif len(set(values)) < len(values):
            raise UserError(f"{key} lists a value twice")
        else:
            axes[key] = values
    if not axes:
        raise UserError("Give at least one key with several values, such as task.learning_rate=3e-5,1e-4,3e-4")
    return overrides, axes


def _select_combinations(axes: list[list[str]], sample_count: int | None) -> Iterator[tuple[str, ...]]:
    if sample_count is not None and sample_count < 2:
        raise UserError(f"--samples is {sample_count}, but a sweep needs at least 2 trials")
    grid_size = math.prod(map(len, axes))
    trial_count = min(grid_size, sample_count or grid_size)
    if trial_count > MAX_TRIALS:
        raise UserError(f"These values make {trial_count:,} trials, and the limit is {MAX_TRIALS}. Add --samples N")
    if trial_count == grid_size:
        return itertools.product(*axes)
    rng = Random(0)  # so that the same command resumes the same trials
    combinations: dict[tuple[str, ...], None] = {}
    while len(combinations) < trial_count:
        combinations[tuple(map(rng.choice, axes))] = None
    return iter(combinations)
