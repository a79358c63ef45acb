"""A stage's output directory. Its fingerprint is written first and its manifest last."""

import hashlib
import json
import time
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any, Self

from stillroom.common.errors import UserError
from stillroom.common.run_layout import DRAFT_PREFIX, FINGERPRINT_FILE
from stillroom.common.settings import flatten_dict
from stillroom.common.storage import StoragePath

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
TEMPORARY_PREFIXES = (DRAFT_PREFIX, ".probe-", ".DS_Store")
MODULES_KEY = "the model's pooling, projection or prompts"
"""Version 0.4.0 did not store this key, so a stage without it has not changed."""
RECORDED_LIBRARIES = ("torch", "transformers", "tokenizers", "deepspeed", "ray")


def hash_fingerprint(given: dict[str, Any]) -> str:
    """Return the identity of a stage that begins with the settings and inputs in `given`."""
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class StageDirectory:
    """Compares a directory's stored fingerprint with the current recipe, and records the stage's progress."""

    path: StoragePath
    given: dict[str, Any]
    """The identities of the inputs and the settings that differ from their defaults. It is stored as `given`."""
    section: str
    """The recipe section that holds the stage's settings."""

    @classmethod
    def from_stored(cls, path: StoragePath) -> Self:
        """Open the directory `path` without a recipe, so that its stored fingerprint counts as the current one."""
        directory = cls(path, {}, path.name)
        directory.given = (directory.stored_fingerprint or {}).get("given", {})
        return directory

    @cached_property
    def stored_fingerprint(self) -> dict[str, Any] | None:
        """The contents of `fingerprint.json`, or None if the stage has never begun."""
        fingerprint_path = self.path / FINGERPRINT_FILE
        foreign_files_error = UserError(
            f"{self.path} holds files that Stillroom did not write. Choose another `output`."
        )
        if self.path.get_info().is_file:
            raise foreign_files_error
        if not fingerprint_path.exists():
            if any(not child.name.startswith(TEMPORARY_PREFIXES) for child in self.path.list_children()):
                raise foreign_files_error
            return None
        try:
            fingerprint = fingerprint_path.read_json()
        except ValueError:
            raise UserError(f"{fingerprint_path} is damaged. Remove {self.path}, or choose another `output`.") from None
        if not isinstance(fingerprint, dict) or "format_version" not in fingerprint:
            raise foreign_files_error
        if fingerprint["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer Stillroom. Upgrade to use it.")
        return fingerprint

    def find_differences(self) -> dict[str, tuple[Any, Any]]:
        """Return (stored value, current value) by key. Setting a key to its resolved default is no difference."""
        if self.stored_fingerprint is None:
            return {}
        # Version 0.4.0 stored `redact: false` as null.
        stored_given = {
            key: False if key.endswith(".redact") and value is None else value
            for key, value in self.stored_fingerprint["given"].items()
        }
        stored_values = flatten_dict(self.stored_fingerprint["resolved"], self.section) | stored_given
        return {
            key: (stored_values.get(key), self.given.get(key))
            for key in stored_given | self.given
            if stored_values.get(key) != self.given.get(key) and (key != MODULES_KEY or key in stored_given)
        }

    @property
    def is_current(self) -> bool:
        """Whether the stage has begun with the current settings and inputs."""
        return self.stored_fingerprint is not None and not self.find_differences()

    @property
    def is_finished(self) -> bool:
        """Whether the stage has finished with the current settings and inputs."""
        return self.is_current and self.has_manifest

    @property
    def has_manifest(self) -> bool:
        """Whether the stage has finished with any settings."""
        return (self.path / MANIFEST_FILE).exists()

    @property
    def has_results(self) -> bool:
        """Whether the stage has finished or has completed a training step."""
        file_sizes = [(self.path / name).get_info().size for name in (MANIFEST_FILE, "metrics.jsonl")]
        return any(file_sizes) or bool((self.path / "checkpoints").list_children())

    @property
    def identity(self) -> str:
        """The digest that later stages record as their dependency on this one."""
        given = self.stored_fingerprint["given"] if self.stored_fingerprint and self.is_current else self.given
        return hash_fingerprint(given)

    def read_finish_time(self) -> float:
        """Return the Unix time at which the stage finished."""
        return float((self.path / MANIFEST_FILE).read_json()["finished"])

    def reopen(self) -> None:
        """Mark the stage as unfinished."""
        (self.path / MANIFEST_FILE).delete()

    def clear(self) -> None:
        """Delete the results. The fingerprint stays, so an interrupted deletion leaves a recognizable directory."""
        self.reopen()
        for child in self.path.list_children():
            if child.name != FINGERPRINT_FILE:
                child.delete()

    def begin(self, resolved: dict[str, Any]) -> None:
        """Write the fingerprint. A resumed stage keeps the `resolved` settings even if the defaults have changed."""
        self.stored_fingerprint = {"format_version": FORMAT_VERSION, "given": self.given, "resolved": resolved}
        (self.path / FINGERPRINT_FILE).write_json(self.stored_fingerprint)

    def finish(self) -> None:
        """Delete the temporary files of killed workers and write the manifest."""
        for child in self.path.list_children():
            if child.name.startswith(TEMPORARY_PREFIXES):
                child.delete()
        libraries = {name: version(name) for name in RECORDED_LIBRARIES}
        manifest = {"format_version": FORMAT_VERSION, "finished": time.time(), "libraries": libraries}
        (self.path / MANIFEST_FILE).write_json(manifest)
