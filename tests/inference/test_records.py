"""A record with the training columns gives the same prediction in Python, in a file, on a pipe and in the server."""

import json

import pandas as pd
import pytest
import requests
from pytest import approx
from typer.testing import CliRunner

import stillroom
from stillroom.cli.main import app
from tests.bundle_fixtures import copy_bundle
from tests.serving.server_helpers import post_json

RECORDS_AND_TEXTS = [
    ({"title": "w1 w2", "body": "w3", "id": 7}, "w1 w2 w3"),
    ({"Body": "w3", " Title": "w1"}, "w1 w3"),
    ({"title": None, "body": ["w4", "w5"]}, "w4 w5"),
    ({"title": "<html><p>w1</p></html>", "body": "<html><p>w2</p></html>"}, "w1 w2"),
    ({"title": "w1\n\nOn Mon, Jan 4, 2021 at 9:00 AM Ann <ann@corp.org> wrote:\n> w7 w8", "body": "w2"}, "w1 w2"),
]
RECORDS, TEXTS = map(list, zip(*RECORDS_AND_TEXTS, strict=True))


@pytest.fixture
def bundle(bundles, tmp_path):
    return copy_bundle(bundles / "classify", tmp_path / "bundle", text=["title", "body"])


def list_scores(predictions):
    return [prediction["score"] for prediction in predictions]


def test_record_matches_its_separately_cleaned_columns_everywhere(bundle, tmp_path):
    model = stillroom.load(bundle)
    expected = approx(list_scores(model(TEXTS)), abs=1e-6)
    assert len(set(list_scores(model(TEXTS)))) == 4
    assert list_scores(model(RECORDS)) == expected == list_scores(map(model, RECORDS))

    lines = "\n".join(map(json.dumps, RECORDS))
    (tmp_path / "a.jsonl").write_text(lines)
    for arguments in ([], [str(tmp_path / "a.jsonl")]):
        output = CliRunner().invoke(app, ["predict", str(bundle), *arguments], input=lines).stdout
        assert list_scores(map(json.loads, output.splitlines())) == expected

    with stillroom.serve(bundle) as url:
        assert [ranking[0]["score"] for ranking in post_json(url + "/predict", inputs=RECORDS)] == expected
        assert [post_json(url + "/predict", inputs=record)[0]["score"] for record in RECORDS] == expected
        assert [post_json(url + "/predict", **record)[0]["score"] for record in RECORDS] == expected
        assert [post_json(url, **record)[0][0]["score"] for record in RECORDS] == expected
        assert requests.get(url + "/info").json()["columns"] == {"text": ["title", "body"], "pair": []}
        response = requests.post(url + "/predict", json={"title": "secret"})
        assert response.status_code == 422 and "no 'body'" in response.text and "secret" not in response.text


def test_missing_column_is_named_and_missing_value_is_empty(bundle):
    model = stillroom.load(bundle)
    with pytest.raises(stillroom.UserError, match=r"no 'body'\. This model reads the columns 'title', 'body'"):
        model({"title": "w1"})
    assert model(pd.DataFrame({"title": ["w1", None], "body": [None, "w2"]})) == model(["w1", "w2"])


def test_pair_and_nested_columns_are_read(bundles, tmp_path):
    bundle = copy_bundle(bundles / "classify", tmp_path / "bundle", text=["data.premise"], pair=["hypothesis"])
    model, record = stillroom.load(bundle), {"data": {"premise": "w1"}, "hypothesis": "w2"}
    assert model(record) == model(("w1", "w2")) != model(("w2", "w1"))
    with stillroom.serve(bundle) as url:
        assert post_json(url + "/predict", **record)[0] == approx(model(record))


def test_embedding_model_takes_either_side_of_its_training_pairs(bundles, tmp_path):
    bundle = copy_bundle(bundles / "embed", tmp_path / "bundle", text=["query"], pair=["title", "body"])
    model, records = stillroom.load(bundle), [{"query": "w1"}, {"title": "w2", "body": "w3"}]
    expected = [approx(prediction["embedding"], abs=1e-6) for prediction in model(["w1", "w2 w3"])]
    assert [prediction["embedding"] for prediction in model(records)] == expected
    assert model(records[0] | records[1])["similarity"] == approx(model(("w1", "w2 w3"))["similarity"])
    with stillroom.serve(bundle) as url:
        assert post_json(url + "/embed", inputs=records) == post_json(url, inputs=records) == expected
