"""Carries the head of a fine-tuned model over to a task whose labels are partly the same."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import transformers
from transformers import PreTrainedModel

from stillroom.models.model_io import load_model, read_config
from stillroom.models.source import ModelSource
from stillroom.tasks.label_cells import normalize_spelling
from stillroom.tasks.model import get_output_layer
from stillroom.tasks.task import Task


@dataclass(frozen=True)
class KnownHead:
    """A trained head that has some of a task's outputs."""

    source: ModelSource
    source_rows: dict[int, int]
    """The row in the output layer of `source` for each row of the task that it has."""

    def copy_to(self, model: PreTrainedModel, task: Task) -> None:
        """Give `model`, a model for `task`, this head. The rows of new labels start as the mean of the known rows."""
        trained, _ = load_model(
            self.source, read_config(self.source), None, getattr(transformers, task.auto_model_class)
        )
        layer, trained_layer = get_output_layer(model), get_output_layer(trained)
        output_ids = set(map(id, layer.parameters()))
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                is_encoder = name.startswith(f"{model.base_model_prefix}.") and "pooler." not in name
                if not is_encoder and id(parameter) not in output_ids:
                    parameter.copy_(trained.get_parameter(name))
            for parameter, trained_parameter in zip(layer.parameters(), trained_layer.parameters(), strict=True):
                known = trained_parameter[list(self.source_rows.values())]
                parameter[:] = known.mean(0)
                parameter[list(self.source_rows)] = known


def find_known_head(model: PreTrainedModel, task: Task, sources: Iterable[ModelSource | None]) -> KnownHead | None:
    """Return the head of the first of `sources` that fits `model` and has any output of `task`."""
    for source in filter(None, sources):
        config = read_config(source)
        is_same_encoder = (config.model_type, config.hidden_size) == (model.config.model_type, model.config.hidden_size)
        if not (
            task.has_output_layer and is_same_encoder and any(map(task.matches_hf_class, config.architectures or ()))
        ):
            continue
        names = {int(row): str(name) for row, name in (config.id2label or {}).items()}
        if rows := _match_labels(task.config.labels, names) if task.has_label_names else {row: row for row in names}:
            return KnownHead(source, rows)
    return None


def _match_labels(labels: list[str], source_names: dict[int, str]) -> dict[int, int]:
    exact = {name: row for row, name in source_names.items()}
    similar = {normalize_spelling(name): row for row, name in source_names.items()}
    matches = (exact.get(label, similar.get(normalize_spelling(label))) for label in labels)
    return {row: source_row for row, source_row in enumerate(matches) if source_row is not None}
