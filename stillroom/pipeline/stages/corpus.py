"""The stage that turns text files into cleaned documents, a tokenizer and token shards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stillroom.common.errors import UserError
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.settings import ScratchSettings
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.stages.base import DirectoryStage, Executor
from stillroom.pipeline.task_data import TaskData
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.batching.vocabulary_info import VocabularyInfo
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.pretrain.objectives.defaults import resolve_scratch_dimensions
from stillroom.pretrain.tokenization.settings import VocabularySettings


@dataclass
class CorpusStage(DirectoryStage):
    """Builds the corpus. Its properties read the finished corpus for later stages."""

    executor = Executor.RAY_TASKS

    settings: CorpusSettings
    vocabulary: VocabularySettings | None
    task_data: TaskData | None
    """Documents that contain one of its test texts are dropped."""

    def run(self, context: RunContext) -> None:
        """Build the corpus from the start, on the Ray instance of `context` unless the corpus is small."""
        if self.directory.find_differences():
            self.directory.clear()
        self.directory.begin(self.settings.model_dump(mode="json"))
        try:
            self.build_corpus(lambda uses_ray: context.ensure_ray() if uses_ray else context.prestart_workers())
        except UserError:
            self.output_directory.delete()  # otherwise the corrected input would count as another recipe
            raise
        self.directory.finish()

    def build_corpus(self, on_start: Callable[[bool], object] = lambda _: None) -> None:
        """Write the corpus files, without a fingerprint or a manifest. `on_start` receives whether that uses Ray."""
        from stillroom.pretrain.corpus.pipeline import build_corpus

        dataset = self.task_data.dataset if self.task_data else None
        build_corpus(
            self.output_directory,
            self.settings,
            input_identities=self.inputs.files,
            max_length=self.inputs.max_length,
            base=self.inputs.tokenizer,
            architecture=self.inputs.dimensions.model_type,
            causal=self.inputs.dimensions.causal,
            vocabulary=self.vocabulary,
            on_start=on_start,
            length_limit=self._length_limit,
            test_texts=dataset.build_text_set(dataset.test) if dataset else None,
        )

    def read_statistics(self) -> dict[str, Any]:
        """Return the contents of `stats.json`. A corpus can be reused for a model that takes shorter sequences."""
        from stillroom.pretrain.corpus.stats import limit_suggested_length
        from stillroom.pretrain.corpus.texts import read_corpus_statistics

        return limit_suggested_length(read_corpus_statistics(self.output_directory), self._length_limit)

    @property
    def _length_limit(self) -> int | None:
        """A model from scratch is built for any length."""
        return self.inputs.dimensions.max_length if self.inputs.model else None

    @cached_property
    def tokenizer_directory(self) -> StoragePath:
        """The directory of the tokenizer that produced the shards, verified against its checksums."""
        self.shard_index.verify_tokenizer(self.output_directory)
        return self.output_directory / "tokenizer"

    @cached_property
    def shard_index(self) -> ShardIndex:
        """The index of the token shards."""
        return ShardIndex.load(self.output_directory)

    @cached_property
    def vocab_size(self) -> int:
        """The size of the tokenizer's vocabulary."""
        with open_local_copy(self.tokenizer_directory) as directory:
            return VocabularyInfo(directory).size

    @cached_property
    def model_dimensions(self) -> ModelDimensions:
        """The dimensions of the recipe's model with this corpus's vocabulary. Unset sizes follow the corpus size."""
        model = self.inputs.initial_model
        if isinstance(model, ScratchSettings):
            token_count = self.shard_index.epoch_tokens
            return resolve_scratch_dimensions(model, token_count, self.vocab_size, self.inputs.max_length)
        return self.inputs.dimensions.with_vocab_size(self.vocab_size)
