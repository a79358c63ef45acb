"""The reference that training must match: unmodified Hugging Face models on padded input, in a plain PyTorch loop."""

import numpy as np
import torch
import torch.nn.functional as F
from pytest import approx
from transformers import AutoConfig

from stillroom.models.model_io import get_language_model_class
from tests.distributed_helpers import pad_sequences, read_metric_curve

# Softmax is invariant to the key bias, so its gradient is rounding noise, which AdamW amplifies.
KEY_BIAS_SUFFIXES = ("key.bias", "k_lin.bias", "attn.k.bias", "c_attn.bias")


def compute_hf_logits(model, batch):
    """Return the logits of the Hugging Face `model` at the target positions of `batch`."""
    inputs, token_mask = pad_sequences(batch.input_ids, batch.lengths, model.device)
    return model(**inputs).logits[token_mask][batch.target_positions]


def compute_hf_loss(model, batch):
    """Return the mean cross-entropy of the Hugging Face `model` on `batch`."""
    return F.cross_entropy(compute_hf_logits(model, batch), torch.from_numpy(batch.labels).to(model.device))


def get_auto_model_class(model_directory):
    """Return the Hugging Face language-model class for `model_directory`."""
    return get_language_model_class(AutoConfig.from_pretrained(model_directory))


def run_reference_loop(job, compute_loss=compute_hf_loss, model_class=None):
    """Train `job`'s source model on `compute_loss(model, batch)`. Return the losses, gradient norms and model."""
    model_directory = job.workload.source.name
    model_class = model_class or get_auto_model_class(model_directory)
    model = model_class.from_pretrained(model_directory, dtype=torch.float32).train()
    config = job.schedule.config
    batch_source = job.workload.data.build_batch_source()
    parameter_groups = [
        {"params": [parameter], "weight_decay": config.weight_decay if parameter.ndim > 1 else 0.0}
        for parameter in model.parameters()
    ]
    optimizer = torch.optim.AdamW(parameter_groups, betas=config.betas, eps=config.epsilon)
    losses, gradient_norms = [], []
    for step in range(1, job.schedule.steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = job.schedule.get_learning_rate(step)
        loss = compute_loss(model, batch_source.get_training_batch(step, 0, 1))
        loss.backward()
        losses.append(loss.item())
        # In fp32 on a CPU, torch's norm of a large embedding table is off by 1e-3.
        gradients = [parameter.grad.double() for parameter in model.parameters() if parameter.grad is not None]
        gradient_norm = torch.nn.utils.get_total_norm(gradients).float()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), config.clip_norm or np.inf, gradient_norm)
        gradient_norms.append(gradient_norm.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, gradient_norms, model


def load_trained_model(job, model_class=None):
    """Load the model that `job` exported, asserting that no weight is missing or unexpected."""
    model_directory = (job.directory / "model").uri
    model_class = model_class or get_auto_model_class(model_directory)
    model, loading_info = model_class.from_pretrained(model_directory, output_loading_info=True)
    assert not loading_info["missing_keys"] and not loading_info["unexpected_keys"]
    return model


def assert_same_weights(actual_model, expected_model, tolerance=1e-4):
    """Assert that the parameters of the two models, except key biases, differ by at most `tolerance`."""
    actual, expected = (
        {name: weight for name, weight in model.named_parameters() if not name.endswith(KEY_BIAS_SUFFIXES)}
        for model in (actual_model, expected_model)
    )
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_matches_reference_loop(job, compute_loss=compute_hf_loss, model_class=None):
    """Assert that the finished `job` has the losses, gradient norms and weights of `run_reference_loop`."""
    expected_losses, expected_norms, expected_model = run_reference_loop(job, compute_loss, model_class)
    assert read_metric_curve(job) == approx(expected_losses, abs=1e-4)
    assert read_metric_curve(job, "train/grad_norm") == approx(expected_norms, abs=1e-4)
    assert_same_weights(load_trained_model(job, model_class), expected_model)
