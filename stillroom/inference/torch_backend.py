"""Runs a model directory in torch without padding, on a GPU if one is available."""

from pathlib import Path

import numpy as np
import torch
from transformers import logging

from stillroom.inference.generation import GenerationBackend
from stillroom.inference.predictor import Predictor, load_cleaner
from stillroom.inference.sampling import SamplingSettings
from stillroom.models.attention_heads import remove_inactive_heads
from stillroom.pretrain.tokenization.tokenizer_io import TokenizerFiles
from stillroom.tasks.config_io import read_task_config
from stillroom.tasks.model import TaskModel
from stillroom.tasks.task import Array, Task, Window
from stillroom.tasks.task_model_io import load_task_model
from stillroom.tasks.types import create_task, get_configured_task_class
from stillroom.tasks.windows import build_token_type_ids, flatten_windows, group_by_length

MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


class TorchBackend:
    """Runs the encoder in `model_directory` for `task`. `model_name` is used in error messages."""

    thread_count = 1

    def __init__(self, model_directory: Path, task: Task, model_name: str) -> None:
        _hide_loading_messages()
        hf_model = load_task_model(model_directory, task, model_name)
        remove_inactive_heads(hf_model)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._task = task
        self.model_type = hf_model.config.model_type
        self.parameter_count = hf_model.num_parameters()
        self.model = TaskModel(hf_model, task, device).to(device).eval()

    @torch.no_grad()
    def run_windows(self, windows: list[Window], use_all_threads: bool = True) -> list[Array]:
        """Return the model outputs for each of `windows`. `use_all_threads` has no effect."""
        if not windows:
            return []
        window_lengths = np.array([len(window.ids) for window in windows])
        outputs: dict[int, Array] = {}
        for indices in group_by_length(window_lengths, MAX_BATCH_TOKENS[self.model.device.type]):
            batch = [windows[index] for index in indices]
            token_ids, lengths, pair_starts = flatten_windows(batch)
            rows, _ = self.model(token_ids.astype(np.int64), build_token_type_ids(lengths, pair_starts), lengths)
            outputs.update(zip(indices.tolist(), self._task.split_outputs(rows.cpu().numpy(), batch), strict=True))
        return [outputs[index] for index in range(len(windows))]


def get_torch_backend(predictor: Predictor) -> TorchBackend:
    """Return the backend of `predictor`, which must have been loaded from an encoder's model directory."""
    if not isinstance(predictor.backend, TorchBackend):
        raise TypeError(f"Expected a predictor with a TorchBackend, got {type(predictor.backend).__name__}")
    return predictor.backend


def load_model_directory(model_directory: Path, model_name: str, sampling: SamplingSettings) -> Predictor:
    """Load `model_directory`. `model_name` is used in error messages, and `sampling` applies only to decoders."""
    _hide_loading_messages()
    config = read_task_config(model_directory, model_name)
    is_decoder = get_configured_task_class(config).is_causal
    tokenizer_files = TokenizerFiles.from_directory(model_directory, model_name, is_decoder)
    config = config.model_copy(update={"mask_token": tokenizer_files.special_tokens.get("mask_token")})
    task = create_task(config, tokenizer_files.tokenizer)
    cleaner = load_cleaner(model_directory)
    if is_decoder:
        return Predictor(task, GenerationBackend(model_directory, task, model_name, sampling), cleaner)
    return Predictor(task, TorchBackend(model_directory, task, model_name), cleaner)


def _hide_loading_messages() -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # hides the list of unused weights; `load_task_model` checks for missing ones
