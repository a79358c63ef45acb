"""The part of a task type that describes its model: the Hugging Face class, the head, and how both are stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic.alias_generators import to_snake

from stillroom.common.errors import UserError
from stillroom.models.architectures import TASK_ARCHITECTURES
from stillroom.tasks.config import CONFIG_KEY, PoolingMode, TaskConfig

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel

    from stillroom.models.source import ModelSource

PROJECTION_HEAD_NAME = "projection_head"
"""The submodule in which `attach_head` puts layers that the Hugging Face class lacks. They are applied last."""


class TaskModelSpec:
    """The base class of `Task`."""

    auto_model_class: ClassVar[str]
    """The name of the transformers class that loads the model, such as `AutoModelForTokenClassification`."""
    hf_class_suffixes: ClassVar[tuple[str, ...]] = ()
    """The endings of `architectures` in config.json that identify a model saved by another library."""
    pipeline_tag: ClassVar[str]
    """The Hugging Face Hub's name for the task."""
    output_level: ClassVar[Literal["window", "token", "mask"]] = "window"
    """What the model returns one row of outputs for."""
    output_name: ClassVar[str] = "logits"
    """The name of the ONNX graph's output."""
    has_output_layer: ClassVar[bool] = True
    """Whether the Hugging Face class has a head, of which the last linear layer is the output layer."""
    has_logit_outputs: ClassVar[bool] = False
    """Whether the outputs are the logits of the predicted scores, which temperature scaling calibrates."""
    has_label_names: ClassVar[bool] = False
    """Whether `id2label` in config.json names the outputs."""
    is_causal: ClassVar[bool] = False
    """Whether the model is a decoder."""
    is_bi_encoder: ClassVar[bool] = False
    """Whether each text of a pair is encoded separately, into a vector that is only comparable within one model."""

    config: TaskConfig

    @classmethod
    def matches_directory(cls, directory: Path) -> bool:
        """Return whether files in `directory` identify this task type. This overrides `matches_hf_class`."""
        return False

    @classmethod
    def matches_hf_class(cls, class_name: str) -> bool:
        """Return whether a model that was saved as the transformers class `class_name` has this task type."""
        return class_name.endswith(cls.hf_class_suffixes)

    @classmethod
    def read_config_fields(cls, hf_config: dict[str, Any], directory: Path, name: str) -> dict[str, Any]:
        """Return the `TaskConfig` fields that come from `hf_config` or other files of the model `name` in `directory`.

        They override the stored `TaskConfig`, so the labels are always those that transformers would show.
        """
        if not cls.has_label_names:
            return {}
        names = hf_config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        return {"labels": [str(names[str(index)]) for index in range(len(names))]}

    @classmethod
    def build_config_entries(cls, config: TaskConfig) -> dict[str, Any]:
        """Return the entries of config.json that store `config`."""
        stored = config.to_dict()
        del stored["labels"]
        entries: dict[str, Any] = {CONFIG_KEY: stored}
        if config.labels:
            entries["id2label"] = dict(enumerate(config.labels))
            entries["label2id"] = {label: index for index, label in enumerate(config.labels)}
        return entries

    @classmethod
    def get_head_paths(cls, model_type: str) -> tuple[str, ...] | None:
        """Return the module paths from the last hidden state to the outputs, in a model of `model_type`.

        `gelu`, `relu` and `tanh` stand for those functions. None means that the model runs padded, through
        `run_padded`, and is exported by tracing.
        """
        if model_type not in TASK_ARCHITECTURES:
            return None
        return TASK_ARCHITECTURES[model_type].task_head_paths.get(cls.auto_model_class)

    @classmethod
    def check_architecture(cls, model_type: str) -> None:
        """Raise `UserError` unless a model of `model_type` can run this task."""
        if cls.get_head_paths(model_type) is not None:
            return
        from transformers.models.auto import modeling_auto

        mapping_name = f"{to_snake(cls.auto_model_class.removeprefix('Auto')).upper()}_MAPPING_NAMES"
        if model_type not in getattr(modeling_auto, mapping_name):
            raise UserError(
                f"transformers has no {cls.auto_model_class} for a {model_type} model, which the task needs. "
                "Choose another `model`"
            )

    def get_pooling_modes(self, hf_config: "PreTrainedConfig") -> tuple[PoolingMode, ...]:
        """Return how a model with `hf_config` reduces a window's token states; empty if it does not."""
        if self.output_level != "window":
            return ()
        return ("mean",) if getattr(hf_config, "classifier_pooling", None) in ("mean", "late") else ("cls",)

    @property
    def pools_second_segment(self) -> bool:
        """Whether token type ids mark the tokens to pool, and are not an input of the encoder."""
        return False

    def run_padded(self, model: "PreTrainedModel", inputs: dict[str, "Tensor"]) -> "Tensor":
        """Call `model` on the padded `inputs`. Return the shape (windows, size) or (windows, length, size)."""
        outputs: Tensor = model(**inputs)[0]
        return outputs

    def attach_head(self, model: "PreTrainedModel", sources: "Sequence[ModelSource]") -> bool:
        """Add `PROJECTION_HEAD_NAME` to `model` if needed, with the weights of the first of `sources` that has them.

        Returns:
            False if weights were needed and no source had them.
        """
        return True

    @classmethod
    def save_model(cls, model: "PreTrainedModel", config: TaskConfig, directory: Path) -> None:
        """Write the weights and configuration of `model`, whose task is `config`, into `directory`."""
        model.save_pretrained(directory)
