"""DeBERTa, ELECTRA, MPNet and the general path, against unmodified transformers models."""

import copy
import io
import json

import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from transformers import AutoModelForMaskedLM, AutoTokenizer

import stillroom
from stillroom.common.errors import UserError
from stillroom.export.network import build_onnx_model
from stillroom.export.quantization import QuantizationConfig
from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.models import padding
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.model_io import load_model, read_config
from stillroom.models.source import ModelSource
from stillroom.pretrain.tokenization.tokenizer_io import TokenizerFiles
from stillroom.tasks.examples import Example
from stillroom.training.objective import BuildContext
from tests.bundle_fixtures import make_examples
from tests.distributed_helpers import make_distill_job, make_hf_model, write_corpus, write_model
from tests.export.test_export import compute_hf_outputs
from tests.family_helpers import GENERAL_MODEL_TYPES, PACKED_VARIANTS
from tests.models.batch_helpers import CPU, get_gradients, make_batch, make_objective
from tests.reference import compute_hf_logits, compute_hf_loss
from tests.synthetic_data import make_task_model

GENERAL_CASES = [pytest.param(name, {}, id=name) for name in GENERAL_MODEL_TYPES]


@pytest.fixture(autouse=True)
def small_padded_groups(monkeypatch):
    monkeypatch.setitem(padding.MAX_PADDING_TOKENS, "cpu", 8)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.mark.parametrize(("model_type", "options"), PACKED_VARIANTS + GENERAL_CASES)
def test_loss_and_gradients_match_transformers(model_type, options):
    hf_model, batch = make_hf_model(model_type, **options).train(), make_batch()
    objective = make_objective(hf_model, activation_checkpointing=True)
    loss, expected = objective(batch)["loss"] / len(batch.labels), compute_hf_loss(hf_model, batch)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(get_gradients(objective.encoder.model), get_gradients(hf_model), atol=1e-5, rtol=1e-4)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(0, 50))
def test_padded_groups_partition_the_batch_within_the_padding_limit(lengths, limit):
    lengths = np.array(lengths)
    groups = padding.group_sequences(lengths, limit)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert all((lengths[group].max() - lengths[group]).sum() <= limit for group in groups)


def assert_backends_match(predictor, windows, expected, tolerance, int8_tolerance=0.2):
    """Compare the torch backend, and a float and an int8 graph, with the `expected` outputs for `windows`."""
    assert np.vstack(predictor.backend.run_windows(windows)) == approx(expected, abs=tolerance)
    float_graph, int8_graph = (
        build_onnx_model(predictor.backend.model, QuantizationConfig(scaling)) for scaling in ("float", "by token")
    )
    float_backend = OnnxBackend(float_graph, predictor.task)
    assert np.vstack(float_backend.run_windows(windows)) == approx(expected, abs=tolerance)
    assert np.vstack([float_backend.run_windows([window])[0] for window in windows]) == approx(expected, abs=tolerance)
    int8_errors = np.abs(np.vstack(OnnxBackend(int8_graph, predictor.task).run_windows(windows)) - expected)
    assert 0 < int8_errors.mean() < int8_tolerance * expected.std() and len(int8_graph) < len(float_graph)
    return float_graph


@pytest.mark.parametrize(
    ("model_type", "options", "task_type"),
    [
        *(pytest.param(*variant.values, "classify", id=variant.id) for variant in PACKED_VARIANTS),
        *(
            pytest.param(name, {}, task_type, id=f"{name}-{task_type}", marks=pytest.mark.slow)
            for name, task_type in zip(
                GENERAL_MODEL_TYPES, ["classify", "answer", "fill", "classify", "tag", "embed"], strict=True
            )
        ),
    ],
)
def test_torch_and_onnx_backends_match_transformers(tmp_path, model_type, options, task_type):
    hf_model = make_task_model(tmp_path, model_type, task_type, **options)
    predictor = stillroom.load(tmp_path)
    windows = predictor.prepare_batch(make_examples(task_type)).flat_windows
    expected = np.vstack([compute_hf_outputs(hf_model, task_type, window) for window in windows])
    assert_backends_match(predictor, windows, expected, 1e-4)


def build_student(directory, corpus, teacher, **student):
    source = write_model(directory / "teacher", teacher)
    workload = make_distill_job(directory / "run", corpus, source, student=student, batch_tokens=160).workload
    objective = workload.build_objective(BuildContext(CPU, should_load_weights=True)).train()
    return objective, objective(workload.data.build_batch_source().get_training_batch(1, 0, 1))


@pytest.mark.parametrize(("model_type", "options"), PACKED_VARIANTS)
def test_narrow_student_is_pruned_from_the_teacher_and_reloads(tmp_path, corpus, model_type, options):
    teacher = make_hf_model(model_type, **options)
    objective, terms = build_student(tmp_path, corpus, teacher, layers=1, hidden=16)
    assert all(term.isfinite() for term in terms.values())
    for name, weight in objective.encoder.model.named_parameters():
        assert torch.isin(weight, teacher.get_parameter(name)).all(), name
    objective.export_model(dict(objective.named_parameters()), tmp_path / "student")
    batch, student = make_batch(), AutoModelForMaskedLM.from_pretrained(tmp_path / "student")
    torch.testing.assert_close(objective.eval()(batch)["loss"] / len(batch.labels), compute_hf_loss(student, batch))


def test_mpnet_student_retains_the_position_biases_of_its_heads(tmp_path, corpus):
    teacher = make_hf_model("mpnet")
    for layer in teacher.mpnet.encoder.layer:
        layer.attention.attn.o.weight.data.view(32, 4, 8)[:, [0, 2]] = 0
    student = build_student(tmp_path, corpus, teacher, layers=2, hidden=16)[0].encoder.model
    actual, expected = (model.mpnet.encoder.relative_attention_bias.weight for model in (student, teacher))
    assert torch.equal(actual, expected[:, [1, 3]])


@pytest.mark.parametrize("model_type", ["albert", "esm", "eurobert"])
def test_general_student_equals_teacher_cut_to_its_lowest_layers(tmp_path, corpus, model_type):
    teacher = make_hf_model(model_type, layers=3).eval()
    objective, terms = build_student(tmp_path, corpus, teacher)
    assert terms["logits"] > 0 and terms["hidden"] > 0
    expected = AutoModelForMaskedLM.from_pretrained(
        tmp_path / "teacher", num_hidden_layers=1, ignore_mismatched_sizes=True
    )
    logits = [compute_hf_logits(model.eval(), make_batch()) for model in (objective.encoder.model, expected)]
    torch.testing.assert_close(*logits)
    with pytest.raises(UserError, match="can only have fewer layers"):
        build_student(tmp_path, corpus, teacher, hidden=16)


def test_deberta_head_is_loaded_from_a_model_without_legacy_names(tmp_path):
    hf_model, batch = make_hf_model("deberta-v2", legacy=False).eval(), make_batch()
    torch.nn.init.normal_(hf_model.lm_predictions.lm_head.bias)
    source = write_model(tmp_path, hf_model)
    model, has_head = load_model(source, read_config(source), None)
    assert has_head
    torch.testing.assert_close(compute_hf_logits(model, batch), compute_hf_logits(hf_model, batch))


def test_sizes_are_read_as_transformers_reads_them_and_remote_code_is_refused(tmp_path):
    config = {"model_type": "xlm", "emb_dim": 48, "n_layers": 3, "n_heads": 2, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    dimensions = ModelDimensions.from_source(ModelSource(str(tmp_path)))
    assert (dimensions.layers, dimensions.hidden, dimensions.intermediate) == (3, 48, 192)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "new", "auto_map": {}}))
    with pytest.raises(UserError, match="runs no code from a model's repository"):
        ModelDimensions.from_source(ModelSource(str(tmp_path)))


def assert_same_token_ids(directory, texts):
    expected, actual = AutoTokenizer.from_pretrained(directory), TokenizerFiles.from_directory(directory, "").tokenizer
    for text in texts:
        assert actual.encode(text).ids == expected(text).input_ids
        assert actual.encode(text, texts[0]).ids == expected(text, texts[0]).input_ids


def test_esm_tokenizer_is_converted(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"ACGT.-", "ACG", "<mask>"]))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "EsmTokenizer"}')
    assert_same_token_ids(tmp_path, ["ACGTAC", "GA<mask>T", "A xyz-C\nG.", "aaAé"])


def test_deberta_tokenizer_is_read_from_a_sentencepiece_model(tmp_path):
    texts, model = [f"the printer {index} is not printing page {index * 7}" for index in range(40)], io.BytesIO()
    special_pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=35, minloglevel=2, **special_pieces, **ids
    )
    (tmp_path / "spm.model").write_bytes(model.getvalue())
    (tmp_path / "config.json").write_text('{"model_type": "deberta-v2"}')
    files = TokenizerFiles.from_directory(tmp_path, "")
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(texts[9])
    assert files.tokenizer.encode(texts[9]).ids == [1, *expected, 2] and files.special_tokens["mask_token"] == "[MASK]"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task_type", "texts"),
    [
        ("sentence-transformers/all-mpnet-base-v2", "embed", ["My card has not arrived. " * 30, "Reset a password"]),
        ("facebook/esm2_t6_8M_UR50D", "fill", ["MKTAYIAKQRQISFVKSHFS[MASK]QLEERLGLIEVQ" * 3, "MQIFVK[MASK]LTGK"]),
        ("albert/albert-base-v2", "fill", ["The capital of France is [MASK]. " * 5, "He [MASK] home."]),
    ],
)
def test_published_weights_match_transformers(name, task_type, texts):
    predictor = stillroom.load(name)
    windows = predictor.prepare_batch([Example(text) for text in texts]).flat_windows
    hf_model, tokenizer = AutoModelForMaskedLM.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
    expected = []
    with torch.no_grad():
        for text in texts:
            ids = tokenizer(text.replace("[MASK]", tokenizer.mask_token), return_tensors="pt").input_ids
            if task_type == "embed":
                expected.append(hf_model.base_model(ids).last_hidden_state[0].mean(0))
            else:
                expected.append(hf_model(ids).logits[ids == tokenizer.mask_token_id])
        batch = make_batch([7, 20])
        batch.input_ids[:], batch.labels[:] = batch.input_ids % 20 + 4, batch.labels % 20 + 4
        loss = make_objective(copy.deepcopy(hf_model)).eval()(batch)["loss"] / len(batch.labels)
        torch.testing.assert_close(loss, compute_hf_loss(hf_model, batch), atol=1e-4, rtol=1e-4)
    expected = np.vstack(expected)
    if task_type == "embed" and np.linalg.norm(predictor.backend.run_windows(windows[1:])[0]) == approx(1):
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    # int8 is lossy in all of ALBERT's matrices at once. An export's parity check would keep some of them in float.
    graph = assert_backends_match(predictor, windows, expected, 2e-3, int8_tolerance=0.3 if "albert" in name else 0.2)
    assert len(graph) < 1.5 * 4 * hf_model.num_parameters(), "shared layers must be stored once"
