"""The objective that distills a fine-tuned teacher's cached outputs into a task model."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from stillroom.distill.config import TaskDistillConfig
from stillroom.distill.tasks.teacher_cache import STATE_SIZE
from stillroom.distill.tasks.vocabulary_trimming import trim_vocabulary
from stillroom.finetune.batches import TaskBatch
from stillroom.finetune.objective import FinetuneObjective
from stillroom.models.attention_heads import remove_inactive_heads, restore_inactive_heads
from stillroom.models.packing import to_device
from stillroom.tasks.task import Array

HIDDEN_LOSS_SCALE = 10
"""Makes the `hidden` term about as large as `logits` at their default weights."""
VECTOR_LOSS_WEIGHT = 10
"""Of the cosine distance to the teacher's vector, in a shared space."""


class TaskDistillObjective(FinetuneObjective):
    """The task loss plus losses on the teacher's outputs and hidden states."""

    def __init__(self, config: TaskDistillConfig, *finetune_args: Any) -> None:
        """Weight the losses as in `config`. `finetune_args` are the base class's arguments."""
        super().__init__(*finetune_args)
        self._config = config
        # `logits` is kept at weight 0 so that the head has gradients.
        self.loss_weights = {"logits": config.losses.logits, "labels": config.losses.labels}
        if config.losses.hidden:
            self.loss_weights["hidden"] = config.losses.hidden
            self.projection = nn.Linear(self.hidden_size, STATE_SIZE)
        if config.shared_space:
            self.loss_weights["vectors"] = VECTOR_LOSS_WEIGHT

    def _load_initial_model(self) -> PreTrainedModel:
        model = super()._load_initial_model()
        remove_inactive_heads(model)
        return model

    def _count_items(self, batch: TaskBatch) -> dict[str, int]:
        counts = {
            "logits": self.task.count_distillation_items(batch.lengths),
            "labels": self.task.count_loss_items(batch.targets),
        }
        return counts | {name: len(batch.targets) for name in ("hidden", "vectors") if name in self.loss_weights}

    def _compute_loss_sums(self, outputs: Tensor, batch: TaskBatch) -> dict[str, Tensor]:
        teacher_outputs = to_device(_get_teacher_rows(batch)[:, :-STATE_SIZE].copy(), outputs.device)
        divergence = self.task.compute_distillation_loss(
            outputs, teacher_outputs, batch.lengths, self._config.temperature
        )
        sums = {"logits": divergence, "labels": super()._compute_loss_sums(outputs, batch)["loss"]}
        if "vectors" in self.loss_weights:
            sums["vectors"] = (1 - nn.functional.cosine_similarity(outputs, teacher_outputs)).sum()
        return sums

    def _compute_hidden_state_sums(self, states: Tensor, batch: TaskBatch) -> dict[str, Tensor]:
        if "hidden" not in self.loss_weights:
            return {}
        teacher_states = to_device(_get_teacher_rows(batch)[:, -STATE_SIZE:].copy(), states.device)
        errors = (self.projection(states) - teacher_states).nan_to_num()  # A token that the teacher lacks has NaN.
        return {"hidden": errors.square().sum() * (HIDDEN_LOSS_SCALE / STATE_SIZE)}

    def _save_model(self, model: PreTrainedModel, tokenizer_directory: Path, output_directory: Path) -> None:
        restore_inactive_heads(model)
        if not isinstance(self._config.vocabulary, int):
            return super()._save_model(model, tokenizer_directory, output_directory)
        with tempfile.TemporaryDirectory() as temporary_directory:
            trimmed_directory, used_ids = (
                Path(temporary_directory),
                self.used_token_ids.tolist() + self.task.list_prompt_token_ids(),
            )
            trim_vocabulary(model, tokenizer_directory, used_ids, self._config.vocabulary, trimmed_directory)
            super()._save_model(model, trimmed_directory, output_directory)


def _get_teacher_rows(batch: TaskBatch) -> Array:
    if batch.teacher_outputs is None:
        raise ValueError("Distillation needs batches built with get_teacher_outputs")
    return batch.teacher_outputs
