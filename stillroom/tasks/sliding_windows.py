"""Overlapping windows over a passage of any length."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import override

import numpy as np
from tokenizers import Encoding

from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, Prediction, TrainableTask, TruncationSide, Window
from stillroom.tasks.truncation import get_sequence_ids

MAX_QUESTION_TOKENS = 64
IMPOSSIBLE_LOGIT = -1e3
"""Has a probability of zero, and still exceeds the logit of padding."""


class SlidingWindowTask(TrainableTask):
    """A task with an output row for every token, which reads a long passage in overlapping windows."""

    output_level = "token"

    @override
    def encode(self, examples: Sequence[Example], side: TruncationSide = "right") -> list[list[Window]]:
        """Return the windows of each of `examples`. `side` is ignored, because no passage is truncated."""
        inputs = [example.text if example.pair is None else example.texts for example in examples]
        return [
            _split_into_windows(encoding, example.pair is not None, self.config.max_length)
            for encoding, example in zip(self.tokenizer.encode_batch(inputs), examples, strict=True)
        ]

    @override
    def decode(
        self, examples: Sequence[Example], windows: list[list[Window]], outputs: list[list[Array]], top: int = 0
    ) -> list[Prediction]:
        """Return a prediction for each of `examples` from the `outputs` of its `windows`. `top` is ignored."""
        return [self._decode_example(*arguments) for arguments in zip(examples, windows, outputs, strict=True)]

    @abstractmethod
    def convert_teacher_outputs(self, first_rows: Array, last_rows: Array, is_start: Array, is_end: Array) -> Array:
        """Return an output row for each token from those of a teacher with another tokenizer.

        Args:
            first_rows: The outputs of the teacher's token that covers this token's first character.
            last_rows: The outputs of the teacher's token that covers its last character.
            is_start: Whether the first of those teacher tokens starts in this token.
            is_end: Whether the last of them ends in this token.
        """

    @abstractmethod
    def _decode_example(self, example: Example, windows: list[Window], outputs: list[Array]) -> Prediction: ...


def get_window_overlap(max_length: int) -> int:
    """Return the number of tokens that consecutive windows of `max_length` tokens share."""
    return max_length // 4


def get_passage_tokens(window: Window) -> tuple[Array, Array]:
    """Return the indices in `window` of the passage's tokens, and their character offsets."""
    if window.offsets is None:
        raise ValueError("The window has no offsets: it must come from SlidingWindowTask.encode")
    indices = np.flatnonzero(window.offsets[:, 0] >= 0)
    return indices, window.offsets[indices]


def _split_into_windows(encoding: Encoding, has_question: bool, max_length: int) -> list[Window]:
    """Every window repeats the special tokens and the start of the question."""
    ids, type_ids, sequence_ids = np.array(encoding.ids), np.array(encoding.type_ids), get_sequence_ids(encoding)
    is_passage = sequence_ids == (1 if has_question else 0)
    offsets = np.where(is_passage[:, None], encoding.offsets, -1)
    passage, question = np.flatnonzero(is_passage), np.flatnonzero((sequence_ids >= 0) & ~is_passage)
    repeated = np.append(np.flatnonzero(sequence_ids < 0), question[: min(MAX_QUESTION_TOKENS, max_length // 4)])
    capacity, overlap = max_length - len(repeated), get_window_overlap(max_length)
    windows = []
    for start in range(0, max(len(passage) - overlap, 1), capacity - overlap):
        indices = np.sort(np.append(repeated, passage[start : start + capacity]))
        windows.append(Window(ids[indices].tolist(), int((type_ids[indices] == 0).sum()), offsets[indices]))
    return windows


def merge_window_outputs(windows: list[Window], outputs: list[Array], max_length: int) -> tuple[Array, Array]:
    """Return the offsets and the output rows of a passage's tokens.

    A token in two of the `windows`, which have `max_length` tokens, gets its row of `outputs` from the one in which it
    has more context.
    """
    overlap, offsets, rows = get_window_overlap(max_length), [], []
    for index, (window, output) in enumerate(zip(windows, outputs, strict=True)):
        token_indices, token_offsets = get_passage_tokens(window)
        start = 0 if index == 0 else overlap // 2
        stop = len(token_indices) if index == len(windows) - 1 else len(token_indices) - (overlap - overlap // 2)
        offsets.append(token_offsets[start:stop])
        rows.append(output[token_indices[start:stop]])
    return np.concatenate(offsets), np.concatenate(rows)
