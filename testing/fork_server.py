"""Imported by the launcher's fork server, so that no rank repeats these imports and first-use costs."""

import importlib

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

MODULES = [
    "testing.launcher",
    "testing.synthetic",
    "stillroom.training.deepspeed_backend",
    "stillroom.distill.objective",
    "stillroom.distill.tasks.objective",
    "pandas",  # pyarrow imports it for the first array conversion
    "sklearn.metrics",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "modernbert", "gpt2")),
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # ZeRO imports it during the first step
]

for module_name in MODULES:
    importlib.import_module(module_name)
get_checkpoint_conversion_mapping("bert")  # compiles a thousand regular expressions
torch.compile(torch.nn.Linear(2, 2), backend="eager")(torch.ones(2, 2))  # builds the tracing rules
