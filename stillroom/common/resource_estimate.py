"""The memory and compute requirements of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelResourceEstimate:
    """A model's size, from which an execution plan is chosen. Sizes are tensor elements, not bytes."""

    parameter_count: int
    layer_count: int
    """The layers that store activations for the backward pass."""
    activations_per_layer: int
    """The elements per token that each layer stores for the backward pass."""
    checkpointed_activations_per_layer: int
    """`activations_per_layer` under activation checkpointing."""
    extra_cpu_activations_per_layer: int
    """The elements per token that each layer additionally stores on a CPU."""
    scratch_element_count: int
    """Temporary elements whose number does not depend on the micro-batch size."""
    flops_per_token: float
    frozen_parameter_count: int = 0
    max_zero_stage: int = 3
    """ZeRO 3 requires that every parameter is used inside its module's `forward`."""
