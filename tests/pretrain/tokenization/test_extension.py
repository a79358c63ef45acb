import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from stillroom.common.errors import UserError
from stillroom.models.embedding_extension import extend_embeddings
from stillroom.models.source import ModelSource
from stillroom.models.vocabulary_extension import read_source_token_ids, write_source_token_ids
from tests.distributed_helpers import make_hf_model

BERT = "google-bert/bert-base-uncased"
BASES = [
    pytest.param((BERT, "bert"), id="bert"),
    pytest.param(("google-bert/bert-base-cased", "bert"), id="bert-cased"),
    pytest.param(("FacebookAI/roberta-base", "roberta"), id="roberta"),
    pytest.param(("answerdotai/ModernBERT-base", "modernbert"), id="modernbert"),
    pytest.param(("distilbert/distilbert-base-uncased", "distilbert"), id="distilbert", marks=pytest.mark.slow),
    pytest.param(("FacebookAI/xlm-roberta-base", "xlm-roberta"), id="xlm-roberta", marks=pytest.mark.slow),
    pytest.param((None, "xlm-roberta"), id="small-unigram"),
]
TERMS = ["Revit", "log4j", "C++", "Navisworks Manage"]
NEAR_MISSES = "Revitalize revitalize preRevit log4jx Zorblaxiums [email] EMAIL C+ naïve 中文  two\n\nlines"


def load_tokenizer(directory):
    return Tokenizer.from_file(str(directory / "tokenizer.json"))


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def make_tiny_model(model_type, size, **options):
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    config = AutoConfig.for_model(model_type, vocab_size=size, pad_token_id=0, **shape, **options)
    model = AutoModelForMaskedLM.from_config(config).eval()
    torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model


@pytest.fixture(scope="module", params=BASES)
def case(request, build, documents):
    base, model_type = request.param
    base = base or build(kind="unigram", texts=documents[:-60])[0]
    plain, _ = build(base, model_type)
    directory, statistics = build(base, model_type, terms=TERMS, add=120)
    return SimpleNamespace(**locals(), original=load_tokenizer(plain), extended=load_tokenizer(directory))


def test_tokenizer_matches_base_without_settings(case, documents):
    with ModelSource.from_name(str(case.base)).open_directory() as source:
        hf_tokenizer = AutoTokenizer.from_pretrained(source)
    actual = AutoTokenizer.from_pretrained(case.plain)
    texts = [*documents[::5], NEAR_MISSES, f"a {hf_tokenizer.mask_token} b"]
    assert (
        actual(texts)["input_ids"]
        == hf_tokenizer(texts)["input_ids"]
        == [e.ids for e in case.original.encode_batch(texts)]
    )
    assert actual("a", "b")["input_ids"] == hf_tokenizer("a", "b")["input_ids"]
    assert actual.special_tokens_map == hf_tokenizer.special_tokens_map
    assert ("token_type_ids" in actual("a")) == (case.model_type == "bert")
    assert {path.name for path in case.plain.iterdir()} == {"tokenizer.json", "tokenizer_config.json"}


@pytest.mark.parametrize("term", ["Revit", "log4j", "C++", "[EMAIL]", "Zorblaxium"])
def test_term_is_one_token_without_extra_space(case, term):
    case.extended.encode_special_tokens = True
    assert len(encode_text(case.extended, f"use {term} now")) == len(encode_text(case.original, "use now")) + 1
    case.extended.encode_special_tokens = False


def test_extension_preserves_other_ids_and_never_lengthens_text(case, documents):
    added = set(read_source_token_ids(case.directory))
    terms = re.compile("|".join(rf"(?<![^\W\d_]){re.escape(term)}" for term in case.statistics["terms_added"]), re.I)
    assert encode_text(case.extended, NEAR_MISSES) == encode_text(case.original, NEAR_MISSES)
    for line in "\n".join(documents).split("\n")[::3]:
        old, new = encode_text(case.original, line), encode_text(case.extended, line)
        assert len(new) <= len(old)
        assert new == old or (added & set(new) and terms.search(line))
    assert case.statistics["tokens_per_word_after"] < case.statistics["tokens_per_word_before"]


def test_extension_preserves_ids_of_base_tokens(case):
    words = case.original.decode_batch(
        [[index] for index in range(200, min(case.original.get_vocab_size(), 50_250), 3)]
    )
    added = set(read_source_token_ids(case.directory))
    for old, new in zip(case.original.encode_batch_fast(words), case.extended.encode_batch_fast(words), strict=True):
        assert new.ids == old.ids or added & set(new.ids)


@given(st.lists(st.sampled_from([*TERMS, "[EMAIL]", "quuxifier", "the", "ize", " ", " ", ", ", "(", ")", "\n"])))
def test_text_round_trips(case, parts):
    text = "".join(parts)
    old, new = (tokenizer.decode(encode_text(tokenizer, text)) for tokenizer in (case.original, case.extended))
    if type(case.original.model).__name__ == "WordPiece":  # which loses spaces, and maybe case, with any vocabulary
        old, new = (decoded.replace(" ", "").lower() for decoded in (old, new))
    assert new == old
    assert len(encode_text(case.extended, text)) <= len(encode_text(case.original, text))


def test_extended_tokenizer_round_trips_through_transformers(case, documents, tmp_path):
    shutil.copytree(case.directory, tmp_path / "model")
    AutoConfig.for_model(case.model_type).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "again")
    hf_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "again")
    texts = [*documents[::10], NEAR_MISSES, " (".join(TERMS)]
    assert hf_tokenizer(texts)["input_ids"] == [encoding.ids for encoding in case.extended.encode_batch(texts)]
    assert len(hf_tokenizer) == case.statistics["size"] == max(hf_tokenizer.get_vocab().values()) + 1


def test_unused_slots_are_taken_first(case):
    slots = {index for token, index in case.original.get_vocab().items() if token.startswith("[unused")}
    added, size = set(read_source_token_ids(case.directory)), case.original.get_vocab_size()
    assert len(added) == case.statistics["tokens_added"] > 10
    assert len(added & slots) == min(len(added), len(slots))
    assert added - slots == set(range(size, case.statistics["size"]))


@pytest.mark.parametrize("tied", [True, False])
def test_new_embeddings_are_source_means_and_base_logits_are_unchanged(case, tied, tmp_path):
    size = case.original.get_vocab_size()
    model = make_tiny_model(case.model_type, size, tie_word_embeddings=tied)
    tokens = case.original.encode("the old words").ids
    before = model(torch.tensor([tokens])).logits
    embeddings, bias = model.get_input_embeddings().weight.clone(), model.get_output_embeddings().bias.clone()
    extend_embeddings(model, case.directory)
    model.save_pretrained(tmp_path)
    [new] = set(encode_text(case.extended, "use Revit")) & set(read_source_token_ids(case.directory))
    pieces = encode_text(case.original, "use Revit")[len(encode_text(case.original, "use")) :]
    kept = sorted(set(range(size)) - set(read_source_token_ids(case.directory)))
    for result in (model, AutoModelForMaskedLM.from_pretrained(tmp_path)):
        after, head = result(torch.tensor([tokens])).logits, result.get_output_embeddings()
        assert after.shape[-1] == case.statistics["size"]
        torch.testing.assert_close(after[..., kept], before[..., kept])
        torch.testing.assert_close(result.get_input_embeddings().weight[new], embeddings[pieces].mean(0))
        torch.testing.assert_close(head.bias[new], bias[pieces].mean())
        assert (head.weight is result.get_input_embeddings().weight) == tied


def test_second_extension_preserves_first(case, build):
    directory, _ = build(case.directory, case.model_type, terms=[*TERMS, "Xyzzy3D"])
    again, text = load_tokenizer(directory), "use Revit (log4j) C++ [EMAIL] Zorblaxium"
    assert encode_text(again, text) == encode_text(case.extended, text)
    assert {again.decode([index]).strip().lower() for index in read_source_token_ids(directory)} == {"xyzzy3d"}
    assert len(encode_text(again, "use Xyzzy3D")) == len(encode_text(again, "use")) + 1
    assert not set(read_source_token_ids(directory)) & set(read_source_token_ids(case.directory))


def test_extension_accepts_directory_with_only_vocab_txt(build, tmp_path):
    with ModelSource.from_name(BERT).open_directory() as source:
        for name in ("vocab.txt", "config.json"):
            shutil.copy(source / name, tmp_path)
    old, new = (load_tokenizer(build(base, terms=["Revit"])[0]) for base in (tmp_path, BERT))
    assert old.encode(f"Revit {NEAR_MISSES}").ids == new.encode(f"Revit {NEAR_MISSES}").ids


def test_loading_ignores_truncation_and_applies_config_overrides(build, tmp_path):
    tokenizer = load_tokenizer(build(BERT)[0])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer", "do_lower_case": false}')
    assert load_tokenizer(build(tmp_path)[0]).encode("a b c D").tokens == ["[CLS]", "a", "b", "c", "[UNK]", "[SEP]"]


def test_invalid_terms_and_files_are_rejected(build, tmp_path):
    with pytest.raises(UserError, match="special token"):
        build(BERT, terms=["[MASK]"])
    with pytest.raises(UserError, match="holds no tokenizer"):
        build(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="Cannot read the tokenizer"):
        build(tmp_path)


def test_only_vocabulary_is_resized_when_hidden_size_equals_vocab_size(tmp_path):
    model, ids = make_hf_model("bert", hidden=64, vocab_size=64).eval(), torch.tensor([[0, 9, 2]])
    before = model(ids).logits
    write_source_token_ids(tmp_path, {64: [7, 8]})
    extend_embeddings(model, tmp_path)
    torch.testing.assert_close(model(ids).logits[..., :64], before)


def test_term_is_one_token_beside_japanese_korean_and_thai(case, build):
    texts = [
        "新しいZentriqで保存できません",
        "새로운Zentriq에서 저장",
        "ที่Zentriqบันทึก",
        "ﾃｽﾄZentriqﾃｽﾄ",
        "젠트릭에서 저장",
    ]
    directory, _ = build(case.base, case.model_type, texts=texts, terms=["Zentriq", "젠트릭"])
    tokenizer, added_ids = load_tokenizer(directory), set(read_source_token_ids(directory))
    for text in texts:
        assert len(added_ids.intersection(encode_text(tokenizer, text))) == 1, text
    for text in ("新しいZentriqsで", "새로운Zentriqs에서"):
        assert encode_text(tokenizer, text) == encode_text(case.original, text)


def test_mined_korean_word_does_not_split_a_longer_word(build):
    base, texts = "FacebookAI/roberta-base", ["우리 회사 Zentriq에서 저장"] * 9
    directory, statistics = build(base, "roberta", texts=texts, add=9, min_documents=1)
    assert {"회사", "Zentriq"} <= set(statistics["terms_added"])
    extended, original = load_tokenizer(directory), load_tokenizer(build(base, "roberta")[0])
    assert len(encode_text(extended, " 회사")) == 1
    assert encode_text(extended, " 회사원 자회사") == encode_text(original, " 회사원 자회사")
