from functools import cache
from itertools import pairwise

import pyarrow as pa
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from stillroom.pretrain.corpus.document_tokenizer import DocumentTokenizer

SPECIAL_TOKENS = ["<pad>", "<unk>", "<s>", "</s>", "<mask>"]
TRAINING_TEXTS = [
    "the printer's tray is jammed again",
    "unbelievably  slow\n\n login, 123 times: <a>/s Σσ café 打印",
] * 20
PIECES = ["the", "printer", "jammed", "unbelievably", "'s", "s", "é", "\u0301", "Σ", "打", "印", "я", "12", "\x00"]
PIECES += ["[EMAIL]", "Revit", "revit", "Server", "Revit Server", "C++", "C", "+", ".", ".", "_", "(", "=", "\u0338"]
PIECES += [" ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u2003", "\u3000", "\u200b", "\x1c", "\x85"]
text_lists = st.lists(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), max_size=8)
TOKENIZER_TYPES = ["wordpiece", "bpe", "bpe with prefix", "unigram", "unsplit"]
HUB_MODELS = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
HUB_MODELS += ["answerdotai/ModernBERT-base"]


def train_tokenizer(tokenizer_type):
    options = {"vocab_size": 300, "special_tokens": SPECIAL_TOKENS, "show_progress": False}
    if tokenizer_type == "wordpiece":
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        options["vocab_size"] = 70
    elif tokenizer_type == "unigram":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        options["unk_token"] = "<unk>"
    else:
        tokenizer, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
            tokenizer_type == "bpe with prefix", use_regex=tokenizer_type != "unsplit"
        )
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(TRAINING_TEXTS, trainer(**options))
    tokenizer.post_processor = processors.BertProcessing(("</s>", 3), ("<s>", 2))
    return tokenizer


@cache
def build_tokenizer_pair(tokenizer_type):
    """Return a reference tokenizer with added terms, and a DocumentTokenizer of a copy that truncates and pads."""
    tokenizer = (
        train_tokenizer(tokenizer_type)
        if tokenizer_type in TOKENIZER_TYPES
        else Tokenizer.from_file(hf_hub_download(tokenizer_type, "tokenizer.json"))
    )
    terms = [AddedToken("[EMAIL]", lstrip=True), AddedToken("Revit", single_word=True), AddedToken("Revit Server")]
    terms.append(AddedToken("C++", single_word=True))
    tokenizer.add_tokens(terms)
    saved = Tokenizer.from_str(tokenizer.to_str())
    saved.enable_truncation(4)
    saved.enable_padding(length=9)
    return tokenizer, DocumentTokenizer(saved.to_str())


def to_lists(sequences):
    return [sequences.ids[start:end].tolist() for start, end in pairwise(sequences.offsets)]


def encode_strings(document_tokenizer, strings):
    return document_tokenizer.encode_texts(pa.array(["sliced off", *strings], pa.large_string())[1:])


@pytest.mark.parametrize(
    "tokenizer_type", [*TOKENIZER_TYPES, *(pytest.param(name, marks=pytest.mark.slow) for name in HUB_MODELS)]
)
@settings(max_examples=150)
@given(text_lists)
def test_ids_match_reference(tokenizer_type, strings):
    tokenizer, document_tokenizer = build_tokenizer_pair(tokenizer_type)
    assert to_lists(encode_strings(document_tokenizer, strings)) == [
        tokenizer.encode(text, add_special_tokens=False).ids for text in strings
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", HUB_MODELS)
def test_ids_match_reference_on_real_text(shared_data, name):
    tokenizer, document_tokenizer = build_tokenizer_pair(name)
    paths = [shared_data / "gitbugs/SeaMonkey_bugs.csv", *sorted(shared_data.glob("ubuntu_irc/*"))[:5]]
    text = "".join(path.read_text() for path in paths).replace("<s>", "")
    strings = [text[start : start + 3000] for start in range(0, len(text), 3000)]
    expected = tokenizer.encode_batch(strings, add_special_tokens=False)
    assert to_lists(encode_strings(document_tokenizer, strings)) == [encoding.ids for encoding in expected]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_special_token_in_text_is_encoded_as_text(tokenizer_type):
    (ids,) = to_lists(encode_strings(build_tokenizer_pair(tokenizer_type)[1], ["a <mask> <s>the</s> <pad>"]))
    assert len(ids) > 8
    assert not {0, 2, 3, 4} & set(ids)


@given(text_lists, st.integers(8, 40))
def test_build_sequences_splits_evenly_and_keeps_all_tokens(strings, max_length):
    document_tokenizer = build_tokenizer_pair("wordpiece")[1]
    documents = encode_strings(document_tokenizer, strings)
    sequences = iter(to_lists(document_tokenizer.build_sequences(documents, max_length)))
    for document in filter(None, to_lists(documents)):
        joined = []
        while len(joined) < len(document):
            first, *part, last = next(sequences)
            assert (first, last) == (2, 3)
            assert min(len(document), (max_length - 2) // 3) <= len(part) <= max_length - 2
            joined += part
        assert joined == document
    assert next(sequences, None) is None


@pytest.mark.parametrize("tokenizer_type", ["wordpiece", "bpe", "unigram"])
def test_long_document_is_split_at_word_boundaries(tokenizer_type):
    tokenizer, document_tokenizer = build_tokenizer_pair(tokenizer_type)
    sequences = to_lists(
        document_tokenizer.build_sequences(
            encode_strings(document_tokenizer, [" ".join(["retry", "mile", "ant"] * 100)]), 64
        )
    )
    assert len(sequences) > 5
    for sequence in sequences[1:]:
        token = tokenizer.id_to_token(sequence[1])
        assert not token.startswith("##") if tokenizer_type == "wordpiece" else token[0] in "Ġ▁"
