import math

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

import stillroom
from stillroom.cli.main import app
from stillroom.inspection import attribution
from stillroom.tasks.examples import Example


@pytest.mark.parametrize("name", ["classify", "classify-model"])
def test_effect_is_change_in_log_odds_when_transformers_reads_text_without_word(bundles, name):
    model = AutoModelForSequenceClassification.from_pretrained(bundles / "classify-model")
    tokenizer, words = AutoTokenizer.from_pretrained(bundles / "classify-model"), ["w1", "w9", "w30", "w4", "w5"]
    [result] = stillroom.inspect(bundles / name, "w1 w9 w30", "w4 w5").models[0]["attributions"]
    label_index = list(model.config.id2label.values()).index(result["label"])

    @torch.no_grad()
    def compute_probability(deleted_word):
        texts = (" ".join(word for word in side if word != deleted_word) for side in (words[:3], words[3:]))
        inputs = tokenizer(*texts, return_tensors="pt", return_token_type_ids=True)
        return model(**inputs).logits.softmax(-1)[0, label_index].double()

    assert "".join(span["text"] for span in result["spans"]) == "w1 w9 w30\nw4 w5"
    for span, word in zip(result["spans"], words, strict=True):
        assert span["score_without"] == approx(compute_probability(word).item(), abs=1e-5)
        expected_effect = compute_probability(None).logit() - compute_probability(word).logit()
        assert span["effect"] == approx(expected_effect.item(), abs=1e-4)


def test_deciding_word_of_long_text_is_isolated_within_deletion_budget(bundles, monkeypatch):
    predictor, window_counts = stillroom.load(bundles / "classify"), []
    keyword_id = predictor.task.tokenizer.token_to_id("w7")

    def run_keyword_model(windows):
        window_counts.append(len(windows))
        return [np.float32([0, 30 * (keyword_id in window.ids), 0]) for window in windows]

    monkeypatch.setattr(predictor.backend, "run_windows", run_keyword_model)
    monkeypatch.setattr(attribution, "MAX_EVALUATED_TOKENS", 0)
    example = Example("w1 " * 41 + "w7 " + "w2 " * 200)
    window = predictor.task.encode_first_window(example)
    [result] = attribution.attribute_prediction(predictor, example, window, 5)
    assert [(span["text"], span["effect"]) for span in result["spans"] if span["effect"]] == [(" w7", approx(30, 1e-3))]
    assert result["score"] == approx(1) and not math.isinf(result["spans"][0]["effect"])
    assert len("".join(span["text"] for span in result["spans"]).split()) == len(window.ids) - 2
    assert sum(window_counts) <= 1 + attribution.MIN_DELETIONS


def test_terminal_and_page_show_words_as_text(bundles, tmp_path):
    command = ["inspect", str(bundles / "classify"), "w1 <q>w2", "--against", str(bundles / "tag")]
    output = CliRunner().invoke(app, [*command, "-o", str(tmp_path / "a.html")], catch_exceptions=False).stdout
    page = (tmp_path / "a.html").read_text()
    assert "Deciding words" in output and page.count('class="effect"') == 2 and "<q>" not in page
