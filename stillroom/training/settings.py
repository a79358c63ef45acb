"""The settings that all training stages share, and the `compute:` section."""

from datetime import timedelta
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from stillroom.common.settings import Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]
COLLECTIVE_TIMEOUT_MARGIN_SECONDS = 120


class TrainingSettings(Settings):
    """The length, optimizer and schedule of a training stage, as the recipe gives them."""

    LENGTH_KEYS: ClassVar = ("steps", "epochs", "tokens")
    BOOKKEEPING_KEYS: ClassVar = ("checkpoint_every", "eval_every")
    """These keys do not affect the result, so they may differ when a run is resumed."""

    steps: PositiveInt | None = None
    """Length in optimizer steps. Give at most one of `steps`, `epochs` and `tokens`."""
    epochs: PositiveFloat | None = None
    """Length in passes over the training documents."""
    tokens: PositiveFloat | None = None
    """Length in tokens, such as `2e9`."""
    batch_tokens: PositiveInt | None = None
    """Non-padding tokens per step, over all workers. A step varies by up to one sequence, as none is split."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate of AdamW."""
    schedule: Literal["wsd", "linear", "cosine"] = "wsd"
    """The learning-rate schedule after the warmup. `wsd` (warmup-stable-decay) lets you lengthen a run later."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the learning rate rises linearly from zero."""
    decay_fraction: float = Field(0.2, gt=0, le=1)
    """The fraction of the steps over which `wsd` decays the learning rate."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW weight decay. It applies to matrices, not to biases and norms."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """AdamW beta1 and beta2: the decay rates of its running means of the gradient and the squared gradient."""
    epsilon: PositiveFloat = 1e-6
    """AdamW epsilon, which is added to the denominator of its update for numerical stability."""
    clip_norm: NonNegativeFloat = 1.0
    """The maximum gradient norm; 0 disables clipping."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. There is always one before the first step and one after the last."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. Default: every 2 minutes, or less often if saving would take over 1% of the time."""

    @property
    def has_length(self) -> bool:
        """Whether one of `LENGTH_KEYS` is set."""
        return any(getattr(self, key) for key in self.LENGTH_KEYS)

    @model_validator(mode="after")
    def _validate_length(self) -> Self:
        length_keys = [key for key in self.LENGTH_KEYS if getattr(self, key) is not None]
        if len(length_keys) > 1:
            raise ValueError(f"give the length once, not as {' and '.join(length_keys)}")
        return self


class ComputeSettings(Settings):
    """Where and how to train. It affects the result only through `precision` and the dropout masks."""

    workers: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """GPUs or CPU processes; `[2, 8]` is elastic. Default: all GPUs (one node if autoscaling), or one CPU worker."""
    cpus_per_worker: PositiveInt | None = None
    """The most CPUs that a worker claims. Default: an equal part of its node's free CPUs."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs if the cluster has any or can start some."""
    zero: int | None = Field(None, ge=0, le=3)
    """The ZeRO stage. Default: 0 for one worker, otherwise the lowest from 1 that fits."""
    offload: bool = False
    """Keep the optimizer's state in CPU memory. Needs ZeRO 1 or higher."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens per forward pass on one worker; gradients accumulate up to `batch_tokens`. Default: as many as fit."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass. Default: only if one sequence would not fit otherwise."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 on GPUs and CPUs that compute it natively, or else fp32. Weights and optimizer state are fp32."""
    fast_path: bool = True
    """On GPUs in bf16, below ZeRO 3: use static shapes, fused attention, CUDA graphs and `compile`."""
    compile: bool | Literal["always"] = True
    """Use `torch.compile` on the fast path: `true` if the stage is long enough to amortize it, or `always`."""
    stall_seconds: PositiveFloat = 600
    """Restart the workers when none has made progress for this many seconds."""
    wait_seconds: PositiveFloat | None = None
    """Seconds to wait for a cluster to supply the workers. Default: 1,200 if it can autoscale, otherwise 60."""

    @property
    def collective_timeout(self) -> timedelta:
        """The process-group timeout. It exceeds `stall_seconds`, so the supervisor names the stalled rank first."""
        return timedelta(seconds=self.stall_seconds + COLLECTIVE_TIMEOUT_MARGIN_SECONDS)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if isinstance(self.workers, tuple) and self.workers[0] > self.workers[1]:
            raise ValueError(f"workers must be [minimum, maximum], not {list(self.workers)}")
        if self.offload and self.zero == 0:
            raise ValueError("offload needs zero to be 1, 2 or 3")
        return self
