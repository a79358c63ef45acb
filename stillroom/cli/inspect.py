"""The `inspect` command."""

from pathlib import Path
from typing import Annotated

import typer

import stillroom
from stillroom.cli.options import Encoding, Model
from stillroom.common.errors import UserError


def inspect(
    model: Model,
    text: Annotated[str | None, typer.Argument(help="A text, with a [MASK] to have it filled in.")] = None,
    pair: Annotated[str | None, typer.Argument(help="A second text.")] = None,
    against: Annotated[str | None, typer.Option(metavar="MODEL", help="Another model, to show beside it.")] = None,
    word: Annotated[str | None, typer.Option(help="Show this word's senses and its nearest occurrences.")] = None,
    corpus: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Where to find the word. Default: the corpus of the model's run."),
    ] = None,
    column: Annotated[list[str] | None, typer.Option(help="The text column of those files.")] = None,
    encoding: Encoding = None,
    top: Annotated[int, typer.Option(help="How many tokens, labels and occurrences to show.")] = 5,
    layer: Annotated[
        int | None, typer.Option(help="The layer whose attention is printed. Default: the middle.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("inspect.html"),
) -> None:
    """Show a model's tokens, predictions, attention and word senses."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output is {output}, but it must end in .html")
    from stillroom.inspection.output_path import check_page_path
    from stillroom.inspection.terminal import print_inspection

    check_page_path(output, corpus or [])
    inspection = stillroom.inspect(
        model, text, pair, against=against, word=word, corpus=corpus or (), columns=column, encoding=encoding, top=top
    )
    inspection.save(output)
    print_inspection(inspection, layer)
    print(f"The page is {output}")
