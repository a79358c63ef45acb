"""A sentence-transformers model keeps its pooling, projection layers and prompts. The reference is that library."""

import json

import httpx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from typer.testing import CliRunner

import stillroom
from stillroom.cli.main import app
from stillroom.common.errors import UserError
from stillroom.export.network import build_onnx_model
from stillroom.export.quantization import QuantizationConfig
from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.inference.predictor import Predictor
from stillroom.models.source import ModelSource
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.stage_directory import MODULES_KEY
from stillroom.tasks.examples import Example
from stillroom.tasks.pooling import pool_tokens
from stillroom.tasks.task_model_io import create_initial_model
from tests.distributed_helpers import read_metric_curve
from tests.synthetic_data import (
    make_pipeline,
    make_pipeline_with_corpus,
    make_task_model,
    make_task_section,
    run_driver_stage,
    train_stage,
    write_table,
)

HIDDEN_SIZE = 32
TEXTS = ["w1 w2", "w30", "W9 w40 w41 w42 w43", "w7 w8 " * 20]
PROMPTS = {"query": "w50 w51 ", "document": "w52 ", "cluster": "w3 w4 w5 "}  # no training text has w3 to w5
SHORT_RUN = {"steps": 3, "batch_tokens": 150, "learning_rate": 0.003, "warmup_steps": 1, "dropout": 0.0}


def save_model(directory, pooling="mean", layers=(), model_type="bert", include_prompt=True, **options):
    """Save a random sentence-transformers model, and return `directory` as a string."""
    encoder_directory = directory.with_name("encoder")
    make_task_model(encoder_directory, model_type, "embed")
    transformer = modules.Transformer(
        str(encoder_directory), max_seq_length=24, do_lower_case=options.pop("do_lower_case", False)
    )
    pooler = modules.Pooling(HIDDEN_SIZE, pooling, include_prompt=include_prompt)
    SentenceTransformer(modules=[transformer, pooler, *layers], **options).save(str(directory), create_model_card=False)
    return str(directory)


def encode(model_directory, texts=TEXTS, **options):
    return SentenceTransformer(str(model_directory)).encode(texts, normalize_embeddings=True, **options)


def get_embeddings(predictions, key="embedding"):
    return np.array([prediction[key] for prediction in predictions])


@pytest.mark.parametrize(
    ("pooling", "make_layers", "options"),
    [
        ("cls", lambda: [modules.Dense(HIDDEN_SIZE, 8), modules.Normalize()], {}),
        ("max", lambda: [modules.LayerNorm(HIDDEN_SIZE), modules.Dropout()], {"model_type": "modernbert"}),
        (("lasttoken", "weightedmean"), list, {"model_type": "roberta", "truncate_dim": 40}),
        (
            ("cls", "mean_sqrt_len_tokens"),
            lambda: [
                modules.Dense(64, 16, False, torch.nn.GELU()),
                modules.Normalize(),
                modules.Dense(16, 8, True, None),
            ],
            {"do_lower_case": True},
        ),
        ("mean", list, {"prompts": PROMPTS, "default_prompt_name": "cluster"}),
        (
            ("cls", "max", "mean", "weightedmean"),
            list,
            {"prompts": PROMPTS, "default_prompt_name": "query", "include_prompt": False},
        ),
        ("cls", lambda: [modules.Dense(HIDDEN_SIZE, 8)], {"model_type": "mpnet", "prompts": PROMPTS}),
    ],
)
def test_embeddings_match_after_loading_saving_and_export(tmp_path, pooling, make_layers, options):
    source = save_model(tmp_path / "source", pooling, make_layers(), **options)
    expected = encode(source)
    model = stillroom.load(source)
    assert get_embeddings(model(TEXTS)) == approx(expected, abs=1e-5)
    if options.get("model_type") != "mpnet":
        backend = OnnxBackend(build_onnx_model(model.backend.model, QuantizationConfig()), model.task)
        assert get_embeddings(Predictor(model.task, backend)(TEXTS)) == approx(expected, abs=1e-5)

    task = make_task_section("embed", tmp_path) | {"finetune": False}
    train_stage(make_pipeline(tmp_path, task, "source"), "finetune")
    saved = tmp_path / "run/finetune/model"
    assert encode(saved) == approx(expected, abs=1e-5)
    assert get_embeddings(stillroom.load(saved)(TEXTS)) == approx(expected, abs=1e-5)


@given(
    st.lists(st.integers(3, 9), min_size=1, max_size=5),
    st.lists(st.sampled_from(modules.Pooling.POOLING_MODES), min_size=1, max_size=3),
    st.integers(0, 2),
)
def test_packed_pooling_matches_padded_pooling(lengths, modes, prompt_length):
    padded = torch.randn(len(lengths), max(lengths), 4, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(max(lengths)).expand(len(lengths), -1)
    is_token = positions < torch.tensor(lengths)[:, None]
    features = {"token_embeddings": padded, "attention_mask": is_token.long(), "prompt_length": prompt_length}
    expected = modules.Pooling(4, modes, include_prompt=False)(features)["sentence_embedding"]
    is_pooled = (positions >= prompt_length)[is_token].numpy()
    torch.testing.assert_close(pool_tokens(padded[is_token], np.array(lengths), modes, is_pooled), expected)


@pytest.mark.parametrize("task_type", ["embed", "classify"])
def test_changes_to_stillroom_model_by_sentence_transformers_take_precedence(tmp_path, task_type):
    hf_model = make_task_model(tmp_path / "encoder", "bert", "embed")
    hf_model.config.stillroom = {"kind": task_type, "max_length": 80, "pooling": "mean"}
    hf_model.save_pretrained(tmp_path / "encoder")
    transformer = modules.Transformer(str(tmp_path / "encoder"), max_seq_length=24)
    layers = [transformer, modules.Pooling(HIDDEN_SIZE, "max"), modules.Dense(HIDDEN_SIZE, 8)]
    SentenceTransformer(modules=layers).save(str(tmp_path / "changed"), create_model_card=False)
    assert get_embeddings(stillroom.load(tmp_path / "changed")(TEXTS)) == approx(encode(tmp_path / "changed"), abs=1e-5)


def test_cross_encoder_loads_unless_it_has_default_prompt(tmp_path):
    make_task_model(tmp_path / "encoder", "distilbert", "embed")
    reference = CrossEncoder(str(tmp_path / "encoder"), num_labels=1, prompts={"rank": "w50 "})
    reference.save(str(tmp_path / "plain"), create_model_card=False)
    expected = reference.predict([("w1", "w2")])[0]
    assert stillroom.load(tmp_path / "plain")(("w1", "w2"))["value"] == approx(expected, abs=1e-5)
    reference.default_prompt_name = "rank"
    reference.save(str(tmp_path / "prompted"), create_model_card=False)
    with pytest.raises(UserError, match="has a default prompt"):
        stillroom.load(tmp_path / "prompted")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A model with two pooling modes, a LayerNorm, a Dense layer and prompts: fine-tuned, distilled and exported."""
    directory = tmp_path_factory.mktemp("sentence_transformers")
    layers = [modules.LayerNorm(2 * HIDDEN_SIZE), modules.Dense(2 * HIDDEN_SIZE, 12)]
    save_model(directory / "source", ("cls", "mean"), layers, prompts=PROMPTS, default_prompt_name="cluster")
    distill = {"steps": 2, "augment": 0, "vocabulary": 0, "student": {"layers": 1, "hidden": 16}}
    task = make_task_section("embed", directory) | SHORT_RUN
    pipeline = make_pipeline(directory, task, "source", distill=distill, export={"precision": "fp32"})
    job, _ = train_stage(pipeline, "finetune", world_size=2, zero=3)
    train_stage(pipeline, "distill")
    run_driver_stage(pipeline, "export")
    return directory, pipeline, job


def test_finetuning_starts_from_source_with_query_and_document_prompts(run_directory):
    directory, pipeline, job = run_directory
    dataset, batch = pipeline.task_data.dataset, job.workload.data.build_batch_source().get_training_batch(1, 0, 1)
    examples = [dataset.train[index // 2 - len(dataset.validation)] for index in batch.window_indices if index % 2]
    queries = encode(directory / "source", [example.text for example in examples], prompt_name="query")
    documents = encode(directory / "source", [example.pair for example in examples], prompt_name="document")
    logits = torch.from_numpy(20 * queries @ documents.T)
    expected = -(logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()).mean() / 2
    assert read_metric_curve(job)[0] == approx(float(expected), abs=1e-4)


def test_finetuning_trains_dense_layer(run_directory):
    directory, *_ = run_directory
    before, after = (
        SentenceTransformer(str(directory / path))[3].linear.weight for path in ("source", "run/finetune/model")
    )
    assert 1e-4 < (after - before).abs().max() < 0.02


@pytest.mark.parametrize(
    ("path", "reference"), [("finetune/model",) * 2, ("distill/model",) * 2, ("export", "distill/model")]
)
def test_trained_models_match_for_every_prompt(run_directory, path, reference):
    output = run_directory[0] / "run"
    expected = {name: encode(output / reference, prompt_name=name) for name in (None, *PROMPTS)}
    assert expected[None].shape == (len(TEXTS), 12)
    assert expected[None] == approx(expected["cluster"]) and expected["query"] != approx(expected["document"], abs=1e-3)
    for name, embeddings in expected.items():
        assert get_embeddings(stillroom.load(output / path, prompt_name=name)(TEXTS)) == approx(embeddings, abs=1e-5)
    model = stillroom.load(output / path)
    pairs = model([(text, text) for text in TEXTS])
    assert get_embeddings(pairs) == approx(expected["query"], abs=1e-5)
    assert get_embeddings(pairs, "pair_embedding") == approx(expected["document"], abs=1e-5)
    assert model({"text": TEXTS[0], "prompt_name": "query"})["embedding"] == approx(expected["query"][0], abs=1e-5)


def test_student_vocabulary_keeps_tokens_of_prompt_unused_in_training(run_directory):
    task = stillroom.load(run_directory[0] / "run/export").task
    assert task.tokenizer.encode(PROMPTS["cluster"], add_special_tokens=False).tokens == PROMPTS["cluster"].split()


def test_predict_command_applies_prompt_name(run_directory):
    output = run_directory[0] / "run"
    arguments = ["predict", str(output / "export"), TEXTS[0], "-o", str(output.with_name("rows.jsonl"))]
    assert CliRunner().invoke(app, [*arguments, "--prompt-name", "document"]).exit_code == 0
    row = json.loads(output.with_name("rows.jsonl").read_text())
    assert row["embedding"] == approx(encode(output / "distill/model", prompt_name="document")[0], abs=1e-5)
    with pytest.raises(UserError, match="prompt_name is 'title', but the model's prompts are query, document, cluster"):
        stillroom.load(output / "export", prompt_name="title")


def test_server_applies_prompts(run_directory):
    output = run_directory[0] / "run"
    expected = {name: encode(output / "distill/model", prompt_name=name) for name in (None, "query", "document")}
    with stillroom.serve(output / "export") as url, httpx.Client(base_url=url) as client:
        for name, embeddings in expected.items():
            response = client.post("/embed", json={"inputs": TEXTS, "prompt_name": name})
            assert np.array(response.json()) == approx(embeddings, abs=1e-5)
        rows = client.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
        assert get_embeddings(rows) == approx(expected[None], abs=1e-5)
        ranking = client.post("/rerank", json={"query": TEXTS[0], "texts": TEXTS}).json()
        scores = [row["score"] for row in sorted(ranking, key=lambda row: row["index"])]
        assert scores == approx(expected["document"] @ expected["query"][0], abs=1e-5)
        assert client.post("/embed", json={"inputs": "w1", "prompt_name": "title"}).status_code == 422


@pytest.mark.parametrize("changed_file", ["3_Dense/model.safetensors", "config_sentence_transformers.json"])
def test_changed_dense_weights_or_prompts_invalidate_run_unless_it_predates_that_check(run_directory, changed_file):
    directory, pipeline, _ = run_directory
    path, fingerprint_path = directory / "source" / changed_file, pipeline.output / "finetune/fingerprint.json"
    content, fingerprint = path.read_bytes(), fingerprint_path.read_json()
    try:
        path.write_bytes(content.replace(b"w52", b"w53") if path.suffix == ".json" else content[:-4] + bytes(4))
        with pytest.raises(UserError, match="projection or prompts has changed"):
            Pipeline.from_recipe(pipeline.recipe).stages["finetune"].check_output(overwrite=False)
        given = {key: value for key, value in fingerprint["given"].items() if key != MODULES_KEY}
        fingerprint_path.write_json(fingerprint | {"given": given})
        assert Pipeline.from_recipe(pipeline.recipe).stages["finetune"].is_finished
    finally:
        path.write_bytes(content)
        fingerprint_path.write_json(fingerprint)


def test_labelled_texts_get_default_prompt_on_both_sides(tmp_path):
    save_model(tmp_path / "source", prompts=PROMPTS, default_prompt_name="cluster")
    train_file = write_table(tmp_path / "a.csv", ["text", "label"], [(f"w{n}", f"group {n % 2}") for n in range(40)])
    task = make_pipeline(tmp_path, {"kind": "embed", "train": train_file}, "source").training_stages["finetune"].task
    [windows] = task.encode([Example("w1", "w1")])
    assert [task.tokenizer.decode(window.ids) for window in windows] == [PROMPTS["cluster"] + "w1"] * 2


def test_dense_layer_comes_from_original_model_after_pretraining(tmp_path):
    source = ModelSource(save_model(tmp_path / "source", layers=[modules.Dense(HIDDEN_SIZE, 8)]))
    task = make_task_section("embed", tmp_path)
    sections = {"corpus": {"files": task["train"], "text": "text"}, "pretrain": {"objective": "mlm"}, "task": task}
    stage = make_pipeline_with_corpus(tmp_path, model=source.name, **sections).training_stages["finetune"]
    assert stage.build_job(stage.resolve_config()).workload.head_source == source
    hf_config = make_task_model(tmp_path / "pretrained", "bert", "fill").config
    model = create_initial_model(
        ModelSource(str(tmp_path / "pretrained")), hf_config, stage.task, tmp_path / "source", source
    )
    assert torch.equal(model.projection_head[0].linear.weight, SentenceTransformer(source.name)[2].linear.weight)


@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: modules.Dense(HIDDEN_SIZE, 8, use_residual=True), "use_residual"),
        (lambda: modules.Dense(HIDDEN_SIZE, 8, activation_function=torch.nn.Softplus()), "activation Softplus"),
        (lambda: modules.CNN(HIDDEN_SIZE, 4), "a CNN module"),
    ],
)
def test_unsupported_module_is_refused_before_training(tmp_path, make_layer, message):
    save_model(tmp_path / "source", layers=[make_layer()])
    with pytest.raises(UserError, match=message):
        make_pipeline(tmp_path, make_task_section("embed", tmp_path), "source")
    make_pipeline(tmp_path, make_task_section("one", tmp_path), "source")  # a classifier uses only the encoder
