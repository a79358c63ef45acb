"""Time the corpus stage from process start to finished shards, and compare it with datatrove.

The text is bug reports, chat and Wikipedia, padded with the source code of the installed packages. Beyond that,
its lines are recombined. datatrove is skipped above 500 MB, so `corpus:2000` times Stillroom alone.
"""

import csv
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

from benchmarks.results import BenchmarkResult

MODEL = "google-bert/bert-base-uncased"
CASES = ["1", "100"]  # MB
FILE_COUNT = 8
PASSAGE_CHARACTERS = 2000
RECOMBINED_TEXT_COUNT, RECOMBINED_LINES = 6, 8
MAX_PEER_MEGABYTES = 500


def split_passages(path: Path) -> Iterator[str]:
    """Yield the file at `path` in passages of about `PASSAGE_CHARACTERS`."""
    passage = ""
    for line in path.read_text(errors="replace").splitlines(keepends=True):
        passage += line
        if len(passage) >= PASSAGE_CHARACTERS:
            yield passage
            passage = ""


def iterate_real_texts(data_directory: Path) -> Iterator[str]:
    """Yield the documents in `data_directory`, and then passages of the installed packages."""
    csv.field_size_limit(1 << 24)
    for path in sorted(data_directory.glob("gitbugs/*.csv")):
        with path.open(newline="") as file:
            yield from (f"{row['Summary']}\n\n{row['Description']}" for row in csv.DictReader(file))
    packages = Path(sysconfig.get_path("purelib"))
    source = sorted([*packages.rglob("*.py"), *packages.rglob("*.h")])
    random.Random(0).shuffle(source)
    for path in [
        *sorted(data_directory.glob("wikitext2_raw/*")),
        *sorted(data_directory.glob("ubuntu_irc/*")),
        *source,
    ]:
        yield from split_passages(path)


def iterate_texts(data_directory: Path) -> Iterator[str]:
    """Yield the real texts, and then endless new ones, each made of runs of lines from randomly chosen real texts."""
    texts = []
    for text in iterate_real_texts(data_directory):
        texts.append(text)
        yield text
    generator = random.Random(0)
    while True:
        parts = (text.splitlines(keepends=True) for text in generator.sample(texts, RECOMBINED_TEXT_COUNT))
        yield "".join(
            line for lines in parts for line in lines[generator.randrange(len(lines) or 1) :][:RECOMBINED_LINES]
        )


def write_input(data_directory: Path, input_directory: Path, megabytes: float, file_count: int) -> None:
    """Write `megabytes` of distinct texts from `data_directory` to `file_count` files in `input_directory`."""
    input_directory.mkdir()
    text_hashes, size = set(), 0
    with ExitStack() as stack:
        files = [stack.enter_context((input_directory / f"{index}.jsonl").open("w")) for index in range(file_count)]
        for text in iterate_texts(data_directory):
            if hash(text) not in text_hashes:
                files[len(text_hashes) % file_count].write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
                text_hashes.add(hash(text))
                size += len(text.encode())
            if size >= megabytes * 1e6:
                return


def measure_command(command: list[str], log: Path) -> tuple[float, float]:
    """Run `command` with its output in `log`, and return its seconds and the peak RSS in MB of its largest process."""
    start, peak_bytes = time.perf_counter(), 0
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, *(member.memory_info().rss for member in members))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.25)
    if process.returncode:
        sys.exit(log.read_text()[-3000:])
    return time.perf_counter() - start, peak_bytes / 1e6


def generate_results(context, megabytes):
    """Yield the result for a corpus of `megabytes`, made from the data of `context`."""
    with tempfile.TemporaryDirectory() as scratch:
        source, recipe, log = (Path(scratch, name) for name in ("input", "recipe.yaml", "log"))
        write_input(context.data_directory, source, float(megabytes), FILE_COUNT)
        recipe.write_text(json.dumps({"output": f"{scratch}/out", "model": MODEL, "corpus": {"files": str(source)}}))
        seconds, memory = measure_command(
            [sys.executable, "-m", "stillroom", "run", str(recipe), "--until", "corpus"], log
        )
        metric_name = f"Corpus of {megabytes} MB"
        if float(megabytes) > MAX_PEER_MEGABYTES:
            yield BenchmarkResult(
                metric_name, f"{seconds:,.1f} s; the largest process has {memory:,.0f} MB", "", "", "", True
            )
            return
        peer_arguments = [str(Path(__file__).with_name("corpus_datatrove.py")), str(source), f"{scratch}/peer"]
        peer_arguments += [hf_hub_download(MODEL, "tokenizer.json"), str(len(os.sched_getaffinity(0)))]
        peer_seconds, peer_memory = measure_command([context.peers_python, *peer_arguments], log)
    note = f"datatrove; its largest process has {peer_memory:,.0f} MB to our {memory:,.0f}"
    yield BenchmarkResult.from_durations(metric_name, seconds, peer_seconds, note, 6 if float(megabytes) >= 100 else 2)
