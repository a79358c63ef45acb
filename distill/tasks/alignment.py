"""Maps a student's tokens to those of a teacher with another tokenizer, by their character offsets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stillroom.common.arrays import concatenate_ranges
from stillroom.distill.tasks.teacher_cache import STATE_SIZE, TeacherOutputCache
from stillroom.tasks.examples import Example
from stillroom.tasks.sliding_windows import SlidingWindowTask, get_passage_tokens, merge_window_outputs
from stillroom.tasks.task import Array, Task, Window
from stillroom.tasks.windows import EXAMPLE_CHUNK_SIZE, WindowDataset

UNALIGNED = (-1, -1, False, False)


def align_tokens(student_task: Task, teacher_task: Task, examples: Sequence[Example]) -> Array:
    """Return a row for each token of the windows that `student_task` makes of `examples`.

    It holds the indices, among all tokens that `teacher_task` makes, of those that cover the token's first and last
    character, and whether they start and end in it. Tokens outside the passage, except a window's first, have -1.
    """
    alignments, token_count = [], 0
    for start in range(0, len(examples), EXAMPLE_CHUNK_SIZE):
        chunk = examples[start : start + EXAMPLE_CHUNK_SIZE]
        for example, windows, teacher_windows in zip(
            chunk, student_task.encode(chunk), teacher_task.encode(chunk), strict=True
        ):
            lengths = [len(window.ids) for window in teacher_windows]
            indices_by_window = np.split(token_count + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
            offsets, indices = merge_window_outputs(teacher_windows, indices_by_window, teacher_task.config.max_length)
            window_starts = np.array([window_indices[0] for window_indices in indices_by_window])
            alignments += [
                _align_window(window, example.passage, offsets, indices, window_starts) for window in windows
            ]
            token_count += sum(lengths)
    return np.concatenate(alignments)


def _align_window(
    window: Window, passage: str, teacher_offsets: Array, teacher_indices: Array, teacher_window_starts: Array
) -> Array:
    alignment = np.tile(np.array(UNALIGNED, np.int64), (len(window.ids), 1))
    positions, offsets = get_passage_tokens(window)
    central_index = teacher_window_starts[0]
    if len(positions) and len(teacher_indices):
        # Some tokenizers include the space before a word in the offsets of its first token.
        starts = [end - len(passage[start:end].lstrip()) for start, end in offsets.tolist()]
        first = np.searchsorted(teacher_offsets[:, 1], starts, "right").clip(max=len(teacher_indices) - 1)
        last = np.searchsorted(teacher_offsets[:, 1], offsets[:, 1]).clip(max=len(teacher_indices) - 1)
        has_text = starts < offsets[:, 1]
        positions, first, last = positions[has_text], first[has_text], last[has_text]
        is_start, is_end = np.diff(first, prepend=-1) != 0, np.diff(last, append=-1) != 0
        alignment[positions] = np.column_stack([teacher_indices[first], teacher_indices[last], is_start, is_end])
        if len(first):
            central_index = teacher_indices[first[len(first) // 2]]
    # The first token, which stands for "no answer", follows the teacher's window around the middle of this one.
    window_start = teacher_window_starts[np.searchsorted(teacher_window_starts, central_index, "right") - 1]
    alignment[0] = (window_start, window_start, True, True)
    return alignment


@dataclass(frozen=True)
class AlignedTeacherOutputs:
    """The rows of `cache` for the student's `windows` of `task`, through the result of `align_tokens`."""

    cache: TeacherOutputCache
    task: SlidingWindowTask
    windows: WindowDataset
    alignment: Array

    def get_rows(self, window_indices: Array) -> Array:
        """Return a row for each token of the windows at `window_indices`. An unaligned token's states are NaN."""
        starts = self.windows.offsets[window_indices]
        lengths = self.windows.offsets[window_indices + 1] - starts
        first, last, is_start, is_end = self.alignment[concatenate_ranges(starts, lengths)].T
        first_rows, last_rows = (self.cache.get_token_rows(indices.clip(min=0)) for indices in (first, last))
        first_rows[first < 0, :-STATE_SIZE], first_rows[first < 0, -STATE_SIZE:] = 0, np.nan
        outputs = self.task.convert_teacher_outputs(
            first_rows[:, :-STATE_SIZE], last_rows[:, :-STATE_SIZE], is_start == 1, is_end == 1
        )
        return np.hstack([outputs, first_rows[:, -STATE_SIZE:]], dtype=np.float32)
