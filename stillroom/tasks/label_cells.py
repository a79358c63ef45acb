"""The notations of a label cell: lists, numbers, version numbers, booleans and indicator vectors."""

import math
import re
import unicodedata
from collections.abc import Iterable

from stillroom.common.errors import UserError
from stillroom.tasks.readers.lists import is_list_literal, parse_list_literal

NUMBER = re.compile(r"[-+−－]?(\d+([.,．]\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
INTEGRAL_DECIMAL = re.compile(r"(-?\d+)(?!,000$)[.,]0+")  # 3.0, but not 1,000
VERSION = re.compile(r"\d+(\.\d+)+")
TRUE_CELLS = {"1", "true", "yes", "y", "x"}
FALSE_CELLS = {"0", "false", "no", "n", ""}
INDICATOR = re.compile(r"(?P<true>1(\.0*)?|true)|0(\.0*)?|false", re.IGNORECASE)
HASH_SEPARATOR = re.compile(r"(?<=.)#(?=[^#])")  # `C##Java` is `C#` and `Java`.
ASCII_NUMBER_SIGNS = str.maketrans(",．−－", "..--")
TYPOGRAPHIC_PUNCTUATION = str.maketrans("‘’‐–—“”", "''---\"\"")


def normalize_spelling(label: str) -> str:
    """Return `label` without differences of case, width, spacing, typography, invisible marks or a final period."""
    text = unicodedata.normalize("NFKC", label).casefold().translate(TYPOGRAPHIC_PUNCTUATION)
    key = "".join(
        character for character in "".join(text.split()) if unicodedata.category(character) not in ("Cf", "Cc")
    )
    return re.sub(r"(?<=\w)[.。]\Z", "", key)


def split_cell(cell: str, separator: str | None) -> list[str]:
    """Return the distinct items of `cell`: a list literal, or labels between line breaks or `separator`."""
    if is_list_literal(cell):
        items = parse_list_literal(cell)
    elif separator == "#":
        items = HASH_SEPARATOR.sub("\n", cell).split("\n")
    else:
        items = cell.replace(separator or "\n", "\n").split("\n")
    return list(dict.fromkeys(filter(None, map(str.strip, items))))


def split_into_known_labels(cells: set[str], separator: str) -> list[list[bool]]:
    """For each of `cells` that has `separator`, return which items also occur alone, or at both ends of such cells."""
    split_cells = [[normalize_spelling(item) for item in split_cell(cell, separator)] for cell in cells]
    lists = [items for items in split_cells if len(items) > 1]
    known_labels = {items[0] for items in split_cells if len(items) == 1}
    if not any(map(NUMBER.fullmatch, cells)):
        known_labels |= {items[0] for items in lists} & {items[-1] for items in lists}
    return [[item in known_labels for item in items] for items in lists]


def parse_number(cell: str) -> float:
    """Return the value of `cell`, which may have a decimal comma, or raise UserError."""
    if not NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell.translate(ASCII_NUMBER_SIGNS))):
        raise UserError(f"The label {cell[:40]!r} is not a number. Write numbers without units or thousands marks")
    return value


def reject_thousands_separators(cells: Iterable[str]) -> None:
    """Raise UserError if every comma in `cells` could mark thousands as well as decimals."""
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and all(map(THOUSANDS.fullmatch, with_comma)):
        raise UserError(f"The comma in the label {with_comma[0]} may mark decimals or thousands. Write it without one")


def has_version_numbers(cells: set[str]) -> bool:
    """Return whether `cells` are versions or section numbers, as 1.2.3 is, and as 1.10 is beside 1.9.

    A program writes decimals with a fixed number of places or without trailing zeros, and 1.10 beside 1.9 is neither.
    """
    versions = [cell.split(".") for cell in cells if VERSION.fullmatch(cell)]
    if any(len(parts) > 2 and len(parts[-1]) != 3 for parts in versions):  # 1.234.567 has thousands separators.
        return True
    minor_versions = {parts[1] for parts in versions}
    zero_padded = {minor for minor in minor_versions if len(minor) > 1 and minor.endswith("0")}
    return bool(zero_padded) and zero_padded <= {"10", "20", "30"} and min(map(len, minor_versions)) == 1


def parse_boolean(column: str, cell: str) -> bool:
    """Return whether `cell` marks the label that `column` stands for, or raise UserError."""
    normalized = f"{parse_number(cell):g}" if NUMBER.fullmatch(cell) else normalize_spelling(cell)
    if normalized not in TRUE_CELLS | FALSE_CELLS:
        raise UserError(f"With a column for each label, a cell is 0 or 1. The column {column!r} has {cell[:40]!r}")
    return normalized in TRUE_CELLS


def parse_indicator_vector(cell: str) -> list[bool] | None:
    """Return the flags of a one-hot or multi-hot `cell`, or None if it is not a list of at least two 0s and 1s."""
    matches = [INDICATOR.fullmatch(item) for item in _split_vector(cell)]
    if len(matches) < 2 or not all(matches) or NUMBER.fullmatch(cell):
        return None
    return [bool(match["true"]) for match in matches if match]


def is_probability_vector(cell: str) -> bool:
    """Return whether `cell` is a list of at least two numbers from 0 to 1, some of them fractions."""
    items = _split_vector(cell)
    if len(items) < 2 or not all(map(NUMBER.fullmatch, items)):
        return False
    values = [parse_number(item) for item in items]
    return all(0 <= value <= 1 for value in values) and any(0 < value < 1 for value in values)


def _split_vector(cell: str) -> list[str]:
    return re.split(r"[\s,;|]+", cell.strip("[]() \n").replace("'", "").replace('"', ""))
