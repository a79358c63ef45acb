"""Checks that the page of `stillroom inspect` replaces none of the command's inputs."""

from pathlib import Path

from stillroom.common.output_file import check_output_path
from stillroom.common.run_layout import OUTPUT_MARKER
from stillroom.data.readers.discovery import find_files

PAGE_SIGNATURE = b"<title>Stillroom inspect</title>"


def check_page_path(path: Path, corpus_patterns: list[str]) -> None:
    """Raise `UserError` if `path` cannot be written, or is a file of `corpus_patterns` other than an earlier page."""
    inputs = [Path(pattern) for pattern in corpus_patterns]
    if path.is_file() and PAGE_SIGNATURE not in path.read_bytes():
        file_patterns = [pattern for pattern in corpus_patterns if not Path(pattern, OUTPUT_MARKER).exists()]
        inputs += [Path(file.location.uri) for pattern in file_patterns for file in find_files(pattern).files]
    check_output_path(path, inputs)
