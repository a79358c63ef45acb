"""One input file: its format, and its bytes or text, from any storage and with any supported compression."""

import io
import posixpath
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TextIO

import pyarrow as pa
from w3lib.encoding import html_body_declared_encoding, read_bom

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.data.readers import hub
from stillroom.data.readers.settings import FileFormat

# Without .cs and .jl, which also stand for Czech and JSON Lines.
CODE_EXTENSIONS = "py pyi c h cc cpp hpp cu java kt scala go rs swift js jsx ts tsx rb php lua sh sql vue"
SUFFIXES: dict[FileFormat, tuple[str, ...]] = {
    "csv": (".csv", ".tsv", ".tab"),
    "excel": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow",),
    "text": (".txt", ".text", ".log", ".raw"),
    "markdown": (".md", ".markdown", ".rst"),
    "html": (".html", ".htm"),
    "eml": (".eml",),
    "mbox": (".mbox", ".mbx"),
    "code": tuple(f".{extension}" for extension in CODE_EXTENSIONS.split()),
    "fasta": (".fasta", ".fa", ".fna", ".ffn", ".faa", ".fas"),
}
NON_PROSE_FORMATS = ("code", "fasta")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
HTML_HEAD_BYTES = 1 << 16
UNDECODED = re.compile("[\udc80-\udcff]|\0[^\0]\0[^\0]\0[^\0]\0")
"""A byte that `surrogateescape` could not decode, or the alternating NULs of UTF-16 that was decoded as UTF-8."""
ENCODING_HINT = "Set `encoding` (on the command line, --encoding) to the file's encoding, such as cp1252 or utf-16"


class EncodingError(UserError):
    """A file is not text in the encoding in which it is read."""


def get_format_from_name(name: str) -> FileFormat | None:
    """Return the format that the file `name`'s extension indicates, ignoring a compression extension."""
    stem, suffix = posixpath.splitext(posixpath.basename(name).lower())
    if suffix in COMPRESSIONS:
        return get_format_from_name(stem)
    for file_format, suffixes in SUFFIXES.items():
        # A file that is named just `mbox` is a mailbox, but one named `go` is not source code.
        if suffix in suffixes or (not suffix and f".{stem}" in suffixes and file_format not in NON_PROSE_FORMATS):
            return file_format
    return None


@dataclass(frozen=True)
class InputFile:
    """A picklable reference to a file, with the user's options for reading it."""

    name: str
    """The path as the recipe's pattern spells it, for messages and the fingerprint."""
    location: StoragePath
    size: int
    mtime_ns: int | None = None
    """The modification time; None for a file on the Hub."""
    explicit_format: FileFormat | None = None
    explicit_encoding: str | None = None

    def with_options(self, file_format: FileFormat | None, encoding: str | None) -> "InputFile":
        """Return a copy that is read as `file_format` in `encoding`. None selects the default."""
        return replace(self, explicit_format=file_format, explicit_encoding=encoding)

    @property
    def compression(self) -> str | None:
        """The pyarrow codec that the name's extension indicates."""
        return COMPRESSIONS.get(posixpath.splitext(self.name.lower())[1])

    @cached_property
    def format(self) -> FileFormat:
        """The explicit format, or the extension's. JSON Lines and mail often lack one, so their content decides."""
        if self.explicit_format:
            return self.explicit_format
        file_format = get_format_from_name(self.name) or "text"
        may_be_persian = self.name.lower().endswith(".fa")
        if file_format != "text" and not may_be_persian:
            return file_format
        with self._open_decoded(self.explicit_encoding or "utf-8") as stream:
            prefix = stream.read(200).lstrip()
        if may_be_persian:
            return "fasta" if not prefix or prefix.startswith((">", ";", "#")) else "text"
        if prefix.startswith(('{"', '{ "')):
            return "jsonl"
        if re.match(r"From .*\n\S*: ", prefix):
            return "mbox"
        if prefix.startswith(("Return-Path: ", "Delivered-To: ", "Received: from ", "MIME-Version: ")):
            return "eml"
        return "text"

    @cached_property
    def encoding(self) -> str:
        """The explicit encoding, or the one that an HTML page declares, or UTF-8."""
        if self.explicit_encoding or self.format != "html":
            return self.explicit_encoding or "utf-8"
        with self.open_binary() as stream:
            head = stream.read(HTML_HEAD_BYTES)
        return read_bom(head)[0] or html_body_declared_encoding(head) or "utf-8"  # The order of the HTML standard.

    def check_decoded(self, text: str, first_line: int = 1) -> None:
        """Raise UserError if `text`, which starts at `first_line`, was not valid in the default encoding.

        With an explicit encoding, invalid bytes are damage, and `validate_rows` reports the rows that have them.
        """
        if self.explicit_encoding or (text.isascii() and "\0" not in text):
            return
        if match := UNDECODED.search(text):
            line = first_line + text.count("\n", 0, match.start())
            raise EncodingError(f"{self.name}, line {line}: the file is not {self.encoding} text. {ENCODING_HINT}")

    def read_prefix(self, character_count: int) -> str:
        """Return up to `character_count` characters from the start of the file."""
        with self.open_text() as stream:
            text = stream.read(character_count)
        self.check_decoded(text)
        return text

    def open_text(self, newline: str | None = None) -> AbstractContextManager[TextIO]:
        """Open the file as text, with `newline` as for `open`. Pass what is read to `check_decoded`."""
        return self._open_decoded(self.encoding, newline)

    @contextmanager
    def _open_decoded(self, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
        with self.open_binary() as stream:
            try:
                yield io.TextIOWrapper(
                    stream, "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape", newline
                )
            except UnicodeError:
                raise EncodingError(f"{self.name} is not {encoding} text. {ENCODING_HINT}") from None

    @contextmanager
    def open_binary(self) -> Iterator[io.BufferedReader]:
        """Open the decompressed bytes for sequential reading."""
        with self.open_raw() as file:
            yield io.BufferedReader(pa.input_stream(file, self.compression), 1 << 18)

    @contextmanager
    def open_seekable(self) -> Iterator[pa.NativeFile]:
        """Open the decompressed bytes for random access. A compressed file is read into memory."""
        with self.open_raw() as file:
            yield pa.BufferReader(pa.input_stream(file, self.compression).read()) if self.compression else file

    @contextmanager
    def open_raw(self) -> Iterator[pa.NativeFile]:
        """Open the bytes as they are stored. I/O and Arrow errors inside the block become UserError."""
        try:
            location = hub.download_file(self.location) if hub.is_hub_dataset(self.location.uri) else self.location
            with location.filesystem.open_input_file(location.path) as file:
                yield file
        except (OSError, UnicodeError, pa.ArrowInvalid) as error:
            raise UserError(f"{self.name} cannot be read: {error}") from None
