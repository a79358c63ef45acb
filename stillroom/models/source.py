"""Locates a model's files on the Hugging Face Hub, in a local directory or in a bucket."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Self

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils.tqdm import disable_progress_bars

from stillroom.common.errors import UserError
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath

CONFIG_FILE_PATTERNS = [
    "config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
]
MODULE_CONFIG_FILE_PATTERNS = [
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
]
"""The configuration of sentence-transformers modules. Only such a model has the first."""
USAGE_FILE_PATTERNS = ["cleaning.json", *MODULE_CONFIG_FILE_PATTERNS]
MODULE_WEIGHT_FILE_PATTERNS = ["[0-9]*_*/model.safetensors", "[0-9]*_*/pytorch_model.bin"]
"""The weights of sentence-transformers modules, such as `2_Dense`."""
WEIGHT_FILE_PATTERNS = ["model*.safetensors*", "pytorch_model*.bin*"]
"""In order of preference. Only the first format that exists is downloaded."""
BUNDLE_GRAPH_PATTERN = "model.onnx"
GENERATOR_DIRECTORY = "generator"
"""The subdirectory of a discriminator that holds the generator with which it was pretrained."""
MODEL_FILE_PATTERNS = [
    *CONFIG_FILE_PATTERNS,
    *USAGE_FILE_PATTERNS,
    *WEIGHT_FILE_PATTERNS,
    *MODULE_WEIGHT_FILE_PATTERNS,
    *(f"{GENERATOR_DIRECTORY}/{pattern}" for pattern in CONFIG_FILE_PATTERNS + WEIGHT_FILE_PATTERNS),
    BUNDLE_GRAPH_PATTERN,
    "generation_config.json",
]


def list_model_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that make up a model, a bundle or a tokenizer, and no other file."""
    return sorted({path for pattern in MODEL_FILE_PATTERNS for path in directory.glob(pattern) if path.is_file()})


def is_model_file(relative_path: str) -> bool:
    """Return whether `list_model_files` would select a file at `relative_path` in a model's directory."""
    return any(Path("/", relative_path).match(f"/{pattern}") for pattern in MODEL_FILE_PATTERNS)


@dataclass(frozen=True)
class ModelSource:
    """A model or tokenizer, pinned to one version, that any worker can fetch."""

    name: str
    revision: str | None = None
    """The Hub commit hash; None for a directory."""

    @classmethod
    def from_name(cls, name: str, known_identities: Collection[object] = ()) -> Self:
        """Resolve `name`, which is a directory, or a Hub name with an optional `@REVISION`.

        A Hub name without a revision keeps the commit recorded for it in `known_identities`.
        """
        path = StoragePath.parse(name)
        if path.exists():
            if path.get_info().is_file:
                raise UserError(f"{name} is a file: give the directory that contains the model or tokenizer")
            return cls(path.uri)
        pinned_names = (identity for identity in map(str, known_identities) if identity.partition("@")[0] == name)
        name, _, revision = next(pinned_names, name).partition("@")
        try:
            return cls(name, Path(hf_hub_download(name, "config.json", revision=revision or None)).parent.name)
        except HFValidationError:
            raise UserError(f"The directory {name} does not exist") from None
        except (EntryNotFoundError, HfHubHTTPError, OSError) as error:
            reason = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(f"{name} is neither a directory nor a model available on the Hub ({reason})") from None

    @property
    def pinned_name(self) -> str:
        """The name from which `from_name` returns this source."""
        return self.name if self.revision is None else f"{self.name}@{self.revision}"

    @contextmanager
    def open_directory(self, include_weights: bool = False) -> Iterator[Path]:
        """Yield a local directory with the config and tokenizer files, and the weights if `include_weights`."""
        if self.revision is None:
            with open_local_copy(StoragePath(self.name)) as directory:
                yield directory
        else:
            yield _download_snapshot(self.name, self.revision, include_weights)

    def get_identity(self, include_weights: bool = True) -> str:
        """Return the Hub commit or a content hash, which covers the weights if `include_weights`."""
        if self.revision is not None:
            return self.pinned_name
        return self._hash_files(
            CONFIG_FILE_PATTERNS + WEIGHT_FILE_PATTERNS if include_weights else CONFIG_FILE_PATTERNS
        )

    def get_modules_identity(self) -> str | None:
        """Return a hash of a directory's sentence-transformers pooling, projection weights and prompts, if it has any.

        `get_identity` covers these only for a Hub model.
        """
        if self.revision is not None or not (StoragePath(self.name) / MODULE_CONFIG_FILE_PATTERNS[0]).exists():
            return None
        return self._hash_files(MODULE_CONFIG_FILE_PATTERNS + MODULE_WEIGHT_FILE_PATTERNS)

    def get_inference_identity(self) -> str:
        """Like `get_identity`, but the hash also covers the cleaning settings and sentence-transformers modules."""
        return self.pinned_name if self.revision is not None else self._hash_files(MODEL_FILE_PATTERNS)

    def _hash_files(self, patterns: list[str]) -> str:
        digest = hashlib.sha256()
        with self.open_directory() as directory:
            paths = {path for path in chain.from_iterable(map(directory.glob, patterns)) if path.is_file()}
            for path in sorted(paths):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"files {digest.hexdigest()[:16]}"


@cache
def _download_snapshot(name: str, revision: str, include_weights: bool) -> Path:
    def download_files(patterns: list[str]) -> Path:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))

    patterns = CONFIG_FILE_PATTERNS + USAGE_FILE_PATTERNS
    if not include_weights:
        return download_files(patterns)
    for weight_pattern in [*WEIGHT_FILE_PATTERNS, BUNDLE_GRAPH_PATTERN]:
        directory = download_files([*patterns, *MODULE_WEIGHT_FILE_PATTERNS, weight_pattern])
        if any(directory.glob(weight_pattern)):
            break
    return directory
