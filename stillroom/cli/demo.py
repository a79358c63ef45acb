"""The `demo` command."""

from typing import Annotated

import typer

from stillroom.cli.options import Overrides, report_interrupt_as_resumable


def demo(
    output: Annotated[str, typer.Option(help="The output directory.")] = "runs/demo", overrides: Overrides = None
) -> None:
    """Adapt a small encoder to Python's docstrings, distil it, and show what changed."""
    from stillroom.pipeline.demo import run_demo

    with report_interrupt_as_resumable():
        run_demo(output, overrides or [])
