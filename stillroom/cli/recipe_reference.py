"""Prints docs/recipe.md, which is generated from the settings classes."""

import json
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from stillroom.common.settings import Settings
from stillroom.pipeline.recipe import Recipe, find_settings_class

INTRODUCTION = """\
# Recipe reference

<!-- Generated from the settings classes by `make docs`. -->

A recipe is a YAML file. A stage runs when the recipe has its section. Relative paths start at the current directory.
Any key can be set on the command line, as in `stillroom run recipe.yaml pretrain.steps=100`.
Values are read as they are written: `0100` is one hundred, and `1.10` or `2024-01-01` stays that text
in a key that takes text.
An empty default means that the key is unset, or that its value
follows from the model and [the corpus](training.md#defaults) or [the task](tasks.md#training).
"""
TYPE_NAMES: dict[Any, str] = {
    int: "integer",
    float: "number",
    str: "text",
    bool: "true or false",
    list: "list",
    tuple: "pair",
    dict: "mapping",
}
MIN_SHARED_KEYS = 3
"""A section refers to an earlier one, instead of repeating its keys, if they share at least this many."""


def render_reference() -> str:
    """Return the contents of docs/recipe.md."""
    return INTRODUCTION + "\n".join(_render_section("", Recipe, {})) + "\n"


def _render_section(path: str, section: type[Settings], rendered_paths: dict[type[Settings], str]) -> Iterator[str]:
    yield f"\n## `{path}`\n" if path else ""
    if section.__doc__:
        yield f"{section.__doc__}\n"
    shared_keys, shared_path = _find_shared_keys(section, rendered_paths)
    rendered_paths.setdefault(section, path)
    fields = {key: field for key, field in section.model_fields.items() if key not in shared_keys}
    if shared_keys:
        ending = ", and these:\n" if fields else "."
        yield f"Takes {', '.join(map(_format_code, shared_keys))} as `{shared_path}` does{ending}"
    if fields:
        yield "| Key | Value | Default | Meaning |\n|---|---|---|---|"
    for key, field in fields.items():
        description = " ".join(str(field.description).split())
        yield f"| `{key}` | {_format_type(field.annotation)} | {_format_default(field)} | {description} |"
    for key, field in fields.items():
        if subsection := find_settings_class(field.annotation):
            name = f"{key}.NAME" if get_origin(field.annotation) is dict else key
            yield from _render_section(f"{path}.{name}".lstrip("."), subsection, rendered_paths)


def _find_shared_keys(section: type[Settings], rendered_paths: dict[type[Settings], str]) -> tuple[list[str], str]:
    """Return the keys that `section` shares with the most similar rendered section, and that section's path."""
    candidates = [
        ([key for key in section.model_fields if _is_shared(key, section, other)], path)
        for other, path in rendered_paths.items()
    ]
    keys, path = max(candidates, key=lambda candidate: len(candidate[0]), default=([], ""))
    return (keys, path) if len(keys) >= MIN_SHARED_KEYS else ([], "")


def _is_shared(key: str, section: type[Settings], other: type[Settings]) -> bool:
    field, other_field = section.model_fields[key], other.model_fields.get(key)
    if other_field is None:
        return False
    return (field.description, field.default) == (other_field.description, other_field.default)


def _format_code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _format_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _format_type(arguments[0])
    if origin in (Union, UnionType):
        return " or ".join(_format_type(argument) for argument in arguments if argument is not NoneType)
    if origin is Literal:
        return ", ".join(map(_format_code, arguments))
    return TYPE_NAMES.get(origin or annotation, "section")


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    is_empty = field.default in (None, [], {}) or isinstance(field.default, Settings)
    return "" if is_empty else _format_code(field.default)


if __name__ == "__main__":
    print(render_reference(), end="")
