import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.data import row_blocks
from stillroom.pretrain.batching.shards import map_shard
from stillroom.pretrain.corpus import output, pipeline, selection
from stillroom.pretrain.corpus.inputs import compute_corpus_identities
from stillroom.pretrain.corpus.settings import CorpusSettings
from tests.pretrain.corpus.corpus_helpers import MAX_LENGTH, WORDS, BuiltCorpus, generate_sentences, write_lines


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(pipeline, "PARTITION_BYTES", 40_000)
    monkeypatch.setattr(pipeline, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(row_blocks, "BLOCK_CHARACTERS", 5000)


def test_shards_contain_exactly_the_kept_documents(tmp_path, base, small_parts, monkeypatch):
    monkeypatch.setattr(output, "MAX_SHARD_TOKENS", 3000)
    domain, general = generate_sentences(600), generate_sentences(100, seed=1)
    files = {
        "files": write_lines(tmp_path / "a.txt", domain),
        "replay": write_lines(tmp_path / "b.txt", general + domain[:10]),
    }
    built = BuiltCorpus(tmp_path / "out", base, **files)
    assert sorted(built.read_texts(source="domain")) == sorted(domain)
    assert sorted(built.read_texts(source="replay")) == sorted(general)
    assert built.stats["sources"]["replay"]["dropped"] == {"duplicate": 10}
    assert 6 <= len(built.read_texts(source="domain", split="heldout")) <= 36
    assert {name: source.weight for name, source in built.index.sources.items()} == {"domain": 0.8, "replay": 0.2}
    tokenizer = Tokenizer.from_file(f"{built.directory}/tokenizer/tokenizer.json")
    for name, source in built.index.sources.items():
        for split in ("train", "heldout"):
            ids = []
            for shard in getattr(source, split):
                sequences = map_shard(built.directory, shard)
                assert 0 < shard.tokens == len(sequences.ids) <= 3000 + MAX_LENGTH
                assert sequences.lengths.max() <= MAX_LENGTH
                assert {*sequences.ids[sequences.offsets[:-1]]} == {2}
                assert {*sequences.ids[sequences.offsets[1:] - 1]} == {3}
                ids += [token for token in sequences.ids.tolist() if token not in (2, 3)]
            assert ids == tokenizer.encode(" ".join(built.read_texts(source=name, split=split))).ids[1:-1]
    lengths = sorted(len(text.split()) + 2 for text in domain + general)
    assert built.stats["tokens"]["text"] == sum(lengths) - 2 * len(lengths)
    assert (built.stats["lengths"]["p50"], built.stats["suggested_max_length"]) == (lengths[349], 128)
    assert built.stats["documents"]["split"] == sum(length > MAX_LENGTH for length in lengths)


@pytest.fixture(params=["tasks", "Ray Data"])
def ray_backend(request, ray_cluster, monkeypatch):
    """Makes every corpus that is built on Ray use plain tasks, or Ray Data."""
    if request.param == "Ray Data":
        monkeypatch.setattr(pipeline, "MIN_RAY_DATA_INPUT_BYTES", 0)


def test_output_on_ray_is_byte_identical_for_any_document_order(tmp_path, base, small_parts, ray_backend, monkeypatch):
    texts = generate_sentences(400) + [f"{text} ban" for text in generate_sentences(400)[:100]] + generate_sentences(30)
    local = BuiltCorpus(
        tmp_path / "local", base, files=[write_lines(tmp_path / f"{index}.txt", texts[index::3]) for index in range(3)]
    )
    assert local.stats["dropped"]["near duplicate"] > 30
    monkeypatch.setattr(pipeline, "MIN_RAY_INPUT_BYTES", 0)
    monkeypatch.setattr(pipeline, "CHUNK_BYTES", 7000)
    random.Random(0).shuffle(texts)
    files = [
        write_lines(tmp_path / f"{index}.txt", part)
        for index, part in enumerate([texts[:400], texts[400:500], texts[500:]])
    ]
    assert BuiltCorpus(tmp_path / "ray", base, files=files[::-1]).read_files() == local.read_files()


def test_user_error_in_worker_reaches_driver_unwrapped(tmp_path, base, ray_backend, monkeypatch):
    monkeypatch.setattr(pipeline, "MIN_RAY_INPUT_BYTES", 0)
    keys = {"files": write_lines(tmp_path / "a.csv", ["id,body", "1,hello"]), "text": "bod"}
    with pytest.raises(UserError) as raised:
        BuiltCorpus(tmp_path / "out", base, compute_corpus_identities(CorpusSettings(**keys)), **keys)
    assert type(raised.value) is UserError
    assert str(raised.value).endswith("Did you mean 'body'? Its columns: 'id', 'body'")


@pytest.mark.parametrize(("deduplicate", "copy_count"), [("near", 1), ("exact", 3), (False, 4)])
def test_training_split_has_no_duplicate_of_heldout_text(tmp_path, base, small_parts, deduplicate, copy_count):
    texts = generate_sentences(100, length=200)
    files = write_lines(tmp_path / "a.txt", texts + texts + [text.upper() for text in texts])
    replay = write_lines(
        tmp_path / "b.txt", [f"{text} ban" for text in texts] + generate_sentences(20, seed=1, length=8)
    )
    built = BuiltCorpus(tmp_path / "out", base, files=files, replay=replay, heldout=0.2, deduplicate=deduplicate)
    train, heldout = (
        [text[:100].lower() for text in built.read_texts(split=split) if len(text) > 100]
        for split in ("train", "heldout")
    )
    assert 10 <= len(heldout) == len(set(heldout)) <= 30
    assert not set(train) & set(heldout)
    assert len(train) == copy_count * (100 - len(heldout))


def test_heldout_split_is_capped_and_stable_as_corpus_grows(tmp_path, base, monkeypatch):
    texts = generate_sentences(2000, length=10)
    small = BuiltCorpus(tmp_path / "out", base, files=write_lines(tmp_path / "a.txt", texts[:1000])).read_texts(
        split="heldout"
    )
    large = BuiltCorpus(tmp_path / "out", base, files=write_lines(tmp_path / "a.txt", texts)).read_texts(
        split="heldout"
    )
    assert set(small) == set(large) & set(texts[:1000])
    monkeypatch.setattr(selection, "MAX_DEFAULT_HELDOUT_BYTES", 400)
    assert (
        1 <= len(BuiltCorpus(tmp_path / "out", base, files=str(tmp_path / "a.txt")).read_texts(split="heldout")) <= 20
    )


@pytest.mark.parametrize("seed", range(4))
def test_two_documents_fill_both_splits(tmp_path, base, seed):
    built = BuiltCorpus(
        tmp_path / "out",
        base,
        files=write_lines(tmp_path / "a.txt", generate_sentences(2, seed)),
        heldout=0.5,
        document="line",
    )
    assert built.stats["documents"] | {"split": 0} == {"train": 1, "heldout": 1, "split": 0}


@pytest.mark.parametrize(
    ("lines", "message"),
    [(["text"], "no text"), (["id,text", "1,"], "no text.*empty 1"), (["text", "ban", "Ban"], "only one document")],
)
def test_fewer_than_two_documents_are_rejected(tmp_path, base, lines, message):
    with pytest.raises(UserError, match=message):
        BuiltCorpus(tmp_path / "out", base, files=write_lines(tmp_path / "a.csv", lines))


def test_malformed_row_limit_applies_across_files(tmp_path, base):
    files = [
        write_lines(tmp_path / f"{index:02}.csv", ["id,text", f"1,{text}", "2,too,many"])
        for index, text in enumerate(WORDS)
    ]
    assert BuiltCorpus(tmp_path / "out", base, files=files[:10]).stats["dropped"] == {"broken row": 10}
    with pytest.raises(UserError, match=r"11 of the 22 rows .*00\.csv, line 3"):
        BuiltCorpus(tmp_path / "out", base, files=files[:11])


def test_stale_files_are_deleted_except_for_fingerprint(tmp_path, base):
    for name in ("fingerprint.json", "documents/old.parquet", "tokens/old.arrow", "work/documents/old"):
        StoragePath.parse(tmp_path / "out" / name).write_bytes(b"old")
    files = BuiltCorpus(
        tmp_path / "out", base, files=write_lines(tmp_path / "a.txt", generate_sentences(20))
    ).read_files()
    assert [name for name, content in files.items() if content == b"old"] == ["fingerprint.json"]
    assert {Path(name).parts[0] for name in files} == {
        "fingerprint.json",
        "stats.json",
        "documents",
        "tokens",
        "tokenizer",
    }


def test_tokenizer_is_trained_on_training_split_only(tmp_path, monkeypatch):
    recorded_texts, build_tokenizer = [], pipeline.build_tokenizer

    def record_texts(directory, **options):
        recorded_texts.extend(text for batch in options["texts"]() for text in batch)
        return build_tokenizer(directory, **options)

    monkeypatch.setattr(pipeline, "build_tokenizer", record_texts)
    built = BuiltCorpus(tmp_path / "out", None, files=write_lines(tmp_path / "a.txt", generate_sentences(200)))
    assert recorded_texts == built.read_texts(split="train")
    assert built.stats["tokens"]["text"] < 1.2 * sum(len(text.split()) for text in built.read_texts())
