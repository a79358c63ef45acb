"""Trains a new language-model head alone, so that its random weights cannot disturb the pretrained encoder."""

import logging
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from stillroom.training.config import TrainingConfig
from stillroom.training.job import BatchSource
from stillroom.training.objective import BuildContext, Objective

logger = logging.getLogger(__name__)

MAX_HEAD_STEPS = 200
HEAD_STEP_FRACTION = 0.2
"""Of the stage's steps. A head step has no backward pass through the encoder."""
HEAD_BATCH_TOKENS = 2048
HEAD_LEARNING_RATE = 3e-3


def train_head_alone(
    objective: Objective[Any],
    model: PreTrainedModel,
    batches: BatchSource,
    config: TrainingConfig,
    context: BuildContext,
) -> None:
    """Train the parameters of `objective` that the encoder of `model` does not share, in this process only.

    Args:
        objective: Contains `model`. It is left on `context.device`.
        model: The language model whose head is new.
        batches: The stage's training batches.
        config: The stage's configuration. A head step takes about `HEAD_BATCH_TOKENS` of each of its first steps.
        context: The device and the precision.
    """
    step_count = min(MAX_HEAD_STEPS, int(HEAD_STEP_FRACTION * config.steps))
    if not step_count:
        return
    objective.to(context.device).train()
    frozen = nn.ParameterList(parameter for parameter in model.base_model.parameters() if parameter.requires_grad)
    frozen.requires_grad_(False)
    optimizer = torch.optim.Adam([parameter for parameter in objective.parameters() if parameter.requires_grad])
    for step in range(1, step_count + 1):
        batch = batches.get_training_batch(step, 0, max(1, config.batch_tokens // HEAD_BATCH_TOKENS))
        with torch.autocast(context.device.type, torch.bfloat16, context.bf16):
            sums, counts = objective(batch), objective.count_loss_items(batch)
        losses = [weight * sums[name] / max(counts[name], 1) for name, weight in objective.loss_weights.items()]
        torch.stack(losses).sum().backward()
        optimizer.param_groups[0]["lr"] = HEAD_LEARNING_RATE * (1 - (step - 1) / step_count)
        optimizer.step()
        optimizer.zero_grad()
        context.send_heartbeat()
    frozen.requires_grad_(True)
    logger.info(f"the new head was trained alone for {step_count} steps")
