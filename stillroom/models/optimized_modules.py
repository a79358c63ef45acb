"""Faster drop-in module classes that compute the same function from the same parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from stillroom.models.dropout import CpuDropout
from stillroom.models.linear import OneDnnLinear, apply_linear
from stillroom.models.vocabulary_loss import VocabularyProjection


class OneDnnConv1D(Conv1D):
    """GPT-2's transposed linear layer, computed with `apply_linear`."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the linear map to `x`."""
        return apply_linear(x, self.weight.T, self.bias)


class GELUTanh(NewGELUActivation):
    """The tanh approximation of GELU, as one fused operator."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply the activation to `input`."""
        return F.gelu(input, approximate="tanh")


COMMON_REPLACEMENTS: dict[type, type] = {NewGELUActivation: GELUTanh}
CPU_REPLACEMENTS = COMMON_REPLACEMENTS | {nn.Linear: OneDnnLinear, Conv1D: OneDnnConv1D, nn.Dropout: CpuDropout}


def patch_optimized_modules(model: PreTrainedModel, device: torch.device) -> None:
    """Replace the classes of the modules of `model`, in place, with the fastest ones for `device`."""
    replacements = CPU_REPLACEMENTS if device.type == "cpu" else COMMON_REPLACEMENTS
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))
    if (projection := model.get_output_embeddings()) is not None:
        projection.__class__ = VocabularyProjection
