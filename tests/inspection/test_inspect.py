import random

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoModel, AutoTokenizer
from typer.testing import CliRunner

import stillroom
from stillroom.cli.main import app
from stillroom.export.settings import ExportSettings
from stillroom.inspection.word_senses import WordOccurrence, find_occurrences
from stillroom.pipeline.model_export import export_model
from tests import distributed_helpers, synthetic_data

MARKUP = "</script><img src=x onerror=\"document.title='hit'\">"


def compute_reference_attention(directory, *texts):
    model, tokenizer = (
        AutoModel.from_pretrained(directory, attn_implementation="eager"),
        AutoTokenizer.from_pretrained(directory),
    )
    inputs = tokenizer(*texts, return_tensors="pt", return_token_type_ids=model.config.model_type == "bert")
    with torch.no_grad():
        return [layer[0].numpy() for layer in model(**inputs, output_attentions=True).attentions]


@pytest.mark.parametrize(
    ("model_type", "task_type"), [("bert", "classify"), ("modernbert", "tag"), ("roberta", "fill")]
)
def test_attention_of_directory_and_bundle_matches_transformers(tmp_path, model_type, task_type):
    synthetic_data.make_task_model(tmp_path / "model", model_type, task_type)
    texts = [" ".join(f"w{index}" for index in range(20)) + " [MASK]"]
    if task_type == "classify":
        texts.append("w7 w8")
    data = synthetic_data.write_table(tmp_path / "texts.csv", ["text"], [[f"w1 w{index} w3"] for index in range(20)])
    export_model(
        str(tmp_path / "model"),
        str(tmp_path / "bundle"),
        [data],
        {"text": ["text"]},
        ExportSettings(precision="fp32"),
    )
    directory, bundle = stillroom.inspect(
        tmp_path / "model", *texts, against=tmp_path / "bundle", word="w3", corpus=data
    ).models
    for torch_weights, onnx_weights, reference in zip(
        directory["attention"],
        bundle["attention"],
        compute_reference_attention(tmp_path / "model", *texts),
        strict=True,
    ):
        assert torch_weights == approx(reference, abs=1e-5) and onnx_weights == approx(
            reference[:, : onnx_weights.shape[1]], abs=1e-4
        )
    assert [token["token"] for token in bundle["tokens"]][:3] == ["[CLS]", "w0", "w1"]
    rows = [[row for table in view["guesses"] for row in table["rows"]] for view in (directory, bundle)]
    assert rows[0] and rows[0] == [approx(row, abs=1e-4) for row in rows[1]]
    similarities = [[occurrence["similarity"] for occurrence in view["nearest"]] for view in (directory, bundle)]
    if task_type == "classify":
        assert bundle["notes"]
    else:
        assert similarities[0] == approx(similarities[1], abs=1e-3)


@pytest.mark.parametrize("options", [{"model_type": "gpt2"}, {"model_type": "reformer", "causal": True}], ids=str)
def test_decoder_view_lists_next_tokens(tmp_path, options):
    reference = distributed_helpers.make_hf_model(**options).eval()
    [view] = stillroom.inspect(distributed_helpers.write_model(tmp_path, reference).name, "w1 w2 w3", top=3).models
    expected = reference(torch.tensor([[token["id"] for token in view["tokens"]]])).logits[0, -1].softmax(0).topk(3)
    assert [row["score"] for row in view["guesses"][0]["rows"]] == approx(expected.values.tolist(), abs=1e-5)
    assert not np.triu(view["attention"][0], 1).any()


def test_find_occurrences_matches_complete_words_in_any_script():
    assert find_occurrences("line", ["online lines", "A Line.", "A Line."]) == [WordOccurrence("A ", "Line", ".")]
    assert find_occurrences("银行", ["去银行取钱"]) == [WordOccurrence("去", "银行", "取钱")]
    assert find_occurrences("tata", ["CTATAG"]) == [WordOccurrence("C", "TATA", "G")]
    assert len(find_occurrences("line", ["".join(f"line {index:200}" + " " for index in range(9))])) == 9
    assert find_occurrences("c++", ["in C++, too"]) == [WordOccurrence("in ", "C++", ", too")]


@pytest.fixture
def two_senses(tmp_path):
    """A model and texts in which w0 follows either w1 to w3, or w4 to w6."""
    rng = random.Random(0)
    texts = [" ".join([*(f"w{rng.randint(1, 3) + 3 * (index % 2)}" for _ in range(30)), "w0"]) for index in range(40)]
    texts = [f"{text} {MARKUP} anna@example.com" for text in texts]
    distributed_helpers.write_model(
        tmp_path / "model", distributed_helpers.make_hf_model("bert", layers=1, initializer_range=0.1)
    )
    return (
        str(tmp_path / "model"),
        synthetic_data.write_table(tmp_path / "texts.csv", ["text"], [[text] for text in texts]),
        texts,
    )


def test_nearest_occurrences_and_clusters_separate_two_senses(two_senses):
    model, corpus, texts = two_senses
    [view] = stillroom.inspect(model, texts[1], word="w0", corpus=corpus, top=10).models
    assert all("w1" not in occurrence["before"] and "[EMAIL]" in occurrence["after"] for occurrence in view["nearest"])
    assert all(len({"w1" in occurrence["before"] for occurrence in sense["uses"]}) == 1 for sense in view["senses"])


def test_single_occurrence_has_similarity_one_to_itself(two_senses, tmp_path):
    (tmp_path / "one.txt").write_text("w1 w0 w2")
    [view] = stillroom.inspect(two_senses[0], "w1 w0 w2", word="w0", corpus=[tmp_path / "one.txt"]).models
    assert view["nearest"][0]["similarity"] == approx(1)


def test_corpus_file_is_decoded_and_redacted_before_it_is_split(two_senses, tmp_path):
    (tmp_path / "a.txt").write_text("né w0 w1\nPassword:\nw0!Xk7mq29Lp\n", encoding="cp1252")
    inspection = stillroom.inspect(two_senses[0], word="w0", corpus=tmp_path / "a.txt", encoding="cp1252")
    assert "né " in inspection.render_html() and "Xk7mq29Lp" not in inspection.render_html()


def test_corpus_defaults_to_run_of_model(two_senses, tmp_path):
    model, corpus, _ = two_senses
    synthetic_data.make_pipeline_with_corpus(tmp_path, model=model, corpus={"files": corpus})
    distributed_helpers.write_model(tmp_path / "run/pretrain/model", distributed_helpers.make_hf_model("bert"))
    assert stillroom.inspect(tmp_path / "run/pretrain/model", word="w0").uses == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "Give a text"), ({"word": "w0"}, "Give --corpus"), ({"text": "w1", "word": "w0"}, "text does not contain")],
)
def test_invalid_request_raises_user_error(two_senses, options, message):
    with pytest.raises(stillroom.UserError, match=message):
        stillroom.inspect(two_senses[0], **options)


def test_terminal_and_page_escape_markup(two_senses, tmp_path, browser):
    model, corpus, _ = two_senses
    text, file = f"w0 [MASK] {MARKUP} [bold]", tmp_path / "page.html"
    arguments = ["inspect", model, text, "--against", model, "--word", "w0", "--corpus", corpus, "-o", str(file)]
    printed = CliRunner(env={"COLUMNS": "300"}).invoke(app, arguments, catch_exceptions=False).stdout
    assert "</script><img" in printed and "head  4: " in printed and "Mask 1" in printed

    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(file.as_uri())
    assert page.locator("blockquote").inner_text() == text and MARKUP in page.locator("#nearest").inner_text()
    assert page.locator(".heads canvas").count() == 8 and not page.locator("img").count()
    page.locator(".heads canvas").nth(2).click()
    page.locator(".map canvas").first.hover(position={"x": 90 + 18 * 2 + 9, "y": 90 + 18 + 9})
    tokens, weight = page.locator(".weight").first.inner_text().split(": ")
    assert tokens == "w0 → [MASK]" and int(weight[:-1]) == approx(
        100 * compute_reference_attention(model, text)[0][2, 1, 2], abs=1
    )
    assert (page.title(), errors, requests) == ("Stillroom inspect", [], [file.as_uri()])

    page = browser.new_page()
    page.set_content(stillroom.inspect(model, text)._repr_html_())
    assert page.frame_locator("iframe").locator("blockquote").inner_text() == text
    assert page.frame_locator("iframe").locator(".heads canvas").count() == 4
