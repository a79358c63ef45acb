"""Damaged corpus files, and input files that change during a run."""

import os
import shutil
from pathlib import Path

import pytest

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.pretrain.batching.checksums import CorruptCorpusError
from stillroom.pretrain.batching.masked_batches import MaskedBatches
from stillroom.pretrain.corpus import ingestion
from stillroom.pretrain.corpus.inputs import check_inputs
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.pretrain.corpus.texts import read_corpus_statistics, read_corpus_texts
from tests import synthetic_data
from tests.pretrain.corpus.corpus_helpers import BuiltCorpus, generate_sentences, write_lines

FORMAT_1_CORPUS = Path(__file__).parents[2] / "formats/1/run/corpus"


def read_everything(directory):
    corpus = StoragePath.parse(directory)
    batches = MaskedBatches(corpus, seed=0, batch_tokens=100, mask_rate=0.3, whole_words=False, eval_tokens=1)
    assert batches.get_training_batch(1, 0, 1).token_count > 0
    assert next(batches.get_evaluation_batches(0, 1, 4096)["eval"]).token_count > 0
    assert len(list(read_corpus_texts(corpus))) == read_corpus_statistics(corpus)["kept"]


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


@pytest.fixture
def corpus(tmp_path, base):
    BuiltCorpus(tmp_path / "corpus", base, files=write_lines(tmp_path / "a.txt", generate_sentences(50)))
    return tmp_path / "corpus"


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty", "delete"])
def test_damage_to_any_file_is_reported_with_its_path(corpus, damage):
    read_everything(corpus)
    paths = [path for path in corpus.rglob("*") if path.is_file()]
    assert {path.suffix for path in paths} == {".json", ".arrow", ".parquet"}
    for path in paths:
        content = path.read_bytes()
        middle = len(content) // 2
        if damage == "delete":
            path.unlink()
        else:
            path.write_bytes({"flip": flip_bit(content, middle), "truncate": content[:middle], "empty": b""}[damage])
        with pytest.raises(CorruptCorpusError, match=f"^{path} is damaged"):
            read_everything(corpus)
        path.write_bytes(content)


def test_flipped_bit_at_any_offset_of_index_is_detected(corpus):
    path = corpus / "tokens/index.json"
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(flip_bit(content, offset))
        with pytest.raises(CorruptCorpusError, match=r"index\.json is damaged"):
            read_everything(corpus)


def test_format_1_corpus_opens_and_its_truncated_shard_is_named(tmp_path):
    corpus = shutil.copytree(FORMAT_1_CORPUS, tmp_path / "corpus")
    read_everything(corpus)
    os.truncate(corpus / "tokens/domain-train-0000-00.arrow", 700)
    with pytest.raises(CorruptCorpusError, match=r"domain-train-0000-00\.arrow is damaged"):
        read_everything(corpus)


@pytest.mark.parametrize("changed_name", ["a.txt", "new.txt"])
def test_input_changed_after_hashing_is_rejected(tmp_path, base, changed_name):
    write_lines(tmp_path / "a.txt", generate_sentences(50))
    files = f"{tmp_path}/*.txt"
    identities = check_inputs(CorpusSettings(files=files))
    write_lines(tmp_path / changed_name, generate_sentences(9))
    with pytest.raises(UserError, match=f"{changed_name} changed during the run"):
        BuiltCorpus(tmp_path / "out", base, input_identities=identities, files=files)


def test_input_changed_and_restored_while_it_is_read_is_rejected(tmp_path, base, monkeypatch):
    path = Path(write_lines(tmp_path / "a.txt", generate_sentences(50)))
    backup = shutil.copy2(path, tmp_path / "backup")
    read_documents = ingestion.read_documents

    def read_truncated_file(*arguments, **options):
        write_lines(path, generate_sentences(9))
        description, rows = read_documents(*arguments, **options)
        rows = list(rows)
        Path(shutil.copy2(backup, tmp_path / "restored")).replace(path)
        return description, iter(rows)

    monkeypatch.setattr(ingestion, "read_documents", read_truncated_file)
    with pytest.raises(UserError, match=r"a\.txt changed during the run"):
        BuiltCorpus(tmp_path / "out", base, files=str(path))


def test_task_file_changed_after_hashing_is_rejected(tmp_path):
    rows = [[f"w{index} w1", ["low", "high"][index % 2]] for index in range(60)]
    path = synthetic_data.write_table(tmp_path / "train.csv", ["text", "label"], rows)
    pipeline = synthetic_data.make_pipeline(tmp_path, {"kind": "classify", "train": path})
    synthetic_data.write_table(Path(path), ["text", "label"], rows[:50])
    with pytest.raises(UserError, match=r"task\.train changed during the run"):
        _ = pipeline.task_data.dataset
    synthetic_data.write_table(Path(path), ["text", "label"], rows)
    assert sum(map(len, (pipeline.task_data.dataset.train, pipeline.task_data.dataset.test))) > 40
