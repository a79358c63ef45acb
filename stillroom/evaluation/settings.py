"""The options of `stillroom evaluate` that describe its data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DataOptions:
    """The files to score on. The optional fields are read as the keys of a recipe's `task` section are."""

    files: list[str]
    group_columns: list[str] = field(default_factory=list)
    """The values of `--by`."""
    text: list[str] | None = None
    pair: list[str] | None = None
    label: list[str] | None = None
    names: list[str] | None = None
    separator: str | None = None
    encoding: str | None = None
