"""Hugging Face Hub datasets, addressed as `hf://datasets/OWNER/NAME[@REVISION][/PATH_OR_GLOB]`."""

from pyarrow.fs import FileInfo

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath

URI_PREFIX = "hf://datasets/"


def is_hub_dataset(pattern: str) -> bool:
    """Return whether `pattern` refers to a dataset on the Hub."""
    return pattern.startswith(URI_PREFIX)


def split_dataset_uri(uri: str) -> tuple[str, str]:
    """Split `uri` into the dataset's URI and the path inside the dataset."""
    parts = uri.removeprefix(URI_PREFIX).split("/")
    return URI_PREFIX + "/".join(parts[:2]), "/".join(parts[2:])


def list_dataset_files(dataset_uri: str) -> tuple[StoragePath, dict[str, FileInfo]]:
    """Return `dataset_uri` pinned to its current commit, and its files by path."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    repo_id, _, revision = dataset_uri.removeprefix(URI_PREFIX).partition("@")
    try:
        info = HfApi().dataset_info(repo_id, revision=revision or None, files_metadata=True, timeout=30)
    except Exception as error:  # huggingface_hub does not wrap its HTTP client's exceptions.
        reason = f"HTTP {error.response.status_code}" if isinstance(error, HfHubHTTPError) else error
        raise UserError(f"Cannot list the dataset {repo_id} on the Hub ({reason})") from None
    files = {file.rfilename: FileInfo(file.rfilename, size=file.size or 0) for file in info.siblings or []}
    return StoragePath(f"{URI_PREFIX}{repo_id}@{info.sha}"), files


def download_file(location: StoragePath) -> StoragePath:
    """Download the dataset file at `location` to the Hub cache, and return its local path."""
    from huggingface_hub import hf_hub_download

    dataset_uri, path = split_dataset_uri(location.uri)
    repo_id, _, revision = dataset_uri.removeprefix(URI_PREFIX).partition("@")
    return StoragePath(str(hf_hub_download(repo_id, path, repo_type="dataset", revision=revision)))
