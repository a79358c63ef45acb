"""Fine-tuning, compared with Hugging Face models in a plain PyTorch loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from pytest import approx

import stillroom
from stillroom.tasks.model import TaskModel
from stillroom.training.divergence import PlateauDetector, PlateauError
from stillroom.training.worker import run_worker
from tests.distributed_helpers import RecordingChannel, pad_sequences, read_metric_curve, run_distributed, train_job
from tests.synthetic_data import begin_stage, make_pipeline, make_task_section, train_stage

SHORT_RUN = {"steps": 4, "batch_tokens": 120, "learning_rate": 0.003, "warmup_steps": 1, "dropout": 0.0}


def compute_embedding_loss(model, inputs, batch, has_scores):
    hidden = model(**inputs).last_hidden_state
    order = np.argsort(batch.stream_positions)
    vectors = F.normalize((hidden * inputs["attention_mask"][..., None]).sum(1))[order]
    labels = torch.from_numpy(batch.targets)[order][::2, 0]
    logits = 20 * vectors[::2] @ vectors[1::2].T
    if has_scores:
        pairs = list(zip(logits.diagonal(), labels, strict=True))
        return torch.log1p(sum((low - high).exp() for low, score in pairs for high, other in pairs if score < other))
    logits = logits.masked_fill((labels[:, None] == labels) & ~torch.eye(len(labels), dtype=bool), -1e4)
    positives = torch.arange(len(labels))
    return (F.cross_entropy(logits, positives) + F.cross_entropy(logits.T, positives)) / 2


def compute_answer_loss(model, inputs, batch):
    """One window at a time, because the Hugging Face loss includes padding in its softmax."""
    losses = []
    for index, targets in enumerate(torch.from_numpy(batch.targets).split(batch.lengths.tolist())):
        start, end = targets.argmax(0)[:, None]
        row = {name: tensor[index : index + 1, : len(targets)] for name, tensor in inputs.items()}
        losses.append(model(**row, start_positions=start, end_positions=end).loss)
    return torch.stack(losses).mean()


def compute_reference_loss(model, config, batch):
    """Use the Hugging Face class's loss where it has one."""
    inputs, is_token = pad_sequences(batch.input_ids, batch.lengths)
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = pad_sequences(batch.token_type_ids, batch.lengths)[0]["input_ids"].where(is_token, 0)
    targets = torch.from_numpy(batch.targets)
    if config.kind == "embed":
        return compute_embedding_loss(model, inputs, batch, has_scores=config.label_type == "number")
    if config.kind == "answer":
        return compute_answer_loss(model, inputs, batch)
    if config.kind == "tag":
        labels = torch.full(is_token.shape, -100).masked_scatter(is_token, targets.nan_to_num(-100).long())
        return model(**inputs, labels=labels).loss
    if config.label_type == "several":
        labels = F.one_hot(targets.long() + 1, len(config.labels) + 1).sum(1)[:, 1:].float()
        return model(**inputs, labels=labels).loss * len(config.labels)
    return model(**inputs, labels=targets[:, 0] if config.label_type == "number" else targets[:, 0].long()).loss


def run_reference_loop(job):
    """Return the loss and the gradient norm of each step of `job`."""
    task, settings, batches = job.workload.data.task, job.schedule.config, job.workload.data.build_batch_source()
    model = getattr(transformers, task.auto_model_class).from_pretrained((job.directory / "start").uri).train()
    output_parameters = set()
    if task.config.kind != "embed":
        *_, weight, bias = model.parameters()
        weight.data = weight.data / task.config.label_std
        bias.data = (bias.data - task.config.label_mean) / task.config.label_std
        output_parameters = {weight, bias}
    groups = [
        {
            "params": [parameter],
            "weight_decay": settings.weight_decay if parameter.ndim > 1 else 0,
            "multiplier": 10 if parameter in output_parameters else 1,
        }
        for parameter in model.parameters()
    ]
    optimizer, curve = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.epsilon), []
    for step in range(1, job.schedule.steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = job.schedule.get_learning_rate(step) * group["multiplier"]
        loss = compute_reference_loss(model, task.config, batches.get_training_batch(step, 0, 1))
        loss.backward()
        curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()))
        optimizer.step()
        optimizer.zero_grad()
    return curve


@pytest.mark.parametrize(
    ("name", "model_type", "world_size", "compute"),
    [
        ("one", "bert", 2, {"zero": 3, "micro_batch_tokens": 8}),
        ("several", "distilbert", 1, {}),
        ("number", "roberta", 1, {"activation_checkpointing": True}),
        ("tag", "modernbert", 2, {"zero": 1}),
        ("answer", "bert", 2, {"zero": 2, "micro_batch_tokens": 30}),
        ("embed", "bert", 3, {"zero": 3, "micro_batch_tokens": 15}),
        ("embed", "modernbert", 2, {"zero": 2}),
        ("scored", "roberta", 1, {"micro_batch_tokens": 40}),
        # Architectures without the packed path.
        ("pair", "electra", 1, {}),
        ("embed", "mpnet", 2, {"zero": 2, "activation_checkpointing": True}),
        ("answer", "deberta-v2", 2, {"zero": 3}),
    ],
)
def test_finetuning_matches_plain_pytorch_for_any_execution_plan(tmp_path, name, model_type, world_size, compute):
    pipeline = make_pipeline(tmp_path, make_task_section(name, tmp_path) | SHORT_RUN, model_type)
    job, _ = train_stage(pipeline, "finetune", world_size=world_size, **compute)
    curve = np.column_stack([read_metric_curve(job), read_metric_curve(job, "train/grad_norm")])
    assert curve == approx(np.array(run_reference_loop(job)), rel=2e-4, abs=1e-4)

    # The saved model is the best evaluated one, and has the same score through the public API.
    model, validation = stillroom.load((job.directory / "model").uri), pipeline.task_data.dataset.validation
    score = model.task.compute_metrics(validation, model.predict(validation)).score
    assert score == approx(max(read_metric_curve(job, "eval/score")), abs=1e-3)


def test_contrastive_loss_uses_same_dropout_in_both_forward_passes(tmp_path):
    """Otherwise the micro-batches would compute different step losses, and their fractions would not sum to one."""
    pipeline = make_pipeline(tmp_path, make_task_section("embed", tmp_path) | SHORT_RUN | {"dropout": 0.3})
    assert run_distributed(1, _compare_forward_passes, begin_stage(pipeline, "finetune")) == [True]


def _compare_forward_passes(job):
    outputs, forward = [], TaskModel.forward

    def record_forward(model, *inputs):
        result = forward(model, *inputs)
        if model.training:
            outputs.append(result[0].detach())
        return result

    TaskModel.forward = record_forward  # in the rank's process only
    run_worker(replace(job, compute=job.compute.model_copy(update={"micro_batch_tokens": 60})), RecordingChannel())
    return torch.allclose(torch.cat(outputs[:2]), torch.cat(outputs[2:4]), atol=1e-5)


def test_resumed_finetuning_keeps_losses_and_best_step(tmp_path):
    task = make_task_section("one", tmp_path, 200) | SHORT_RUN | {"steps": 12, "eval_every": 2}
    expected, _ = train_stage(make_pipeline(tmp_path, task, output="uninterrupted"), "finetune")
    job = begin_stage(make_pipeline(tmp_path, task), "finetune")
    train_job(job, channel=RecordingChannel(stop_after=7))
    train_job(begin_stage(make_pipeline(tmp_path, task), "finetune"), world_size=2, zero=2)
    assert read_metric_curve(job) == approx(read_metric_curve(expected), abs=1e-4)
    assert (job.directory / "best.json").read_json()["step"] == (expected.directory / "best.json").read_json()["step"]


def test_regression_model_predicts_label_units_in_transformers_pipeline(tmp_path):
    task = make_task_section("number", tmp_path, 300) | {"steps": 120, "learning_rate": 0.003}
    job, _ = train_stage(make_pipeline(tmp_path, task), "finetune")
    model_directory = (job.directory / "model").uri
    [expected] = transformers.pipeline("text-classification", model_directory)("w30 w2 w31")
    assert stillroom.load(model_directory)("w30 w2 w31")["value"] == approx(expected["score"], rel=1e-5)
    assert expected["score"] == approx(5e4 + 2 * 999.5, abs=300)


def test_plateau_detector_raises_only_at_chance_level_loss():
    def check_losses(losses):
        detector = PlateauDetector(1.0, len(losses))
        for step, loss in enumerate(losses, 1):
            detector.check_step(step, loss)

    check_losses([1.0] * 60 + [0.5] * 140)
    check_losses([1.0] * 30)
    with pytest.raises(PlateauError, match="at step 100"):
        check_losses([0.99] * 200)
    with pytest.raises(PlateauError):
        check_losses([0.5] * 120 + [1.0] * 80)
