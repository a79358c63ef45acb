"""The `status` command."""

import sys
from typing import Annotated

import typer

import stillroom
from stillroom.cli.options import JsonFile, write_json_file


def status(
    output: Annotated[str, typer.Argument(help="The `output` of a run or a sweep.")], json: JsonFile = None
) -> None:
    """Show a run's stages, their progress, and the process or job that holds it."""
    from stillroom.common.logs import create_console
    from stillroom.pipeline.status.output import print_status

    result = stillroom.get_status(output)
    print_status(result, create_console(sys.stdout))
    if json:
        write_json_file(json, result.model_dump(mode="json"))
