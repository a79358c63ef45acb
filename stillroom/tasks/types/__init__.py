"""The task types. Every concrete `Task` subclass in a module of this package is registered under its `kind`."""

import importlib
import inspect
import pkgutil
from pathlib import Path

from tokenizers import Tokenizer

from stillroom.common.errors import UserError
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.settings import TASK_SPECIFIC_KEYS, TaskSettings
from stillroom.tasks.task import Task, TrainableTask


def discover_task_types() -> dict[str, dict[str, type[Task]]]:
    """Import the modules of this package, and return their task classes by name and label type."""
    registry: dict[str, dict[str, type[Task]]] = {}
    for module_info in pkgutil.iter_modules(__path__, f"{__name__}."):
        module = importlib.import_module(module_info.name)
        for _, member in inspect.getmembers(module, inspect.isclass):
            if member.__module__ != module.__name__ or not issubclass(member, Task) or inspect.isabstract(member):
                continue
            name = member.variant or member.kind
            registered = registry.setdefault(name, {}).setdefault(member.label_type, member)
            if registered is not member:
                raise TypeError(
                    f"{member.__name__} and {registered.__name__} both have the name {name!r} and the label type "
                    f"{member.label_type!r}. Give one of them another `kind` or `variant`"
                )
    return dict(sorted(registry.items()))


TASK_REGISTRY = discover_task_types()


def get_task_class(task_type: str, label_type: str = "one") -> type[Task]:
    """Return the class for `task_type` and `label_type`, or its default class if it has none for that type."""
    if task_type not in TASK_REGISTRY:
        raise UserError(f"This Stillroom has no task of the kind {task_type!r}")
    classes = TASK_REGISTRY[task_type]
    return classes.get(label_type) or classes.get("one") or next(iter(classes.values()))


def get_trainable_task_class(task_type: str) -> type[TrainableTask]:
    """Return the default class for `task_type`, which must be trainable."""
    task_class = get_task_class(task_type)
    if not issubclass(task_class, TrainableTask):
        raise UserError(f"A task of the kind {task_type!r} cannot be fine-tuned")
    return task_class


def get_pretraining_task_class(is_causal: bool) -> type[Task]:
    """Return the task class of a pretrained language model, which `is_causal` or masked."""
    return get_task_class("generate" if is_causal else "fill")


def get_configured_task_class(config: TaskConfig) -> type[Task]:
    """Return the class that implements `config`."""
    if config.variant in TASK_REGISTRY and config.label_type not in TASK_REGISTRY[config.variant]:
        raise UserError(f"The task {config.variant} takes no labels of the type `{config.label_type}`")
    return get_task_class(config.variant or config.kind, "probability" if config.apply_sigmoid else config.label_type)


def list_base_task_classes() -> list[type[Task]]:
    """Return the default class of each task name that is not a variant."""
    return [task_class for task_class in map(get_task_class, TASK_REGISTRY) if task_class.variant is None]


def create_task(config: TaskConfig, tokenizer: Tokenizer) -> Task:
    """Return the task for `config` that uses `tokenizer`."""
    return get_configured_task_class(config)(config, tokenizer)


def load_trainable_task(config: TaskConfig, tokenizer_directory: Path) -> TrainableTask:
    """Return the task for `config` that uses the tokenizer in `tokenizer_directory`."""
    task = create_task(config, Tokenizer.from_file(str(tokenizer_directory / "tokenizer.json")))
    if not isinstance(task, TrainableTask):
        raise UserError(f"A task of the kind {config.kind!r} cannot be fine-tuned")
    return task


def validate_task_settings(settings: TaskSettings) -> None:
    """Raise `ValueError` unless `settings` name a trainable task type that accepts all of their keys."""
    accepted_keys = {
        name: task_class.dataset_builder.setting_keys
        for name in TASK_REGISTRY
        if issubclass(task_class := get_task_class(name), TrainableTask)
    }
    if settings.kind not in accepted_keys:
        raise ValueError(f"`kind` must be one of {', '.join(accepted_keys)}, not {settings.kind!r}")
    for key in TASK_SPECIFIC_KEYS:
        if getattr(settings, key) and key not in accepted_keys[settings.kind]:
            names = [name for name, keys in accepted_keys.items() if key in keys]
            raise ValueError(f"`{key}` is for {' and '.join(names)}, not for {settings.kind}")
