"""Replaced-token detection, against unmodified transformers models in a plain PyTorch loop."""

import json
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from safetensors.torch import load_file
from scipy.stats import chisquare
from transformers import AutoModel, AutoModelForMaskedLM, ElectraForPreTraining

from stillroom.common.errors import UserError
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.discriminators import DebertaDiscriminatorModel
from stillroom.models.source import ModelSource
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.pretrain.objectives.detection_workload import find_generator
from stillroom.pretrain.objectives.token_detection import TokenSampler
from stillroom.training.objective import BuildContext
from tests import distributed_helpers as helpers
from tests.reference import compute_hf_logits, run_reference_loop
from tests.synthetic_data import write_table
from tests.training.test_fast_path import run_as_on_gpu

CPU = torch.device("cpu")
SETTINGS = {"steps": 4, "batch_tokens": 160, "learning_rate": 3e-3, "mask_rate": 0.3, "eval_tokens": 1}
DISCRIMINATOR_CLASSES = {"electra": ElectraForPreTraining, "deberta-v2": DebertaDiscriminatorModel}


@pytest.fixture(scope="module")
def make_job(tmp_path_factory):
    """A factory for jobs that continue a random discriminator with its stored generator."""
    root = tmp_path_factory.mktemp("detection")
    corpus = helpers.write_corpus(root / "corpus")

    @cache
    def write_models(model_type):
        generator = helpers.make_hf_model(model_type, layers=1)
        discriminator = DISCRIMINATOR_CLASSES[model_type](helpers.make_hf_model(model_type).config)
        helpers.write_model(root / model_type / "generator", generator)
        return helpers.write_model(root / model_type, discriminator)

    def make_job(model, **settings):
        source = write_models(model) if isinstance(model, str) else model
        job = helpers.make_pretrain_job(tmp_path_factory.mktemp("run"), corpus, source, **SETTINGS | settings)
        if isinstance(source, ModelSource):
            job = replace(job, workload=replace(job.workload, generator=find_generator(None, source, ModelSource)))
        return job

    return make_job


class ReferenceModel(torch.nn.Module):
    """Both models on padded input. The discriminator's tables are differences from the generator's, as in the paper."""

    @classmethod
    def from_pretrained(cls, directory, dtype=None):
        model = cls()
        model.generator = AutoModelForMaskedLM.from_pretrained(f"{directory}/generator")
        model.discriminator = DISCRIMINATOR_CLASSES[model.generator.config.model_type].from_pretrained(directory)
        for name, table in model.list_generator_tables().items():
            model.discriminator.base_model.get_parameter(name).data -= table
        return model

    def list_generator_tables(self):
        weights = self.generator.base_model.named_parameters()
        return {name: weight.detach() for name, weight in weights if "word_emb" in name or "position_emb" in name}

    def compute_loss(self, batch):
        logits, labels = compute_hf_logits(self.generator, batch), torch.from_numpy(batch.labels)
        sampler = create_sampler()
        original, corrupted = (torch.from_numpy(batch.input_ids.copy()) for _ in range(2))
        original[batch.target_positions] = labels
        corrupted[batch.target_positions] = sampler.sample_tokens(
            logits.detach(), sampler.select_windows(batch.target_bits)
        )
        inputs, token_mask = helpers.pad_sequences(corrupted, batch.lengths)
        base_model = self.discriminator.base_model
        tables = {name: table + base_model.get_parameter(name) for name, table in self.list_generator_tables().items()}
        states = torch.func.functional_call(base_model, tables, kwargs=inputs).last_hidden_state
        if head := getattr(self.discriminator, "mask_predictions", None):
            scores = head.classifier(F.gelu(head.dense(head.LayerNorm(states + states[:, :1]))))[..., 0]
        else:
            scores = self.discriminator.discriminator_predictions(states)
        detection_loss = F.binary_cross_entropy_with_logits(scores[token_mask], (corrupted != original).float())
        return F.cross_entropy(logits, labels) + 50 * detection_loss


@cache
def create_sampler():
    return TokenSampler(64, CPU)


def assert_matches_reference(job):
    losses, norms, expected = run_reference_loop(job, ReferenceModel.compute_loss, ReferenceModel)
    assert helpers.read_metric_curve(job) == approx(losses, rel=1e-4)
    assert helpers.read_metric_curve(job, "train/grad_norm") == approx(norms, rel=1e-3)
    actual = ReferenceModel.from_pretrained((job.directory / "model").uri)
    for (name, weight), expected_weight in zip(actual.named_parameters(), expected.parameters(), strict=True):
        if not name.endswith(("key.bias", "key_proj.bias")):  # Softmax is almost invariant to them.
            torch.testing.assert_close(weight, expected_weight, atol=3e-4, rtol=0, msg=name)


@pytest.mark.parametrize(
    ("model_type", "zero_stages"),
    [
        ("deberta-v2", (3, 0, 2, 1)),
        pytest.param("electra", (2, 3, 3, 0), marks=pytest.mark.slow),
    ],
)
def test_training_matches_reference_when_resumed_at_other_world_sizes_and_zero_stages(
    make_job, model_type, zero_stages
):
    job = make_job(model_type)
    for step, world_size, zero_stage in zip((1, 2, 3, 4), (2, 1, 3, 2), zero_stages, strict=True):
        channel = helpers.RecordingChannel(stop_after=step)
        helpers.train_job(job, world_size, channel, zero=zero_stage, micro_batch_tokens=40)
    assert_matches_reference(job)


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [2, 3])
def test_training_matches_reference_with_empty_micro_batches_and_checkpointing(make_job, zero_stage):
    job = make_job("deberta-v2", batch_tokens=60, steps=3)
    helpers.train_job(job, 2, zero=zero_stage, micro_batch_tokens=8, activation_checkpointing=True)
    assert_matches_reference(job)


@pytest.mark.slow
def test_training_matches_reference_on_the_compiled_fast_path(make_job):
    job = make_job("electra")
    [(warnings, compilation_counts, _)] = helpers.run_distributed(
        1, run_as_on_gpu, job, helpers.RecordingChannel(), True
    )
    assert warnings == [] and compilation_counts[0] > 0
    assert_matches_reference(job)


def test_detection_loss_gives_the_generator_no_gradient(make_job):
    workload = make_job("electra").workload
    objective = workload.build_objective(BuildContext(CPU, should_load_weights=True)).train()
    objective(workload.data.build_batch_source().get_training_batch(1, 0, 1))["detection"].backward()
    assert all(parameter.grad is None for parameter in objective.generator.parameters())
    assert all(parameter.grad is not None for parameter in objective.discriminator.parameters())


def test_samples_follow_the_softmax_distribution():
    logits, sampler = torch.linspace(0, 4, 64).expand(50_000, -1), create_sampler()
    samples = sampler.sample_tokens(logits, sampler.select_windows(np.arange(len(logits), dtype=np.uint64)))
    expected_counts = len(logits) * logits[0].double().softmax(0)
    assert chisquare(samples.bincount(minlength=64), expected_counts).pvalue > 0.01


@pytest.mark.parametrize("model_type", DISCRIMINATOR_CLASSES)
def test_model_from_scratch_loads_in_transformers_and_continues_with_its_generator(make_job, model_type):
    job = make_job(ModelDimensions(model_type, 2, 32, 2, 48, 64, 64, False, is_discriminator=True), steps=2)
    helpers.train_job(job)
    directory = (job.directory / "model").uri
    first_row, *_, last_row = helpers.read_step_metrics(job)
    assert first_row["train/detection"] == approx(math.log(2), abs=0.05)
    assert not AutoModel.from_pretrained(directory, output_loading_info=True)[1]["missing_keys"]
    if model_type == "deberta-v2":
        assert "mask_predictions.classifier.weight" in load_file(f"{directory}/model.safetensors")
    [initial_row, *_] = (
        event for event in helpers.train_job(make_job(ModelSource(directory), steps=1)) if isinstance(event, dict)
    )
    for key in ("eval/loss", "eval/generator_loss"):
        assert initial_row[key] == approx(last_row[key], abs=1e-5)


@pytest.mark.parametrize(
    ("model_type", "pretrain", "message"),
    [
        ("bert", {"objective": "rtd"}, "Replaced-token detection takes deberta-v2, electra models, not bert"),
        ("electra", {"objective": "mlm", "generator": "narrow"}, "only for continuing"),
        ("electra", {"generator": "narrow"}, "its embedding_size differs"),
    ],
)
def test_invalid_detection_recipe_is_refused(tmp_path, monkeypatch, model_type, pretrain, message):
    monkeypatch.chdir(tmp_path)
    helpers.write_model(tmp_path / "model", helpers.make_hf_model(model_type))
    helpers.write_model(tmp_path / "narrow", helpers.make_hf_model("electra", embedding_size=16))
    corpus = {"files": write_table(tmp_path / "texts.csv", ["text"], [["w1 w2"]])}
    with pytest.raises(UserError, match=message):
        Pipeline.from_recipe(load_recipe({"output": "run", "model": "model", "corpus": corpus, "pretrain": pretrain}))


@pytest.mark.parametrize(
    ("config", "expected"),
    [({}, True), ({"conv_kernel_size": 3}, False), ({"architectures": ["DebertaV2ForMaskedLM"]}, False)],
)
def test_only_deberta_v3_is_continued_as_a_discriminator(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(helpers.make_hf_model("deberta-v2").config.to_dict() | config))
    assert ModelDimensions.from_source(ModelSource(str(tmp_path))).is_discriminator == expected
