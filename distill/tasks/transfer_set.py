"""The examples of a task's distillation, with their augmented copies, tokenized for the student and the teacher."""

import logging
from dataclasses import asdict, dataclass, field
from functools import cached_property

import xxhash

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.distill.tasks.defaults import get_default_augmentation_count, get_max_training_tokens
from stillroom.distill.tasks.transfer import Substitutes, augment_examples
from stillroom.models.source import ModelSource
from stillroom.tasks.examples import Example
from stillroom.tasks.task import TrainableTask
from stillroom.tasks.windows import WindowDataset

logger = logging.getLogger(__name__)

CHARACTERS_PER_TOKEN = 4.4
MAX_SUBSTITUTION_SAMPLE_CHARACTERS = 4_000_000


@dataclass
class TransferSet:
    """The `validation` and `training` examples of the teacher's `task`, and copies of the latter made with `seed`."""

    task: TrainableTask
    validation: list[Example]
    training: list[Example]
    requested_copy_count: int | None
    seed: int
    budget_fraction: float = 1.0
    """Scales the default length of training, and with it the number of copies."""
    _substitutes: Substitutes | None = field(default=None, init=False)
    _windows: dict[int, tuple[TrainableTask, WindowDataset]] = field(default_factory=dict, init=False)

    @cached_property
    def original_token_count(self) -> float:
        """An estimate of the tokens that a model reads of the training examples, after truncation."""
        lengths = [len(text) / CHARACTERS_PER_TOKEN for example in self.training for text in example.texts]
        if self.task.output_level == "token":
            return sum(lengths)
        return sum(min(length, self.task.config.max_length) for length in lengths)

    @cached_property
    def max_training_tokens(self) -> float:
        """The limit of the default length of training."""
        distinct_count = len({example.texts for example in self.training})  # Examples of rare labels are repeated.
        token_count = self.original_token_count * distinct_count / len(self.training)
        return self.budget_fraction * get_max_training_tokens(token_count, distinct_count)

    @property
    def copy_count(self) -> int:
        """The number of augmented copies of each training example."""
        if self.requested_copy_count is None:
            return get_default_augmentation_count(self.original_token_count, self.max_training_tokens)
        return self.requested_copy_count

    @cached_property
    def augmented_training(self) -> list[Example]:
        """The training examples, followed by their copies."""
        copies = augment_examples(self.training, self.task, self.copy_count, self.seed, self._substitutes)
        return [*self.training, *copies]

    def encode_windows(self, task: TrainableTask) -> WindowDataset:
        """Return all the examples as windows of `task`, which is the teacher's or a student's."""
        if id(task) not in self._windows:
            self._windows[id(task)] = (
                task,
                WindowDataset.from_examples(task, self.validation, self.augmented_training)[0],
            )
        return self._windows[id(task)][1]

    def load_substitutes(
        self, teacher: ModelSource, pretrained: ModelSource | None, max_new_words: int | None, directory: StoragePath
    ) -> None:
        """Make the copies use substitutes from the trained `teacher` and from `pretrained`, its initial model.

        Until then, the copies only serve to estimate the length of training. `max_new_words` is as for
        `find_substitutes`, and `directory` caches the result.
        """
        if self._substitutes is not None or not self.copy_count:
            return
        texts = [text for example in self.training for text in example.texts]
        texts = texts[:: sum(map(len, texts)) // MAX_SUBSTITUTION_SAMPLE_CHARACTERS + 1]
        path = directory / f"substitutes-{xxhash.xxh3_128_hexdigest(repr((max_new_words, texts)).encode())}.json"
        if not path.exists():
            path.write_json(asdict(_compute_substitutes(texts, teacher, pretrained, max_new_words)))
        self._substitutes = Substitutes(**path.read_json())
        self._windows.clear()
        vars(self).pop("augmented_training", None)


def _compute_substitutes(
    texts: list[str], teacher: ModelSource, pretrained: ModelSource | None, max_new_words: int | None
) -> Substitutes:
    from transformers import AutoModel

    from stillroom.distill.tasks.substitutes import find_substitutes
    from stillroom.inference.loading import load_predictor
    from stillroom.models.model_io import load_model, read_config
    from stillroom.pretrain.tokenization.tokenizer_io import TokenizerFiles

    masked_model = None
    try:
        if pretrained and (model := load_predictor(pretrained.pinned_name)).task.output_level == "mask":
            masked_model = model
    except UserError as error:
        logger.debug(f"No masked language model suggests words: {error}")
    with teacher.open_directory() as directory:
        tokenizer = TokenizerFiles.from_directory(directory, teacher.name).tokenizer
    embeddings = load_model(teacher, read_config(teacher), None, AutoModel)[0].get_input_embeddings()
    substitutes = find_substitutes(texts, tokenizer, embeddings.get_parameter("weight"), masked_model, max_new_words)
    sources = "the masked language model and the embeddings" if masked_model else "the embeddings"
    unseen_count = sum(map(len, substitutes.unseen.values()))
    logger.info(f"augmentation takes words from {sources}, and covers {unseen_count:,} tokens that the texts lack")
    return substitutes
