"""Maps raw text to predictions. `stillroom.load`, `stillroom predict`, the server and the report all use this path."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import CLEANING_FILE_NAME, Cleaner
from stillroom.inference.records import JoinedCells, convert_record
from stillroom.tasks.examples import Example, RedactedText, redact_example
from stillroom.tasks.task import Array, Prediction, Task, Window

MAX_CHUNK_EXAMPLES = 1024
MAX_CHUNK_CHARACTERS = 250_000
MAX_TEXT_CHARACTERS = 5_000_000

type PredictorInput = str | tuple[str, str] | Mapping[str, Any] | Example


class InferenceBackend(Protocol):
    """Runs a model's forward pass."""

    thread_count: int
    """The maximum useful number of concurrent `run_windows` calls."""

    def run_windows(self, windows: list[Window], use_all_threads: bool = True) -> list[Array]:
        """Return the model outputs for each of `windows`. Concurrent callers pass `use_all_threads=False`."""


class PreparedBatch(NamedTuple):
    """Cleaned and tokenized examples."""

    originals: Sequence[Example]
    examples: Sequence[Example]
    redactions: Sequence[RedactedText]
    """Maps offsets in `examples` back to `originals`. Empty unless the task predicts spans."""
    windows: list[list[Window]]

    @property
    def flat_windows(self) -> list[Window]:
        """The windows of all examples, in order."""
        return list(chain.from_iterable(self.windows))


def load_cleaner(model_directory: Path) -> Cleaner | None:
    """Return the cleaner stored in `model_directory`, or None for a model that Stillroom did not train."""
    return Cleaner.load(model_directory) if (model_directory / CLEANING_FILE_NAME).exists() else None


@dataclass
class Predictor:
    """A task, a backend and the text cleaner that was used in training. Call it with one input or with many."""

    task: Task
    backend: InferenceBackend
    cleaner: Cleaner | None = None
    bundle_metadata: dict[str, Any] = field(default_factory=dict)
    """The `bundle` section of a bundle's config.json. Empty for a model directory."""
    on_predictions: Callable[[list[Prediction]], None] | None = None
    """Called with the predictions of every batch."""

    def __post_init__(self) -> None:
        if self.cleaner and self.task.output_level == "token":
            self.cleaner = self.cleaner.adapt_to_span_task()

    @property
    def kind(self) -> str:
        """The task type, such as `classify`."""
        return self.task.config.kind

    @property
    def labels(self) -> list[str]:
        """The label names, in output order."""
        return self.task.config.labels

    def predict(self, inputs: PredictorInput | Iterable[PredictorInput], top: int = 0) -> Any:
        """Return one prediction if `inputs` is a text, a (text, pair) tuple or a record, and otherwise a list.

        `top` is the number of alternatives to include, for the task types that have them.
        """
        if isinstance(inputs, str | tuple | Mapping):
            return self._predict_batch([self.parse_input(inputs)], top)[0]
        return list(self.stream(inputs, top))

    __call__ = predict

    def stream(self, inputs: Iterable[PredictorInput], top: int = 0) -> Iterator[Prediction]:
        """Yield a prediction with `top` alternatives for each of `inputs`, in order and in constant memory."""
        return self.stream_examples(self._parse_inputs(inputs), top)

    def stream_examples(self, examples: Iterable[Example], top: int) -> Iterator[Prediction]:
        """Yield a prediction with `top` alternatives for each of `examples`, which `parse_input` has validated."""
        remaining_chunks = _chunk_examples(examples)
        first_chunks = list(islice(remaining_chunks, 2))
        chunks = chain(first_chunks, remaining_chunks)
        if len(first_chunks) > 1 and self.backend.thread_count > 1:
            yield from self._predict_concurrently(chunks, top)
        else:
            for chunk in chunks:
                yield from self._predict_batch(chunk, top)

    def _predict_concurrently(self, chunks: Iterable[list[Example]], top: int) -> Iterator[Prediction]:
        """Only forward passes run in the thread pool, because cleaning holds the GIL."""
        pending: deque[tuple[PreparedBatch, Future[list[Array]]]] = deque()
        with ThreadPoolExecutor(self.backend.thread_count) as pool:
            for batch in map(self.prepare_batch, chunks):
                future = pool.submit(self.backend.run_windows, batch.flat_windows, use_all_threads=False)
                pending.append((batch, future))
                if len(pending) > self.backend.thread_count + 1:
                    oldest_batch, oldest_future = pending.popleft()
                    yield from self.decode_outputs(oldest_batch, oldest_future.result(), top)
            for batch, future in pending:
                yield from self.decode_outputs(batch, future.result(), top)

    def _parse_inputs(self, inputs: Any) -> Iterator[Example]:
        if isinstance(inputs, str | Mapping):
            inputs = [inputs]
        elif hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):  # iterating a DataFrame yields column names
            inputs = inputs.to_dict("records")
        for index, value in enumerate(inputs):
            try:
                yield self.parse_input(value.tolist() if isinstance(value, np.ndarray) else value)
            except UserError as error:
                raise UserError(f"Input {index}: {error}") from None

    def predict_cleaned(self, examples: Sequence[Example]) -> list[Prediction]:
        """Return the predictions for `examples`, which are already clean."""
        return list(Predictor(self.task, self.backend).stream_examples(examples, top=0))

    def parse_input(self, value: Any) -> Example:
        """Convert `value` to an example, or raise UserError if the model cannot accept it."""
        example = value if isinstance(value, Example) else self._convert_to_example(value)
        if example is None or not all(isinstance(text, str) for text in example.texts):
            raise UserError("An input must be a text, a (text, pair) tuple, or a record with the model's text columns")
        for text in example.texts:
            if len(text) > MAX_TEXT_CHARACTERS:
                raise UserError(f"The text has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
            if not text.isascii() and len(text.encode(errors="ignore").decode()) != len(text):
                raise UserError("The text is not valid Unicode")
        self.task.validate_example(example)
        return example

    def _convert_to_example(self, value: Any) -> Example | None:
        if isinstance(value, str):
            return Example(value)
        if isinstance(value, tuple | list) and len(value) == 2:
            return Example(*value)
        return convert_record(self.task, value) if isinstance(value, Mapping) else None

    def prepare_batch(self, originals: Sequence[Example]) -> PreparedBatch:
        """Clean and tokenize `originals`."""
        examples, redactions = self.clean_examples(originals)
        return PreparedBatch(originals, examples, redactions, self.task.encode(examples))

    def clean_examples(self, originals: Sequence[Example]) -> tuple[list[Example], list[RedactedText]]:
        """Return `originals` cleaned as in training and, for a task that predicts spans, their offset mappings."""
        if not self.cleaner:
            return list(originals), []
        predicts_spans = self.task.output_level == "token"
        if not (predicts_spans or self.task.preserves_layout):
            return [_clean_example(self.cleaner, example) for example in originals], []
        results = [redact_example(self.cleaner, example) for example in originals]
        redactions = [redacted for _, redacted in results] if predicts_spans else []
        return [example for example, _ in results], redactions

    def decode_outputs(self, batch: PreparedBatch, outputs: list[Array], top: int = 0) -> list[Prediction]:
        """Convert `outputs`, one per window of `batch`, to one prediction per example with `top` alternatives."""
        remaining_outputs = iter(outputs)
        outputs_by_example = [list(islice(remaining_outputs, len(windows))) for windows in batch.windows]
        predictions = self.task.decode(batch.examples, batch.windows, outputs_by_example, top)
        for original, redacted, prediction in zip(batch.originals, batch.redactions, predictions, strict=False):
            if redacted.text != original.passage:
                self.task.restore_offsets(prediction, original.passage, redacted)
        if self.on_predictions:
            self.on_predictions(predictions)
        return predictions

    def _predict_batch(self, examples: Sequence[Example], top: int) -> list[Prediction]:
        batch = self.prepare_batch(examples)
        return self.decode_outputs(batch, self.backend.run_windows(batch.flat_windows), top)


def _clean_example(cleaner: Cleaner, example: Example) -> Example:
    texts = [
        cleaner.clean_and_join(text.cells) if isinstance(text, JoinedCells) else cleaner.clean_text(text).text
        for text in example.texts
    ]
    return Example.from_texts(texts)._replace(prompt_name=example.prompt_name)


def _chunk_examples(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, character_count = [], 0
    for example in examples:
        chunk.append(example)
        character_count += len(example.text) + len(example.pair or "")
        if len(chunk) == MAX_CHUNK_EXAMPLES or character_count > MAX_CHUNK_CHARACTERS:
            yield chunk
            chunk, character_count = [], 0
    if chunk:
        yield chunk
