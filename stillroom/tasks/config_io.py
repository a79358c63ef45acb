"""Reading the task of a model directory or bundle, whether Stillroom or another library wrote it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stillroom.common.errors import UserError
from stillroom.models.architectures import get_architecture
from stillroom.tasks.config import CONFIG_KEY, TaskConfig
from stillroom.tasks.sentence_transformers_io import TRANSFORMER_CONFIG_FILE, read_json
from stillroom.tasks.settings import TaskSettings
from stillroom.tasks.task import Task
from stillroom.tasks.types import get_task_class, list_base_task_classes


def read_task_config(directory: Path, name: str) -> TaskConfig:
    """Return the task of the model in `directory`. `name` identifies the model in error messages."""
    with _open_hf_config(directory, name) as hf_config:
        task_class = _find_task_class(hf_config, directory, name)
        fields = hf_config.get(CONFIG_KEY) or {}
        if fields.get("kind") != task_class.kind:
            fields = {"kind": task_class.kind}
        if "max_length" not in fields or task_class.matches_directory(directory):
            fields = fields | {"max_length": _read_max_length(hf_config, directory)}
        return TaskConfig(**fields | task_class.read_config_fields(hf_config, directory, name))


def read_matching_task_config(directory: Path, name: str, settings: TaskSettings) -> TaskConfig | None:
    """Return the task of the model `name` in `directory`, or None if it is not the task of `settings`.

    With `settings.finetune` false, a model for another task is an error.
    """
    try:
        with _open_hf_config(directory, name) as hf_config:
            model_task_type = _find_task_class(hf_config, directory, name).kind
    except UserError:
        if settings.finetune:
            return None
        raise
    if model_task_type == get_task_class(settings.kind).kind:
        return read_task_config(directory, name)
    if not settings.finetune:
        raise UserError(
            f"task.finetune is false, but {name} is made for `{model_task_type}`, not for `{settings.kind}`"
        )
    return None


@contextmanager
def _open_hf_config(directory: Path, name: str) -> Iterator[dict[str, Any]]:
    """Yield the contents of config.json, and report malformed configuration files as a `UserError`."""
    try:
        yield read_json(directory / "config.json")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{name} has no config.json that describes a model ({error!r})") from None


def _find_task_class(hf_config: dict[str, Any], directory: Path, name: str) -> type[Task]:
    """Another library's files take precedence over the stored task, which it copies unchanged into a derived model."""
    task_classes = list_base_task_classes()
    for task_class in task_classes:
        if task_class.matches_directory(directory):
            return task_class
    if stored := hf_config.get(CONFIG_KEY):
        return get_task_class(stored["kind"])
    [class_name, *_] = hf_config.get("architectures") or ["Model"]
    for task_class in task_classes:
        if task_class.matches_hf_class(class_name):
            return task_class
    raise UserError(f"{name} is a {class_name}, which none of Stillroom's task types supports")


def _read_max_length(hf_config: dict[str, Any], directory: Path) -> int:
    limits: list[int | None] = [
        get_architecture(hf_config["model_type"]).get_max_sequence_length(hf_config),
        read_json(directory / "tokenizer_config.json", is_optional=True).get("model_max_length"),
        read_json(directory / TRANSFORMER_CONFIG_FILE, is_optional=True).get("max_seq_length"),
    ]
    return min(limit for limit in limits if limit)
