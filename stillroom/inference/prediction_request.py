"""The arguments of `stillroom predict`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stillroom.common.errors import UserError
from stillroom.inference.loading import load_predictor
from stillroom.inference.prediction_rows import ColumnSelection
from stillroom.inference.predictor import Predictor
from stillroom.inference.sampling import SamplingSettings

DEVICES = ("auto", "cpu", "cuda")
FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".gz", ".conll", ".conllu", ".fasta")
URI_PREFIXES = ("s3://", "gs://", "hf://")


@dataclass(frozen=True)
class PredictionRequest:
    """The inputs are `texts`, or `files`, or else the lines of standard input."""

    model: str
    texts: list[str]
    files: list[str]
    """Files, directories or globs."""
    columns: ColumnSelection
    output: str | None = None
    """A file or a directory, which may be in a bucket. None is standard output."""
    output_format: str | None = None
    """By default the suffix of `output` selects it."""
    encoding: str | None = None
    top: int = 0
    """The number of alternative labels or tokens to include."""
    prompt_name: str | None = None
    """The prompt that an embedding model puts before each text, instead of its default."""
    sampling: SamplingSettings | None = None
    overwrite: bool = False
    """Whether to discard the parts that a request with other inputs or options wrote to `output`."""
    uses_ray: bool = False
    workers: int | None = None
    device: str = "auto"

    def normalize(self) -> "PredictionRequest":
        """Return the request with `texts` that name files moved to `files`. Raise `UserError` if it is invalid."""
        if self.texts and all(map(_is_file_argument, self.texts)):
            return replace(self, texts=[], files=self.files + self.texts).normalize()
        if self.files and self.texts:
            raise UserError("Give texts or files, not both")
        if self.top < 0 or (self.workers is not None and self.workers < 1):
            raise UserError(f"top must be at least 0 and workers at least 1, got {self.top} and {self.workers}")
        if self.device not in DEVICES:
            raise UserError(f"device must be one of {', '.join(DEVICES)}, got {self.device!r}")
        if self.device != "auto" and not self.uses_ray:
            raise UserError("--device selects the workers of a Ray job, so it needs --address, --cluster or --workers")
        if (self.uses_ray or self.writes_directory) and not (self.files and self.output):
            raise UserError("A Ray job and an output directory need input files and --output")
        return self

    @property
    def writes_directory(self) -> bool:
        """Whether `output` is a directory of parts instead of one file."""
        if not self.output:
            return False
        path = Path(self.output).expanduser()
        has_directory_name = self.output.endswith("/") or (self.uses_ray and not path.suffix)
        return has_directory_name or ("://" not in self.output and path.is_dir())

    def load_model(self) -> Predictor:
        """Load `model` with `sampling` and `prompt_name`."""
        return load_predictor(self.model, sampling=self.sampling, prompt_name=self.prompt_name)


def _is_file_argument(argument: str) -> bool:
    """A misspelled file name is not a text, and a plain word is not the directory of that name."""
    with suppress(OSError, ValueError):
        is_existing_path = Path(argument).exists() and ("/" in argument or Path(argument).is_file())
        has_file_name = argument.lower().endswith(FILE_SUFFIXES) or argument.startswith(URI_PREFIXES)
        return is_existing_path or (has_file_name and " " not in argument)
    return False
