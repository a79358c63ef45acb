import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx
from sklearn.metrics import accuracy_score, f1_score

import stillroom
from stillroom.common.errors import UserError
from stillroom.common.run_layout import FINGERPRINT_FILE, OUTPUT_MARKER
from stillroom.common.storage import StoragePath
from stillroom.evaluation.language_models import _choose_masked_words
from stillroom.tasks.dataset import write_examples
from stillroom.tasks.examples import Example
from tests import distributed_helpers
from tests.command_helpers import call_main
from tests.synthetic_data import LABELS, make_task_section, make_text, write_jsonl, write_table

EMAIL = "anna.private@example.com"


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def labelled_rows(bundles):
    """(text, label) rows that the classifier gets right, with at least two labels."""
    rng = random.Random(0)
    texts = [f"{make_text(rng, index % 3)} {EMAIL}" for index in range(120)]
    rows = [
        (text, prediction["label"])
        for text, prediction in zip(texts, stillroom.load(bundles / "classify")(texts), strict=True)
    ]
    return rows


def copy_model(source, name, **config_entries):
    shutil.copytree(source, name)
    config_path = Path(name, "config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_entries))
    return name


def rename_labels(bundles, labels):
    return copy_model(bundles / "classify", "renamed", id2label=dict(enumerate(labels)))


def test_scores_match_scikit_learn_and_unknown_labels_are_errors(bundles, labelled_rows, capsys):
    texts, predicted = zip(*labelled_rows, strict=True)
    true = ["refund"] * 30 + [label.upper() for label in predicted[30:]]
    teams = ["A", *"a" * 39, *"b" * 80]
    write_table(Path("a.csv"), ["id", "team", "text", "intent"], zip(range(120), teams, texts, true, strict=True))
    assert call_main("evaluate", bundles / "classify", "--data", "a.csv", "--by", "team", "--json", "a.json") == 0
    report, expected = json.loads(Path("a.json").read_text()), ["refund"] * 30 + list(predicted[30:])
    [model] = report["models"]
    expected_metrics = {
        "accuracy": accuracy_score(expected, predicted),
        "macro_f1": f1_score(expected, predicted, average="macro"),
    }
    assert model["metrics"] == approx(expected_metrics) and model["unknown_labels"] == {"refund": 30}
    assert [(row["value"], row["examples"], row["score"]) for row in report["groups"]["team"]] == [
        ("b", 80, 1),
        ("a", 40, 0.25),
    ]
    assert "does not know 1 label" in capsys.readouterr().out and not Path("evaluation.html").exists()


def test_exit_status_is_3_only_if_second_model_is_worse(bundles, labelled_rows, capsys):
    write_table(Path("a.csv"), ["text", "label"], labelled_rows)
    good, bad = bundles / "classify", rename_labels(bundles, LABELS[1:] + LABELS[:1])
    assert call_main("evaluate", bad, good, "--data", "a.csv") == 0
    assert call_main("evaluate", good, bundles / "classify-model", "--data", "a.csv") == 0
    assert call_main("evaluate", good, bad, "--data", "a.csv", "--json", "a.json") == 3
    comparison, output = json.loads(Path("a.json").read_text())["comparison"], capsys.readouterr().out
    assert comparison["difference"] == -1 and comparison["changes"]["broken"] == 120
    assert sorted(row["line"] for row in comparison["changes"]["examples"]) == list(range(2, 122))
    for content in (output, Path("a.json").read_text(), Path("evaluation.html").read_text()):
        assert "[EMAIL]" in content and EMAIL not in content


def test_page_shows_labels_as_text_and_gives_texts_half_of_the_width(bundles, labelled_rows, browser):
    write_table(Path("a.csv"), ["text", "label"], labelled_rows)
    new_model = rename_labels(bundles, LABELS[1:] + LABELS[:1])
    stillroom.evaluate(bundles / "classify", new_model, data="a.csv", by="label").save("a.html")
    page = browser.new_page()
    page.goto(Path("a.html").resolve().as_uri())
    assert page.inner_text("h1") == "The new model is worse" and page.locator("td b").count() == 0
    assert LABELS[0] in page.inner_text("body")
    assert (
        page.locator("#broken td").first.bounding_box()["width"] > page.locator("#broken").bounding_box()["width"] / 2
    )


def test_overlap_with_training_examples_is_reported(bundles, labelled_rows):
    write_table(Path("a.csv"), ["text", "label"], labelled_rows)
    model = copy_model(bundles / "classify", "run/export")
    for name in (OUTPUT_MARKER, f"export/{FINGERPRINT_FILE}"):
        Path("run", name).touch()
    trained = [Example(text.replace(EMAIL, "[EMAIL]")) for text, _ in labelled_rows if len(text) > 80]
    write_examples(StoragePath.parse("run/finetune/examples/train.jsonl"), trained)
    [finding] = stillroom.evaluate(model, data="a.csv").report["findings"]
    assert f"trained on {len(trained)} of the 120 texts" in finding["text"]


def test_models_may_spell_labels_differently(bundles, labelled_rows):
    write_table(Path("a.csv"), ["text", "label"], labelled_rows)
    new_model = rename_labels(bundles, [label.upper() for label in LABELS])
    evaluation = stillroom.evaluate(bundles / "classify", new_model, data="a.csv")
    assert evaluation.metrics["accuracy"] == 1 and evaluation.report["comparison"]["changes"]["count"] == 0


def test_numbers_are_label_indices_unless_model_labels_are_numbers(bundles, labelled_rows):
    write_table(Path("a.csv"), ["text", "label"], [(text, LABELS.index(label)) for text, label in labelled_rows])
    assert stillroom.evaluate(bundles / "classify", data="a.csv").metrics["accuracy"] == 1
    assert stillroom.evaluate(rename_labels(bundles, ["7", "8", "9"]), data="a.csv").metrics["accuracy"] == 0


def test_each_model_reads_its_own_columns(bundles, labelled_rows):
    rows = [("w3 w4 w5 w6 w7 w8 w9", text, label) for text, label in labelled_rows]
    write_table(Path("a.csv"), ["title", "body", "label"], rows)
    old, new = (
        copy_model(bundles / "classify-model", name, stillroom={"kind": "classify", "text": columns})
        for name, columns in (("old", ["body"]), ("new", ["title"]))
    )
    report = stillroom.evaluate(old, new, data="a.csv").report
    title_label = stillroom.load(new)(rows[0][0])["label"]
    expected = [1, sum(label == title_label for _, label in labelled_rows) / 120]
    assert [model["metrics"]["accuracy"] for model in report["models"]] == approx(expected)


@pytest.mark.parametrize("indent", [None, 1])
def test_groups_align_with_records_of_json_list(bundles, labelled_rows, indent):
    records = [
        {"text": text, "label": [label, "other", ""][index % 3], "team": f"team {index % 3}"}
        for index, (text, label) in enumerate(labelled_rows)
    ]
    Path("a.json").write_text(json.dumps(records, indent=indent))
    groups = stillroom.evaluate(bundles / "classify", data="a.json", by="team").report["groups"]["team"]
    assert [(row["value"], row["score"]) for row in groups] == [("team 0", 1), ("team 1", 0)]


@pytest.mark.parametrize(
    ("task_type", "section_name", "expected_metric"),
    [("tag", "tag", "f1"), ("answer", "answer", "f1"), ("embed", "embed", "recall@1"), ("embed", "scored", "spearman")],
)
def test_bundle_and_its_model_score_the_same(bundles, tmp_path, task_type, section_name, expected_metric):
    section = make_task_section(section_name, tmp_path, 30)
    models = (bundles / task_type, bundles / f"{task_type}-model")
    report = stillroom.evaluate(*models, data=section["train"], pair=section.get("pair")).report
    assert (report["metric"], report["examples"]) == (expected_metric, 30)
    assert report["comparison"]["difference"] == approx(0) and not report["comparison"]["is_regression"]


@pytest.mark.parametrize(("problem_type", "labels"), [("multi_label_classification", LABELS), ("regression", ["y"])])
def test_label_lists_and_numbers_are_scored(tmp_path, problem_type, labels):
    config = distributed_helpers.make_hf_model("bert").config
    config.update({"id2label": dict(enumerate(labels)), "problem_type": problem_type})
    distributed_helpers.write_model(
        tmp_path / "model", transformers.AutoModelForSequenceClassification.from_config(config)
    )
    texts = [make_text(random.Random(index), 0) for index in range(30)]
    predictions = stillroom.load("model")(texts)
    cells = [row["value"] if "value" in row else ";".join(row["labels"]) for row in predictions]
    write_table(Path("a.csv"), ["text", "y"], zip(texts, cells, strict=True))
    assert stillroom.evaluate("model", "model", data="a.csv").report["comparison"]["new"] == approx(1)


def test_cross_encoder_is_scored_by_query_as_a_reranker(tmp_path):
    config = distributed_helpers.make_hf_model("bert").config
    config.update({"id2label": {0: "score"}})
    distributed_helpers.write_model(
        tmp_path / "model", transformers.AutoModelForSequenceClassification.from_config(config)
    )
    rows, model = [], stillroom.load("model")
    for index in range(6):
        pairs = sorted(
            [(f"w{index}", f"w{other} w9") for other in range(20, 23)], key=lambda pair: model(pair)["value"]
        )
        relevant_pair = pairs[-1] if index < 4 else pairs[0]
        rows += [(*pair, int(pair == relevant_pair), "easy" if index < 4 else "hard") for pair in pairs]
    write_table(Path("a.csv"), ["text", "pair", "label", "level"], rows)
    groups = stillroom.evaluate("model", data="a.csv", kind="rerank", by="level").report["groups"]["level"]
    assert [(row["examples"], row["score"]) for row in groups] == [(4, 1), (2, approx(0.5))]


def test_spans_are_scored_on_original_text_and_quoted_redacted(bundles):
    texts = [f"w{index} {EMAIL} w{index + 1} w7 w9" for index in range(20)]
    predictions = stillroom.load(bundles / "tag")(texts)
    write_jsonl(Path("a.jsonl"), [{"text": text, **row} for text, row in zip(texts, predictions, strict=True)])
    new_model = copy_model(bundles / "tag", "new", id2label=dict(enumerate(["O", "B-C", "I-C"])))
    report = stillroom.evaluate(bundles / "tag", new_model, data="a.jsonl").report
    assert [model["metrics"]["f1"] for model in report["models"]] == [1, 0]
    assert report["comparison"]["worse_labels"] == ["A"]
    assert "example.com" not in json.dumps(report) and "anna" not in json.dumps(report)


def test_squad_questions_are_grouped_by_article(bundles):
    question = {"question": "w1", "answers": [{"text": "w2", "answer_start": 0}]}
    articles = [
        {"title": title, "paragraphs": [{"context": "w2 w3", "qas": [question] * len(title)}]} for title in ("a", "bcd")
    ]
    Path("a.json").write_text(json.dumps({"data": articles}))
    groups = stillroom.evaluate(bundles / "answer", data="a.json", by="title").report["groups"]["title"]
    assert [(row["value"], row["examples"]) for row in groups] == [("bcd", 3), ("a", 1)]


def test_labelled_text_does_not_retrieve_itself(bundles):
    rows = [(make_text(random.Random(index), 0), f"group {index % 20}") for index in range(80)]
    write_table(Path("a.csv"), ["text", "label"], rows)
    assert stillroom.evaluate(bundles / "embed", data="a.csv").metrics["recall@1"] < 0.3


def test_masked_model_loss_matches_transformers(bundles):
    texts = [" ".join(f"w{(index * step) % 59}" for index in range(5 * step)) for step in range(1, 8)]
    write_table(Path("a.csv"), ["text"], [[text] for text in texts])
    model = transformers.AutoModelForMaskedLM.from_pretrained(bundles / "fill-model")
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(bundles / "fill-model"), []
    for text in texts:
        encoding = tokenizer(text, return_tensors="pt")
        positions = [encoding.char_to_token(int(start)) for start, _ in _choose_masked_words(text)]
        masked_ids = encoding.input_ids.index_fill(1, torch.tensor(positions), tokenizer.mask_token_id)
        log_probabilities = model(masked_ids).logits[0, positions].log_softmax(1)
        losses += (-log_probabilities[range(len(positions)), encoding.input_ids[0, positions]]).tolist()
    report = stillroom.evaluate(bundles / "fill", bundles / "fill-model", data="a.csv").report
    assert [model["metrics"]["loss"] for model in report["models"]] == approx([sum(losses) / len(losses)] * 2, rel=1e-3)


def test_decoder_bits_per_byte_match_transformers(tmp_path):
    model = distributed_helpers.make_hf_model("gpt2").eval()
    distributed_helpers.write_model(tmp_path / "model", model)
    texts = [" ".join(f"w{(index * length) % 59}" for index in range(length)) for length in (3, 10, 100)]
    Path("a.txt").write_text("\n".join(texts))
    tokenizer, loss = stillroom.load("model").task.tokenizer, 0
    for text in texts:
        sequence = torch.tensor([[model.config.eos_token_id, *tokenizer.encode(text, add_special_tokens=False).ids]])
        for window in (sequence[:, :80], sequence[:, 79:]):
            loss += model(window, labels=window).loss.item() * (window.numel() - 1) if window.numel() else 0
    expected = loss / math.log(2) / len("".join(texts))
    assert stillroom.evaluate("model", data="a.txt").metrics["bits_per_byte"] == approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (["classify", "tag"], {}, "same task"),
        (["classify"], {}, "Set --label"),
        (["classify"], {"label": "blank"}, "No row of --data has both"),
        (["classify"], {"label": "team", "by": "teem"}, "Did you mean 'team'"),
        (["tag"], {"pair": "team"}, "--pair does not apply"),
        (["fill"], {"label": "team"}, "text alone"),
    ],
)
def test_bad_input_is_rejected(bundles, models, options, message):
    write_table(Path("a.csv"), ["text", "team", "blank"], [("w1", "a", ""), ("w2", "b", "")])
    with pytest.raises(UserError, match=message):
        stillroom.evaluate(*(bundles / name for name in models), data="a.csv", **options)


def test_outputs_never_replace_inputs_or_another_page(bundles):
    write_jsonl(Path("a.json"), [{"text": "w1", "label": "high"}])
    Path("evaluation.html").write_text("mine")
    model = copy_model(bundles / "classify", "model")
    for arguments in (["--json", "a.json"], ["--json", "model/config.json"], [model]):
        assert call_main("evaluate", model, *arguments, "--data", "a.json") == 2
    assert Path("evaluation.html").read_text() == "mine"
