"""Initializes a pretrained model's embeddings for an extended vocabulary."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from stillroom.models.vocabulary_extension import read_source_token_ids


@torch.no_grad()
def extend_embeddings(model: PreTrainedModel, tokenizer_directory: Path) -> None:
    """Initialize each token added in `tokenizer_directory` to the mean of its source tokens' rows in `model`."""
    source_ids = read_source_token_ids(tokenizer_directory)
    if not source_ids:
        return
    if max(source_ids) >= model.config.vocab_size:
        _resize_vocabulary(model, max(source_ids) + 1)
    head = model.get_output_embeddings()
    parameters = [model.get_input_embeddings().weight, getattr(head, "weight", None), getattr(head, "bias", None)]
    for parameter in parameters:
        if isinstance(parameter, torch.Tensor):
            parameter[list(source_ids)] = torch.stack([parameter[ids].mean(0) for ids in source_ids.values()])


def _resize_vocabulary(model: PreTrainedModel, vocab_size: int) -> None:
    """Resize the embeddings and both names of the head's bias. If untied, transformers resizes one or ties them."""
    head = model.get_output_embeddings()
    # The second name is on a container module. Other leaf modules may have a bias of this size by coincidence.
    bias_by_path = {
        path: module.bias
        for path, module in model.named_modules()
        if (module is head or any(module.children()))
        and isinstance(getattr(module, "bias", None), torch.nn.Parameter)
        and module.bias.shape == (model.config.vocab_size,)
    }
    resized = {
        bias: torch.nn.Parameter(torch.nn.functional.pad(bias, (0, vocab_size - len(bias))))
        for bias in bias_by_path.values()
    }
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for path, bias in bias_by_path.items():
        model.get_submodule(path).bias = resized[bias]
