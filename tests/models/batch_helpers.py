"""Batches and objectives for the encoder tests."""

import copy

import numpy as np
import torch

from stillroom.models.batch import MaskedBatch
from stillroom.pretrain.objectives.language_modeling import LanguageModelingObjective
from stillroom.training.objective import BuildContext
from tests.distributed_helpers import make_sequences

CPU = torch.device("cpu")


def make_batch(lengths=(3, 9, 9, 5, 6, 40, 70)):
    input_ids = make_sequences(lengths).ids
    positions = np.arange(1, len(input_ids), 3)
    return MaskedBatch(input_ids, np.array(lengths), positions, input_ids[positions - 1], len(input_ids), seed=7)


def make_objective(hf_model, **context):
    return LanguageModelingObjective(copy.deepcopy(hf_model), None, BuildContext(CPU, True, **context)).train()


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}
