"""Compares the device's packed attention and training step with plain fp32 computations on the CPU."""

import copy
from itertools import product
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, PreTrainedModel

from stillroom.models.attention import CHECK_LENGTHS, compute_packed_attention
from stillroom.models.batch import MaskedBatch
from stillroom.models.packing import Packing, StaticPacking, to_device
from stillroom.pipeline.doctor.results import Finding, Status
from stillroom.pipeline.doctor.training import SMALL_MODEL, open_trainer
from stillroom.pretrain.objectives.language_modeling import LanguageModelingObjective
from stillroom.pretrain.synthetic import PAD
from stillroom.training.distributed import DistributedContext
from stillroom.training.fast_path import choose_fast_path

HEAD_COUNT, HEAD_SIZE = 4, 64
ATTENTION_PATTERNS = [(None, False), (65, False), (None, True)]
"""The sliding window and whether attention is causal: BERT, ModernBERT's local layers, and GPT-2."""
ATTENTION_TOLERANCES = {"fp32": 1e-3, "bf16": 0.02}
STEP_TOLERANCES = {"fp32": 1e-3, "bf16": 0.05}
"""Relative L2 errors."""
PROJECTION_SCALE = 4
"""A new model's attention is almost uniform, which would hide errors in its scores and rotary positions."""


def check_attention(distributed: DistributedContext) -> Finding:
    """Compare the outputs and gradients of each attention kernel for the device of `distributed` with dense fp32."""
    device = distributed.device
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision, dtype = ("bf16", torch.bfloat16) if has_bf16 else ("fp32", torch.float32)
    lengths = np.array(CHECK_LENGTHS)
    ends = np.cumsum(lengths)
    token_starts, token_ends = (to_device(np.repeat(bound, lengths), device) for bound in (ends - lengths, ends))
    tensors = torch.randn(4, 1, ends[-1], HEAD_COUNT, HEAD_SIZE, generator=torch.Generator().manual_seed(0)).to(dtype)
    errors = {}
    for (window, is_causal), path in product(ATTENTION_PATTERNS, ("plain", "fast") if has_bf16 else ("plain",)):
        projections = tensors[1:].float().requires_grad_()
        output = _compute_dense_attention(projections.transpose(2, 3), window, is_causal)
        expected = [output, *torch.autograd.grad(output, projections, tensors[0].float())]

        is_fast = path == "fast"
        packing = StaticPacking(token_starts, token_ends, is_causal) if is_fast else Packing(lengths, device, is_causal)
        projections = tensors[1:].to(device).requires_grad_()
        query, key, value = projections.transpose(2, 3)
        output, _ = compute_packed_attention(
            nn.Identity(), query, key, value, None, packing=packing, scaling=HEAD_SIZE**-0.5, sliding_window=window
        )
        actual = [output, *torch.autograd.grad(output, projections, tensors[0].to(device))]
        errors[f"{path} path, window={window}, causal={is_causal}"] = _compute_relative_error(actual, expected)
    return _evaluate_errors(f"packed attention in {precision}", errors, ATTENTION_TOLERANCES[precision])


def check_step(distributed: DistributedContext) -> Finding:
    """Compare a step's loss and gradients on the one rank of `distributed` with transformers' padded fp32 model.

    Where the fast path exists, the step is compiled and does not fall back to the plain path.
    """
    with open_trainer(SMALL_MODEL, distributed, compile="always") as trainer:
        batch = cast(MaskedBatch, trainer.load_micro_batches(1)[0])
        model = cast(LanguageModelingObjective, trainer.objective).encoder.model
        for name, parameter in model.named_parameters():
            if name.endswith("Wqkv.weight"):
                parameter.data *= PROJECTION_SCALE
        expected_loss, expected_gradients = _compute_reference_step(model, batch)

        is_compiled = trainer.objective.set_fast_path(choose_fast_path(trainer.job, trainer.plan))
        loss = trainer.backend.forward(batch)["loss"]
        gradients = torch.autograd.grad(loss, [model.get_parameter(name) for name in expected_gradients])
    errors = {
        "loss": _compute_relative_error([loss], [expected_loss]),
        "gradients": _compute_relative_error(list(gradients), list(expected_gradients.values())),
    }
    precision = "bf16" if trainer.plan.bf16 else "fp32"
    subject = f"the {'compiled' if is_compiled else 'packed, uncompiled'} step in {precision}"
    return _evaluate_errors(subject, errors, STEP_TOLERANCES[precision])


def _compute_dense_attention(projections: Tensor, sliding_window: int | None, is_causal: bool) -> Tensor:
    """Attend with one score matrix for all of `CHECK_LENGTHS`. `projections` is (3, 1, heads, tokens, head size)."""
    query, key, value = projections
    sequence_indices = torch.repeat_interleave(torch.tensor(CHECK_LENGTHS))
    positions = torch.arange(len(sequence_indices))
    distances = positions[:, None] - positions
    mask = sequence_indices[:, None] == sequence_indices
    if sliding_window:
        mask &= distances.abs() < sliding_window
    if is_causal:
        mask &= distances >= 0
    scores = (query @ key.mT * HEAD_SIZE**-0.5).masked_fill(~mask, -torch.inf)
    output: Tensor = scores.softmax(-1) @ value
    return output.transpose(1, 2)


def _compute_reference_step(packed_model: PreTrainedModel, batch: MaskedBatch) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the summed loss of a plain copy of `packed_model` on the padded `batch`, and its gradients by name."""
    config = copy.deepcopy(packed_model.config)
    model = AutoModelForMaskedLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    model.load_state_dict(packed_model.state_dict())
    token_mask = torch.from_numpy(np.arange(batch.lengths.max()) < batch.lengths[:, None])
    input_ids = torch.full(token_mask.shape, PAD).masked_scatter(token_mask, torch.tensor(batch.input_ids))
    logits = model(input_ids=input_ids, attention_mask=token_mask.long()).logits[token_mask]
    loss = F.cross_entropy(logits[batch.target_positions], torch.tensor(batch.labels), reduction="sum")
    names, parameters = zip(*model.named_parameters(), strict=True)
    return loss, dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def _compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    actual_values, expected_values = (
        torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors]) for tensors in (actual, expected)
    )
    return float((actual_values - expected_values).norm() / expected_values.norm())


def _evaluate_errors(subject: str, errors: dict[str, float], tolerance: float) -> Finding:
    max_error = float(np.max(list(errors.values())))  # unlike the built-in `max`, this propagates NaN
    return Finding(
        status=Status.PASS if max_error <= tolerance else Status.FAIL,
        summary=f"{subject} differs from the fp32 reference by {max_error:.1e} (tolerance {tolerance:g})",
        details={"relative_errors": errors},
    )
