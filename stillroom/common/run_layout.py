"""The names by which a run's output directory, and the files that the run manages in it, are recognized."""

from pathlib import Path

OUTPUT_MARKER = ".stillroom-output"
"""The file that marks a run's output. Input patterns rooted above such a directory skip it."""
LOCK_FILE = ".lock"
LOCK_HOLDER_FILE = ".lock-holder"
FINGERPRINT_FILE = "fingerprint.json"
REPORT_JSON_FILE = "report.json"
REPORT_HTML_FILE = "report.html"
SWEEP_FILE = "sweep.json"
RUN_FILES = (OUTPUT_MARKER, LOCK_FILE, LOCK_HOLDER_FILE, REPORT_JSON_FILE, REPORT_HTML_FILE, SWEEP_FILE)
DRAFT_PREFIX = ".draft-"
"""Starts the name of a file or directory that is still being written."""


def find_owning_run(path: Path) -> Path | None:
    """Return the output directory of the run that manages `path`, or None if no run does.

    A run manages its report and its stages' directories, but no other file that a user puts beside them.
    """
    resolved_path = path.resolve()
    managed_paths = [parent for parent in resolved_path.parents if (parent / FINGERPRINT_FILE).exists()]
    if resolved_path.name in RUN_FILES:
        managed_paths.append(resolved_path)
    return next((managed.parent for managed in managed_paths if (managed.parent / OUTPUT_MARKER).exists()), None)
