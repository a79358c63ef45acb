"""The interface of a task type. Other packages use a task only through it, and never test which one they have.

The server imports the task types, so they import torch, scikit-learn and the file readers only inside methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from stillroom.common.errors import UserError
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.dataset_builder import DatasetBuilder
from stillroom.tasks.examples import Example, RedactedText
from stillroom.tasks.model_spec import TaskModelSpec
from stillroom.tasks.pairing import make_excerpt_pair
from stillroom.tasks.truncation import select_tokens
from stillroom.tasks.word_cache import WordCache

if TYPE_CHECKING:
    from torch import Tensor

    from stillroom.data.readers.input_file import InputFile
    from stillroom.data.readers.rows import MalformedRow

Array = NDArray[Any]
Prediction = dict[str, Any]
TruncationSide = Literal["right", "left"]

MAX_CHARACTERS_PER_TOKEN = 100
"""Text beyond this multiple of `max_length` is dropped before tokenization."""
SHORT_TEXT_CHARACTERS_PER_TOKEN = 4
"""A text of up to this multiple of `max_length` probably fits a window."""
INITIAL_CLIP_CHARACTERS = 65_536
"""A longer text is tokenized in prefixes of doubling length, until one fills the window."""
MAX_CONTRASTIVE_EVALUATION_EXAMPLES = 2048
"""The memory of a contrastive loss grows with the square of the number of examples."""
MIN_PARALLEL_CHARACTERS = 2000
"""Below this, waking the tokenizer's thread pool takes longer than it saves."""


class Window(NamedTuple):
    """One input sequence of a model."""

    ids: list[int]
    pair_start: int
    """The index of the first token of type 1, or the window's length if there is none."""
    offsets: Array | None = None
    """Each token's start and end character in the passage; -1 for tokens outside the passage."""
    is_truncated: bool = False


@dataclass(frozen=True)
class EvaluationResult:
    """The scores of a set of predictions."""

    metrics: dict[str, float]
    """The first is the primary metric, by which models are compared."""
    per_example_statistics: Array
    primary_metric: Callable[[Array], float] = lambda statistics: float(statistics.mean())
    """Computes the primary metric from any rows of `per_example_statistics`, for bootstrap resampling."""
    confidence: Array | None = None
    is_correct: Array | None = None
    label_pairs: list[tuple[str | None, str | None]] = field(default_factory=list)
    """(true label, predicted label) for each decision. None means no label."""
    label_pair_counts: list[int] | int = 1
    """The number of consecutive `label_pairs` that each example has."""
    first_example_indices: list[int] | None = None
    """If a row of `per_example_statistics` covers several examples, as a query does, the first of each row."""

    @property
    def metric_name(self) -> str:
        """The name of the primary metric."""
        return next(iter(self.metrics))

    def compute_score(self, indices: Array) -> float:
        """Return the primary metric of the examples at `indices`."""
        return self.primary_metric(self.per_example_statistics[indices])

    @property
    def score(self) -> float:
        """The value of the primary metric."""
        return next(iter(self.metrics.values()))


class Task(TaskModelSpec, ABC):
    """Encodes examples into windows of tokens, and decodes a model's outputs into predictions."""

    kind: ClassVar[str]
    """The value of `task.kind` in a recipe."""
    variant: ClassVar[str | None] = None
    """The value of `task.kind` for a subclass that shares the files, head and routes of `kind`."""
    label_type: ClassVar[str] = "one"
    """Selects among the classes of one `kind`."""
    prediction_keys: ClassVar[tuple[str, ...]]
    """The keys of a prediction, in the order of `predict`'s columns."""
    top_k_key: ClassVar[str | None] = None
    """The additional key under which a prediction lists its `top` alternatives."""
    text_key: ClassVar[str] = "text"
    """The column in which `predict` repeats the text of an example from `read_input_file`."""
    routes: ClassVar[tuple[str, ...]] = ("/infer",)
    """The server paths; `POST /` is the first. A path that the server has no handler for returns `predict`'s output."""
    accepts_pair: ClassVar[bool] = True
    has_query_and_passage: ClassVar[bool] = False
    """Whether `text` is a query about `pair`, so that an excerpt of `pair` can replace it in data augmentation."""
    preserves_layout: ClassVar[bool] = False
    """Whether cleaning is limited to redaction."""
    windows_per_example: ClassVar[int] = 1
    """The number of consecutive windows that form one training example."""
    default_max_length: ClassVar[int] = 512

    def __init__(self, config: TaskConfig, tokenizer: Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.config, self.tokenizer = config, tokenizer
        self.label_ids = {label: index for index, label in enumerate(config.labels)}

    @property
    def reads_pairs(self) -> bool:
        """Whether the model is made to read two texts in one window."""
        return False

    @property
    def input_columns(self) -> tuple[list[str] | None, list[str] | None]:
        """The text columns and the pair columns that `predict` reads from a table by default."""
        return self.config.text, self.config.pair

    @property
    def tei_model_type(self) -> str:
        """The model type that the server's /info reports, one of `classifier`, `embedding` and `reranker`."""
        return "classifier"

    @property
    def pair_prompt_names(self) -> tuple[str | None, str | None]:
        """The `prompt_name` of a query and of a document that are encoded separately."""
        return None, None

    @property
    def mask_id(self) -> int:
        """The id of the tokens that have outputs, if `output_level` is `mask`."""
        raise NotImplementedError(f"{type(self).__name__} has no mask token")

    def parse_record(self, record: Mapping[str, Any]) -> Example | None:
        """Return the example for an input `record` with task-specific keys, or None if it has none."""
        return None

    def read_input_file(self, file: "InputFile") -> "Iterator[Example | MalformedRow] | None":
        """Return the examples to predict in `file`, or None to read it as a table or as plain text."""
        return None

    def validate_example(self, example: Example) -> None:
        """Raise `UserError` unless the model can take `example` as input."""
        if example.pair is not None and not self.accepts_pair:
            raise UserError("This model takes one text, not a pair")

    def make_unlabelled_example(self, text: str, rng: Random) -> Example:
        """Make a valid input from a plain `text`, for distillation or a parity check. `rng` samples missing parts."""
        return make_excerpt_pair(text, rng) if self.reads_pairs or self.is_bi_encoder else Example(text)

    def select_prompt(self, prompt_name: str) -> None:
        """Make `prompt_name` the prompt of inputs that name none."""
        raise UserError(f"prompt_name is {prompt_name!r}, but only embedding models have prompts")

    def list_prompt_token_ids(self) -> list[int]:
        """Return the ids of the tokens that `encode` can add to a text, which a trimmed vocabulary must keep."""
        return []

    def encode(self, examples: Sequence[Example], side: TruncationSide = "right") -> list[list[Window]]:
        """Return the windows of each of `examples`: by default one, truncated at `side`."""
        return [[window] for window in self.tokenize_and_truncate([example.texts for example in examples], side)]

    def encode_first_window(self, example: Example) -> Window:
        """Return the one window of `example` that `stillroom inspect` shows."""
        return self.encode([example])[0][0]

    @abstractmethod
    def decode(
        self, examples: Sequence[Example], windows: list[list[Window]], outputs: list[list[Array]], top: int = 0
    ) -> list[Prediction]:
        """Return a prediction for each of `examples` from the `outputs` of its `windows`, with `top` alternatives."""

    def restore_offsets(self, prediction: Prediction, passage: str, redacted: RedactedText) -> None:
        """Change the offsets in `prediction` from positions in `redacted` to positions in the original `passage`."""
        return None

    @abstractmethod
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        """Return the number of equal decisions in the predictions `first` and `second`, and the number of decisions."""

    def compute_agreement(self, first: Sequence[Prediction], second: Sequence[Prediction]) -> float:
        """Return the fraction of equal decisions in two models' predictions, `first` and `second`."""
        equal, total = np.sum([self.count_agreement(*pair) for pair in zip(first, second, strict=True)], axis=0)
        return float(equal / total) if total else 1.0

    def split_outputs(self, rows: Array, windows: Sequence[Window]) -> list[Array]:
        """Split a model's output `rows` into one array for each of `windows`."""
        if self.output_level == "window":
            return list(rows)
        return np.split(rows, np.cumsum([self.count_output_rows(window) for window in windows])[:-1])

    def count_output_rows(self, window: Window) -> int:
        """Return the number of output rows that the model produces for `window`."""
        if self.output_level == "window":
            return 1
        return window.ids.count(self.mask_id) if self.output_level == "mask" else len(window.ids)

    def tokenize_and_truncate(self, inputs: list[tuple[str, ...]], side: TruncationSide) -> list[Window]:
        """Return a window for each text or pair in `inputs`, truncated at `side` as transformers does.

        With `right`, a model that was trained on the start and the end of long texts (`tail_fraction`) gets both.
        The tokenizer's own truncation would first build every overflow combination of two long texts.
        """
        windows = list(map(self._encode_short_text, inputs))
        if remaining := [texts for texts, window in zip(inputs, windows, strict=True) if window is None]:
            remaining_windows = iter(self._run_tokenizer(remaining, side))
        return [window or next(remaining_windows) for window in windows]

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return WordCache.create(self.tokenizer)

    def _encode_short_text(self, texts: tuple[str, ...]) -> Window | None:
        """Return None unless `texts` is one text that fits a window, and the tokenizer has a word cache."""
        max_length = self.config.max_length
        if len(texts) > 1 or len(texts[0]) > SHORT_TEXT_CHARACTERS_PER_TOKEN * max_length or not self._word_cache:
            return None
        ids = self._word_cache.encode_text(texts[0])
        return Window(ids, len(ids)) if len(ids) <= max_length else None

    def _run_tokenizer(self, inputs: list[tuple[str, ...]], side: TruncationSide) -> list[Window]:
        tail_fraction = self.config.tail_fraction if side == "right" else 1
        inputs = [tuple(self._clip_middle(text, tail_fraction) for text in texts) for texts in inputs]
        if len(inputs) == 1 and sum(map(len, inputs[0])) < MIN_PARALLEL_CHARACTERS:
            text, *pair = inputs[0]
            encodings = [self.tokenizer.encode(text, pair[0] if pair else None)]
        else:
            encodings = self.tokenizer.encode_batch_fast([texts if len(texts) > 1 else texts[0] for texts in inputs])
        return [
            self._to_window(encoding, len(texts), tail_fraction)
            for texts, encoding in zip(inputs, encodings, strict=True)
        ]

    def _clip_middle(self, text: str, tail_fraction: float) -> str:
        if tail_fraction in (0, 1):
            return self._clip_text(text, "left" if tail_fraction else "right")
        head, tail = self._clip_text(text, "right"), self._clip_text(text, "left")
        return text if len(head) + len(tail) >= len(text) else f"{head}\n{tail}"

    def _clip_text(self, text: str, side: TruncationSide) -> str:
        """Drop characters that cannot reach the model, because a tokenizer allocates hundreds of bytes per token."""
        max_characters = MAX_CHARACTERS_PER_TOKEN * self.config.max_length
        limit = min(INITIAL_CLIP_CHARACTERS, max_characters)
        while len(text) > limit:
            clipped = text[:limit] if side == "right" else text[-limit:]
            if limit == max_characters:
                return clipped
            [encoding] = self.tokenizer.encode_batch_fast([clipped])
            if len(encoding) >= 2 * self.config.max_length:
                return clipped
            limit = min(2 * limit, max_characters)
        return text

    def _to_window(self, encoding: Encoding, text_count: int, tail_fraction: float) -> Window:
        ids = encoding.ids
        if len(ids) <= self.config.max_length:
            return Window(ids, encoding.type_ids.count(0) if text_count > 1 else len(ids))
        indices = select_tokens(encoding, self.config.max_length, tail_fraction)
        pair_start = int((np.array(encoding.type_ids)[indices] == 0).sum())
        return Window(np.array(ids)[indices].tolist(), pair_start, is_truncated=True)


class TrainableTask(Task):
    """A task that can be fine-tuned. Its targets have one row per output row, which is NaN if unlabelled."""

    dataset_builder: ClassVar[type[DatasetBuilder]]
    """Reads, validates and splits the labelled files."""
    has_contrastive_loss: ClassVar[bool] = False
    """Whether the loss compares each example with all others of the step."""
    default_hard_negatives: ClassVar[int] = 0
    """The default of `task.hard_negatives`. With a contrastive loss, they are similar examples in the same step."""
    is_first_token_classifier: ClassVar[bool] = False
    """Whether the exported last layer is assumed to run for one token only, in latency estimates."""
    base_learning_rate: ClassVar[float] = 1e-4
    """The default fine-tuning learning rate at a hidden size of 768."""

    @property
    def supports_label_propagation(self) -> bool:
        """Whether each example is one text with one label, so that similar texts can share labels."""
        return False

    @property
    def has_adaptive_truncation(self) -> bool:
        """Whether a new model by default reads only the start and the end of a text, as far as the labels require."""
        return False

    @property
    def scored_labels(self) -> list[str]:
        """The labels that the model can predict, as `EvaluationResult.label_pairs` names them."""
        return self.config.labels

    def get_default_epochs(self, example_count: float) -> float:
        """Return the default number of fine-tuning epochs for `example_count` training examples."""
        return float(np.clip(3e5 / example_count, 1, 3))

    @abstractmethod
    def build_targets(self, examples: Sequence[Example], windows: list[list[Window]]) -> Array:
        """Return the concatenated target rows of `examples`, whose windows are `windows`."""

    @abstractmethod
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        """Return the mean loss on `targets` of a model that ignores its input, at `batch_windows` windows per step."""

    @abstractmethod
    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> EvaluationResult:
        """Score `predictions` against the labels of `examples`."""

    def list_metric_names(self, examples: Sequence[Example]) -> tuple[str, ...]:
        """Return the metrics that `compute_metrics` gives for `examples`, among which `task.metric` may choose."""
        return ()

    def predict_baseline(self, train: Sequence[Example], test: Sequence[Example]) -> list[Prediction] | None:
        """Fit the report's non-neural baseline on `train` and predict `test`. None means that there is none."""
        return None

    def to_label(self, prediction: Prediction) -> Any:
        """Return `prediction` in the form of an `Example.label`."""
        return prediction[self.prediction_keys[0]]

    def format_label(self, example: Example) -> str:
        """Return the label of the labelled `example` as the report shows it."""
        return ", ".join(example.label) if isinstance(example.label, list) else str(example.label)

    def format_prediction(self, prediction: Prediction) -> str:
        """Return `prediction` as the report shows it."""
        value = prediction[self.prediction_keys[0]]
        if isinstance(value, list):
            return ", ".join(map(str, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    def count_loss_items(self, targets: Array) -> int:
        """Return the number of terms that `compute_loss` sums for `targets`."""
        return int(np.isfinite(targets[:, 0]).sum())

    def count_distillation_items(self, lengths: Array) -> int:
        """Return the number of terms that `compute_distillation_loss` sums for windows of `lengths`."""
        return int(lengths.sum()) if self.output_level == "token" else len(lengths)

    def to_choice_logits(self, outputs: "Tensor", lengths: Array) -> "Tensor":
        """Reshape the `outputs` for windows of `lengths` so that the last axis holds each decision's alternatives."""
        return outputs

    def compute_loss(self, outputs: "Tensor", targets: "Tensor", lengths: Array) -> "Tensor":
        """Return the summed loss of `outputs` for windows of `lengths`. By default `targets` are class indices."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, targets[:, 0].nan_to_num(-100).long(), reduction="sum")

    def compute_distillation_loss(
        self, outputs: "Tensor", teacher_outputs: "Tensor", lengths: Array, temperature: float
    ) -> "Tensor":
        """Return the summed KL divergence of `outputs` from `teacher_outputs`, for windows of `lengths`.

        The factor `temperature` squared makes the gradient's magnitude independent of the temperature.
        """
        student = (self.to_choice_logits(outputs, lengths) / temperature).log_softmax(-1)
        teacher = (self.to_choice_logits(teacher_outputs, lengths) / temperature).log_softmax(-1)
        return (teacher.exp() * (teacher - student)).sum() * temperature**2


def softmax(logits: Array, axis: int = -1) -> Array:
    """Return the softmax of `logits` along `axis`."""
    probabilities: Array = np.exp(logits - logits.max(axis, keepdims=True))
    probabilities /= probabilities.sum(axis, keepdims=True)
    return probabilities
