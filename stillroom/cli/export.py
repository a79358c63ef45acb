"""The `export` command."""

from typing import Annotated, Literal

import typer

from stillroom.cli.options import Encoding, Model, PairColumns, TextColumns


def export(
    model: Model,
    bundle: Annotated[str, typer.Argument(help="The directory to write.")],
    data: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Held-out examples to check it on.")] = None,
    text: TextColumns = None,
    pair: PairColumns = None,
    label: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Default: `label`, if it exists.")] = None,
    encoding: Encoding = None,
    precision: Annotated[Literal["int8", "fp32"], typer.Option(help="As `export.precision` in a recipe.")] = "int8",
) -> None:
    """Turn a model into an ONNX bundle, quantized to int8 where that preserves its predictions."""
    from stillroom.common.logs import log_to_console
    from stillroom.export.settings import ExportSettings
    from stillroom.pipeline.model_export import export_model

    columns = {"text": text, "pair": pair, "label": label, "encoding": encoding}
    with log_to_console():
        export_model(model, bundle, data or [], columns, ExportSettings(precision=precision))
