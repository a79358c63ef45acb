"""The banking77 bundle against its peers: latency and requests per second.

It needs `wrk`, and gunicorn, Flask and LitServe in the peers' environment. infinity-emb is timed if it is there too.
"""

import csv
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

import stillroom
from benchmarks.results import BenchmarkResult
from benchmarks.student import prepare_student_run
from benchmarks.tasks import BERT
from stillroom.training.malloc_tuning import CPU_WORKER_ENVIRONMENT
from testing.ray_head import find_free_port

WRK_SCRIPT = """
local bodies, index = {}, 0
function init() for line in io.lines("%s") do
  bodies[#bodies + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, line) end end
function request() index = index %% #bodies + 1; return bodies[index] end
function done(s, latency)
  print("RESULT", s.requests / s.duration * 1e6, latency:percentile(99) / 1e3, s.errors.status + s.errors.timeout) end
"""
CASES = ["latency", "http"]
LOAD_SECONDS = 4
PEER_BATCH_SIZES = (2, 4, 8, 16)
"""`wrk` has 32 connections, so with two workers no batch is larger."""
CORE_COUNT = len(os.sched_getaffinity(0))


def load_text_sets(data_directory):
    """Return the shuffled short (banking77) and long (tickets) texts from `data_directory`."""
    csv.field_size_limit(1 << 24)
    with (data_directory / "banking77/test.csv").open(newline="") as file:
        text_sets = {"banking77": [row["text"] for row in csv.DictReader(file)]}
    with (data_directory / "gitbugs/hadoop_bugs.csv").open(newline="") as file:
        text_sets["tickets"] = [f"{row['Summary']}\n\n{row['Description']}"[:1000] for row in csv.DictReader(file)]
    return {name: random.Random(0).sample(texts, len(texts)) for name, texts in text_sets.items()}


def measure_median_ms(predict, texts):
    """Return the median milliseconds of `predict` on one of `texts`."""
    durations = []
    for text in texts:
        start = time.perf_counter()
        predict(text)
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def generate_latency_results(run_directory, text_sets, _context):
    """Yield the single-text latency of the bundle in `run_directory` and of a BERT-base pipeline on `text_sets`."""
    from transformers import pipeline

    peer, predictor = pipeline("text-classification", BERT), stillroom.load(run_directory / "export")
    for name, texts in text_sets.items():
        sample = texts[: 100 if name == "banking77" else 30]
        peer_ms = measure_median_ms(lambda text: peer(text, truncation=True), sample)
        latency_ms = measure_median_ms(predictor, sample * 10)
        speedup = peer_ms / latency_ms
        cells = (f"{latency_ms:.2f} ms", f"{peer_ms:.0f} ms, BERT-base in a pipeline", f"{speedup:.0f}x", "100x")
        yield BenchmarkResult(f"`stillroom.load`, one text of {name}", *cells, speedup >= 100)


def list_peers(run_directory, peers_python):
    """Return the command, environment and route of each peer at each batch size. PORT stands for its port."""
    student = str(run_directory / "distill/model")
    environment = {"MODEL": student, "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"} | CPU_WORKER_ENVIRONMENT
    single_threaded = environment | {"OMP_NUM_THREADS": "1"}
    gunicorn = f"-m gunicorn -b 127.0.0.1:PORT -w {CORE_COUNT} benchmarks.serving_peers:create_flask_app()"
    peers = {"Flask": ([peers_python, *gunicorn.split()], single_threaded, "predict")}
    for batch_size in PEER_BATCH_SIZES:
        litserve = f"-m benchmarks.serving_peers PORT {CORE_COUNT} {batch_size}"
        peers[f"LitServe, batches of {batch_size}"] = ([peers_python, *litserve.split()], single_threaded, "predict")
        if (infinity := Path(peers_python).with_name("infinity_emb")).exists():
            options = "--host 127.0.0.1 --port PORT --no-bettertransformer --no-model-warmup --log-level error"
            command = [infinity, "v2", "--model-id", student, *options.split(), "--dtype", "float32"]
            command += ["--batch-size", batch_size]
            peers[f"infinity-emb, batches of {batch_size}"] = (command, environment, "classify")
    return peers


def build_request_body(route, text):
    """Return the JSON body that sends `text` to `route`."""
    return json.dumps({"input": [text]} if route == "classify" else {"inputs": text})


@contextmanager
def start_server(command, environment, route):
    """Run `command`, and yield the URL of `route`, the seconds until its first response, and the process."""
    port = str(find_free_port())
    start, url = time.perf_counter(), f"http://127.0.0.1:{port}/{route}"
    command = [str(argument).replace("PORT", port) for argument in command]
    process = psutil.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while process.poll() is None and time.perf_counter() < start + 60:
            with suppress(requests.ConnectionError):
                if requests.post(url, build_request_body(route, "a"), headers={"Content-Type": "application/json"}).ok:
                    break
            time.sleep(0.02)
        else:
            raise SystemExit(f"{command} did not start")
        yield url, time.perf_counter() - start, process
    finally:
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                member.kill()


def run_load_test(url, bodies):
    """Send `bodies` to `url` with wrk, after a warmup. Return the successful requests/s and the p99 ms."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "bodies").write_text("\n".join(bodies))
        Path(directory, "script.lua").write_text(WRK_SCRIPT % f"{directory}/bodies")
        for seconds in (2, LOAD_SECONDS):
            # Waits behind the requests that the previous run abandoned, which would count against a slow server.
            requests.post(url, bodies[0], headers={"Content-Type": "application/json"}).raise_for_status()
            command = ["wrk", "-t1", "-c32", f"-d{seconds}", "--timeout", "10", "-s", f"{directory}/script.lua", url]
            output = subprocess.check_output(command, text=True)
    rate, p99_ms, error_count = map(float, re.search("RESULT(.*)", output)[1].split())
    return rate - error_count / LOAD_SECONDS, p99_ms


def measure_server(server, text_sets):
    """Start `server`, and return its requests per second and a description for each of `text_sets`."""
    command, environment, route = server
    measurements = {}
    with start_server(command, environment, route) as (url, startup_seconds, process):
        for name, texts in text_sets.items():
            rate, p99_ms = run_load_test(url, [build_request_body(route, text) for text in texts])
            rss_bytes = sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
            measurements[name] = rate, f"p99 {p99_ms:,.0f} ms, {rss_bytes / 1e6:,.0f} MB, up in {startup_seconds:.1f} s"
    return measurements


def generate_http_results(run_directory, text_sets, context):
    """Yield the requests per second of `stillroom serve` on `text_sets`, against the best peer and batch size."""
    command = [sys.executable, "-m", "stillroom", "serve", run_directory / "export", "--port", "PORT"]
    peer_measurements = {}
    for peer, server in list_peers(run_directory, context.peers_python).items():
        peer_measurements[peer] = measure_server(server, text_sets)
        print(peer, peer_measurements[peer], file=sys.stderr)
    for name, (rate, details) in measure_server((command, {}, "predict"), text_sets).items():
        peer = max(peer_measurements, key=lambda peer: peer_measurements[peer][name])
        peer_rate, peer_details = peer_measurements[peer][name]
        metric_name = f"`stillroom serve`, {name}, requests/s"
        result = BenchmarkResult.from_rates(metric_name, rate, peer_rate, f"{peer}; {peer_details}", 8)
        yield result._replace(measured=f"{result.measured}; {details}")


def generate_results(context, case):
    """Yield the results of `case`, one of `CASES`."""
    generators = {"latency": generate_latency_results, "http": generate_http_results}
    yield from generators[case](prepare_student_run(context), load_text_sets(context.data_directory), context)
