"""`stillroom predict` from start to end, against ONNX Runtime alone on batches that are already tokenized."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, cycle, islice

import numpy as np
import onnxruntime
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

import stillroom
from benchmarks.results import BenchmarkResult
from benchmarks.serving import CORE_COUNT, load_text_sets
from benchmarks.student import prepare_student_run

ROW_COUNTS = {"banking77": 1_000_000, "tickets": 10_000}
CASES = list(ROW_COUNTS)
BARE_ROW_COUNTS = {"banking77": 6000, "tickets": 600}
BARE_BATCH_SIZES = (1, 4, 16, 64)
TARGET_FRACTION = 0.9


def build_batches(sequences, batch_size, input_names):
    """Return the inputs `input_names` for `sequences`, which are sorted by length, in batches of `batch_size`."""
    batches = []
    for chunk in batched(sequences, batch_size):
        ids = np.array([sequence + [0] * (len(chunk[-1]) - len(sequence)) for sequence in chunk])
        inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
        batches.append({name: inputs[name] for name in input_names})
    return batches


def measure_onnxruntime_rate(bundle, texts, concurrency):
    """Return the texts per second of `bundle` at its best batch size, with `concurrency` calls sharing the cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORE_COUNT // concurrency
    session = onnxruntime.InferenceSession(bundle / "model.onnx", options)
    tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
    tokenizer.enable_truncation(stillroom.load(bundle).task.config.max_length)
    sequences, rates = sorted((encoding.ids for encoding in tokenizer.encode_batch(texts)), key=len), []
    with ThreadPoolExecutor(concurrency) as pool:
        for batch_size in BARE_BATCH_SIZES:
            batches = build_batches(sequences, batch_size, [graph_input.name for graph_input in session.get_inputs()])
            start = time.perf_counter()
            list(pool.map(partial(session.run, None), batches))
            rates.append(len(sequences) / (time.perf_counter() - start))
    return max(rates)


def measure_predict_command(bundle, texts):
    """Return the rows per second and the peak RSS in bytes for `texts`, from Parquet to resumable Parquet parts."""
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), f"{directory}/in.parquet")
        arguments = ["predict", bundle, f"{directory}/in.parquet", "--keep", "id", "-o", f"{directory}/out/"]
        start, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, "-m", "stillroom", *arguments], stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        assert process.returncode == 0
        assert np.array_equal(pq.read_table(f"{directory}/out", columns=["id"])["id"], np.arange(len(texts)))
        return len(texts) / seconds, peak_bytes


def generate_case_results(bundle, case, unique_texts):
    """Yield the results of `bundle` on the rows of `case`, which repeat `unique_texts`. No prediction is cached."""
    texts = list(islice(cycle(unique_texts), ROW_COUNTS[case]))
    sample = texts[: BARE_ROW_COUNTS[case]]
    default_rate, concurrent_rate = (measure_onnxruntime_rate(bundle, sample, count) for count in (1, CORE_COUNT))
    rate, peak_bytes = measure_predict_command(bundle, texts)
    yield BenchmarkResult(
        f"`stillroom predict`, {len(texts):,} of {case}, rows/s",
        f"{rate:,.0f}; {peak_bytes / 1e6:.0f} MB",
        f"{default_rate:,.0f}, bare ONNX Runtime; {concurrent_rate:,.0f} with one call per core",
        f"{rate / default_rate:.0%}; {rate / concurrent_rate:.0%}",
        f"{TARGET_FRACTION:.0%}",
        rate >= TARGET_FRACTION * default_rate,
    )


def generate_results(context, case):
    """Yield the results of `case`, one of `CASES`."""
    texts = load_text_sets(context.data_directory)[case]
    yield from generate_case_results(prepare_student_run(context) / "export", case, texts)
