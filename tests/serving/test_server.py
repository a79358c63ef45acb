"""The server on real sockets, with the real clients."""

import signal
import socket
import subprocess
import sys
import time
import venv
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import requests
from pytest import approx

import stillroom
from stillroom.serving.limits import ServerLimits
from stillroom.serving.server import run_server
from tests.serving.server_helpers import open_connection, post_json, start_server
from tests.synthetic_data import LABELS

REPOSITORY_ROOT = Path(__file__).parents[2]
INVALID_REQUESTS = [
    ("/predict", b'{"inputs": ', 400, "Invalid JSON"),
    ("/predict", b"\xff\xfe", 400, "Invalid JSON"),
    ("/predict", b"[" * 5000, 400, "Invalid JSON"),
    ("/predict", b'{"inputs": "\\ud800 secret"}', 400, "Invalid JSON"),
    ("/predict", b'{"inputs": 5}', 422, "inputs: Input should be"),
    ("/predict", b'{"body": "secret"}', 422, "no `inputs`, so it is read as a record. The record has no 'text'"),
    ("/predict", b'{"inputs": [%b{"text": "a"}]}' % (b'{"text": "a"},' * 32), 413, "32 inputs"),
    ("/tokenize", b'{"text": "secret"}', 422, "inputs: Field required"),
    ("/predict", b'{"inputs": ["a", "b", "c"]}', 422, "one text or a pair"),
    ("/predict", b'{"inputs": " "}', 400, "empty"),
    ("/predict", b'{"inputs": []}', 400, "empty"),
    ("/predict", b'{"inputs": [%b["a"]]}' % (b'["a"],' * 32), 413, "32 inputs"),
    ("/predict", b'{"inputs": "%b", "truncate": false}' % (b"w1 " * 100), 413, "more than 80 tokens"),
    ("/predict", b'{"inputs": "%b"}' % (b"a" * 2_000_000), 413, "over 2,000,000 bytes"),
    ("/embed", b'{"inputs": "a"}', 424, "its routes are /predict"),
    ("/rerank", b'{"query": "a", "texts": ["b"]}', 424, "one output"),
    ("/nothing", b"{}", 404, "/docs"),
]


@pytest.fixture(scope="module")
def get_url(bundles):
    """Returns the URL of a background server for a task type."""
    with ExitStack() as stack:
        yield cache(lambda task_type: stack.enter_context(stillroom.serve(bundles / task_type)))


@pytest.fixture
def protected_url(bundles, monkeypatch):
    monkeypatch.setenv("STILLROOM_API_KEY", "sesame")
    with stillroom.serve(bundles / "classify") as url:
        monkeypatch.delenv("STILLROOM_API_KEY")
        yield url


def test_predict_matches_torch_for_texts_pairs_and_batches(get_url, bundles):
    model, url = stillroom.load(bundles / "classify-model"), get_url("classify") + "/predict"

    def compute_expected(model_input):
        scores = model(model_input, top=3)["scores"]
        return [{"label": label, "score": approx(score, abs=1e-5)} for label, score in scores.items()]

    assert post_json(url, inputs="w1 w2") == compute_expected("w1 w2")
    assert post_json(url, inputs=["w1", "w2"]) == compute_expected(("w1", "w2")) != compute_expected("w1 w2")
    assert post_json(url, inputs=[["w1"], ["w2", "w3"]]) == [compute_expected("w1"), compute_expected(("w2", "w3"))]
    assert post_json(url, inputs="<html><p>w1 w2</p></html>") == compute_expected("w1 w2")
    assert sum(entry["score"] for entry in post_json(url, inputs="w1", raw_scores=True)) != approx(1)
    long_text = "w1 " * 100 + "w2 " * 100
    assert post_json(url, inputs=long_text) == compute_expected("w1 " * 78)
    assert post_json(url, inputs=long_text, truncation_direction="Left") == compute_expected("w2 " * 78)
    large_batch = [["w1 " * 30_000], ["w2 " * 30_000]]
    assert post_json(url, inputs=large_batch) == [compute_expected("w1 " * 78), compute_expected("w2 " * 78)]


def test_openai_client_gets_embeddings(get_url, bundles):
    from openai import OpenAI

    client, model = OpenAI(base_url=get_url("embed") + "/v1", api_key="none"), stillroom.load(bundles / "embed-model")
    expected = np.array([prediction["embedding"] for prediction in model(["w1 w2", "w3"])])
    for options in ({}, {"encoding_format": "float"}):
        response = client.embeddings.create(input=["w1 w2", "w3"], model="any", **options)
        assert np.array([item.embedding for item in response.data]) == approx(expected, abs=1e-5)
    assert response.usage.total_tokens == 7
    truncated = client.embeddings.create(input="w3", model="any", dimensions=4).data[0].embedding
    assert truncated == approx(expected[1, :4] / np.linalg.norm(expected[1, :4]), abs=1e-5)


@pytest.mark.parametrize("token_ids", [[[6, 7, 8]], [6, 7, 8], [[90_000]]])
@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_openai_route_rejects_token_ids_and_names_client_setting(get_url, prefix, token_ids):
    from openai import OpenAI, UnprocessableEntityError

    with pytest.raises(UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        OpenAI(base_url=get_url("embed") + prefix, api_key="none").embeddings.create(input=token_ids, model="any")


def test_embed_accepts_token_ids_from_tokenize(get_url):
    url = get_url("embed")
    [tokens] = post_json(url + "/tokenize", inputs="w1 w2")
    token_ids = [token["id"] for token in tokens]
    assert post_json(url + "/embed", inputs=token_ids) == post_json(url + "/embed", inputs="w1 w2")
    assert requests.post(url + "/embed", json={"inputs": [90_000]}).status_code == 422


def test_hugging_face_client_works_for_every_task_type(get_url, bundles):
    from huggingface_hub import InferenceClient

    def load_client_and_model(task_type):
        return InferenceClient(get_url(task_type), token="none"), stillroom.load(bundles / f"{task_type}-model")

    client, model = load_client_and_model("classify")
    assert [entry.label for entry in client.text_classification("w1", top_k=2)] == list(model("w1", top=2)["scores"])

    client, model = load_client_and_model("embed")
    assert client.feature_extraction("w1 w5")[0] == approx(model("w1 w5")["embedding"], abs=1e-5)
    similarities = [model(("w1", text))["similarity"] for text in ("w2 w9", "w1")]
    assert client.sentence_similarity("w1", ["w2 w9", "w1"]) == approx(similarities, abs=1e-5)
    ranking = post_json(get_url("embed") + "/rerank", query="w1", texts=["w2 w9", "w1"], return_text=True)
    assert ranking[0] == {"index": 1, "score": approx(1, abs=1e-5), "text": "w1"}

    client, model = load_client_and_model("tag")
    text = "w1 é ann@corp.org " + "w2 w3 w4 " * 40
    entities = [(entity.word, entity.start, entity.entity_group) for entity in client.token_classification(text)]
    assert entities == [(entity["text"], entity["start"], entity["label"]) for entity in model(text)["entities"]]
    assert entities and all(text.startswith(word, start) for word, start, _ in entities)

    client, model = load_client_and_model("answer")
    answer = client.question_answering("w1", text)
    assert answer.answer == model({"question": "w1", "context": text})["answer"] == text[answer.start : answer.end]

    client, model = load_client_and_model("fill")
    top_token = model("w1 [MASK]")["masks"][0][0]["token"]
    assert client.fill_mask("w1 [MASK]", top_k=1)[0].sequence == f"w1 {top_token}"


def test_tokenize_returns_byte_offsets(get_url):
    [tokens] = post_json(get_url("classify") + "/tokenize", inputs="é w1")
    assert tokens[0]["special"] and tokens[2] == {"id": 6, "text": "w1", "special": False, "start": 3, "stop": 5}


def test_metadata_routes_describe_model(get_url):
    url = get_url("classify")
    post_json(url + "/predict", inputs="w1")
    assert requests.get(url + "/health").status_code == 200
    assert requests.get(url + "/info").json()["model_type"]["classifier"]["id2label"]["0"] == LABELS[0]
    assert 'te_request_count_total{status="200"}' in requests.get(url + "/metrics").text
    schema = requests.get(url + "/openapi.json").json()
    assert "inputs" in schema["components"]["schemas"]["PredictRequest"]["required"] and "/embed" not in schema["paths"]
    assert "openapi.json" in requests.get(url + "/docs").text


@pytest.mark.parametrize(("path", "body", "status", "cause"), INVALID_REQUESTS, ids=range(len(INVALID_REQUESTS)))
def test_invalid_request_gets_cause_without_its_text(get_url, path, body, status, cause):
    response = requests.post(get_url("classify") + path, data=body)
    assert response.status_code == status and cause in response.json()["error"] and "secret" not in response.text


@pytest.mark.parametrize(("count", "status"), [(32, 200), (33, 413)])
def test_query_does_not_count_towards_batch_size_limit(get_url, count, status):
    for inputs in (["a"] * count, {"source_sentence": "a", "sentences": ["a"] * count}):
        assert requests.post(get_url("embed"), json={"inputs": inputs}).status_code == status


def test_non_loopback_host_requires_api_key(bundles):
    with pytest.raises(stillroom.UserError, match="STILLROOM_API_KEY"):
        run_server(str(bundles / "missing"), "0.0.0.0", 0, allow_no_api_key=False, limits=ServerLimits())


def test_api_key_protects_model_routes_but_not_health(protected_url):
    for authorization, status in (("", 401), ("Bearer sésame", 401), ("Bearer sesame", 200)):
        headers = {"Authorization": authorization}
        assert requests.post(protected_url + "/predict", json={"inputs": "w1"}, headers=headers).status_code == status
        assert requests.get(protected_url + "/info", headers=headers).status_code == status
    assert requests.get(protected_url + "/health").status_code == 200


def test_sigterm_finishes_requests_in_flight(bundles):
    with start_server(bundles / "classify") as (url, process), open_connection(url) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 16\r\n\r\n")
        assert connection.recv(1024).startswith(b"HTTP/1.1 100")
        process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        connection.sendall(b'{"inputs": "w1"}')
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")
        process.wait(20)


def test_page_shows_results_as_text(get_url, protected_url, browser):
    page = browser.new_page()
    for task_type, first_input, second_input, expected_text in [
        ("embed", "w1", "<img src=x onerror=document.title='run'>\nw1", "<img src=x"),
        ("answer", "w1", "w2", "w2"),
        ("fill", "<i>w1</i> [MASK]", None, "<i>w1</i>"),
        ("tag", "w2 w3 w4 " * 9, None, "A"),
    ]:
        page.goto(get_url(task_type))
        page.wait_for_selector(f"#about:has-text('{task_type}')")
        page.fill("#first", first_input)
        if second_input:
            page.fill("#second", second_input)
        page.click("button")
        page.wait_for_selector("#result td")
        assert expected_text in page.inner_text("#result")
        assert page.title() == "Stillroom" and not page.query_selector("img, i")
    page.goto(protected_url)
    page.fill("#key", "sesame")
    page.fill("#first", "w1")
    page.click("button")
    page.wait_for_selector("#result td")
    assert LABELS[0] in page.inner_text("#result")


def test_server_imports_only_light_install_dependencies(bundles):
    script = f"""import sys, stillroom.cli.main, stillroom.pipeline.prediction_job
from stillroom.serving import server
server.create_app({str(bundles / "tag")!r}, None, server.ServerLimits())
print(*sys.modules)"""
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"torch", "ray", "transformers", "pyarrow", "sklearn", "scipy", "onnx", "huggingface_hub"}


@pytest.mark.slow
def test_light_install_serves_from_empty_environment(bundles, tmp_path):
    venv.create(tmp_path, with_pip=True)
    for arguments in (["-c", "constraints.txt", "-r", "serving/requirements.txt"], ["--no-deps", "."]):
        subprocess.run([tmp_path / "bin/pip", "install", "--quiet", *arguments], cwd=REPOSITORY_ROOT, check=True)
    assert not list(tmp_path.glob("lib/*/site-packages/torch"))
    with start_server(bundles / "classify", python=tmp_path / "bin/python", PYTHONPATH="") as (url, _):
        assert len(post_json(url + "/predict", inputs="w1")) == 3 and "Try the model" in requests.get(url).text
    assert b'"label"' in subprocess.check_output([tmp_path / "bin/stillroom", "predict", bundles / "classify", "w1"])


@pytest.mark.slow
def test_application_runs_on_ray_serve(bundles, ray_cluster):
    from ray import serve

    from stillroom.deployment import build

    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build({"bundle": str(bundles / "classify"), "replicas": "2", "no_api_key": "true"}))
        top_entry, *_ = post_json(f"http://127.0.0.1:{port}/predict", inputs="w1 w2")
        assert top_entry == approx(stillroom.load(bundles / "classify")("w1 w2"), abs=1e-6)
        assert len(post_json(f"http://127.0.0.1:{port}/tokenize", inputs="w1 " * 5000)[0]) == 5002
        assert requests.post(f"http://127.0.0.1:{port}/predict", data="{").status_code == 400
    finally:
        serve.shutdown()
