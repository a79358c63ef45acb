"""The server's limits on memory, headers and slow clients. Also the contract test for uvicorn's internals."""

import asyncio
import json
import re
import resource
import select
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import pytest
import requests
from pytest import approx

import stillroom
from stillroom.export.bundle_writer import write_bundle
from stillroom.export.settings import ExportSettings
from stillroom.serving import http_protocol
from stillroom.serving.http_protocol import MAX_HEADER_BYTES
from tests.bundle_fixtures import make_examples
from tests.serving.server_helpers import open_connection, post_json, start_server
from tests.synthetic_data import make_task_model

MEMORY_CAP_BYTES = 500_000_000
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
POST_HEADERS = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"


def read_memory_bytes(process, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@contextmanager
def start_capped_server(bundle, *options):
    """Start a server whose allocations fail beyond `MEMORY_CAP_BYTES` more than it has at rest."""
    with start_server(bundle, *options, STILLROOM_THREADS="2", RAYON_NUM_THREADS="2") as (url, process):
        assert requests.get(url + "/health").ok
        limit = read_memory_bytes(process, "VmData") + MEMORY_CAP_BYTES
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (limit, limit))
        yield url, process


@pytest.fixture(scope="module")
def tag_server(bundles):
    with start_capped_server(bundles / "tag") as server:
        yield server


@pytest.fixture
def short_timeout_url(bundles, monkeypatch):
    monkeypatch.setattr(http_protocol, "HEADER_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(http_protocol, "WRITE_TIMEOUT_SECONDS", 0.5)
    with stillroom.serve(bundles / "classify") as url:
        yield url


def post_concurrently(url, inputs, count):
    """Return the number of responses with each status."""
    body = json.dumps({"inputs": inputs}, separators=(",", ":"))
    with ThreadPoolExecutor(count) as pool:
        return Counter(pool.map(lambda _: requests.post(url, data=body).status_code, range(count)))


def read_until_closed(connection):
    """Return what the server sends before it closes `connection`. Raise TimeoutError if it stays open."""
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return received


def wait_until_in_flight(url, count):
    deadline = time.monotonic() + 20
    while f"te_queue_size {count}.0" not in requests.get(url + "/metrics").text:
        assert time.monotonic() < deadline, f"Timed out waiting for {count} requests in flight"
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("path", "inputs", "status"),
    [
        ("/tokenize", "a " * 999_000, 413),
        ("/tokenize", ["a " * 30_000] * 32, 413),
        ("/tokenize", "w1 " * 66_000, 413),
        ("/tag", "w1 " * 300_000, 413),
        ("/tag", [1] * 999_000, 422),
    ],
    ids=["long", "batch", "just-over", "tag", "invalid"],
)
def test_oversized_requests_are_rejected_within_memory_cap(tag_server, path, inputs, status):
    url, _ = tag_server
    assert post_concurrently(url + path, inputs, 8) == {status: 8}


def test_request_at_token_limit_is_accepted(tag_server):
    [tokens] = post_json(tag_server[0] + "/tokenize", inputs="w10 " * 65_534)
    assert len(tokens) == 65_536


def test_partial_bodies_share_memory_budget_and_small_requests_still_succeed(tag_server):
    url, _ = tag_server
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(url)) for _ in range(300)]
        for connection in connections:
            connection.sendall(POST_HEADERS % 2_000_000 + b" " * 1_999_999)
        answered_connections, _, _ = select.select(connections, [], [], 20)  # The server may read them in any order.
        assert answered_connections[0].recv(1024).startswith(b"HTTP/1.1 429")
        assert len(post_json(url + "/tokenize", inputs="w1")[0]) == 3
    wait_until_in_flight(url, 0)
    assert post_concurrently(url + "/tokenize", "w1" + " " * 1_000_000, 1) == {200: 1}, "the budget is released"


def test_model_outputs_count_towards_memory_budget(tmp_path, monkeypatch):
    """The logits of 32 masks take 3.8 MB per text, while the request and the response are small."""
    make_task_model(tmp_path / "model", "bert", "fill", vocab_size=30_000)
    examples = make_examples("fill", 2)
    monkeypatch.setattr("stillroom.export.bundle_writer.MIN_PARITY_EXAMPLES", 0)
    model = stillroom.load(tmp_path / "model")
    write_bundle(model, examples, examples, ExportSettings(precision="fp32"), tmp_path / "bundle")
    with start_capped_server(tmp_path / "bundle", "--max-buffered-bytes", "20000000") as (url, _):
        assert len(post_json(url + "/fill_mask", inputs=["[MASK] " * 32] * 2, parameters={"top_k": 1})) == 2
        response = requests.post(url + "/fill_mask", json={"inputs": ["[MASK] " * 32] * 32, "parameters": {"top_k": 1}})
        assert response.status_code == 413 and "needs over 20,000,000 bytes" in response.json()["error"]


@pytest.mark.parametrize(
    ("prefix", "padding"),
    [(b"GET / HTTP/1.1\r\nX: ", b"a"), (b"GET / HTTP/1.1\r\n", b"X: a\r\n"), (b"GET /", b"a")],
    ids=["value", "count", "url"],
)
def test_large_headers_are_rejected_within_memory_cap(tag_server, prefix, padding):
    url, process = tag_server
    initial_bytes = read_memory_bytes(process, "VmRSS")
    with open_connection(url) as connection:
        connection.sendall(prefix + padding * (71_000_000 // len(padding)))
        assert read_memory_bytes(process, "VmRSS") < initial_bytes + 10_000_000
        response = read_until_closed(connection)
    assert response.startswith(b"HTTP/1.1 431") and b"32,768 bytes" in response


@pytest.mark.parametrize(("excess", "status"), [(0, b"200"), (1, b"431")])
def test_header_limit_is_exact_for_each_request_of_a_connection(tag_server, excess, status):
    start = b"GET /health HTTP/1.1\r\nHost: a\r\nX: "
    with open_connection(tag_server[0]) as connection:
        connection.sendall(HEALTH_REQUEST)
        assert connection.recv(1024).startswith(b"HTTP/1.1 200")
        connection.sendall(start.ljust(MAX_HEADER_BYTES - 4 + excess, b"a") + b"\r\n\r\n")
        assert connection.recv(1024).startswith(b"HTTP/1.1 " + status)


@pytest.mark.parametrize(
    "data",
    [
        b"POST /tag HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n" + b"X: a\r\n" * 50_000,
        HEALTH_REQUEST * 10_000,
    ],
    ids=["trailers", "pipeline"],
)
def test_unbounded_trailers_and_pipelines_close_connection(tag_server, data):
    with open_connection(tag_server[0]) as connection:
        with suppress(ConnectionError):
            connection.sendall(data)
        assert read_until_closed(connection) == b""


def test_short_pipeline_is_answered(short_timeout_url):
    with open_connection(short_timeout_url) as connection:
        connection.sendall(HEALTH_REQUEST * 10)
        assert read_until_closed(connection).count(b"HTTP/1.1 200") == 10


def test_incomplete_headers_time_out(short_timeout_url):
    with ExitStack() as stack:
        idle, partial, reused = (stack.enter_context(open_connection(short_timeout_url)) for _ in range(3))
        partial.sendall(HEALTH_REQUEST[:-2])
        reused.sendall(HEALTH_REQUEST)
        assert reused.recv(1024).startswith(b"HTTP/1.1 200")
        reused.sendall(b"GET /health HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):  # more bytes do not extend the timeout
            for _ in range(400):
                reused.sendall(b"a")
                time.sleep(0.05)
        assert read_until_closed(idle) == read_until_closed(partial) == b""


def test_connection_in_use_outlives_header_timeout_and_gets_whole_responses(short_timeout_url):
    with open_connection(short_timeout_url) as connection:
        for _ in range(8):
            connection.sendall(POST_HEADERS % 16 + b'{"inputs": "w1"}')
            response = connection.recv(4096)
            assert response.startswith(b"HTTP/1.1 200") and response.endswith(b"]]")
            time.sleep(0.1)


def test_header_timeout_does_not_apply_to_slow_body(short_timeout_url):
    with open_connection(short_timeout_url) as connection:
        connection.sendall(POST_HEADERS % 16)
        time.sleep(0.8)
        connection.sendall(b'{"inputs": "w1"}')
        assert connection.recv(1024).startswith(b"HTTP/1.1 200")


def test_unread_response_is_dropped_after_write_timeout(short_timeout_url):
    body = json.dumps({"inputs": ("a" * 25 + " ") * 65_000}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(20)
        connection.connect(("127.0.0.1", urlsplit(short_timeout_url).port))
        connection.sendall(POST_HEADERS % len(body) + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until_in_flight(short_timeout_url, 0)
        assert not read_until_closed(connection).endswith(b"]]")


def test_overload_with_invalid_requests_gives_correct_results_in_constant_memory(bundles):
    texts = [f"w{index} " * (1 + 5 * index % 70) for index in range(59)]
    expected_scores = [prediction["score"] for prediction in stillroom.load(bundles / "classify")(texts)]
    invalid_bodies = [(b'{"inputs": ', 400), (b"[" * 5000, 400), (b'{"inputs": 5}', 422), (b'{"inputs": []}', 400)]
    status_counts = Counter()

    async def run_client(session, url, client_index):
        for request_index in range(30):
            text_index = (7 * client_index + request_index) % len(texts)
            body, expected_status = json.dumps({"inputs": texts[text_index]}), 200
            if request_index % 5 == 0:
                body, expected_status = invalid_bodies[text_index % len(invalid_bodies)]
            async with session.post(url + "/predict", data=body) as response:
                content = await response.json()
            status_counts[response.status] += 1
            assert response.status in (expected_status, 429)
            if response.status == 200:
                assert content[0]["score"] == approx(expected_scores[text_index], abs=1e-5)

    async def run_clients(url):
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(run_client(session, url, index) for index in range(32)))

    with start_capped_server(bundles / "classify", "--max-concurrent-requests", "16") as (url, process):
        resident_sizes = []
        for _ in range(4):
            asyncio.run(run_clients(url))
            resident_sizes.append(read_memory_bytes(process, "VmRSS"))
        assert post_concurrently(url + "/predict", ["w1 " * 300_000] * 2, 2) == {200: 2}
    assert status_counts[200] > 500 and status_counts[429] and resident_sizes[-1] < resident_sizes[1] + 5e6
