"""The file that records which tokens were added to a pretrained vocabulary."""

import json
from pathlib import Path

EXTENSION_FILE = "extension.json"


def write_source_token_ids(tokenizer_directory: Path, source_ids: dict[int, list[int]]) -> None:
    """Record `source_ids` in `tokenizer_directory`: for each added token id, its text's ids in the base tokenizer."""
    (tokenizer_directory / EXTENSION_FILE).write_text(json.dumps({"pieces": source_ids}) + "\n")


def read_source_token_ids(tokenizer_directory: Path) -> dict[int, list[int]]:
    """Return the mapping that `write_source_token_ids` stored in `tokenizer_directory`; empty if there is none."""
    path = tokenizer_directory / EXTENSION_FILE
    if not path.exists():
        return {}
    return {int(added_id): ids for added_id, ids in json.loads(path.read_text())["pieces"].items()}
