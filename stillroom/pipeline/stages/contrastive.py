"""The pretraining stage of a sentence encoder, which has no language-model head and learns from pairs instead."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from stillroom.common.node_cache import open_local_copy
from stillroom.finetune.contrastive_adaptation import AdaptationDataSpec, AdaptationWorkload
from stillroom.finetune.defaults import derive_length_defaults, get_pretrained_learning_rate
from stillroom.finetune.selection import SelectionOptions
from stillroom.pipeline.pretraining_objective import read_encoder_config
from stillroom.pipeline.stages.language_model import PretrainStage
from stillroom.pretrain.objectives.config import PretrainConfig
from stillroom.pretrain.objectives.contrastive_pairs import build_training_pairs, build_validation_pairs
from stillroom.pretrain.objectives.defaults import get_adaptation_epochs
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.task import MAX_CONTRASTIVE_EVALUATION_EXAMPLES, TrainableTask
from stillroom.tasks.types import load_trainable_task
from stillroom.tasks.types.embedding import EmbeddingTask
from stillroom.tasks.windows import WindowDataset
from stillroom.training.job import Job
from stillroom.training.tracking.wandb_run import WandbRun

MAX_SPAN_TOKENS = 96
MIN_STEP_PAIRS, MAX_STEP_PAIRS = 48, 1024


class ContrastivePretrainStage(PretrainStage):
    """Adapts the recipe's model, with its pooling, projection and prompts, on pairs from the corpus."""

    @property
    def trains_discriminator(self) -> bool:
        """The stage trains no head, whatever the architecture."""
        return False

    @property
    def pipeline_tag(self) -> str:
        """The Hugging Face task name of a sentence encoder."""
        return EmbeddingTask.pipeline_tag

    def resolve_config(self) -> PretrainConfig:
        """Derive the unset `pretrain` keys from the model and the pairs. An epoch has one pair for each section."""
        settings, windows, sample_count = self._get_effective_settings(), self._windows, self._training_pairs[1]
        epoch_tokens = int(windows.training_lengths.sum()) / sample_count
        if not (settings.steps or settings.tokens):
            epochs = settings.epochs or get_adaptation_epochs(epoch_tokens)
            settings = settings.model_copy(update={"epochs": None, "tokens": epochs * epoch_tokens})
        pair_count = len(windows.training_lengths) / 2 / sample_count
        batch_size = min(pair_count, np.clip(math.sqrt(pair_count) / 2, MIN_STEP_PAIRS, MAX_STEP_PAIRS))
        defaults = derive_length_defaults(settings, "pretrain", self._task, windows, float(batch_size), 1)
        learning_rate = get_pretrained_learning_rate(self._task, self.dimensions)
        return PretrainConfig.from_settings(
            settings, "pretrain", defaults | {"learning_rate": learning_rate, "objective": "contrastive"}
        )

    def build_job(self, config: PretrainConfig) -> Job:
        """Return the adaptation job for `config`. It saves the last step, as pretraining does."""
        selection = SelectionOptions(min_step=config.steps + 1)
        data, token_count = self._build_pair_data_spec(config), config.steps * config.batch_tokens
        workload = AdaptationWorkload(
            data, self.inputs.model, self.dimensions, config.dropout_override, 1, token_count, selection=selection
        )
        return self._create_job(workload, config)

    def _build_pair_data_spec(self, config: PretrainConfig) -> AdaptationDataSpec:
        lengths = self._windows.lengths
        return AdaptationDataSpec(
            self.output_directory,
            self._task.config,
            self.options.seed,
            config.batch_tokens,
            max_sequence_length=min(2 * int(lengths.max()), config.batch_tokens),
            typical_length=float(lengths @ lengths / lengths.sum()),
        )

    def _write_worker_inputs(self, config: PretrainConfig) -> None:
        data = self._build_pair_data_spec(config)
        data.write_inputs(self._windows, self._validation_pairs, self.corpus.tokenizer_directory)

    def _describe_evaluation_data(self, resolved: dict[str, Any]) -> str:
        return f"On {len(self._validation_pairs):,} pairs from held-out documents."

    def _log_examples(self, wandb_run: WandbRun) -> None:
        """A sentence encoder fills no masks."""

    @cached_property
    def _task(self) -> TrainableTask:
        max_length = self.dimensions.max_length
        config = read_encoder_config(self.inputs.model) or TaskConfig(kind=EmbeddingTask.kind, max_length=max_length)
        return self._load_task(config.model_copy(update={"label_type": "one", "variant": None}))

    def _load_task(self, config: TaskConfig) -> TrainableTask:
        with open_local_copy(self.corpus.tokenizer_directory) as directory:
            return load_trainable_task(config, directory)

    @cached_property
    def _training_pairs(self) -> tuple[list[Example], int]:
        return build_training_pairs(self.corpus.output_directory, self.corpus.shard_index, self.options.seed)

    @cached_property
    def _validation_pairs(self) -> list[Example]:
        max_count = min(max(2, self.settings.eval_tokens // MAX_SPAN_TOKENS), MAX_CONTRASTIVE_EVALUATION_EXAMPLES)
        return build_validation_pairs(self.corpus.output_directory, max_count)

    @cached_property
    def _windows(self) -> WindowDataset:
        config = self._task.config
        max_length = min(MAX_SPAN_TOKENS, config.max_length, self.inputs.max_length)
        span_task = self._load_task(config.model_copy(update={"max_length": max_length}))
        return WindowDataset.from_examples(span_task, self._validation_pairs, self._training_pairs[0])[0]
