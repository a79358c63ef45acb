import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from stillroom.tasks import word_cache
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.types import create_task
from stillroom.tasks.word_cache import WordCache

FRAGMENTS = [*"abΣσé中文.-' \n\t\r\x0b\x1c\x85\xa0\u0301\u200b\u3000", "  ", "[MASK]", "ab", "C++", "中文", "a" * 50]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(exclude_categories=["Cs"]), max_size=30).map("".join)


def make_tokenizer():
    characters = [*string.ascii_lowercase, *"σςé中文.-'[]+"]
    tokens = ["[UNK]", "[CLS]", "[SEP]", "ab", *characters, *(f"##{character}" for character in characters)]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens([AddedToken("[MASK]", lstrip=True)])
    tokenizer.add_tokens([AddedToken("C++", single_word=True), "中文"])
    return tokenizer


@given(st.lists(st.tuples(TEXTS) | st.tuples(TEXTS, TEXTS), min_size=1, max_size=8))
def test_windows_equal_those_of_the_tokenizer_while_the_cache_stays_bounded(inputs):
    task, reference = create_task(TaskConfig(kind="classify", max_length=16), make_tokenizer()), make_tokenizer()
    cache = WordCache.create(task.tokenizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_cache, "MAX_CACHED_WORDS", 10)
        for texts, window in zip(inputs * 2, task.tokenize_and_truncate(inputs * 2, "right"), strict=True):
            assert cache.encode_text(texts[0]) == reference.encode(texts[0]).ids
            assert len(cache._ids_by_word) <= 10 + len(texts[0]) + 1
            expected_ids = reference.encode(*texts).ids
            assert window.is_truncated == (len(expected_ids) > 16)
            assert len(window.ids) == 16 if window.is_truncated else window.ids == expected_ids


def test_tokenizer_whose_tokens_can_span_a_space_gets_no_cache():
    with_phrase, byte_level = make_tokenizer(), make_tokenizer()
    with_phrase.add_tokens(["a b"])
    byte_level.pre_tokenizer = pre_tokenizers.ByteLevel()
    assert WordCache.create(with_phrase) is WordCache.create(byte_level) is None
