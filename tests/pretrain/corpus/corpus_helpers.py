"""Generated text, and a corpus that is built in this process."""

import random

import pyarrow.parquet as pq

from stillroom.common.storage import StoragePath
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.corpus.inputs import check_inputs
from stillroom.pretrain.corpus.pipeline import build_corpus
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.pretrain.corpus.texts import read_corpus_statistics
from tests.log_capture import capture_messages

WORDS = [first + second for first in "bcdfghklmnprst" for second in ("uv", "ub", "yx", "ux", "yq", "yv", "vk", "yz")]
"""Invented words, none of which redaction takes for a name."""
MAX_LENGTH = 32


def generate_sentences(count, seed=0, length=None):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=length or rng.randint(5, 90))) for _ in range(count)]


def write_lines(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return str(path)


class BuiltCorpus:
    def __init__(self, directory, base, input_identities=None, **keys):
        self.directory = StoragePath.parse(directory)
        settings = CorpusSettings(**keys)
        with capture_messages() as self.messages:
            build_corpus(
                self.directory,
                settings,
                input_identities=input_identities or check_inputs(settings),
                max_length=MAX_LENGTH,
                base=base,
                architecture="bert",
                vocabulary=None,
            )
        self.stats = read_corpus_statistics(self.directory)
        self.index = ShardIndex.load(self.directory)
        assert self.stats["read"] == self.stats["kept"] + sum(self.stats["dropped"].values())

    def read_texts(self, **column_values):
        rows = pq.read_table(f"{self.directory}/documents").to_pylist()
        return [row["text"] for row in rows if column_values.items() <= row.items()]

    def read_files(self):
        return {name: (self.directory / name).read_bytes() for name in self.directory.list_files()}
