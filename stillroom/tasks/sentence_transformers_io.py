"""The configuration files of a sentence-transformers model. `projection_head.py` handles their weights."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from stillroom.common.errors import UserError
from stillroom.tasks.config import EmbeddingConfig, PoolingMode, ProjectionLayer, TaskConfig

MODULES_FILE = "modules.json"
MODEL_CONFIG_FILE = "config_sentence_transformers.json"
TRANSFORMER_CONFIG_FILE = "sentence_bert_config.json"
POOLING_KEYS: dict[PoolingMode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""The boolean keys that every sentence-transformers version reads, in the order in which it concatenates the modes."""
UNSUPPORTED_TRANSFORMER_KEYS = ("processing_kwargs", "query_length", "document_length", "query_expansion")
SUPPORTED_MODULES = "a Transformer, a Pooling, and then any of Dense, LayerNorm, Dropout and Normalize"


class ModuleEntry(NamedTuple):
    """One entry of modules.json."""

    type: str
    """The class name for a class of sentence-transformers, and the full import path for any other."""
    directory: Path


def read_json(path: Path, is_optional: bool = False) -> Any:
    """Parse the file `path`. With `is_optional`, a missing file is an empty object."""
    return {} if is_optional and not path.exists() else json.loads(path.read_bytes())


def list_modules(directory: Path) -> list[ModuleEntry]:
    """Return the modules of the model in `directory`; none if it is not a sentence-transformers model."""
    entries = []
    for module in read_json(directory / MODULES_FILE, is_optional=True):
        is_builtin = module["type"].startswith("sentence_transformers.")
        module_type = module["type"].rpartition(".")[2] if is_builtin else module["type"]
        entries.append(ModuleEntry(module_type, directory / module["path"]))
    return entries


def read_embedding_config(directory: Path, name: str) -> tuple[PoolingMode | list[PoolingMode], EmbeddingConfig]:
    """Return the pooling mode and the remaining configuration of the model `name` in `directory`.

    Raises:
        UserError: If the model has a part that Stillroom would not reproduce.
    """
    modules = list_modules(directory)
    if [module.type for module in modules[:2]] != ["Transformer", "Pooling"]:
        raise _make_unsupported_error(name, f"the modules {', '.join(module.type for module in modules)}")
    transformer = read_json(directory / TRANSFORMER_CONFIG_FILE, is_optional=True)
    for key in UNSUPPORTED_TRANSFORMER_KEYS:
        if transformer.get(key):
            raise _make_unsupported_error(name, f"`{key}` in {TRANSFORMER_CONFIG_FILE}")
    pooling = read_json(modules[1].directory / "config.json")
    model_config = read_json(directory / MODEL_CONFIG_FILE, is_optional=True)
    prompts = {key: prompt or "" for key, prompt in (model_config.get("prompts") or {}).items()}
    has_prompts = any(prompts.values())
    config = EmbeddingConfig(
        layers=[layer for layer, _ in read_projection_layers(directory, name)],
        truncate_dim=model_config.get("truncate_dim"),
        prompts=prompts if has_prompts else {},
        default_prompt_name=model_config.get("default_prompt_name") if has_prompts else None,
        include_prompt=pooling.get("include_prompt", True),
        do_lower_case=bool(transformer.get("do_lower_case")),
    )
    return _parse_pooling(pooling), config


def reject_default_prompt(directory: Path, name: str) -> None:
    """Raise `UserError` if the cross-encoder `name` in `directory` expects a prompt before its input."""
    model_config = read_json(directory / MODEL_CONFIG_FILE, is_optional=True)
    if (model_config.get("prompts") or {}).get(model_config.get("default_prompt_name")):
        raise UserError(f"{name} has a default prompt, which Stillroom applies only to embedding models")


def read_projection_layers(directory: Path, name: str) -> list[tuple[ProjectionLayer, Path]]:
    """Return each layer after pooling of the model `name` in `directory`, with the directory of its weights.

    A final Normalize is omitted, because predictions are always normalized.
    """
    modules = list_modules(directory)[2:]
    if modules and modules[-1].type == "Normalize":
        modules.pop()
    return [(_parse_layer(module, name), module.directory) for module in modules]


def _parse_layer(module: ModuleEntry, name: str) -> ProjectionLayer:
    config = read_json(module.directory / "config.json", is_optional=module.type != "Dense")
    if config.get("use_residual"):
        raise _make_unsupported_error(name, "a Dense module with `use_residual`")
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "sentence_embedding"):
            raise _make_unsupported_error(name, f"a {module.type} module with {key}={config[key]!r}")
    fields = {key: config[key] for key in ("out_features", "bias", "dropout") if key in config}
    description = f"a {module.type} module"
    if module.type == "Dense":
        fields["activation"] = config.get("activation_function", "Tanh").rpartition(".")[2]
        description += f" with the activation {fields['activation']}"
    try:
        return ProjectionLayer.model_validate({"type": module.type} | fields)
    except ValidationError:
        raise _make_unsupported_error(name, description) from None


def _parse_pooling(config: dict[str, Any]) -> PoolingMode | list[PoolingMode]:
    enabled_modes = [mode for mode, key in POOLING_KEYS.items() if config.get(key)]
    modes: PoolingMode | list[PoolingMode] = config.get("pooling_mode", enabled_modes or "mean")
    return modes[0] if isinstance(modes, list) and len(modes) == 1 else modes


def _make_unsupported_error(name: str, part: str) -> UserError:
    return UserError(
        f"The sentence-transformers model {name} has {part}, which Stillroom cannot run. "
        f"It supports {SUPPORTED_MODULES}"
    )


def write_sentence_transformers_files(config: TaskConfig, hidden_size: int, directory: Path) -> list[Path]:
    """Write the files with which sentence-transformers loads the model in `directory`.

    Args:
        config: The model's task.
        hidden_size: The encoder's hidden size.
        directory: The model directory.

    Returns:
        The directory of each of `config.embedding.layers`, into which its weights belong.
    """
    embedding = config.embedding
    modules = [("Pooling", _format_pooling(config, hidden_size))]
    size = hidden_size * len(config.pooling_modes)
    for layer in embedding.layers:
        modules.append((layer.type, _format_layer(layer, size)))
        size = layer.out_features or size
    modules.append(("Normalize", {}))

    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    directories = []
    for index, (module_type, module_config) in enumerate(modules, 1):
        path = f"{index}_{module_type}"
        entries.append(
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{module_type}"}
        )
        directories.append(directory / path)
        if module_config:
            _write_json(directory / path / "config.json", module_config)
    _write_json(directory / MODULES_FILE, entries)
    _write_json(
        directory / TRANSFORMER_CONFIG_FILE,
        {"max_seq_length": config.max_length, "do_lower_case": embedding.do_lower_case},
    )
    model_config = embedding.model_dump(include={"prompts", "default_prompt_name", "truncate_dim"}, exclude_none=True)
    _write_json(directory / MODEL_CONFIG_FILE, model_config)
    return directories[1:-1]


def _format_pooling(config: TaskConfig, hidden_size: int) -> dict[str, Any]:
    modes = list(config.pooling_modes)
    entries = {"word_embedding_dimension": hidden_size, "include_prompt": config.embedding.include_prompt}
    if modes == [mode for mode in POOLING_KEYS if mode in modes]:
        return entries | {key: mode in modes for mode, key in POOLING_KEYS.items()}
    return {**entries, "pooling_mode": modes}  # the boolean keys cannot express this order


def _format_layer(layer: ProjectionLayer, input_size: int) -> dict[str, Any]:
    dense = {
        "in_features": input_size,
        "out_features": layer.out_features,
        "bias": layer.bias,
        "activation_function": f"torch.nn.{layer.activation}",
    }
    by_type: dict[str, dict[str, Any]] = {
        "Dense": dense,
        "LayerNorm": {"dimension": input_size},
        "Dropout": {"dropout": layer.dropout},
        "Normalize": {},
    }
    return by_type[layer.type]


def _write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
