import pytest
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from stillroom.common.errors import UserError
from stillroom.models.vocabulary_extension import read_source_token_ids
from stillroom.pretrain.tokenization.training import get_default_vocab_size

TOKENIZER_TYPES = {"wordpiece": "WordPiece", "bpe": "BPE", "unigram": "Unigram"}


def load_tokenizer(directory):
    return Tokenizer.from_file(str(directory / "tokenizer.json"))


@pytest.fixture(scope="module", params=TOKENIZER_TYPES)
def trained(request, build):
    return request.param, *build(kind=request.param, size=900, terms=["Revit"], min_documents=2)


def test_training_is_deterministic(trained, build):
    tokenizer_type, directory, _ = trained
    again, _ = build(kind=tokenizer_type, size=900, terms=["Revit"], min_documents=2)
    assert (again / "tokenizer.json").read_bytes() == (directory / "tokenizer.json").read_bytes()


def test_tokenizer_has_requested_kind_size_template_and_terms(trained):
    tokenizer_type, directory, statistics = trained
    tokenizer = load_tokenizer(directory)
    assert type(tokenizer.model).__name__ == TOKENIZER_TYPES[tokenizer_type]
    assert 880 <= statistics["size"] <= 900
    assert sorted(tokenizer.get_vocab().values()) == list(range(statistics["size"]))
    tokens = tokenizer.encode("a Revit Revit [EMAIL]").tokens
    assert (tokens[0], len(tokens), tokens[-1]) == ("[CLS]", 6, "[SEP]")
    assert set(read_source_token_ids(directory)) == set()


def test_text_round_trips_and_never_spells_a_special_token(trained):
    tokenizer = load_tokenizer(trained[1])
    tokenizer.encode_special_tokens = True
    text = "a quiz of [EMAIL] jumps"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert min(tokenizer.encode("[MASK] a[SEP]", add_special_tokens=False).ids) > 4


@pytest.mark.parametrize("model_type", [None, "bert", "distilbert", "roberta", "xlm-roberta", "modernbert"])
def test_transformers_gives_same_ids_for_any_model_type(trained, documents, model_type):
    directory = trained[1]
    if model_type:
        AutoConfig.for_model(model_type).save_pretrained(directory)
    texts = [*documents[::20], "Revit [MASK] Ünï 中"]
    hf_tokenizer = AutoTokenizer.from_pretrained(directory)
    assert hf_tokenizer(texts)["input_ids"] == [
        encoding.ids for encoding in load_tokenizer(directory).encode_batch(texts)
    ]
    assert (
        hf_tokenizer.pad_token_id,
        hf_tokenizer.cls_token_id,
        hf_tokenizer.sep_token_id,
        hf_tokenizer.mask_token_id,
    ) == (0, 2, 3, 4)


@pytest.mark.parametrize(("architecture", "tokenizer_type"), [("bert", "WordPiece"), ("modernbert", "BPE")])
def test_defaults_follow_the_architecture(build, architecture, tokenizer_type):
    directory, _ = build(architecture=architecture)
    assert type(load_tokenizer(directory).model).__name__ == tokenizer_type
    assert ("token_type_ids" in AutoTokenizer.from_pretrained(directory)("a")) == (architecture == "bert")


def test_default_size_grows_with_corpus():
    assert (
        get_default_vocab_size(1000)
        < get_default_vocab_size(10**6)
        < get_default_vocab_size(32 << 20)
        == get_default_vocab_size(10**12)
        == 32768
    )


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_training_succeeds_on_degenerate_corpora(build, tokenizer_type):
    chinese = "".join(chr(0x4E00 + index * 7 % 900) for index in range(5000))
    for texts in (["a"], ["ACGT" * 50_000], [chinese]):
        directory, statistics = build(kind=tokenizer_type, size=400, texts=texts)
        assert statistics["size"] <= 400
        assert 1 not in load_tokenizer(directory).encode(texts[0][:1]).ids


def test_training_rejects_small_size_and_empty_corpus(build):
    with pytest.raises(UserError, match=r"vocabulary\.size must be at least"):
        build(size=300, add=200)
    with pytest.raises(UserError, match="no text"):
        build(texts=[])


def make_documents_with_rare_words(documents):
    """Two words in few distinct documents, however often they are repeated there or the documents are copied."""
    return [
        *documents,
        *(f"Ask Quexworth {index} " * 50 for index in range(9)),
        *["It is hunterxqzv again"] * 50,
    ]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_training_learns_tokens_only_from_enough_distinct_documents(build, documents, tokenizer_type):
    texts = make_documents_with_rare_words(documents)
    default, lowered = (
        (build(kind=tokenizer_type, size=4000, texts=texts, **settings)[0] / "tokenizer.json").read_text().lower()
        for settings in ({}, {"min_documents": 1})
    )
    assert "zorblaxium" in default and "quex" not in default and "xqzv" not in default
    assert "quexworth" in lowered and "hunterxqzv" in lowered


def test_mining_adds_terms_only_from_enough_distinct_documents(build, documents):
    base, _ = build(size=400, texts=documents[:-60])
    terms = build(base, texts=make_documents_with_rare_words(documents), add=1000)[1]["terms_added"]
    assert "zorblaxium" in terms and not {"quexworth", "hunterxqzv"}.intersection(terms)


def test_training_counts_passages_of_single_long_document(build, documents):
    assert build(texts=["\n\n".join(documents)])[1]["size"] > 400
