"""Causal language models: training, distillation and generation."""

import csv
import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import stillroom
from stillroom.cli.main import app
from stillroom.models import attention
from stillroom.pipeline.mask_report import build_mask_report
from stillroom.pretrain.batching.shards import map_shard
from stillroom.pretrain.corpus.texts import read_corpus_texts
from stillroom.training.metrics import read_metrics
from tests import distributed_helpers, synthetic_data
from tests.reference import assert_matches_reference_loop

FAULTS_BY_DEVICE = {"printer": "is jammed", "router": "keeps blinking", "laptop": "will not start"}


def compute_hf_causal_loss(model, batch):
    """Return the loss that transformers computes, including its label shift."""
    inputs, token_mask = distributed_helpers.pad_sequences(batch.input_ids, batch.lengths)
    return model(**inputs, labels=inputs["input_ids"].masked_fill(~token_mask, -100)).loss


@pytest.mark.parametrize("compute", [{"zero": 3}, {"zero": 2, "activation_checkpointing": True}], ids=str)
def test_causal_training_matches_reference_loop(tmp_path, compute):
    model = distributed_helpers.write_model(tmp_path / "model", distributed_helpers.make_hf_model("gpt2"))
    job = distributed_helpers.make_pretrain_job(
        tmp_path / "stage", distributed_helpers.write_corpus(tmp_path / "corpus"), model, steps=4, batch_tokens=150
    )
    distributed_helpers.train_job(
        job, 2, distributed_helpers.RecordingChannel(stop_after=2), micro_batch_tokens=20, **compute
    )
    distributed_helpers.train_job(job, 1)
    assert_matches_reference_loop(job, compute_hf_causal_loss)
    last_metrics = distributed_helpers.read_step_metrics(job)[-1]
    assert last_metrics["eval/perplexity"] == approx(math.exp(last_metrics["eval/loss"]))


def test_causal_attention_with_dropout_ignores_later_tokens():
    query, key, value = torch.randn(3, 1, 1, 9, 4, requires_grad=True)
    output = attention._attend_padded(query, key, value, None, scale=1, dropout=1e-4, radius=None, is_causal=True)
    has_gradient = [
        gradient[0, 0].any(1).tolist() for gradient in torch.autograd.grad(output[0, 0, 4].sum(), (key, value))
    ]
    assert has_gradient == [[True] * 5 + [False] * 4] * 2


def test_pruning_square_conv1d_weights_preserves_perplexity(tmp_path):
    teacher = distributed_helpers.make_hf_model("gpt2", intermediate=32)
    for layer in teacher.transformer.h:
        layer.mlp.c_proj.weight.data[::2] = 0
    source = distributed_helpers.write_model(tmp_path / "model", teacher)
    student = {"layers": 2, "hidden": 32, "intermediate": 16}
    job = distributed_helpers.make_distill_job(
        tmp_path / "stage", distributed_helpers.write_corpus(tmp_path / "corpus"), source, student=student, steps=1
    )
    before = next(event for event in distributed_helpers.train_job(job) if isinstance(event, dict))
    assert before["eval/perplexity"] == approx(before["eval/teacher_perplexity"], rel=1e-4)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("decoder"), random.Random(0)
    lines = [
        " ".join(
            f"The {device} {FAULTS_BY_DEVICE[device]}."
            for device in rng.choices([*FAULTS_BY_DEVICE], k=rng.randint(1, 9))
        )
        for _ in range(400)
    ]
    (directory / "text.txt").write_text("\n".join(lines))
    training = {"steps": 70, "batch_tokens": 256, "learning_rate": 0.01}
    pipeline = synthetic_data.make_pipeline_with_corpus(
        directory,
        model={"architecture": "gpt2", "layers": 2, "hidden": 32},
        corpus={"files": str(directory / "text.txt"), "max_length": 32},
        pretrain=training,
        distill=training | {"student": {"layers": 1, "hidden": 16}},
    )
    for name in pipeline.training_stages:
        synthetic_data.train_stage(pipeline, name)
    return pipeline


def test_eos_token_ends_each_document_but_not_a_prompt(pipeline):
    tokenizer = AutoTokenizer.from_pretrained(pipeline.training_stages["distill"].model.name)
    corpus = pipeline.output / "corpus"
    [source] = pipeline.corpus_stage.shard_index.sources.values()
    ids = np.concatenate([map_shard(corpus, shard).ids for shard in source.train + source.heldout])
    documents = tokenizer.decode(ids).split(tokenizer.eos_token)
    assert documents.pop() == "" and sorted(documents) == sorted(read_corpus_texts(corpus))
    assert source.train[0].sequences > len(documents) and pipeline.corpus_stage.shard_index.max_sequence_length <= 32
    assert tokenizer.decode(tokenizer("The router").input_ids) == "The router"


def test_greedy_decoding_matches_transformers(pipeline):
    directory = pipeline.training_stages["distill"].model.name
    hf_model, tokenizer = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    prompts = ["The router", "The printer is jammed. The laptop", "The"]
    predictions = stillroom.load(directory, max_new_tokens=6)(prompts)
    for prompt, prediction in zip(prompts, predictions, strict=True):
        ids = hf_model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6)[0]
        assert prompt + prediction["continuation"] == tokenizer.decode(ids, skip_special_tokens=True)
    assert predictions[0]["continuation"].startswith(" keeps blinking.")
    long_prompt = "The printer is jammed. " * 1000 + "The"
    assert stillroom.load(directory)(long_prompt)["continuation"]


def test_sampling_follows_temperature_and_top_k_independently_of_batch(tmp_path):
    hf_model = distributed_helpers.make_hf_model("gpt2").eval()
    directory = distributed_helpers.write_model(tmp_path, hf_model).name
    model = stillroom.load(directory, max_new_tokens=1, temperature=0.5, top_k=3)
    prompts = [f"w{first} w{second}" for first in range(30) for second in range(30)]
    model.task.decode = lambda examples, windows, outputs, top: [
        next(iter(token_ids.tolist()), distributed_helpers.SEP) for [token_ids] in outputs
    ]
    sampled_ids = model(prompts)
    assert sampled_ids[:5] == [model(prompt) for prompt in prompts[:5]]
    top_k = (
        hf_model(**AutoTokenizer.from_pretrained(directory)(prompts, return_tensors="pt", return_token_type_ids=False))
        .logits[:, -1]
        .topk(3)
    )
    ranks = Counter(
        candidates.index(token_id) for candidates, token_id in zip(top_k.indices.tolist(), sampled_ids, strict=True)
    )
    assert [ranks[rank] / 900 for rank in range(3)] == approx(
        (top_k.values / 0.5).softmax(1).mean(0).tolist(), abs=0.04
    )


def test_predict_command_continues_prompts(pipeline, tmp_path):
    command = ["predict", pipeline.training_stages["pretrain"].model.name, "The laptop", "--max-new-tokens", "4"]
    assert json.loads(CliRunner().invoke(app, command).stdout) == {
        "text": "The laptop",
        "continuation": " will not start.",
    }
    CliRunner().invoke(app, [*command, "--temperature", "50", "--top-k", "99", "-o", str(tmp_path / "out.csv")])
    [row] = csv.DictReader((tmp_path / "out.csv").read_text().splitlines(keepends=True))
    assert row["continuation"] != " will not start."


def test_report_includes_perplexity_and_next_token_predictions(pipeline):
    evaluations = {
        name: [row for row in read_metrics(pipeline.output / name) if "eval/loss" in row]
        for name in pipeline.training_stages
    }
    report = build_mask_report(pipeline.artifacts, evaluations)
    assert report["models"]["student"]["metrics"]["perplexity"] < 2
    assert any(example["answer"] == example["guesses"]["teacher"][0] for example in report["examples"])


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"pretrain": {"mask_rate": 0.2}}, "masks nothing"),
        ({"export": {}}, "Export takes"),
        ({"model": {"architecture": "gpt2", "causal": False}}, "always causal"),
        ({"model": {"architecture": "bert", "causal": True}}, "never causal"),
    ],
)
def test_unsupported_decoder_settings_are_rejected(pipeline, tmp_path, sections, message):
    recipe = {"model": {"architecture": "gpt2"}, "corpus": {"files": pipeline.recipe.corpus.files}, "pretrain": {}}
    with pytest.raises(stillroom.UserError, match=message):
        synthetic_data.make_pipeline_with_corpus(tmp_path, **recipe | sections)


def test_temperature_is_rejected_for_encoder(tmp_path):
    with pytest.raises(stillroom.UserError, match="not a decoder"):
        stillroom.load(
            distributed_helpers.write_model(tmp_path, distributed_helpers.make_hf_model("bert")).name, temperature=1
        )
