"""Generates text with a decoder, on a GPU if one is available."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from stillroom.common.errors import UserError
from stillroom.common.hashing import derive_key
from stillroom.inference.sampling import SamplingSettings
from stillroom.models.architectures import PACKED_ARCHITECTURES
from stillroom.models.optimized_modules import patch_optimized_modules
from stillroom.tasks.task import Array, Task, Window
from stillroom.tasks.task_model_io import load_task_model

DEFAULT_MAX_NEW_TOKENS = 50
MAX_BATCH_TOKENS = 8192
MAX_BATCH_PROMPTS = 64
MAX_SCORED_TOKENS = 1024
"""Scoring keeps the logits of every token of a batch."""


class GenerationBackend:
    """Runs the decoder in `model_directory` for `task` with `sampling`. `model_name` is used in error messages."""

    thread_count = 1

    def __init__(self, model_directory: Path, task: Task, model_name: str, sampling: SamplingSettings) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model: Any = load_task_model(model_directory, task, model_name)
        patch_optimized_modules(self._model.to(self._device), self._device)
        self._max_length = max_length = task.config.max_length
        self._sampling = sampling
        self._max_new_tokens = sampling.max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, max_length // 2)
        self._max_prompt_length = max_length - self._max_new_tokens
        if self._max_prompt_length < 1:
            raise UserError(f"max_new_tokens must be less than {max_length}, the maximum length of {model_name}")
        self._eos_token_id = self._model.config.eos_token_id
        # Padding would shift a Reformer's attention chunks.
        self._supports_batching = self._model.config.model_type in PACKED_ARCHITECTURES

    @torch.no_grad()
    def run_windows(self, windows: list[Window], use_all_threads: bool = True) -> list[Array]:
        """Return the generated token ids for each of `windows`. `use_all_threads` has no effect."""
        prompts = [window.ids[-self._max_prompt_length :] or [self._eos_token_id] for window in windows]
        remaining_indices = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        outputs: dict[int, Array] = {}
        while remaining_indices:
            batch_size = self._get_batch_size(len(prompts[remaining_indices[0]]))
            indices, remaining_indices = remaining_indices[:batch_size], remaining_indices[batch_size:]
            outputs.update(zip(indices, self._generate_batch([prompts[index] for index in indices]), strict=True))
        return [outputs[index] for index in range(len(prompts))]

    @torch.no_grad()
    def compute_losses(self, documents: list[list[int]]) -> list[float]:
        """Return the summed negative log-likelihood of the token ids of each of `documents`.

        A document follows the end-of-text token, and a long one is read in windows that share one token.
        """
        windows, stride = [], self._max_length - 1
        for index, token_ids in enumerate(documents):
            sequence = [self._eos_token_id, *token_ids]
            windows += [(index, sequence[start : start + stride + 1]) for start in range(0, len(token_ids), stride)]
        windows.sort(key=lambda window: -len(window[1]))
        losses = [0.0] * len(documents)
        while windows:
            batch_size = max(1, MAX_SCORED_TOKENS // len(windows[0][1])) if self._supports_batching else 1
            batch, windows = windows[:batch_size], windows[batch_size:]
            # No token attends to the padding on its right, and the loss ignores -100.
            padded = pad_sequence([torch.tensor(ids) for _, ids in batch], True, -100).to(self._device)
            logits = self._model(padded.clamp(min=0), use_cache=False).logits
            for (index, _), row_logits, row_ids in zip(batch, logits, padded, strict=True):
                losses[index] += float(cross_entropy(row_logits[:-1].float(), row_ids[1:], reduction="sum"))
        return losses

    def _get_batch_size(self, prompt_length: int) -> int:
        if not self._supports_batching:
            return 1
        return max(1, min(MAX_BATCH_PROMPTS, MAX_BATCH_TOKENS // (prompt_length + self._max_new_tokens)))

    def _generate_batch(self, prompts: list[list[int]]) -> list[Array]:
        """Continue `prompts`, of which the first is the longest."""
        eos_token_id, padded_length = self._eos_token_id, len(prompts[0])
        padded_prompts = [[eos_token_id] * (padded_length - len(prompt)) + prompt for prompt in prompts]
        input_ids = torch.tensor(padded_prompts, device=self._device)
        samplers = [_TokenSampler(self._sampling, prompts)] if self._sampling.is_random else []
        if self._supports_batching:
            padding_counts = torch.tensor([padded_length - len(prompt) for prompt in prompts])
            attention_mask = (torch.arange(padded_length) >= padding_counts[:, None]).long().to(self._device)
            config = GenerationConfig(
                max_new_tokens=self._max_new_tokens,
                do_sample=False,
                eos_token_id=eos_token_id,
                pad_token_id=eos_token_id,
            )
            sequences = self._model.generate(input_ids, config, samplers, attention_mask=attention_mask)
        else:
            sequences = self._generate_without_cache(input_ids, samplers)
        return [_truncate_at_eos(row, eos_token_id) for row in sequences[:, padded_length:].cpu().numpy()]

    def _generate_without_cache(self, sequence: Tensor, samplers: list["_TokenSampler"]) -> Tensor:
        """Replaces a Reformer's `generate`, which prints warnings to standard output."""
        for _ in range(self._max_new_tokens):
            logits = self._model(sequence, use_cache=False).logits[:, -1]
            for sampler in samplers:
                logits = sampler(sequence, logits)
            sequence = torch.cat([sequence, logits.argmax(1, keepdim=True)], 1)
            if sequence[0, -1] == self._eos_token_id:
                break
        return sequence


class _TokenSampler:
    """A logits processor that samples the next token and returns it one-hot, for greedy decoding to select.

    Each prompt seeds its own generator, so its continuation does not depend on the rest of the batch.
    """

    def __init__(self, sampling: SamplingSettings, prompts: list[list[int]]) -> None:
        self._sampling = sampling
        self._rngs = [np.random.default_rng(derive_key(sampling.seed, *prompt)) for prompt in prompts]

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        candidate_logits, candidate_ids = logits, None
        if self._sampling.top_k:
            candidate_logits, candidate_ids = logits.topk(min(self._sampling.top_k, logits.shape[1]))
        shifted_logits = (candidate_logits - candidate_logits.amax(1, keepdim=True)).double()
        cumulative = (shifted_logits / (self._sampling.temperature or 1)).softmax(1).cumsum(1)
        quantiles = cumulative.new_tensor([[rng.random()] for rng in self._rngs])
        sampled = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:])
        token_ids = sampled if candidate_ids is None else candidate_ids.gather(1, sampled)
        return torch.zeros_like(logits).scatter_(1, token_ids, 1)


def _truncate_at_eos(token_ids: Array, eos_token_id: int) -> Array:
    eos_positions = np.flatnonzero(token_ids == eos_token_id)
    return token_ids[: eos_positions[0]] if len(eos_positions) else token_ids
