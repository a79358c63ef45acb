"""Registers the commands and maps errors to exit statuses.

A command module imports its implementation inside the command function, so that `--help` stays fast.
"""

import sys
from typing import Annotated

import typer

from stillroom.cli.cluster import cluster
from stillroom.cli.demo import demo
from stillroom.cli.doctor import doctor
from stillroom.cli.evaluate import evaluate
from stillroom.cli.export import export
from stillroom.cli.init import init
from stillroom.cli.inspect import inspect
from stillroom.cli.labels import labels
from stillroom.cli.plan import plan
from stillroom.cli.predict import predict
from stillroom.cli.publish import publish
from stillroom.cli.run import run
from stillroom.cli.serve import serve
from stillroom.cli.status import status
from stillroom.cli.submit import submit
from stillroom.cli.sweep import sweep
from stillroom.cli.workspace import workspace
from stillroom.common.errors import RunError, UserError
from stillroom.common.gc_tuning import reduce_gc_frequency
from stillroom.common.version import VERSION

COMMANDS = (
    demo,
    run,
    init,
    plan,
    status,
    sweep,
    predict,
    evaluate,
    inspect,
    export,
    serve,
    publish,
    submit,
    doctor,
    cluster,
    workspace,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in COMMANDS:
    app.command()(command)
app.add_typer(labels, name="labels")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"stillroom {VERSION}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn your own text into a small, fast model."""


def main() -> None:
    """Run the command line. The exit status is 2 for an error in the recipe or the input, and 1 for any other."""
    reduce_gc_frequency()
    try:
        app(prog_name="stillroom")
    except (UserError, RunError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except ModuleNotFoundError as error:
        sys.exit(
            f"This needs {error.name}, which the light install leaves out. Install all of Stillroom: pip install ."
        )
