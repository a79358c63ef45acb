"""The recipe keys that select input files and their format."""

import codecs
from typing import Literal

from pydantic import field_validator

from stillroom.common.settings import OneOrMore, Settings

FileFormat = Literal[
    "csv", "excel", "json", "jsonl", "parquet", "arrow", "text", "markdown", "html", "eml", "mbox", "code", "fasta"
]


DocumentUnit = Literal["line", "paragraph", "file"]


class FileSettings(Settings):
    """The format and encoding of input files."""

    format: FileFormat | None = None
    """How to read the files. Default: by each file's extension."""
    encoding: str | None = None
    """The files' encoding, such as `cp1252` or `utf-16`. Default: UTF-8, or what an HTML page or a mail declares."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)  # Unlike codecs.lookup, this rejects codecs such as base64.
        except (LookupError, UnicodeError):
            raise ValueError(f"{name} is not a known encoding") from None
        return codecs.lookup(name).name


class InputSettings(FileSettings):
    """Input files, and how documents are read from them."""

    files: OneOrMore
    """Files, directories or globs: local, `s3://`, `gs://`, or `hf://datasets/OWNER/NAME` for a data set on the Hub."""
    text: OneOrMore | None = None
    """The column that holds the text, or several to join. Default: the only column, or the one named `text`."""
    document: DocumentUnit | None = None
    """One document of a text or Markdown file is a `line`, a `paragraph` or the `file`. Default: by its content."""
