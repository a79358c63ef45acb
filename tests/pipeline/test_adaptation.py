"""Contrastive adaptation of a sentence encoder, and the choice between the adapted and the unadapted teacher."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sentence_transformers.sentence_transformer import modules

import stillroom
from stillroom.common.errors import UserError
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.stages.contrastive import ContrastivePretrainStage
from stillroom.pipeline.teacher_choice import TeacherChoice
from stillroom.pretrain.objectives.contrastive_pairs import sample_pairs
from stillroom.tasks.examples import Example
from tests.distributed_helpers import read_metric_curve
from tests.synthetic_data import (
    make_pipeline_with_corpus,
    make_task_section,
    make_words,
    run_driver_stage,
    train_stage,
    write_jsonl,
)
from tests.tasks.test_sentence_transformers import HIDDEN_SIZE, PROMPTS, TEXTS, encode, get_embeddings, save_model

NO_WANDB = {"wandb": {"mode": "disabled"}}


@given(st.integers(1, 60), st.integers(0, 900), st.integers(0, 5))
def test_pairs_are_disjoint_parts_of_document_or_marked_for_neighbors(title_size, body_size, seed):
    words = [f"w{index}" for index in range(title_size + body_size)]
    document = f"{' '.join(words[:title_size])}\n\n{' '.join(words[title_size:])}".strip()
    pairs = list(sample_pairs([document], random.Random(seed)))
    if pairs[0].label < 0:
        assert len(words) < 48 and pairs == [Example(document, document, -1)]
        return
    assert len(pairs) == -(-len(words) // 300)
    for pair in pairs:
        query, passage = pair.text.split(), pair.pair.split()
        assert query and passage and set(query).isdisjoint(passage) and set(query + passage) <= set(words)


def write_corpus_file(directory):
    """Half of the documents have a title whose words recur in the body. The others are too short to split."""
    rng, records = random.Random(0), []
    for _ in range(60):
        title = make_words(rng, 3)
        records += [f"{' '.join(title)}\n{' '.join(rng.choices(title, k=9))}", " ".join(make_words(rng, 8))]
    return {"files": write_jsonl(directory / "corpus.jsonl", [{"text": text} for text in records]), "max_length": 24}


@pytest.fixture(scope="module")
def adapted_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adaptation")
    model = save_model(directory / "source", "mean", [modules.Dense(HIDDEN_SIZE, 16)], prompts=PROMPTS)
    pretrain = {"steps": 15, "learning_rate": 0.003, "dropout": 0.0}
    sections = {"corpus": write_corpus_file(directory), "pretrain": pretrain, "export": {"precision": "fp32"}}
    pipeline = make_pipeline_with_corpus(directory, model=model, **sections, **NO_WANDB)
    job, _ = train_stage(pipeline, "pretrain", world_size=2, zero=2)
    return directory, pipeline, job


def test_sentence_encoder_is_adapted_contrastively_and_keeps_its_modules(adapted_run):
    directory, pipeline, job = adapted_run
    losses = read_metric_curve(job)
    assert job.schedule.config.objective == "contrastive" and np.mean(losses[-3:]) < 0.8 * losses[0]
    for name in ("export", "report"):
        run_driver_stage(pipeline, name)
    expected = encode(directory / "run/pretrain/model", prompt_name="query")
    assert expected != approx(encode(directory / "source", prompt_name="query"), abs=1e-2)
    bundle = stillroom.load(directory / "run/export", prompt_name="query")
    assert expected.shape[1] == 16 and get_embeddings(bundle(TEXTS)) == approx(expected, abs=1e-5)
    models = (pipeline.output / "report.json").read_json()["models"]
    assert "recall@1" in models["base"]["metrics"] and "recall@1" in models["teacher"]["metrics"]


def test_short_text_is_paired_with_text_reachable_over_nearest_neighbors(adapted_run):
    directory, _, job = adapted_run
    stored, paired = job.workload.data.windows, job.workload.data.build_batch_source().windows
    tokenizer = job.workload.data.task.tokenizer

    def decode_window(windows, index):
        ids = windows.ids[windows.offsets[index] : windows.offsets[index + 1]].tolist()
        return tokenizer.decode(ids).removeprefix(PROMPTS["document"])

    indices = [index for index in range(stored.held_out + 1, len(stored.targets), 2) if stored.targets[index, 0] < 0]
    texts = list(dict.fromkeys(decode_window(stored, index) for index in indices))
    vectors = encode(directory / "source", texts, prompt_name="document")
    ranks = (-vectors @ vectors.T).argsort(1).argsort(1)
    walk_counts = np.linalg.matrix_power(((ranks >= 1) & (ranks <= 5)).astype(int), 4)
    starts, ends = ([texts.index(decode_window(windows, index)) for index in indices] for windows in (stored, paired))
    assert walk_counts[starts, ends].all() and not walk_counts.all()
    assert np.not_equal(starts, ends).mean() > 0.7


def test_objective_is_masked_where_recipe_or_stored_run_needs_it(adapted_run, tmp_path):
    recipe = adapted_run[1].recipe.model_dump(mode="json", exclude_defaults=True)

    def is_contrastive(**changes):
        changed = load_recipe(recipe | {"output": str(tmp_path)} | changes)
        return isinstance(Pipeline.from_recipe(changed).stages["pretrain"], ContrastivePretrainStage)

    assert is_contrastive()
    assert not is_contrastive(distill={}) and not is_contrastive(pretrain={"mask_rate": 0.2})
    with pytest.raises(UserError, match="needs a masked language model"):
        is_contrastive(distill={}, pretrain={"objective": "contrastive"})
    Pipeline.from_recipe(load_recipe(recipe | {"output": str(tmp_path)})).stage_directories["pretrain"].begin({})
    assert not is_contrastive()


@pytest.mark.parametrize(("adapted", "expected"), [((0.8, 0.5), False), ((0.9, 0.6), False), ((0.9, 0.4), True)])
def test_teacher_choice_follows_score_and_then_loss(adapted, expected):
    rows = [{"merit": score, "eval/loss": loss} for score, loss in (adapted, (0.9, 0.5))]
    assert TeacherChoice.from_best_metrics(*rows).is_adapted == expected


def test_unadapted_model_is_teacher_when_adaptation_harms(tmp_path):
    sections = {
        "model": save_model(tmp_path / "source"),
        "corpus": write_corpus_file(tmp_path),
        "vocabulary": {"terms": ["newterm"]},  # so that the two teachers have different tokenizers
        "pretrain": {"steps": 1},
        "task": make_task_section("one", tmp_path, 150) | {"steps": 40, "learning_rate": 0.003, "folds": 0},
        "distill": {"steps": 2, "augment": 0, "student": {"layers": 1, "hidden": 16}},
    }
    pipeline = make_pipeline_with_corpus(tmp_path, **sections, **NO_WANDB)
    assert list(pipeline.stages)[1:5] == ["pretrain", "baseline-unadapted", "finetune", "distill"]
    for stage in pipeline.stages.values():
        stage.check_config()  # as the runner does, before the teacher is known
    train_stage(pipeline, "pretrain")
    adapted = stillroom.load(tmp_path / "run/pretrain/model").backend.model.inner.model
    torch.nn.init.zeros_(adapted.encoder.layer[-1].output.LayerNorm.weight)  # every text now has the same states
    adapted.save_pretrained(tmp_path / "run/pretrain/model")
    for name in ("baseline-unadapted", "finetune", "distill"):
        train_stage(pipeline, name)
    run_driver_stage(pipeline, "report")

    report = (pipeline.output / "report.json").read_json()
    assert report["task"]["adaptation"]["is_adapted"] is False
    assert report["models"]["base"]["metrics"] == report["models"]["teacher"]["metrics"] != {}
    assert any("the teacher is the unadapted model" in finding["text"] for finding in report["task"]["findings"])
    assert stillroom.load(tmp_path / "run/distill/model").task.tokenizer.token_to_id("newterm") is None
    reopened = Pipeline.from_recipe(pipeline.recipe)
    assert reopened.stages["finetune"].source == pipeline.inputs.model
    assert all(stage.is_finished for stage in reopened.training_stages.values())


@pytest.mark.slow
def test_run_adapts_compares_teachers_and_exports_student(tmp_path):
    recipe = {
        "output": str(tmp_path / "run"),
        "model": save_model(tmp_path / "source"),
        "corpus": write_corpus_file(tmp_path),
        "pretrain": {},
        "task": make_task_section("one", tmp_path, 150) | {"folds": 0},
        "distill": {"steps": 5, "augment": 0, "student": {"layers": 1, "hidden": 16}},
        "export": {},
    }
    report = stillroom.run(recipe | NO_WANDB).report
    assert list(report["models"]) == ["base", "teacher", "student", "exported"]
    assert all("accuracy" in entry["metrics"] for entry in report["models"].values())
    choice = report["task"]["adaptation"]
    weights = [(tmp_path / "run" / name / "model/model.safetensors") for name in ("finetune", "baseline-unadapted")]
    assert choice["is_adapted"] == (weights[0].read_bytes() != weights[1].read_bytes())
    assert stillroom.run(recipe | NO_WANDB).report == report
