"""Lists and objects that JSON, Python, pandas or NumPy have serialized into a table cell."""

import ast
import json
import re
from typing import Any

ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d+(?:\.\d*)?(?:e[-+]?\d+)?|[Tt]rue|[Ff]alse""")
LIST = re.compile(rf"\[\s*(?:(?>{ITEM.pattern})[,\s]*+)*+\]")


def is_list_literal(cell: str) -> bool:
    """Return whether `cell` is a bracketed list of scalars. NumPy separates them with spaces instead of commas."""
    return bool(LIST.fullmatch(cell))


def parse_list_literal(cell: str) -> list[str]:
    """Return the items of the list literal `cell`, as text."""
    return [_parse_item(item) for item in ITEM.findall(cell)]


def parse_structured_cell(value: Any) -> Any:
    """Return the list or dict that `value` spells in JSON or Python syntax. Return any other `value` unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse_text in (json.loads, ast.literal_eval):
        try:
            return parse_text(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _parse_item(item: str) -> str:
    if item[0] not in "'\"":
        return item
    parsed = parse_structured_cell(f"[{item}]") if "\\" in item else None
    return parsed[0] if isinstance(parsed, list) else item[1:-1]
