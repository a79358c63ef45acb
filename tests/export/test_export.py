"""ONNX graphs, bundles and the padding-free torch backend, compared with transformers."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from tokenizers import Tokenizer

import stillroom
from stillroom.export.bundle_writer import write_bundle
from stillroom.export.network import build_onnx_model
from stillroom.export.quantization import QuantizationConfig, calibrate_model
from stillroom.export.settings import ExportSettings
from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.models.architectures import TASK_ARCHITECTURES
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.types import create_task
from testing.synthetic import MASK, write_tokenizer
from tests import synthetic_data
from tests.bundle_fixtures import TASK_TYPES, make_examples

MODEL_OPTIONS = {"roberta": {"type_vocab_size": 1}, "modernbert": {"classifier_pooling": "mean"}}


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


@torch.no_grad()
def compute_hf_outputs(hf_model, task_type, window):
    inputs = {"input_ids": torch.tensor([window.ids])}
    if getattr(hf_model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = (torch.arange(len(window.ids)) >= window.pair_start).long()[None]
    outputs = hf_model(**inputs)
    if task_type == "answer":
        return torch.stack([outputs.start_logits[0], outputs.end_logits[0]], 1)
    if task_type == "embed":
        return outputs.last_hidden_state[0].mean(0)
    return outputs.logits[inputs["input_ids"] == MASK] if task_type == "fill" else outputs.logits[0]


@pytest.mark.parametrize("task_type", TASK_TYPES)
@pytest.mark.parametrize("model_type", TASK_ARCHITECTURES)
def test_torch_and_onnx_backends_match_transformers(tmp_path, model_type, task_type):
    hf_model = synthetic_data.make_task_model(tmp_path, model_type, task_type, **MODEL_OPTIONS.get(model_type, {}))
    predictor = stillroom.load(tmp_path)
    windows = predictor.prepare_batch(make_examples(task_type)).flat_windows
    expected = np.vstack([compute_hf_outputs(hf_model, task_type, window) for window in windows])
    assert np.vstack(predictor.backend.run_windows(windows)) == approx(expected, abs=1e-4)
    input_ranges, _ = calibrate_model(predictor.backend, windows)
    for config in (QuantizationConfig(), QuantizationConfig("by token"), QuantizationConfig("fixed", input_ranges)):
        backend = OnnxBackend(build_onnx_model(predictor.backend.model, config), predictor.task)
        batched = np.vstack(backend.run_windows(windows))
        unbatched = np.vstack([backend.run_windows([window])[0] for window in windows])
        errors = np.abs(batched - expected)
        if config.input_scaling == "float":
            assert errors.max() < 1e-4
        else:
            assert 0 < errors.mean() < 0.1 * expected.std()
        assert np.median(np.abs(unbatched - batched)) < 1e-5, "a result must not depend on the rest of its batch"


@pytest.fixture(scope="module")
def int8_bundle(tmp_path_factory):
    """A classifier's bundle that was checked on 50 examples, 30 of them labelled, and its transformers model."""
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("int8")
    hf_model = synthetic_data.make_task_model(directory / "model", "bert", "classify")
    examples = make_examples("classify", 50)
    examples[:30] = [example._replace(label=synthetic_data.LABELS[0]) for example in examples[:30]]
    settings = ExportSettings(agreement=0.8, loss=1)
    write_bundle(stillroom.load(directory / "model"), examples, examples, settings, directory / "bundle")
    return directory / "bundle", hf_model


def test_bundle_runs_with_only_onnxruntime_and_tokenizers(int8_bundle):
    directory, hf_model = int8_bundle
    encoding = Tokenizer.from_file(str(directory / "tokenizer.json")).encode("w1 w2", "w3")
    inputs = {"input_ids": encoding.ids, "attention_mask": encoding.attention_mask, "token_type_ids": encoding.type_ids}
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    [logits] = session.run(None, {name: np.array([values]) for name, values in inputs.items()})
    expected = hf_model(**{name: torch.tensor([values]) for name, values in inputs.items()}).logits
    assert logits == approx(expected.detach().numpy(), abs=0.15)
    config = json.loads((directory / "config.json").read_text())
    assert list(config["id2label"].values()) == synthetic_data.LABELS and config["bundle"]["precision"] == "int8"


def test_int8_weights_cannot_overflow_without_vnni(int8_bundle):
    graph = onnx.load(int8_bundle[0] / "model.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = [constants[node.input[1]] for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(weights) == 9 and all(2 * 255 * int(np.abs(weight).max()) < 2**15 for weight in weights)
    assert {constant.dtype for constant in constants.values() if constant.shape == (64, 32)} == {np.dtype("int8")}


def test_bundle_card_counts_augmented_copies_separately(int8_bundle):
    directory, _ = int8_bundle
    metadata = json.loads((directory / "config.json").read_text())["bundle"]
    assert (metadata["texts"], metadata["labelled_texts"], metadata["augmented_texts"]) == (50, 30, 350)
    card = (directory / "README.md").read_text()
    assert "for 50 texts" in card and "on 30 labelled texts" in card and "350 augmented copies" in card
    assert "400" not in card and "docstrings" not in card


def test_parity_check_does_not_dilute_held_out_errors_with_augmented_copies(bundles, tmp_path, monkeypatch):
    reference_model, examples = stillroom.load(bundles / "classify-model"), make_examples("classify", 10)
    predict_cleaned = reference_model.predict_cleaned
    monkeypatch.setattr(
        reference_model, "predict_cleaned", lambda batch: [{"label": "other"}, *predict_cleaned(batch)[1:]]
    )
    with pytest.raises(stillroom.RunError, match=r"90\.0% of the predictions for 10 texts.* agrees on 99\.8%"):
        write_bundle(reference_model, examples, examples, ExportSettings(precision="fp32"), tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_int8_results_match_on_processor_without_vnni(int8_bundle):
    script = f"import stillroom; print(stillroom.load({str(int8_bundle[0])!r})(('w1 w2', 'w3 w9 w4'))['score'])"
    native, emulated = (
        float(subprocess.check_output([*prefix, sys.executable, "-c", script], stderr=subprocess.DEVNULL))
        for prefix in ([], ["qemu-x86_64", "-cpu", "Haswell"])
    )
    assert emulated == approx(native, abs=2e-3)


def test_matrix_with_outlier_inputs_stays_in_float(tmp_path):
    hf_model = synthetic_data.make_task_model(tmp_path / "model", "bert", "embed")
    with torch.no_grad():  # one huge activation that has no effect in float
        hf_model.encoder.layer[0].intermediate.dense.bias[0] = 3000
        hf_model.encoder.layer[0].output.dense.weight[:, 0] = 0
    hf_model.save_pretrained(tmp_path / "model")
    reference_model, examples = stillroom.load(tmp_path / "model"), make_examples("embed", 50)
    result = write_bundle(reference_model, examples, examples, ExportSettings(), tmp_path / "bundle")
    assert (result.precision, result.float_matrices) == ("int8", ["encoder.layer.0.output.dense"])
    assert "1 matrices kept in float" in (tmp_path / "bundle/README.md").read_text()
    predictions = stillroom.load(tmp_path / "bundle")(examples)
    assert reference_model.task.compute_agreement(reference_model(examples), predictions) >= 0.99


def test_int8_is_rejected_for_metric_drop_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("stillroom.export.bundle_writer.MIN_PARITY_EXAMPLES", 0)
    synthetic_data.make_task_model(tmp_path / "model", "bert", "tag")
    reference_model, examples = stillroom.load(tmp_path / "model"), make_examples("tag", 50)
    labelled = [
        example._replace(label=[(span["start"], span["end"], span["label"]) for span in prediction["entities"]])
        for example, prediction in zip(examples, reference_model(examples), strict=True)
    ]
    result = write_bundle(reference_model, labelled, examples, ExportSettings(agreement=0, loss=0), tmp_path / "bundle")
    assert result.loss == 0 and (result.float_matrices or result.precision == "fp32")


@pytest.mark.parametrize("file_name", ["model.onnx", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("damage", ["delete", "truncate", "modify"])
def test_damaged_bundle_is_rejected(int8_bundle, tmp_path, file_name, damage):
    directory = shutil.copytree(int8_bundle[0], tmp_path / "bundle")
    content = (directory / file_name).read_bytes()
    offset = content.index(b"80") if file_name == "config.json" else len(content) // 2
    (directory / file_name).unlink()
    if damage == "truncate":
        (directory / file_name).write_bytes(content[:offset])
    elif damage == "modify":
        (directory / file_name).write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
    with pytest.raises(stillroom.UserError, match="is damaged"):
        stillroom.load(directory)


@pytest.fixture(scope="module")
def tokenizer_json(tmp_path_factory):
    directory = tmp_path_factory.mktemp("truncation") / "tokenizer"
    write_tokenizer(directory)
    return (directory / "tokenizer.json").read_text()


def assert_truncation_matches_tokenizers(tokenizer_json, texts, max_length, side):
    reference = Tokenizer.from_str(tokenizer_json)
    reference.enable_truncation(max_length, direction=side)
    expected = reference.encode(*texts)
    task = create_task(TaskConfig(kind="classify", max_length=max_length), Tokenizer.from_str(tokenizer_json))
    [[window]] = task.encode([Example(*texts)], side)
    assert (window.ids, window.pair_start) == (expected.ids, expected.type_ids.count(0))


@given(st.lists(st.integers(1, 120), min_size=1, max_size=2), st.sampled_from(["left", "right"]))
def test_truncation_matches_tokenizers_for_texts_and_pairs(tokenizer_json, lengths, side):
    texts = [" ".join(f"w{index % 50}" for index in range(length)) for length in lengths]
    assert_truncation_matches_tokenizers(tokenizer_json, texts, 40, side)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("space_count", [1, 40])
def test_truncation_matches_tokenizers_for_text_that_is_clipped_first(tokenizer_json, side, space_count):
    text = (" " * space_count).join(f"w{index % 50}" for index in range(20_000))
    assert_truncation_matches_tokenizers(tokenizer_json, [text], 4096, side)


def test_cross_encoder_probability_matches_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    synthetic_data.make_task_model(tmp_path / "base", "bert", "fill")
    reference = CrossEncoder(str(tmp_path / "base"), num_labels=1)
    reference.save(str(tmp_path / "saved"))
    reference.tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    pairs = [("w1", "w2 w3"), ("w4 w5", "w6")]
    probabilities = [prediction["value"] for prediction in stillroom.load(tmp_path / "saved")(pairs)]
    assert probabilities == approx(reference.predict(pairs), abs=1e-5)
