"""The base class of every recipe section. Settings modules import neither torch, Ray nor NumPy."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag


class Settings(BaseModel):
    """The docstring under each field is its entry in docs/recipe.md."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


OneOrMore = Annotated[list[str], BeforeValidator(_wrap_in_list), Field(min_length=1)]
"""A list of strings that a recipe may write as a single string."""

T = TypeVar("T")
Name = Annotated[str, Field(min_length=1), Tag("<name>")]
Section = Annotated[T, Tag("<section>")]
NAME_OR_SECTION = Discriminator(lambda value: "<section>" if isinstance(value, dict | Settings) else "<name>")
"""For `Name | Section[...]`, so that an error is reported for the form that the recipe used, not for both."""


def flatten_dict(value: Any, prefix: str) -> dict[str, Any]:
    """Return the leaves of the nested dict `value` under their dotted keys, each of which starts with `prefix`."""
    if not isinstance(value, dict):
        return {prefix: value}
    leaves: dict[str, Any] = {}
    for key, nested_value in value.items():
        leaves |= flatten_dict(nested_value, f"{prefix}.{key}")
    return leaves
