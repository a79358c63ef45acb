"""The working directory of a submitted job: the inputs that have relative paths. Absolute ones refer to the cluster."""

import logging
import posixpath
import re
import zipfile
from pathlib import Path

from stillroom.common.errors import UserError
from stillroom.data.readers.discovery import find_files
from stillroom.models.source import list_model_files
from stillroom.pipeline.recipe import Recipe

logger = logging.getLogger(__name__)

MAX_UPLOAD_BYTES = 90_000_000
"""The Jobs API accepts 100 MiB."""
ZIP_HEADER_BYTES = 76
"""The two headers of a zip entry, without the file name that each also contains."""
IMPORTABLE_PATH_PATTERN = re.compile(r"[^/]+\.py|[^/]+/__init__\.py")


def require_cluster_output(output: str, option_prefix: str = "output=") -> None:
    """Raise `UserError` if `output` is a relative path. The message suggests values after `option_prefix`."""
    if _is_relative_path(output):
        raise UserError(
            f"The output {output} would be inside the job's temporary directory and be deleted with it. Add "
            f"{option_prefix}s3://BUCKET/NAME, {option_prefix}gs://BUCKET/NAME, or the absolute path of a directory "
            "that all nodes share"
        )


class JobArchive:
    """Collects files for a job. Each `add_*` method returns the name by which the job refers to its argument."""

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}
        self._texts: dict[str, str] = {}
        self._absolute_paths: set[str] = set()

    def add_pattern(self, pattern: str, accept_any_extension: bool = False) -> str:
        """Add the input files that match `pattern`, including unknown extensions if `accept_any_extension`."""
        if not self._should_upload(pattern):
            return pattern
        for file in find_files(pattern, accept_any_extension=accept_any_extension).files:
            self._files[posixpath.normpath(_get_archive_name(file.name))] = Path(file.location.uri)
        return _get_archive_name(pattern)

    def add_model(self, name: str) -> str:
        """Add the model, bundle or tokenizer `name` if it is a directory. A Hub name is returned unchanged."""
        if not (self._should_upload(name) and (directory := Path(name).expanduser()).is_dir()):
            return name
        if not (paths := list_model_files(directory)):
            raise UserError(f"The directory {directory} contains no model or tokenizer")
        for path in paths:
            self._files[posixpath.normpath(f"{_get_archive_name(name)}/{path.relative_to(directory)}")] = path
        return _get_archive_name(name)

    def add_text(self, file_name: str, text: str) -> str:
        """Add a file that contains `text`. `file_name` should be hidden, so that no input pattern matches it."""
        self._texts[file_name] = text
        return file_name

    def add_recipe_inputs(self, recipe: Recipe) -> Recipe:
        """Add every input of `recipe`, and return the recipe that the job runs."""
        require_cluster_output(recipe.output)
        if recipe.update_from and _is_relative_path(recipe.update_from):
            raise UserError(
                f"update_from is the relative path {recipe.update_from}, and a run is not uploaded with the job. "
                "Copy it to s3:// or gs://, or name it by an absolute path that all nodes share"
            )
        patterns = {
            pattern: self.add_pattern(pattern, accept_any_extension=source.format is not None)
            for source in recipe.list_sources()
            for pattern in source.files
        }
        return recipe.map_inputs(lambda name: patterns.get(name) or self.add_model(name))

    def write(self, path: Path) -> None:
        """Write the zip file `path`. Raise `UserError` if the Jobs API would reject it."""
        self._validate_files()
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as zip_file:
            for name, text in (self._texts or {".empty": ""}).items():  # Ray unwraps a sole top-level directory
                zip_file.writestr(name, text)
            for name, file_path in self._files.items():
                zip_file.write(file_path, name)

    def _should_upload(self, name: str) -> bool:
        if name.startswith("/") and name not in self._absolute_paths:
            self._absolute_paths.add(name)
            logger.warning(f"{name} is an absolute path, so it is not uploaded: every node must have it.")
        return _is_relative_path(name)

    def _validate_files(self) -> None:
        sizes = {
            name: path.stat().st_size + ZIP_HEADER_BYTES + 2 * len(name.encode()) for name, path in self._files.items()
        }
        if (total_bytes := sum(sizes.values())) > MAX_UPLOAD_BYTES:
            raise UserError(
                f"The local inputs total {total_bytes / 1e6:,.0f} MB (the largest is "
                f"{max(sizes, key=sizes.__getitem__)}), and the upload limit is {MAX_UPLOAD_BYTES / 1e6:.0f} MB. "
                "Copy them to s3:// or gs://, or name them by an absolute path that all nodes share"
            )
        for name in self._files:
            if IMPORTABLE_PATH_PATTERN.fullmatch(name):
                raise UserError(f"The job would import {name} as code, not read it as text. Move it to a subdirectory")


def _is_relative_path(name: str) -> bool:
    return "://" not in name and not name.startswith("/")


def _get_archive_name(name: str) -> str:
    """Replace only the parts of `name` that point outside the job's directory, since fingerprints include names."""
    return re.sub(r"^~", "_home_", "/".join("_up_" if part == ".." else part for part in name.split("/")))
