"""The fine-tuning objective."""

from collections.abc import Callable
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.finetune.batches import TaskBatch, TaskBatches
from stillroom.finetune.calibration import apply_temperature, fit_temperature
from stillroom.finetune.contrastive_step import ContrastiveStep
from stillroom.finetune.model_preparation import convert_unused_parameters_to_buffers
from stillroom.finetune.selection import SelectionOptions
from stillroom.models.activation_checkpointing import enable_activation_checkpointing
from stillroom.models.model_io import log_dropout_rates
from stillroom.models.packing import to_device
from stillroom.tasks.examples import Example
from stillroom.tasks.model import TaskModel, get_output_layer
from stillroom.tasks.task import MAX_CONTRASTIVE_EVALUATION_EXAMPLES, Array, TrainableTask
from stillroom.tasks.task_model_io import (
    load_task_model,
    save_task_model,
    standardize_output_layer,
    unstandardize_output_layer,
)
from stillroom.training.distributed import DistributedContext
from stillroom.training.job import StepMetrics
from stillroom.training.objective import BuildContext, Objective


class _RecordedOutput(NamedTuple):
    stream_position: int
    window_index: int
    output: Array


class FinetuneObjective(Objective[TaskBatch]):
    """Trains a model on a task's loss, and scores it with the task's metrics.

    Args:
        initial_model_directory: The model before training. It also supplies the untrained weights of a saved model.
        task: The task.
        batches: The source of the batches that this objective receives.
        validation: The examples of the validation windows.
        head_lr_multiplier: Multiplies the learning rate of the output layer.
        context: The device and the execution options.
        selection: How the saved checkpoint is chosen and calibrated.
    """

    def __init__(
        self,
        initial_model_directory: StoragePath,
        task: TrainableTask,
        batches: TaskBatches,
        validation: list[Example],
        head_lr_multiplier: float,
        context: BuildContext,
        selection: SelectionOptions | None = None,
    ) -> None:
        super().__init__()
        self.loss_weights = {"loss": 1.0}
        self.task, self.device = task, context.device
        self._initial_model_directory = initial_model_directory
        self._batches = batches
        self._validation = validation
        self._head_lr_multiplier = head_lr_multiplier
        self._selection = selection or SelectionOptions()
        self._temperature = self._selection.temperature
        self._recorded_outputs: list[_RecordedOutput] = []
        self._contrastive_step: ContrastiveStep | None = None

        hf_model = self._load_initial_model()
        log_dropout_rates(hf_model.config)
        # Version 0.4.0 ran more architectures padded, and the parameter names of its checkpoints show that.
        stored_names = context.checkpoint_parameter_names
        was_padded = bool(stored_names) and not any(name.startswith("model.inner.model.") for name in stored_names)
        has_head_paths = task.get_head_paths(hf_model.config.model_type) is not None
        is_packed = has_head_paths and not was_padded
        if not is_packed:
            convert_unused_parameters_to_buffers(hf_model, task, batches.build_dummy_batch())
        if context.activation_checkpointing:
            enable_activation_checkpointing(hf_model)
        hf_names_by_id = {id(parameter): name for name, parameter in hf_model.named_parameters()}
        output_parameters = get_output_layer(hf_model).parameters() if task.has_output_layer else ()
        self._output_parameter_ids = {id(parameter) for parameter in output_parameters}
        self.model = TaskModel(hf_model, task, context.device, is_packed)
        self.model.can_split_batches = context.zero_stage < 3 and not has_head_paths
        self.hidden_size = self.model.state_size
        self.used_token_ids = batches.windows.find_used_token_ids()
        self._embedding_name: str | None = None
        if is_packed:
            full_table, restricted_table = self.model.restrict_embeddings(self.used_token_ids)
            self._embedding_name = hf_names_by_id[id(restricted_table)] = hf_names_by_id.pop(id(full_table))
        self._hf_names = {name: hf_names_by_id[id(parameter)] for name, parameter in self.named_parameters()}

    def _load_initial_model(self) -> PreTrainedModel:
        with open_local_copy(self._initial_model_directory) as directory:
            model = load_task_model(directory, self.task, str(self._initial_model_directory))
        standardize_output_layer(model, self.task.config)
        return model

    @override
    def get_lr_multiplier(self, parameter: Tensor) -> float:
        return self._head_lr_multiplier if id(parameter) in self._output_parameter_ids else 1

    @override
    def count_loss_items(self, batch: TaskBatch) -> dict[str, int]:
        return self._count_items(batch) if self.training else {}

    def _count_items(self, batch: TaskBatch) -> dict[str, int]:
        return {"loss": self.task.count_loss_items(batch.targets)}

    def _compute_loss_sums(self, outputs: Tensor, batch: TaskBatch) -> dict[str, Tensor]:
        targets = to_device(batch.targets, outputs.device)
        return {"loss": self.task.compute_loss(outputs, targets, batch.lengths)}

    def _compute_hidden_state_sums(self, states: Tensor, batch: TaskBatch) -> dict[str, Tensor]:
        return {}

    @override
    def forward(self, batch: TaskBatch) -> dict[str, Tensor]:
        """Return the summed loss terms of `batch`. Without autograd, only record its outputs for a later gather."""
        outputs, states = self.model(batch.input_ids, batch.token_type_ids, batch.lengths)
        if not self.training:
            self._record_outputs(batch, outputs)
            return {}
        if self._contrastive_step and not torch.is_grad_enabled():
            self._contrastive_step.add_outputs(batch, outputs)
            return {}
        with torch.autocast(self.device.type, enabled=False):
            if self._contrastive_step:
                sums = self._contrastive_step.compute_sums(batch, outputs, self._compute_loss_sums)
            else:
                sums = self._compute_loss_sums(outputs, batch)
            return sums | self._compute_hidden_state_sums(states.float(), batch)

    @override
    def prepare_step(self, step: int, batches: list[TaskBatch], forward: Callable[[TaskBatch], Any]) -> None:
        """A contrastive loss needs the outputs of later micro-batches, so `forward` first runs all `batches` once."""
        if not self.task.has_contrastive_loss:
            return
        self._contrastive_step = ContrastiveStep(self._batches.get_step_batch(step))
        if len(batches) > 1:
            with torch.no_grad():
                for batch in batches:
                    forward(batch)

    @override
    def set_fast_path(self, config: FastPathConfig | None) -> bool:
        return self.model.set_fast_path(config)

    @override
    def compute_check_outputs(self, batch: TaskBatch) -> Tensor:
        """Return the head's input states for `batch`. Unlike the loss, they are not near zero for a fitted model."""
        states: Tensor = self.model(batch.input_ids, batch.token_type_ids, batch.lengths)[1]
        return states

    def _record_outputs(self, batch: TaskBatch, outputs: Tensor) -> None:
        if not batch.token_count:
            return
        rows = outputs.detach().cpu().numpy()
        by_window = np.split(rows, np.cumsum(batch.lengths)[:-1]) if self.task.output_level == "token" else list(rows)
        positions, indices = batch.stream_positions.tolist(), batch.window_indices.tolist()
        self._recorded_outputs += map(_RecordedOutput, positions, indices, by_window)

    def _all_gather_outputs(self) -> tuple[TaskBatch, list[Array]]:
        """Return the windows and outputs that all ranks recorded since the last call, in stream order."""
        by_rank = DistributedContext().all_gather_object(self._recorded_outputs)
        self._recorded_outputs = []
        records = sorted(chain.from_iterable(by_rank), key=attrgetter("stream_position"))
        positions, indices, outputs = zip(*records, strict=True)
        return self._batches.build_batch(np.array(indices), np.array(positions)), list(outputs)

    @override
    def compute_metrics(self, means: StepMetrics) -> StepMetrics:
        """Return the validation losses and the task's metrics, from the recorded outputs. `means` is empty."""
        batch, outputs = self._all_gather_outputs()
        losses = self._compute_validation_losses(batch, outputs)
        if not np.isfinite(list(losses.values())).all() or self._validation[0].label is None:
            return losses
        config, windows = self.task.config, self.task.encode(self._validation)
        unstandardized = (output * config.label_std + config.label_mean for output in outputs)
        outputs_by_example = [list(islice(unstandardized, len(example_windows))) for example_windows in windows]
        predictions = self.task.decode(self._validation, windows, outputs_by_example)
        result = self.task.compute_metrics(self._validation, predictions)
        metrics = losses | {"score": result.score} | result.metrics
        if not self.task.has_logit_outputs:
            return metrics
        logits, targets = torch.from_numpy(np.vstack(outputs)), torch.from_numpy(batch.targets)
        self._temperature = fit_temperature(self.task, logits, targets, batch.lengths)
        return metrics | {"temperature": self._temperature}

    def _compute_validation_losses(self, batch: TaskBatch, outputs: list[Array]) -> StepMetrics:
        if self.task.has_contrastive_loss:
            limit = MAX_CONTRASTIVE_EVALUATION_EXAMPLES * self.task.windows_per_example
            batch = self._batches.build_batch(batch.window_indices[:limit], batch.stream_positions[:limit])
            outputs = outputs[:limit]
        counts = self._count_items(batch)
        sums = self._compute_loss_sums(torch.from_numpy(np.vstack(outputs)), batch)
        losses = {name: float(total) / counts[name] for name, total in sums.items() if counts[name]}
        losses.setdefault("loss", sum(self.loss_weights[name] * mean for name, mean in losses.items()))
        return losses

    @override
    def get_selection_metric(self, row: StepMetrics) -> float | None:
        return self._selection.compute_selection_metric(row)

    @override
    @torch.no_grad()
    def export_model(self, weights: dict[str, Tensor], directory: Path) -> None:
        model = self._load_initial_model()
        for name, hf_name in self._hf_names.items():
            parameter, trained = model.get_parameter(hf_name), weights[name]
            if hf_name == self._embedding_name:
                trained = parameter.index_copy(0, torch.from_numpy(self.used_token_ids), trained)
            parameter.data = trained
        unstandardize_output_layer(model, self.task.config)
        if self.task.has_logit_outputs:
            apply_temperature(model, self._temperature)
        with open_local_copy(self._initial_model_directory) as tokenizer_directory:
            self._save_model(model, tokenizer_directory, directory)

    def _save_model(self, model: PreTrainedModel, tokenizer_directory: Path, directory: Path) -> None:
        save_task_model(model, self.task.config, tokenizer_directory, directory)
