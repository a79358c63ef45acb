"""Every recipe key, command, option and API parameter of a release must keep working.

`released_interface.txt` lists them, one per line. A release appends the lines that it adds; none may be removed.
"""

import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

import stillroom
from stillroom.cli.main import app
from stillroom.pipeline.recipe import Recipe, find_settings_class


def list_literal_values(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for argument in get_args(annotation) for value in list_literal_values(argument)]


def iter_recipe_keys(section=Recipe, prefix=""):
    for key, field in section.model_fields.items():
        yield f"key {prefix}{key}"
        for value in list_literal_values(field.annotation):
            yield f"key {prefix}{key}={value}"
        if subsection := find_settings_class(field.annotation):
            yield from iter_recipe_keys(subsection, f"{prefix}{key}.")


def iter_command_parameters():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for position, argument in enumerate(arguments):
            yield f"command {name} argument {position} {argument.name}"
        for option in (parameter for parameter in command.params if parameter not in arguments):
            for flag in option.opts:
                yield f"command {name} {flag}"
            for choice in list_literal_values(option.type_descriptor.annotation):
                yield f"command {name} {option.opts[0]}={choice}"


def iter_api_parameters():
    for name in stillroom.__all__:
        yield f"api {name}"
        if inspect.isfunction(function := getattr(stillroom, name)):
            for position, parameter in enumerate(inspect.signature(function).parameters.values()):
                is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                yield f"api {name} {position if is_positional else 'keyword'} {parameter.name}"


def test_released_interface_is_still_supported():
    released = Path(__file__).with_name("released_interface.txt").read_text().splitlines()
    current = {*iter_recipe_keys(), *iter_command_parameters(), *iter_api_parameters()}
    assert {line.split()[0] for line in released} == {"key", "command", "api"}
    assert [line for line in released if line not in current] == []
