"""The `publish` command."""

from pathlib import Path
from typing import Annotated

import typer

import stillroom
from stillroom.cli.options import JsonFile, write_json_file
from stillroom.common.output_file import check_output_path


def publish(
    model: Annotated[str, typer.Argument(help="A model directory or a bundle.")],
    destination: Annotated[str, typer.Argument(help="OWNER/NAME on the Hub, or wandb://ENTITY/PROJECT/NAME.")],
    data: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Score it on this. Default: its run's test.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it from the Hub.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model that Stillroom did not publish.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the card and the files, and send nothing.")] = False,
    json: JsonFile = None,
) -> None:
    """Upload a model or a bundle, with its card, to the Hugging Face Hub or to a W&B artifact."""
    if json:
        check_output_path(json, [*map(Path, data or []), *Path(model).glob("*")])
    publication = stillroom.publish(
        model, destination, data=data or [], public=public, overwrite=overwrite, dry_run=dry_run
    )
    if dry_run:
        print(publication.card)
        print(f"Nothing was sent. The files would be {', '.join(publication.files)}")
    else:
        visibility = {True: " publicly", False: " privately", None: ""}[publication.is_public]
        print(f"Published {publication.reference}{visibility} at {publication.url}")
    if json:
        write_json_file(json, publication.model_dump(mode="json"))
