"""Writes and verifies one part of a checkpoint: a safetensors file with a checksum in its metadata."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stillroom.common.errors import NonRetryableError

FORMAT_VERSION = "2"
FORMAT_VERSION_WITHOUT_CHECKSUM = "1"


class CorruptCheckpointError(Exception):
    """A checkpoint part is truncated or does not match its checksum. The message names the file."""


@dataclass(frozen=True)
class CheckpointPart:
    """The verified contents of one file. The tensors are memory-mapped."""

    tensors: dict[str, Tensor]
    token_count: int
    reference_loss: float
    bf16: bool = False
    """Whether the last step computed in bf16. Parts in format 1 do not record it."""


def get_tensor_key(parameter_name: str, state_name: str) -> str:
    """Return the stored name of the weight or optimizer moment `state_name` of `parameter_name`."""
    return f"{state_name}/{parameter_name}"


def write_part(path: Path, part: CheckpointPart) -> None:
    """Write `part` with its checksum to `path`, and flush it to the disk."""
    metadata = {
        "format_version": FORMAT_VERSION,
        "tokens": str(part.token_count),
        "usual_loss": repr(part.reference_loss),
        "precision": "bf16" if part.bf16 else "fp32",
    }
    checksum = _compute_checksum(metadata, sorted(part.tensors.items()), on_progress=lambda: None)
    save_file(part.tensors, path, metadata | {"checksum": checksum})
    with path.open("rb") as file:
        os.fsync(file.fileno())


def read_part(path: str, source_uri: str, on_progress: Callable[[], None]) -> CheckpointPart:
    """Memory-map the file at `path` and verify its checksum, calling `on_progress` after each tensor.

    Raises:
        CorruptCheckpointError: The file is damaged. The message names `source_uri`.
        NonRetryableError: The file has an unknown format version.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in sorted(file.keys())}
    except SafetensorError as error:
        raise CorruptCheckpointError(f"{source_uri} is corrupt ({error})") from error

    version = metadata.get("format_version", "")
    expected_checksum = metadata.pop("checksum", None)
    if expected_checksum is not None or version != FORMAT_VERSION_WITHOUT_CHECKSUM:
        # The known version is substituted, so that a damaged version field is not mistaken for a newer format.
        checksum = _compute_checksum(metadata | {"format_version": FORMAT_VERSION}, tensors.items(), on_progress)
        if checksum != expected_checksum and version.isdecimal() and int(version) > int(FORMAT_VERSION):
            raise NonRetryableError(
                f"{source_uri} has checkpoint format {version}, which a newer Stillroom wrote. Upgrade to resume it."
            )
        if checksum != expected_checksum:
            raise CorruptCheckpointError(f"{source_uri} is corrupt (its checksum does not match)")
    bf16 = metadata.get("precision") == "bf16"
    return CheckpointPart(tensors, int(metadata["tokens"]), float(metadata["usual_loss"]), bf16)


def _compute_checksum(
    metadata: dict[str, str], sorted_tensors: Iterable[tuple[str, Tensor]], on_progress: Callable[[], None]
) -> str:
    """Return the XXH3-128 hash of `metadata` and of each tensor's name, dtype, shape and bytes."""
    hasher = xxhash.xxh3_128(json.dumps(metadata, sort_keys=True).encode())
    for key, tensor in sorted_tensors:
        hasher.update(json.dumps([key, str(tensor.dtype), list(tensor.shape)]).encode())
        hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        on_progress()
    return hasher.hexdigest()
