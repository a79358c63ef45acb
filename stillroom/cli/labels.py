"""The `labels suggest` and `labels audit` commands."""

from pathlib import Path
from typing import Annotated

import typer

from stillroom.cli.options import (
    Encoding,
    JsonFile,
    Model,
    Overrides,
    PairColumns,
    RecipeFile,
    TextColumns,
    write_json_file,
)
from stillroom.common.errors import UserError
from stillroom.common.output_file import check_output_path
from stillroom.common.terminal import make_printable

PREVIEW_ROW_COUNT = 5
PREVIEW_CHARACTERS = 110

labels = typer.Typer(no_args_is_help=True, help="Choose the texts to label next, or find wrong labels.")


@labels.command()
def suggest(
    model: Model,
    files: Annotated[list[str], typer.Argument(help="Files, directories or globs with unlabelled texts.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A table such as .csv or .xlsx, or .json for Label Studio.")
    ],
    count: Annotated[int, typer.Option("--count", "-n", help="The number of texts.")] = 100,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Texts already labelled, besides those of the model's run.")
    ] = None,
    text: TextColumns = None,
    pair: PairColumns = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="A column to copy, such as an id.")] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The empty column to fill in. Default: as in training.")
    ] = None,
    encoding: Encoding = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the clustering.")] = 0,
    json: JsonFile = None,
) -> None:
    """Pick the unlabelled texts that are most worth labelling, and write them with the model's guess."""
    from stillroom.inference.prediction_rows import ColumnSelection
    from stillroom.labelling.suggestion import SuggestionRequest, suggest_labels

    columns = ColumnSelection(text, pair, keep or [])
    request = SuggestionRequest(model, files, count, output, columns, exclude or [], label, encoding, seed)
    _check_json_path(json, output, request.list_input_paths())
    result = suggest_labels(request)
    rows = result["rows"]
    print(
        f"Read {rows['read']:,} rows, and skipped {rows['labelled']:,} that are already labelled, "
        f"{rows['duplicate']:,} duplicates and {rows['unusable']:,} without usable text."
    )
    print(f"Chose {len(result['suggestions']):,} by {result['method']}. Wrote {' and '.join(result['files'])}")
    if json:
        write_json_file(json, result)


@labels.command()
def audit(
    recipe: RecipeFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="A table such as .csv or .xlsx, or .json.")],
    overrides: Overrides = None,
    count: Annotated[
        int | None, typer.Option("--count", "-n", help="The number of rows. Default: all that the audit disputes.")
    ] = None,
    json: JsonFile = None,
) -> None:
    """Rank the labels in a recipe's task.train by how likely they are to be wrong."""
    from stillroom.pipeline.recipe import load_recipe

    validated_recipe = load_recipe(recipe, overrides or [])  # first, so that an error precedes the slow imports
    from stillroom.labelling.audit import audit_labels, list_recipe_paths

    check_output_path(output, [recipe])
    _check_json_path(json, output, [recipe, *list_recipe_paths(validated_recipe)])
    result = audit_labels(validated_recipe, output, count)
    for row in result["suspects"][:PREVIEW_ROW_COUNT]:
        print(make_printable(f"{row['file']}:{row['line']}: {row['label']} -> {row['suggested_label']}"))
        print(f"    {make_printable(row['text'], PREVIEW_CHARACTERS)}")
    for note in result["notes"]:
        print(make_printable(note))
    print(
        f"Out-of-fold predictions agree with {result['agreement']:.1%} of {result['examples']:,} labels. "
        f"Wrote {len(result['suspects']):,} rows to {output}, the most doubtful first"
    )
    if json:
        write_json_file(json, result)


def _check_json_path(json: Path | None, output: Path, input_paths: list[Path]) -> None:
    if json and json.resolve() == output.resolve():
        raise UserError(f"--json and --output are both {output}")
    if json:
        check_output_path(json, input_paths)
