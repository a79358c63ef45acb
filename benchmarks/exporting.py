"""The time to export and validate a student as int8 ONNX, against torch's exporter and ONNX Runtime's quantizer."""

import subprocess
import sys
import tempfile
import time

from benchmarks.results import BenchmarkResult
from benchmarks.student import prepare_student_run

CASES = ["banking77"]
PEER_SCRIPT = """
import csv, sys, onnxruntime, torch, transformers
from onnxruntime.quantization import quantize_dynamic
model_directory, onnx_path, data_path = sys.argv[1:]
model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory).eval().requires_grad_(False)
names, ids = ["input_ids", "attention_mask"], torch.ones(2, 9, dtype=torch.long)
axes = dict.fromkeys(names, {0: "batch", 1: "length"})
torch.onnx.export(model, (ids, ids), onnx_path, input_names=names, dynamic_axes=axes, dynamo=False)
quantize_dynamic(onnx_path, onnx_path + ".int8")
session = onnxruntime.InferenceSession(onnx_path + ".int8")
tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
rows = csv.DictReader(open(data_path))
texts = sorted((row["text"] for index, row in enumerate(rows) if index % 10 in (0, 2, 4, 6)), key=len)
def predict_labels(run_model, batch_size):
    labels = []
    for start in range(0, len(texts), batch_size):
        batch = tokenizer(texts[start : start + batch_size], padding=True, return_tensors="pt")
        labels.append(torch.as_tensor(run_model({name: batch[name] for name in names})[0]).argmax(1))
    return torch.cat(labels)
def run_session(batch):
    return session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})
expected = predict_labels(lambda batch: model(**batch), 64)
for batch_size in (64, 1):
    print((predict_labels(run_session, batch_size) == expected).sum())
"""


def time_python(*arguments):
    """Return the wall-clock seconds of `python ARGUMENTS`."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def generate_results(context, _case):
    """Yield the export time of the student in `context`."""
    student, data = prepare_student_run(context) / "distill/model", context.data_directory / "banking77/test.csv"
    with tempfile.TemporaryDirectory() as directory:
        options = ["--data", data, "--label", "category"]
        seconds = time_python("-m", "stillroom", "export", student, f"{directory}/bundle", *options)
        peer_seconds = time_python("-c", PEER_SCRIPT, student, f"{directory}/model.onnx", data)
    metric_name = "`stillroom export`, checked on 1,232 texts"
    yield BenchmarkResult.from_durations(metric_name, seconds, peer_seconds, "torch.onnx and a script", 2)
