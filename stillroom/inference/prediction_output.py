"""Opens the single output file of `stillroom predict`, on a disk or in a bucket."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from stillroom.common.errors import UserError
from stillroom.common.output_file import FileReference, open_output_file
from stillroom.common.run_layout import DRAFT_PREFIX, FINGERPRINT_FILE

if TYPE_CHECKING:
    from stillroom.common.storage import StoragePath
    from stillroom.data.readers.input_file import InputFile

MODEL_FILE_PATTERNS = (
    "*config*.json",
    "*token*.json",
    "cleaning.json",
    "modules.json",
    "vocab.*",
    "merges.txt",
    "model.*",
    "*.model",
    "*.bin",
    "*/config.json",
    "*.safetensors",
    "README.md",
)


def list_local_inputs(model: str, files: "Sequence[InputFile]") -> list[FileReference]:
    """Return the local files of `model` and among `files`, which no output may replace."""
    directory = Path(model).expanduser()
    model_files = (path for pattern in MODEL_FILE_PATTERNS for path in directory.glob(pattern))
    return [*model_files, *(Path(file.location.uri) for file in files if file.location.is_local)]


@contextmanager
def open_prediction_file(
    output: str, model: str, files: "Sequence[InputFile]", streams: Sequence[FileReference] = ()
) -> Iterator[BinaryIO]:
    """Yield a stream that replaces `output` when the block ends. It must not be in `model`, `files` or `streams`."""
    if "://" not in output:
        with open_output_file(Path(output).expanduser(), [*list_local_inputs(model, files), *streams]) as stream:
            yield stream
        return
    from stillroom.common.storage import StoragePath

    target = StoragePath.parse(output)
    is_model_file = target.parent.uri == model.rstrip("/") and any(map(Path(target.name).match, MODEL_FILE_PATTERNS))
    if is_model_file or any(file.location == target for file in files):
        raise UserError(f"{output} is an input of this command, and writing it would destroy it. Choose another output")
    _check_bucket_target(target)
    with target.stage_for_write() as path, path.open("wb") as stream:
        yield stream


def _check_bucket_target(target: "StoragePath") -> None:
    """The upload comes last, so a missing bucket or permission must be found before the work."""
    try:
        if "/" not in target.path or (target.exists() and not target.get_info().is_file):
            raise UserError(f"{target} is a directory. Name a file, or end the name with / to write parts into it")
        if (target.parent / FINGERPRINT_FILE).exists():
            raise UserError(f"{target} is in a stage's directory, which its run manages. Choose another output")
        probe = target.parent / f"{DRAFT_PREFIX}{target.name}"
        probe.write_bytes(b"")
    except OSError as error:
        raise UserError(f"{target} cannot be written: {error}") from None
    probe.delete()
