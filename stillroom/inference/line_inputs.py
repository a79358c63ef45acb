"""Reads the inputs of `stillroom predict` from its arguments or from a pipe, one per line."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import orjson

from stillroom.common.errors import UserError
from stillroom.inference.prediction_rows import InputItem, Record
from stillroom.tasks.task import Task

JSON_OBJECT_PATTERN = re.compile(r'\s*\{\s*"')
READ_BLOCK_BYTES = 1 << 20


def read_available_lines(source: Any, encoding: str) -> Iterator[list[str]]:
    """Yield the lines in `encoding` that `source` has buffered, so that a slow pipe gets each result immediately."""
    blocks = iter(partial(source.read1, READ_BLOCK_BYTES), b"")
    incomplete_line = ""
    try:
        for text in codecs.iterdecode(blocks, encoding, "surrogateescape"):
            *lines, incomplete_line = (incomplete_line + text).split("\n")
            yield [line.removesuffix("\r") for line in lines]
    except UnicodeError as error:
        raise UserError(f"The input is not valid {encoding}. Set --encoding ({error})") from None
    if incomplete_line:
        yield [incomplete_line.removesuffix("\r")]


def parse_lines(lines: Iterable[str], task: Task) -> Iterator[InputItem]:
    """Yield an item for each of `lines`: a text, a JSON object, or two tab-separated texts if `task` needs pairs."""
    needs_pairs = task.reads_pairs
    for line in lines:
        row: Record = {"text": line.encode(errors="replace").decode()}
        if row["text"] != line:
            row["error"] = "The line cannot be decoded. Set --encoding"
        model_input: Any = tuple(line.split("\t", 1)) if needs_pairs and "\t" in line else line
        if "error" not in row and JSON_OBJECT_PATTERN.match(line):
            try:
                model_input = orjson.loads(line)
            except orjson.JSONDecodeError:
                row["error"] = "The line is not valid JSON"
        yield row, model_input
