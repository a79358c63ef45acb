"""The stages that train on the corpus: pretraining, and distillation without a task."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stillroom.common.errors import UserError
from stillroom.distill.config import DistillConfig
from stillroom.distill.settings import DistillSettings, LossSettings
from stillroom.distill.student import resolve_distill_defaults, resolve_student_dimensions
from stillroom.distill.workload import DistillWorkload
from stillroom.models.dimensions import ModelDimensions
from stillroom.pipeline.model_card import describe_held_out_tokens
from stillroom.pipeline.stages.corpus import CorpusStage
from stillroom.pipeline.stages.training import TrainingStage
from stillroom.pretrain.objectives.config import MlmConfig, PretrainConfig
from stillroom.pretrain.objectives.defaults import resolve_pretrain_defaults, uses_token_detection
from stillroom.pretrain.objectives.detection_workload import DetectionWorkload
from stillroom.pretrain.objectives.settings import MlmSettings, PretrainSettings
from stillroom.pretrain.objectives.workload import MlmDataSpec, PretrainWorkload
from stillroom.tasks.types import get_pretraining_task_class
from stillroom.training.job import Job
from stillroom.training.tracking.wandb_run import WandbRun

BYTES_PER_TOKEN = 3
MIN_CORPUS_TO_LABELLED_RATIO = 2


@dataclass
class LanguageModelStage[ConfigT: MlmConfig](TrainingStage[ConfigT]):
    """Trains a masked or causal language model on the corpus's token shards."""

    corpus: CorpusStage
    settings: MlmSettings

    @property
    def training_settings(self) -> MlmSettings:
        """The stage's recipe section."""
        return self.settings

    @property
    def pipeline_tag(self) -> str:
        """The Hugging Face task name of a decoder or a masked language model."""
        return get_pretraining_task_class(self.dimensions.causal).pipeline_tag

    def _describe_evaluation_data(self, resolved: dict[str, Any]) -> str:
        return describe_held_out_tokens(self.corpus.shard_index, resolved["eval_tokens"], self.dimensions.causal)

    def _build_data_spec(self, config: ConfigT) -> MlmDataSpec:
        return MlmDataSpec.from_corpus(self.corpus.output_directory, self.corpus.shard_index, config, self.options.seed)

    def _log_outputs(self, wandb_run: WandbRun) -> None:
        super()._log_outputs(wandb_run)
        if self.options.wandb.log_examples:
            self._log_examples(wandb_run)

    def _log_examples(self, wandb_run: WandbRun) -> None:
        from stillroom.pipeline.mask_report import fill_mask_examples

        rows = fill_mask_examples(self.model, self.options.example_texts, self.corpus.output_directory, self.inputs)
        wandb_run.log_table("examples", rows)


@dataclass
class PretrainStage(LanguageModelStage[PretrainConfig]):
    """Continues the pretraining of the recipe's model, or trains it from scratch."""

    settings: PretrainSettings

    @property
    def origin(self) -> str:
        """Whether the model was adapted or trained from scratch."""
        return "Adapted" if self.inputs.model else "Trained from scratch"

    @property
    def parent(self) -> None:
        """Pretraining starts from no other stage's model."""
        return None

    @cached_property
    def dimensions(self) -> ModelDimensions:
        """The dimensions of the recipe's model with the corpus's vocabulary."""
        return self.corpus.model_dimensions.with_dropout(self.settings.dropout)

    @property
    def trains_discriminator(self) -> bool:
        """Whether the stage's model has a detection head in place of a masked-language-model head."""
        if self.directory.is_current and (stored := self.directory.stored_fingerprint):
            return bool(stored["resolved"].get("objective") == "rtd")
        return uses_token_detection(self.settings, self.dimensions)

    @property
    def pipeline_tag(self) -> str:
        """The Hugging Face task name. A discriminator is used for its hidden states."""
        return "feature-extraction" if self.trains_discriminator else super().pipeline_tag

    def resolve_config(self) -> PretrainConfig:
        """Derive the unset `pretrain` keys from the model and the corpus."""
        settings, is_from_scratch = self._get_effective_settings(), self.inputs.model is None
        return resolve_pretrain_defaults(settings, self.dimensions, self.corpus.shard_index, is_from_scratch)

    def build_job(self, config: PretrainConfig) -> Job:
        """Return the pretraining job for `config`."""
        arguments = self._build_data_spec(config), self.inputs.model, self.dimensions
        if config.objective == "rtd":
            return self._create_job(DetectionWorkload(*arguments, self.inputs.generator), config)
        return self._create_job(PretrainWorkload(*arguments), config)

    def _get_effective_settings(self) -> PretrainSettings:
        """Adaptation lasts one epoch by default if the corpus has little text that fine-tuning would not read too."""
        settings, task_data = self.settings, self.corpus.task_data
        if settings.has_length or task_data is None or self.inputs.model is None:
            return settings
        labelled_texts = {text for example in task_data.dataset.train for text in example.texts}
        labelled_tokens = sum(len(text.encode()) for text in labelled_texts) / BYTES_PER_TOKEN
        if self.corpus.shard_index.epoch_tokens > MIN_CORPUS_TO_LABELLED_RATIO * labelled_tokens:
            return settings
        return settings.model_copy(update={"epochs": 1.0})


@dataclass
class DistillStage(LanguageModelStage[DistillConfig]):
    """Distills the pretrained model, or the recipe's model if there is no `pretrain` section."""

    settings: DistillSettings
    pretrain: PretrainStage | None

    @property
    def origin(self) -> str:
        """The model card's phrase for a student."""
        return "Distilled from a larger model"

    @property
    def parent(self) -> PretrainStage | None:
        """The stage that trains the teacher."""
        return self.pretrain

    @cached_property
    def dimensions(self) -> ModelDimensions:
        """The student's dimensions."""
        corpus = self.corpus
        mean_length = corpus.shard_index.token_weighted_mean_length
        dimensions = resolve_student_dimensions(self.inputs.student, corpus.model_dimensions, mean_length)
        return dimensions.with_vocab_size(corpus.vocab_size).with_dropout(self.settings.dropout)

    def resolve_config(self) -> DistillConfig:
        """Derive the unset `distill` keys from both models and the corpus."""
        corpus, settings = self.corpus, self.settings
        if self.pretrain.trains_discriminator if self.pretrain else corpus.model_dimensions.is_discriminator:
            settings = settings.model_copy(update={"losses": _remove_logit_loss(settings.losses)})
        return resolve_distill_defaults(settings, self.dimensions, corpus.model_dimensions, corpus.shard_index)

    def build_job(self, config: DistillConfig) -> Job:
        """Return the distillation job for `config`."""
        teacher = self.pretrain.model if self.pretrain else self.inputs.model
        if teacher is None:
            raise UserError("`distill` has no teacher: name a `model`, or add a `pretrain` section")
        data, teacher_dimensions = self._build_data_spec(config), self.corpus.model_dimensions
        workload = DistillWorkload(data, config, teacher, teacher_dimensions, self.inputs.student, self.dimensions)
        return self._create_job(workload, config)


def _remove_logit_loss(losses: LossSettings) -> LossSettings:
    """A discriminator predicts no tokens, so its student learns from its hidden states and from the text."""
    if losses.logits not in (0, LossSettings().logits) or not (losses.hidden or losses.relations or losses.mlm):
        raise UserError(
            "The teacher is pretrained by replaced-token detection and has no logits over the vocabulary. "
            "Remove distill.losses.logits, or set pretrain.objective: mlm"
        )
    return losses.model_copy(update={"logits": 0.0})
