"""Distillation losses. Each is a sum over tokens, and is 0 when the student equals the teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stillroom.distill.settings import LossSettings
from stillroom.models.packing import Packing
from stillroom.models.vocabulary_loss import compute_cross_entropy_, compute_log_softmax_


def compute_vocabulary_losses_(
    logits: Tensor, teacher_logits: Tensor, labels: Tensor, weights: LossSettings, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy with `labels` and the KL divergence from `teacher_logits`.

    In place, `logits` becomes the gradient of their sum under `weights`, and `teacher_logits` may be overwritten.
    The divergence is scaled by `temperature` squared, so that its gradient magnitude does not depend on it.
    """
    vocab_size = min(logits.shape[1], teacher_logits.shape[1])  # Either output layer may be padded.
    log_probs = compute_log_softmax_(logits[:, :vocab_size] / temperature)
    teacher_log_probs = compute_log_softmax_(teacher_logits[:, :vocab_size].contiguous().div_(temperature))
    teacher_probs = teacher_log_probs.exp()
    divergence = teacher_log_probs.sub_(log_probs).mul_(teacher_probs).sum() * temperature**2

    cross_entropy = compute_cross_entropy_(logits, labels)
    logits.mul_(weights.mlm)
    logits[:, :vocab_size].add_(log_probs.exp_().sub_(teacher_probs), alpha=weights.logits * temperature)
    return cross_entropy, divergence


def compute_hidden_loss(projected: Tensor, teacher_hidden: Tensor) -> Tensor:
    """Return the squared error of the student's `projected` hidden states from `teacher_hidden`, both normalized."""
    student, teacher = (F.layer_norm(states.float(), states.shape[-1:]) for states in (projected, teacher_hidden))
    return F.mse_loss(student, teacher, reduction="sum") / student.shape[-1]


def compute_relation_loss(student: Packing, teacher: Packing, head_count: int) -> Tensor:
    """Return the MiniLMv2 loss on query-query, key-key and value-value relations within each sequence.

    `student` and `teacher` hold the last layer's projections, which are regrouped into `head_count` relation heads.
    """
    if student.query_key_value is None or teacher.query_key_value is None:
        raise ValueError("compute_relation_loss needs Packing.query_key_value, which the forward pass sets")

    def split_into_heads(vectors: Tensor) -> list[Tensor]:
        return list(student.split_by_length(vectors.flatten(1).unflatten(1, (head_count, -1))))

    sums = []
    for student_vectors, teacher_vectors in zip(student.query_key_value, teacher.query_key_value, strict=True):
        for group in zip(split_into_heads(student_vectors), split_into_heads(teacher_vectors), strict=True):
            # The relation matrices are far larger than the layer's attention, so backward recomputes them.
            sums.append(checkpoint(_compute_relation_divergence, *group, use_reentrant=False))
    return torch.stack(sums).sum() / head_count


def _compute_relation_divergence(student_vectors: Tensor, teacher_vectors: Tensor) -> Tensor:
    student, teacher = (
        (vectors * vectors.shape[-1] ** -0.5 @ vectors.mT).float().log_softmax(-1)
        for vectors in (student_vectors, teacher_vectors)
    )
    return F.kl_div(student, teacher, reduction="sum", log_target=True)
