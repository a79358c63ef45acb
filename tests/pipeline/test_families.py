"""Every stage on DeBERTa, ELECTRA, MPNet and the general path."""

import json
import random

import httpx
import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import stillroom
from stillroom.inspection.activations import OnnxActivationExtractor
from stillroom.tasks.examples import Example
from tests import distributed_helpers as helpers
from tests import synthetic_data

TEXT = "w11 w1 w20 w31"
SHORT_RUN = {"steps": 2, "batch_tokens": 256}


def run_stages(directory, model, sections):
    """Run pretraining on generated text and the stages of `sections`, and return the report."""
    rng = random.Random(0)
    rows = [[" ".join(synthetic_data.make_words(rng, 20))] for _ in range(60)]
    corpus = {"files": synthetic_data.write_table(directory / "corpus.csv", ["text"], rows), "max_length": 64}
    sections = {"pretrain": SHORT_RUN, "export": {"precision": "fp32"}} | sections
    pipeline = synthetic_data.make_pipeline_with_corpus(directory, model=model, corpus=corpus, **sections)
    for name in list(pipeline.stages)[1:]:
        if name in pipeline.training_stages:
            helpers.run_worker(synthetic_data.begin_stage(pipeline, name), helpers.RecordingChannel())
            pipeline.stage_directories[name].finish()
        else:
            synthetic_data.run_driver_stage(pipeline, name)
    return json.loads((directory / "run/report.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "objective"), [("deberta-v2", "rtd"), ("electra", "rtd"), ("mpnet", "mlm"), ("eurobert", "mlm")]
)
def test_served_student_matches_transformers(tmp_path, model_type, objective):
    model = helpers.write_model(tmp_path / "model", helpers.make_hf_model(model_type, layers=3)).name
    sections = {
        "pretrain": SHORT_RUN | {"objective": objective},
        "task": synthetic_data.make_task_section("one", tmp_path, 60) | {"steps": 2},
        "distill": {"steps": 2, "augment": 1, "student": {"layers": 2}},
    }
    [report] = helpers.run_distributed(1, run_stages, tmp_path, model, sections)
    assert report["models"].keys() >= {"teacher", "student", "exported"}

    student_directory, bundle = tmp_path / "run/distill/model", tmp_path / "run/export"
    student = AutoModelForSequenceClassification.from_pretrained(student_directory, attn_implementation="eager")
    with torch.no_grad():
        inputs = AutoTokenizer.from_pretrained(student_directory)(TEXT, return_tensors="pt")
        expected = student(**inputs, output_attentions=True)
    with stillroom.serve(bundle) as url, httpx.Client(base_url=url) as client:
        scores = [row["score"] for row in client.post("/predict", json={"inputs": TEXT}).json()]
    assert scores == approx(expected.logits[0].softmax(0).sort(descending=True).values.tolist(), abs=1e-4)
    [window] = stillroom.load(bundle).prepare_batch([Example(TEXT)]).flat_windows
    extractor = OnnxActivationExtractor(bundle)
    assert extractor.compute_attention(window)[0] == approx(expected.attentions[0][0].numpy(), abs=1e-4)
    assert extractor.compute_hidden_states(window).shape == (len(window.ids), student.config.hidden_size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "sections"), [("electra", {}), ("deberta-v2", {"distill": SHORT_RUN | {"student": {"layers": 1}}})]
)
def test_discriminator_from_scratch_is_distilled_and_exported_without_a_task(tmp_path, architecture, sections):
    model = {"architecture": architecture, "layers": 2, "hidden": 32, "heads": 2}
    [report] = helpers.run_distributed(1, run_stages, tmp_path, model, sections)
    assert "detection_f1" in report["models"]["teacher"]["metrics"]
    bundle = stillroom.load(tmp_path / "run/export")
    if sections:
        assert list(report["examples"][0]["guesses"] if report["examples"] else ["student"]) == ["student"]
        assert len(bundle("w11 [MASK]")["masks"]) == 1
    else:
        directory = tmp_path / "run/pretrain/model"
        inputs = AutoTokenizer.from_pretrained(directory)(TEXT, return_tensors="pt")
        expected = AutoModel.from_pretrained(directory)(**inputs).last_hidden_state[0].mean(0).detach().numpy()
        assert bundle(TEXT)["embedding"] == approx(expected / np.linalg.norm(expected), abs=1e-4)
