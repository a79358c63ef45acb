"""Source code, DNA and Chinese, from their files to a served bundle."""

import gzip
import json
import random
import sysconfig
from pathlib import Path

import pytest
import requests
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoTokenizer

import stillroom
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.data.readers import fasta
from stillroom.data.readers.discovery import find_files
from stillroom.data.readers.documents import read_documents
from stillroom.data.readers.settings import InputSettings
from stillroom.distill.tasks.transfer import augment_examples
from stillroom.pipeline.recipe_generation import write_recipe
from stillroom.pretrain.corpus.texts import read_corpus_texts
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.types import create_task
from tests import distributed_helpers, synthetic_data

FASTA = ">one first\nACGTAC\nGTnnac\n>two\nMKV*\n"
MAIL_LIKE_CODE = '''"""
From: someone
To: another
Subject: a sample
Date: today

On Mon, 1 Jan 2024 at 10:00, the printer wrote:

> quoted

Sent from my iPhone
--
"""


def page():
    return "<html><body><p>Thanks,</p></body></html>"'''
HTML_LIKE_CODE = "<html><body><p>Hello <?= $name ?></p></body></html>"
CLEANER = Cleaner(CleaningSettings())


def read_texts(path):
    rows = read_documents(find_files(str(path)).files[0], InputSettings(files=str(path)))[1]
    return [getattr(row, "cells", [None])[0] for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        FASTA.encode(),
        FASTA.replace("\n", "\r\n").encode("utf-8-sig"),
        FASTA.replace("\n", "\r").encode(),
        b"; a comment\n\n>one\n  1 ACG TAC\n\n  7 GTnnac\n>empty\n>two\nMKV*",
    ],
)
def test_fasta_is_read_with_any_line_ending_and_layout(tmp_path, content):
    (tmp_path / "genes.FA.gz").write_bytes(gzip.compress(content))
    assert read_texts(tmp_path / "genes.FA.gz") == ["ACGTACGTnnac", "MKV*"]


def test_long_fasta_record_is_split_and_malformed_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(fasta, "CHUNK_LETTERS", 5)
    (tmp_path / "a.fasta").write_text(">x\nAAAAACCCCCGGGGGT\nTT\n>y\nA,C\n")
    assert read_texts(tmp_path / "a.fasta") == ["AAAAA", "CCCCC", "GGGGG", "TTT", None]
    (tmp_path / "a.fasta").write_text("ACGT\n")
    with pytest.raises(stillroom.UserError, match="line 1: a FASTA file starts with"):
        read_texts(tmp_path / "a.fasta")


@given(
    st.sampled_from(["", "ACCA", "AGGA"]), st.text("ACGT", min_size=16, max_size=16) | st.text("ACGTNacgt", min_size=1)
)
def test_cleaner_preserves_dna(start, rest):
    assert CLEANER.clean_text(start + rest).text == start + rest


def test_cleaner_preserves_chinese(shared_data):
    articles = json.loads((shared_data / "xquad/xquad.zh.json").read_bytes())["data"]
    texts = [paragraph["context"].strip("\ufeff \n") for article in articles for paragraph in article["paragraphs"]]
    assert [(cleaned.text, cleaned.drop_reason) for cleaned in map(CLEANER.clean_text, texts)] == [
        (text, None) for text in texts
    ]


def test_corpus_preserves_code_except_secrets(tmp_path):
    assert CLEANER.clean_text(HTML_LIKE_CODE).text != HTML_LIKE_CODE
    sources = {
        f"{name}.py": Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text().strip() for name in ("bisect", "abc")
    }
    sources |= {"mail.py": MAIL_LIKE_CODE, "page.php": HTML_LIKE_CODE, "key.rs": 'let password = "hunter2Hunter";'}
    (tmp_path / "src").mkdir()
    for name, source in sources.items():
        (tmp_path / "src" / name).write_text(source)
    pipeline = synthetic_data.make_pipeline_with_corpus(tmp_path, model={}, corpus={"files": str(tmp_path / "src")})
    expected = [source.replace("hunter2Hunter", "[SECRET]") for source in sources.values()]
    assert sorted(read_corpus_texts(pipeline.output / "corpus")) == sorted(expected)
    assert Cleaner.load(tmp_path / "run/corpus/tokenizer").clean_text(HTML_LIKE_CODE).text == HTML_LIKE_CODE
    (tmp_path / "src/notes.txt").write_text("A script beside the data is not data.")
    assert len(find_files(str(tmp_path / "src")).files) == 1


def test_cleaner_preserves_code_that_resembles_personal_data():
    code = "out = q@k.mT + x@self.weights\nsecret_key = settings.SECRET_KEY2\n__version__ = '10.2.3.4'"
    assert CLEANER.clean_text(code).text == code


def test_text_file_with_code_or_fasta_extension_is_read_as_text(tmp_path):
    for name, line in {"items.jl": '{"text": "one"}', "news.cs": "one", "train.fa": "one"}.items():
        (tmp_path / name).write_text(f"{line}\n" * 200)
        assert read_texts(tmp_path / name) == ["one"] * 200


def test_init_writes_kmer_recipe_for_genome(tmp_path):
    (tmp_path / "genome").mkdir()
    (tmp_path / "genome/metadata.tsv").write_text("name\tnote\nx\tone long record\n")
    (tmp_path / "genome/x.fna").write_text(">x\n" + "".join(random.Random(0).choices("ACGTacgt", k=300_000)))
    write_recipe([str(tmp_path / "genome")], tmp_path / "recipe.yaml")
    recipe = yaml.safe_load((tmp_path / "recipe.yaml").read_text()) | {"output": str(tmp_path / "run")}
    pipeline = synthetic_data.make_pipeline_with_corpus(tmp_path, **recipe)
    assert 40_000 < pipeline.corpus_stage.shard_index.epoch_tokens < 50_000
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/corpus/tokenizer")
    assert tokenizer.tokenize("acgCGAtt") == ["ACGCGA", "T", "T"]
    assert all(
        copy.text.isalpha()
        for copy in augment_examples(
            [Example("ACGT" * 9), Example("TTGA" * 9)],
            create_task(TaskConfig(kind="classify", max_length=64), Tokenizer(BPE())),
            9,
            0,
        )
    )
    recipe |= {
        "output": str(tmp_path / "other"),
        "model": distributed_helpers.write_model(tmp_path / "m", distributed_helpers.make_hf_model("bert")).name,
    }
    with pytest.raises(stillroom.UserError, match="almost all of this text as its unknown token"):
        synthetic_data.make_pipeline_with_corpus(
            tmp_path, **{key: value for key, value in recipe.items() if key != "vocabulary"}
        )


def generate_context_text(name, rng):
    if name == "chinese":
        return "".join(rng.choices("我们的打印机今天坏了，请尽快😀处理。", k=rng.randint(2, 9)))
    if name == "code":
        return "".join(rng.choices(["x = 1\n", "\tif é:\n", "    pass\n", "y += x\n"], k=rng.randint(1, 3)))
    return "".join(rng.choices(["ACG", "CGA", "GAC", "CCA"], k=rng.randint(2, 12)))


@pytest.mark.parametrize(
    ("name", "vocabulary", "entity_text"),
    [
        ("dna", {"kind": "characters"}, "TTTTT"),
        ("code", {"kind": "characters"}, "QQQ"),
        ("chinese", {"kind": "bytes"}, "北京"),
    ],
)
def test_served_tagger_returns_exact_character_spans(tmp_path, name, vocabulary, entity_text):
    rng = random.Random(0)
    contexts = [(generate_context_text(name, rng), generate_context_text(name, rng)) for _ in range(200)]
    records = [
        {"text": prefix + entity_text + suffix, "spans": [[len(prefix), len(prefix + entity_text), "HIT"]]}
        for prefix, suffix in contexts
    ]
    files = (
        str(tmp_path / "genes.fasta")
        if name == "dna"
        else synthetic_data.write_jsonl(tmp_path / "text.jsonl", records[:150])
    )
    (tmp_path / "genes.fasta").write_text(
        "".join(f">{index}\n{record['text']}\n" for index, record in enumerate(records[:150]))
    )
    training = {"steps": 40, "batch_tokens": 300, "learning_rate": 0.01}
    pipeline = synthetic_data.make_pipeline_with_corpus(
        tmp_path,
        model={"architecture": "modernbert", "layers": 1, "hidden": 32},
        corpus={"files": files},
        vocabulary=vocabulary,
        task={"kind": "tag", "train": synthetic_data.write_jsonl(tmp_path / "tags.jsonl", records[:180]), **training},
        export={},
    )
    synthetic_data.train_stage(pipeline, "finetune")
    synthetic_data.run_driver_stage(pipeline, "export")
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path / "run/finetune/model"), records[-1]["text"]
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text
    with stillroom.serve(tmp_path / "run/export") as url:
        answers = requests.post(url, json={"inputs": [record["text"] for record in records[180:]]}).json()
    predicted_spans = [
        [[entity["start"], entity["end"], entity["entity_group"]] for entity in answer] for answer in answers
    ]
    assert predicted_spans == [record["spans"] for record in records[180:]]
