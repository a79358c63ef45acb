"""Prints docs/cli.md, which is generated from the commands' signatures and docstrings."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import typer

from stillroom.cli.main import app

INTRODUCTION = """\
# Command reference

<!-- Generated from the commands by `make docs`. -->

`python -m stillroom` is the same program, and `stillroom --version` prints its version.

| Exit status | Meaning |
|---|---|
| 0 | success |
| 1 | the run failed |
| 2 | an error in the recipe, the options or the input, which one message describes |
| 3 | `evaluate` found that the new model is significantly worse |

"""


def render_reference() -> str:
    """Return the contents of docs/cli.md."""
    commands = dict(_iter_commands("stillroom", typer.main.get_command(app)))
    index = " · ".join(f"[{name.removeprefix('stillroom ')}](#{name.replace(' ', '-')})" for name in commands)
    sections = ["\n".join(_render_command(name, command)) for name, command in commands.items()]
    return INTRODUCTION + "\n\n".join([index, *sections]) + "\n"


def _iter_commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
        return
    for subcommand_name, subcommand in command.commands.items():
        if not subcommand.hidden:
            yield from _iter_commands(f"{name} {subcommand_name}", subcommand)


def _render_command(name: str, command: Any) -> Iterator[str]:
    parameters = [parameter for parameter in command.params if not parameter.hidden]
    arguments = [parameter for parameter in parameters if parameter.param_type_name == "argument"]
    options = [parameter for parameter in parameters if parameter.param_type_name == "option"]
    usage = [name, *map(_format_parameter, arguments), *(["[OPTIONS]"] if options else [])]
    yield f"## {name}\n\n```\n{' '.join(usage)}\n```\n\n{inspect.cleandoc(command.help)}"
    if parameters:
        yield "\n| Argument or option | Default | Meaning |\n|---|---|---|"
    for parameter in [*arguments, *options]:
        cells = (f"`{_format_parameter(parameter)}`", _format_default(parameter), parameter.help or "")
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _format_parameter(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name: str = parameter.metavar or parameter.name.upper() + ("..." if parameter.nargs == -1 else "")
        return name if parameter.required or name.startswith("[") else f"[{name}]"
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    annotation = parameter.type_descriptor.annotation
    choices = "|".join(get_args(annotation)) if get_origin(annotation) is Literal else ""
    return f"{flags} {parameter.metavar or choices or parameter.name.upper()}"


def _format_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    is_empty = parameter.default is False or parameter.default in (None, "", (), [])
    return "" if is_empty else f"`{parameter.default}`"


if __name__ == "__main__":
    print(render_reference(), end="")
