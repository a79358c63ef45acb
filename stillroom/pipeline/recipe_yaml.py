"""Parses recipe files and `key.path=value` overrides."""

import re
from pathlib import Path
from typing import Any

import yaml

from stillroom.common.errors import UserError

MAX_RECIPE_BYTES = 1_000_000
DECIMAL_INTEGER = re.compile(r"[-+]?[0-9_]+")


class _SpelledNumber:
    """A number that remembers its spelling. pydantic calls `str` on a number where a key expects text."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _SpelledInt(_SpelledNumber, int):
    pass


class _SpelledFloat(_SpelledNumber, float):
    pass


class _RecipeLoader(yaml.SafeLoader):
    """Reads scalars as they are written, where YAML 1.1 would reinterpret them, and rejects duplicate keys.

    `010` is ten rather than octal, `1:30` and `2024-01-01` are text, and `1.10` stays "1.10" in a key that takes text.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen_keys.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(node.value)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        spelling = node.value
        if ":" in spelling:
            return spelling
        number: _SpelledNumber
        if node.tag.endswith("float"):
            number = _SpelledFloat(self.construct_yaml_float(node))
        elif DECIMAL_INTEGER.fullmatch(spelling):
            number = _SpelledInt(spelling.replace("_", ""))
        else:
            number = _SpelledInt(self.construct_yaml_int(node))
        number.spelling = spelling
        return number


_RecipeLoader.add_constructor("tag:yaml.org,2002:int", _RecipeLoader.construct_number)
_RecipeLoader.add_constructor("tag:yaml.org,2002:float", _RecipeLoader.construct_number)
_RecipeLoader.add_constructor("tag:yaml.org,2002:timestamp", _RecipeLoader.construct_text)


def read_recipe_file(path: Path) -> dict[str, Any]:
    """Return the unvalidated contents of the recipe at `path`."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the recipe {path}: {error.strerror}") from None
    contents = _parse_yaml(text, str(path)) if len(text) <= MAX_RECIPE_BYTES else None
    if not isinstance(contents, dict):
        raise UserError(f"{path} is not a recipe: a YAML file under 1 MB with `output`, `model` and `corpus` or `task`")
    return contents


def apply_override(contents: dict[str, Any], override: str) -> dict[str, Any]:
    """Return a copy of a recipe's `contents` with the `key.path=value` string `override` applied."""
    key_path, separator, value = override.partition("=")
    if not separator:
        raise UserError(f"`{override}` is not an override; write key=value, such as pretrain.steps=100")
    return _set_nested_value(contents, key_path.split("."), _parse_yaml(value, f"The value of {key_path}"))


def split_value_list(text: str, description: str) -> list[str]:
    """Split `text` at the commas outside brackets and quotes. `description` starts the error message."""
    sequence = f"[{text}]"
    _parse_yaml(sequence, description)
    node = yaml.compose(sequence, _RecipeLoader)
    if not isinstance(node, yaml.SequenceNode):
        raise UserError(f"{description} is not a comma-separated list")
    return [sequence[item.start_mark.index : item.end_mark.index] for item in node.value]


def _parse_yaml(text: str | bytes, description: str) -> Any:
    try:
        return yaml.load(text, _RecipeLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{description} is not valid YAML: {error}") from None


def _set_nested_value(section: Any, keys: list[str], value: Any) -> dict[str, Any]:
    mapping = section if isinstance(section, dict) else {}
    key, *nested_keys = keys
    return mapping | {key: _set_nested_value(mapping.get(key), nested_keys, value) if nested_keys else value}
