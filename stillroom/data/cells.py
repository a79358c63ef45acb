"""Column names and cell values, as both the file readers and the server interpret them."""

import math
import re
from collections.abc import Mapping
from typing import Any


def normalize_column_name(name: str) -> str:
    """Return the key by which `name` is matched: without letter case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()


def format_cell(value: Any) -> str:
    """Return `value` as text. A list gives one item per line, and a missing value gives ""."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return "\n".join(filter(None, map(format_cell, items)))
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else str(value)


def flatten_object(json_object: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `json_object`, with those of nested objects under dotted names such as `data.text`."""
    fields: dict[str, Any] = {}
    for name, value in json_object.items():
        if isinstance(value, dict):
            fields |= {f"{name}.{child_name}": child for child_name, child in flatten_object(value).items()}
        else:
            fields[name] = value
    return fields
