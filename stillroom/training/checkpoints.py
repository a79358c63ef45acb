"""Lists and prunes the checkpoints of a stage.

A checkpoint is a directory `step-N-ATTEMPT` to which each rank writes one part. Parts hold unsharded tensors by name,
so a checkpoint loads at any world size and ZeRO stage. Each part is written atomically and its name includes the part
count, so a checkpoint is complete when all of its parts exist.
"""

import re
from collections import Counter
from dataclasses import dataclass

from stillroom.common.storage import StoragePath

RETAINED_CHECKPOINT_COUNT = 2
PART_PATTERN = re.compile(r"(?P<directory>step-(?P<step>\d+)-\w+)/part-\d+-of-(?P<part_count>\d+)\.safetensors")


@dataclass(frozen=True, order=True)
class Checkpoint:
    """The location of the training state after `step`."""

    step: int
    directory: StoragePath
    part_count: int

    def get_part_path(self, index: int) -> StoragePath:
        """Return the file that rank `index` writes."""
        return self.directory / f"part-{index}-of-{self.part_count}.safetensors"


class CheckpointStore:
    """The `checkpoints/` directory of `stage_directory`."""

    def __init__(self, stage_directory: StoragePath) -> None:
        self._root = stage_directory / "checkpoints"

    def create_checkpoint(self, step: int, attempt_id: str, part_count: int) -> Checkpoint:
        """Return the location for the `part_count` parts that `attempt_id` saves after `step`. Nothing is written."""
        return Checkpoint(step, self._root / f"step-{step:08d}-{attempt_id}", part_count)

    def list_complete(self) -> list[Checkpoint]:
        """Return the checkpoints that have all of their parts, oldest first."""
        part_counts: Counter[Checkpoint] = Counter()
        for name in self._root.list_files():
            if match := PART_PATTERN.fullmatch(name):
                directory = self._root / match["directory"]
                part_counts[Checkpoint(int(match["step"]), directory, int(match["part_count"]))] += 1
        return sorted(checkpoint for checkpoint, count in part_counts.items() if count == checkpoint.part_count)

    def prune_checkpoints(self, last_stable_step: int | None) -> None:
        """Delete all but the newest checkpoints, the last one up to `last_stable_step`, and any still being written."""
        complete = self.list_complete()
        if not complete:
            return
        older_directories = [path for path in self._root.list_children() if path < complete[-1].directory]
        retained = complete[-RETAINED_CHECKPOINT_COUNT:] + _select_last_until(last_stable_step, complete)
        _delete_directories(older_directories, retained)

    def keep_last_stable(self, last_stable_step: int | None) -> None:
        """Delete all but the last checkpoint up to `last_stable_step`, from which a finished run can be lengthened."""
        _delete_directories(self._root.list_children(), _select_last_until(last_stable_step, self.list_complete()))

    def keep_steps(self, steps: range) -> None:
        """Delete all but the complete checkpoints of `steps`. No worker may be writing a checkpoint."""
        retained = [checkpoint for checkpoint in self.list_complete() if checkpoint.step in steps]
        _delete_directories(self._root.list_children(), retained)


def _delete_directories(directories: list[StoragePath], retained: list[Checkpoint]) -> None:
    for directory in set(directories) - {checkpoint.directory for checkpoint in retained}:
        directory.delete()


def _select_last_until(step: int | None, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Return a list with the last of `checkpoints` at or before `step`, or an empty list."""
    if step is None:
        return []
    return [checkpoint for checkpoint in checkpoints if checkpoint.step <= step][-1:]
