"""Read the worksheets of a workbook in a subprocess with a memory limit.

A few kilobytes can describe a sheet of billions of cells, and calamine aborts its process if an allocation fails.
"""

import json
import subprocess
import sys
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from stillroom.common.errors import UserError
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import Row

MAX_WORKBOOK_BYTES = 500_000_000
READ_SIZE = 1 << 20
BASE_MEMORY_BYTES = 200_000_000
MEMORY_BYTES_PER_FILE_BYTE = 200
MAX_MEMORY_BYTES = 8_000_000_000
PARSER_SCRIPT = Path(__file__).with_name("workbook_parser.py")


class Worksheet(NamedTuple):
    """A sheet's non-blank rows, without their trailing empty cells."""

    name: str
    is_visible: bool
    rows: list[Row]


def read_worksheets(file: InputFile) -> list[Worksheet]:
    """Return the non-empty worksheets of `file`, or raise UserError if it is invalid or exceeds the limits."""
    with file.open_binary() as stream:
        chunks = iter(lambda: stream.read(READ_SIZE), b"")
        content = b"".join(islice(chunks, MAX_WORKBOOK_BYTES // READ_SIZE + 1))
    if len(content) > MAX_WORKBOOK_BYTES:
        raise UserError(f"{file.name}: a workbook may have {MAX_WORKBOOK_BYTES:,} bytes at most. Save it as CSV")
    memory_limit = min(BASE_MEMORY_BYTES + MEMORY_BYTES_PER_FILE_BYTE * len(content), MAX_MEMORY_BYTES)
    result = _run_parser("dense", content, memory_limit)
    if _is_out_of_memory(result) and b"xl/workbook.xml" in content:  # Only xlsx and xlsm have a streaming parser.
        result = _run_parser("streaming", content, memory_limit)
    if _is_out_of_memory(result):
        raise UserError(
            f"{file.name} needs more than {memory_limit // 10**6:,} MB of memory, the limit for a workbook of its "
            "size. Delete any cells far outside the table, or save it as CSV"
        )
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise UserError(f"{file.name} cannot be read as a workbook: {reason[:300]}")
    return [
        Worksheet(name, is_visible, [Row(*row) for row in rows])
        for name, is_visible, rows in json.loads(result.stdout)
        if rows
    ]


def _run_parser(mode: str, content: bytes, memory_limit: int) -> "subprocess.CompletedProcess[bytes]":
    # -P keeps the directory of the script off the import path.
    command = [sys.executable, "-P", str(PARSER_SCRIPT), mode, str(memory_limit)]
    return subprocess.run(command, input=content, capture_output=True, check=False)


def _is_out_of_memory(result: "subprocess.CompletedProcess[bytes]") -> bool:
    markers = (b"MemoryError", b"memory allocation of", b"capacity overflow", b"out of memory", b"Cell limit exceeded")
    return result.returncode != 0 and any(marker in result.stderr for marker in markers)
