"""The `evaluate` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from stillroom.cli.options import Encoding, JsonFile, Model, PairColumns, TextColumns, write_json_file
from stillroom.common.errors import UserError
from stillroom.common.output_file import check_output_path

REGRESSION_EXIT_STATUS = 3
DEFAULT_PAGE = Path("evaluation.html")
PAGE_SIGNATURE = b"<title>Stillroom evaluate</title>"


def evaluate(
    model: Model,
    data: Annotated[list[str], typer.Option(metavar="FILE", help="A file, directory or glob with labelled examples.")],
    new_model: Annotated[str | None, typer.Argument(help="A model to compare with the first.")] = None,
    by: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Also score each value of a column.")] = None,
    text: TextColumns = None,
    pair: PairColumns = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Default: the column with the model's labels.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option(help="Such as rerank, for a cross-encoder. Default: as in training.")
    ] = None,
    names: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="The names of the labels 0, 1 and so on. Default: the model's."),
    ] = None,
    separator: Annotated[str | None, typer.Option(help="The separator between several labels in a cell.")] = None,
    encoding: Encoding = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help=f"The page to write. Default with two models: {DEFAULT_PAGE}.")
    ] = None,
    json: JsonFile = None,
) -> None:
    """Score a model, or compare two. Exits with 3 if the second is significantly worse, overall or on a label."""
    page = output or (DEFAULT_PAGE if new_model else None)
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output is {output}, but it must end in .html. For JSON, use --json")
    if page and not output and page.is_file() and PAGE_SIGNATURE not in page.read_bytes():
        raise UserError(f"{page} was not written by `stillroom evaluate`. Name the page with --output")
    if page and json and page.resolve() == json.resolve():
        raise UserError(f"--json and --output are both {page}")

    from stillroom.common.logs import create_console
    from stillroom.evaluation.api import evaluate_models, find_data_files, list_input_paths
    from stillroom.evaluation.settings import DataOptions
    from stillroom.evaluation.terminal import print_evaluation

    model_names = [model] if new_model is None else [model, new_model]
    label_names = [name.strip() for name in names.split(",")] if names else None
    options = DataOptions(data, by or [], text, pair, label, label_names, separator or None, encoding)
    input_paths = list_input_paths(model_names, find_data_files(options))
    for path in filter(None, (page, json)):
        check_output_path(path, input_paths)
    evaluation = evaluate_models(model_names, options, kind)
    console = create_console(sys.stderr if json == Path("/dev/stdout") else sys.stdout)
    print_evaluation(evaluation, console)
    if json:
        write_json_file(json, evaluation.report)
    if page:
        evaluation.save(page)
        console.print(f"The page is {page}")
    if evaluation.is_regression:
        raise typer.Exit(REGRESSION_EXIT_STATUS)
