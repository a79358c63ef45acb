"""Arguments, options and interrupt handling that several commands share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from stillroom.common.errors import RunError, UserError
from stillroom.common.output_file import open_output_file


def _validate_encoding(name: str | None) -> str | None:
    try:
        b" ".decode(name or "utf-8", "ignore")
    except LookupError:
        raise UserError(f"--encoding: {name} is not a known text encoding") from None
    return name


Encoding = Annotated[
    str | None, typer.Option(callback=_validate_encoding, help="The input's encoding, such as cp1251. Default: UTF-8.")
]
RecipeFile = Annotated[Path, typer.Argument(help="A recipe, in YAML.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as pretrain.steps=100.")]
Model = Annotated[str, typer.Argument(help="A model directory, a bundle or a Hub name.")]
TextColumns = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="The text. Default: as in training.")]
PairColumns = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="The second text of a pair.")]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the results as JSON.")]
Until = Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace stages that were made with other settings.")]


def write_json_file(path: Path, content: object) -> None:
    """Atomically write `content` to `path`, the value of `--json`."""
    with open_output_file(path) as stream:
        stream.write(json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def report_interrupt_as_resumable() -> Iterator[None]:
    """Turn Ctrl-C within the block into a `RunError` that explains how to resume."""
    try:
        yield
    except KeyboardInterrupt:
        raise RunError("Stopped. Running the same command resumes.") from None
