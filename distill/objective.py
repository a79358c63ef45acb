"""The objective that distills a frozen language model into a student language model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.common.storage import StoragePath
from stillroom.distill.config import DistillConfig
from stillroom.distill.losses import compute_hidden_loss, compute_relation_loss, compute_vocabulary_losses_
from stillroom.models.batch import MaskedBatch
from stillroom.models.encoder import TokenEncoder
from stillroom.models.packing import to_device
from stillroom.models.vocabulary_loss import LogitScorer, compute_cross_entropy_
from stillroom.pretrain.objectives.language_modeling import LanguageModelingObjective, compute_loss_and_predictions
from stillroom.training.objective import BuildContext

EVALUATION_TERMS = ["loss", "accuracy", "teacher_loss", "teacher_accuracy", "agreement"]


class DistillObjective(LanguageModelingObjective):
    """Language modeling plus losses on the teacher's logits, hidden states and attention relations."""

    encoder: TokenEncoder

    def __init__(
        self,
        student: PreTrainedModel,
        teacher: TokenEncoder,
        channels: Tensor,
        config: DistillConfig,
        tokenizer: StoragePath,
        context: BuildContext,
        has_teacher_head: bool,
    ) -> None:
        """Train `student` against `teacher` with the losses in `config`.

        The hidden-state projection initially maps the student's channels to the teacher's at the indices `channels`.
        `tokenizer` and `context` are as for the base class. The teacher is evaluated only if it `has_teacher_head`.
        """
        super().__init__(student, tokenizer, context)
        # A closure instead of a submodule keeps the teacher out of ZeRO, the optimizer and checkpoints.
        self._get_teacher: Callable[[], TokenEncoder] = lambda: teacher
        self._config, self._has_teacher_head = config, has_teacher_head
        # Equal vocabularies have equal padding on the fast path, which can then stay.
        vocab_sizes = {student.config.vocab_size, teacher.model.config.vocab_size}
        self._shared_vocab_size = min(vocab_sizes) if len(vocab_sizes) > 1 else None
        self._state_terms = [name for name in ("hidden", "relations") if getattr(config.losses, name)]
        # `vocabulary` is the weighted sum of `logits` and `mlm`. It is kept at 0 so that the head has gradients.
        self.loss_weights = {"vocabulary": 1.0} | {name: getattr(config.losses, name) for name in self._state_terms}
        if config.losses.hidden:
            self.projection = nn.Linear(len(channels), teacher.model.config.hidden_size)
            self.projection.weight.data = torch.eye(self.projection.out_features)[:, channels].contiguous()
            nn.init.zeros_(self.projection.bias)

    def _get_token_term_names(self) -> list[str]:
        if not self.training:
            return EVALUATION_TERMS if self._has_teacher_head else super()._get_token_term_names()
        return ["vocabulary", "mlm", "logits"] if self._config.losses.logits else ["vocabulary", "mlm"]

    def count_loss_items(self, batch: MaskedBatch) -> dict[str, int]:
        """Count `batch`'s target positions for the vocabulary terms, and all its tokens for the hidden-state terms."""
        counts = super().count_loss_items(batch)
        if self.training:
            counts |= dict.fromkeys(self._state_terms, batch.token_count)
        return counts

    def forward(self, batch: MaskedBatch) -> dict[str, Tensor]:
        """Return each term's sum over `batch`: the losses in training, and `EVALUATION_TERMS` in evaluation."""
        losses, teacher = self._config.losses, self._get_teacher()
        if not (self.training or self._has_teacher_head):
            return super().forward(batch)
        if self.training and not (losses.logits or self._state_terms):
            mlm_loss = self.encoder.score_batch(batch, self._build_scorer(batch))[0]
            return {"vocabulary": losses.mlm * mlm_loss, "mlm": mlm_loss}

        # Only the hidden-state loss needs the last layer's output at positions other than the targets.
        needs_all_positions = self.training and bool(losses.hidden)
        output_positions = None if needs_all_positions else batch.target_positions
        target_rows = to_device(batch.target_positions, self.device) if needs_all_positions else slice(None)
        with torch.no_grad():
            teacher_hidden, teacher_packing = teacher.encode_tokens(batch.input_ids, batch.lengths, output_positions)
            teacher_features = teacher.apply_head_transform(teacher_hidden[target_rows])
        hidden, packing = self.encoder.encode_tokens(batch.input_ids, batch.lengths, output_positions)
        features = self.encoder.apply_head_transform(hidden[target_rows])
        score_chunk = self._score_training_chunk if self.training else self._score_evaluation_chunk
        scorer = LogitScorer(score_chunk, (to_device(batch.labels, self.device), teacher_features))
        sums = self.encoder.project_to_vocabulary(features, scorer)
        terms = dict(zip(self._get_token_term_names(), sums, strict=True))
        if needs_all_positions:
            terms["hidden"] = compute_hidden_loss(self.projection(hidden), teacher_hidden)
        if self.training and self._config.relation_heads:
            terms["relations"] = compute_relation_loss(packing, teacher_packing, self._config.relation_heads)
        return terms

    def set_fast_path(self, config: FastPathConfig | None) -> bool:
        """Run the student and the teacher on the fast path with `config`, or on the plain path with None."""
        for encoder in (self.encoder, self._get_teacher()):
            encoder.needs_projections = bool(self._config.relation_heads)
            encoder.set_fast_path(config)
        return config is not None

    def _compute_teacher_logits(self, teacher_features: Tensor) -> Tensor:
        return self._get_teacher().project_to_vocabulary(teacher_features).float()

    def _score_training_chunk(self, logits: Tensor, labels: Tensor, teacher_features: Tensor) -> Tensor:
        losses = self._config.losses
        if not losses.logits:
            mlm_loss = compute_cross_entropy_(logits, labels)
            logits.mul_(losses.mlm)
            return torch.stack([losses.mlm * mlm_loss, mlm_loss])
        teacher_logits = self._compute_teacher_logits(teacher_features)[:, : self._shared_vocab_size]
        mlm_loss, divergence = compute_vocabulary_losses_(
            logits, teacher_logits, labels, losses, self._config.temperature
        )
        return torch.stack([losses.mlm * mlm_loss + losses.logits * divergence, mlm_loss, divergence])

    def _score_evaluation_chunk(self, logits: Tensor, labels: Tensor, teacher_features: Tensor) -> Tensor:
        loss, predictions = compute_loss_and_predictions(logits, labels)
        teacher_logits = self._compute_teacher_logits(teacher_features)
        teacher_loss, teacher_predictions = compute_loss_and_predictions(teacher_logits, labels)
        correct_count = (predictions == labels).sum()
        teacher_correct_count = (teacher_predictions == labels).sum()
        agreement_count = (predictions == teacher_predictions).sum()
        return torch.stack([loss, correct_count, teacher_loss, teacher_correct_count, agreement_count])
