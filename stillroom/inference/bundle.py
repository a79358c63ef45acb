"""Loads a bundle and verifies its checksums."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from stillroom.common.errors import UserError
from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.inference.predictor import Predictor, load_cleaner
from stillroom.tasks.config import CONFIG_KEY
from stillroom.tasks.config_io import read_task_config
from stillroom.tasks.types import create_task

FORMAT_VERSION = 1
BUNDLE_CONFIG_KEY = "bundle"
CHECKSUMMED_FILES = ("model.onnx", "tokenizer.json", "cleaning.json")


def is_bundle(directory: Path) -> bool:
    """Return whether `directory` holds a bundle, even one with a missing file."""
    with suppress(OSError, ValueError, TypeError):
        return BUNDLE_CONFIG_KEY in json.loads((directory / "config.json").read_bytes())
    return (directory / "model.onnx").exists()


def compute_checksums(directory: Path, config: dict[str, Any]) -> dict[str, str]:
    """Return the SHA-256 of each bundle file in `directory`, and of `config`, the content of config.json.

    Users may rename labels, so the checksum of `config` covers the label count and not the label names.
    """
    checked_config = json.dumps([config[CONFIG_KEY], len(config.get("id2label", ()))], sort_keys=True)
    checksums = {"config.json": hashlib.sha256(checked_config.encode()).hexdigest()}
    for file_name in CHECKSUMMED_FILES:
        if (directory / file_name).exists():
            with (directory / file_name).open("rb") as file:
                checksums[file_name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def load_bundle(directory: Path, bundle_name: str) -> Predictor:
    """Verify and load the bundle in `directory`. `bundle_name` is used in error messages."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
        metadata = config[BUNDLE_CONFIG_KEY]
        if metadata["format_version"] > FORMAT_VERSION:
            raise UserError(f"{bundle_name} was written by a newer version of Stillroom. Upgrade to use it")
        expected, actual = metadata["sha256"], compute_checksums(directory, config)
        changed_files = [name for name in expected | actual if expected.get(name) != actual.get(name)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"The bundle {bundle_name} is damaged: its config.json cannot be read ({error!r})") from None
    if changed_files:
        raise UserError(
            f"The bundle {bundle_name} is damaged: {changed_files[0]} is missing or has changed. Export it again"
        )
    task = create_task(read_task_config(directory, bundle_name), Tokenizer.from_file(str(directory / "tokenizer.json")))
    backend = OnnxBackend((directory / "model.onnx").read_bytes(), task)
    return Predictor(task, backend, load_cleaner(directory), metadata)
