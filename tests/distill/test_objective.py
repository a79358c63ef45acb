"""Language-model distillation: its losses, its distributed training, and pruning."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from safetensors.torch import load_file

from stillroom.models.architectures import TASK_ARCHITECTURES
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.objective import BuildContext
from tests import distributed_helpers
from tests.distributed_helpers import make_hf_model, read_metric_curve, train_job, write_model
from tests.reference import assert_same_weights, compute_hf_logits, load_trained_model

LOSS_WEIGHTS = {"logits": 0.7, "hidden": 2, "relations": 3, "mlm": 0.4}
TEMPERATURE = 2
DEFAULT_SETTINGS = {
    "steps": 6,
    "batch_tokens": 160,
    "student": {"layers": 2, "hidden": 16},
    "losses": LOSS_WEIGHTS,
    "temperature": TEMPERATURE,
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return distributed_helpers.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    return {
        name: write_model(tmp_path_factory.mktemp(name), make_hf_model(name, layers=3)) for name in TASK_ARCHITECTURES
    }


@pytest.fixture
def make_job(tmp_path, corpus, teachers):
    def make_job(name="run", architecture="bert", **settings):
        settings = DEFAULT_SETTINGS | settings
        return distributed_helpers.make_distill_job(tmp_path / name, corpus, teachers[architecture], **settings)

    return make_job


def build_objective(workload):
    return workload.build_objective(BuildContext(torch.device("cpu"), should_load_weights=True)).train()


def get_first_batch(workload, micro_batch_index=0, micro_batch_count=1):
    return workload.data.build_batch_source().get_training_batch(1, micro_batch_index, micro_batch_count)


def compute_reference_losses(student, teacher, projection, batch, head_count):
    """Compute the published loss definitions on Hugging Face BERT models, one document at a time."""
    logits, teacher_logits = (compute_hf_logits(model, batch) for model in (student, teacher))
    log_probs, teacher_probs = (logits / TEMPERATURE).log_softmax(-1), (teacher_logits / TEMPERATURE).softmax(-1)
    terms = {
        "mlm": F.cross_entropy(logits, torch.from_numpy(batch.labels)),
        "logits": TEMPERATURE**2 * F.kl_div(log_probs, teacher_probs, reduction="batchmean"),
        "hidden": 0,
        "relations": 0,
    }

    def compute_relations(model, hidden_states, projection_name):
        vectors = getattr(model.bert.encoder.layer[-1].attention.self, projection_name)(hidden_states[-2][0])
        vectors = vectors.view(len(vectors), head_count, -1).transpose(0, 1)
        return (vectors @ vectors.mT / vectors.shape[-1] ** 0.5).softmax(-1)

    for input_ids in np.split(batch.input_ids, np.cumsum(batch.lengths)[:-1]):
        states, teacher_states = (
            model.bert(torch.from_numpy(input_ids)[None], output_hidden_states=True).hidden_states
            for model in (student, teacher)
        )
        error = F.layer_norm(projection(states[-1]), [32]) - F.layer_norm(teacher_states[-1], [32])
        terms["hidden"] += error.square().mean(-1).sum() / batch.token_count
        for name in ("query", "key", "value"):
            actual, target = compute_relations(student, states, name), compute_relations(teacher, teacher_states, name)
            terms["relations"] += (target * (target / actual).log()).sum() / head_count / batch.token_count
    return terms


@pytest.mark.parametrize("architecture", TASK_ARCHITECTURES)
def test_distillation_loss_is_zero_for_identical_student(make_job, architecture):
    workload = make_job(architecture=architecture, student={"layers": 3, "hidden": 32}).workload
    terms = build_objective(workload)(get_first_batch(workload))
    assert [terms[name].item() for name in ("logits", "hidden", "relations")] == approx([0, 0, 0], abs=1e-3)


@pytest.mark.parametrize("architecture", ["distilbert", "modernbert"])
def test_loss_terms_do_not_depend_on_micro_batch_count(make_job, architecture):
    workload = make_job(architecture=architecture).workload
    objective = build_objective(workload)
    micro_batches = [get_first_batch(workload, index, 40) for index in range(40)]
    partial_terms = [objective(batch) for batch in micro_batches if batch.token_count]
    for name, expected in objective(get_first_batch(workload)).items():
        assert sum(terms[name] for terms in partial_terms).item() == approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    "disabled", [[], ["logits"], ["hidden", "relations"], ["mlm"], ["logits", "hidden", "relations"]], ids=str
)
def test_losses_and_gradients_match_reference(make_job, disabled):
    weights = LOSS_WEIGHTS | dict.fromkeys(disabled, 0)
    workload = make_job(losses=weights, relation_heads=2).workload
    objective, batch = build_objective(workload), get_first_batch(workload)
    student = make_hf_model("bert", hidden=16, heads=2, intermediate=24)
    student.load_state_dict(objective.encoder.model.state_dict())
    teacher = make_hf_model("bert", layers=3).requires_grad_(False)
    projection = copy.deepcopy(getattr(objective, "projection", torch.nn.Linear(16, 32)))
    terms = compute_reference_losses(student, teacher, projection, batch, head_count=2)
    expected = sum(weights[name] * term for name, term in terms.items())

    sums, counts = objective(batch), objective.count_loss_items(batch)
    loss = sum(weight * sums[name] / counts[name] for name, weight in objective.loss_weights.items())
    (loss + expected).backward()
    assert loss.item() == approx(expected.item(), rel=1e-5)
    gradients = [parameter.grad for parameter in objective.encoder.model.parameters()]
    expected_gradients = [parameter.grad for parameter in student.parameters()]
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_resized_zero3_run_matches_single_worker_and_checkpoints_omit_teacher(make_job, architecture):
    reference_job, job = make_job("reference", architecture), make_job("resized", architecture)
    train_job(reference_job)
    channel = distributed_helpers.RecordingChannel(stop_after=3)
    train_job(job, 2, channel, zero=3, micro_batch_tokens=40, activation_checkpointing=True)
    checkpoint = CheckpointStore(job.directory).list_complete()[-1]
    tensors = [tensor for rank in range(2) for tensor in load_file(checkpoint.get_part_path(rank).uri).values()]
    train_job(job, 3, zero=2)

    for key in ("train/loss", "train/grad_norm", "train/relations"):
        assert read_metric_curve(job, key) == approx(read_metric_curve(reference_job, key), abs=1e-4)
    student = load_trained_model(job)
    assert_same_weights(student, load_trained_model(reference_job))
    projection_size = 16 * 32 + 32
    # Each parameter is stored with its two AdamW moments.
    assert sum(tensor.numel() for tensor in tensors) == 3 * (student.num_parameters() + projection_size)
    before, after = (job.directory / "before.json").read_json(), distributed_helpers.read_step_metrics(job)[-1]
    assert after["eval/teacher_loss"] == approx(before["eval/teacher_loss"], abs=1e-5)
    assert after["eval/loss"] < before["eval/loss"]


def test_named_student_can_have_different_architecture(make_job, tmp_path):
    student = make_hf_model("distilbert", layers=1, hidden=16)
    job = make_job(student=write_model(tmp_path / "student", student).name)
    assert_same_weights(build_objective(job.workload).encoder.model, student, tolerance=0)
    train_job(job, 2, zero=3)
    assert load_trained_model(job).config.model_type == "distilbert"


@pytest.mark.parametrize("architecture", TASK_ARCHITECTURES)
@pytest.mark.parametrize(
    "dimensions", [{"layers": 1, "hidden": 24, "heads": 2}, {"hidden": 8, "heads": 4}, {"hidden": 18}], ids=str
)
def test_pruning_gives_finite_losses_for_any_dimensions(make_job, architecture, dimensions):
    workload = make_job(architecture=architecture, student=dimensions).workload
    assert all(term.isfinite() for term in build_objective(workload)(get_first_batch(workload)).values())


def test_pruning_removes_layers_and_neurons_with_zero_output(make_job, tmp_path):
    teacher = make_hf_model("bert", layers=3)
    layers = teacher.bert.encoder.layer
    with torch.no_grad():
        for layer in layers:
            layer.output.dense.weight[:, ::2] = 0
        layers[1].output.dense.weight.zero_()
        layers[1].attention.output.dense.weight.zero_()
    workload = make_job(student={"layers": 2, "hidden": 32, "intermediate": 24}).workload
    workload = dataclasses.replace(workload, teacher=write_model(tmp_path / "teacher", teacher))
    assert build_objective(workload)(get_first_batch(workload))["logits"].item() == approx(0, abs=1e-3)


def test_pruning_retains_heads_and_channels_with_largest_activations(make_job, tmp_path):
    teacher = make_hf_model("bert", layers=3)
    with torch.no_grad():
        for module in teacher.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight[::2] = 0.01
        teacher.bert.encoder.layer[0].attention.output.dense.weight[:, 8:24] = 0
    workload = dataclasses.replace(make_job().workload, teacher=write_model(tmp_path / "teacher", teacher))
    student = build_objective(workload).encoder.model
    teacher_weight, weight = (model.bert.encoder.layer[0].attention.self.value.weight for model in (teacher, student))
    assert torch.equal(weight, teacher_weight[[*range(8), *range(24, 32)], 1::2])
