import pickle
import random
import subprocess
import sys
from base64 import encodebytes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.cleaning import WORST_CASE_UNITS, build_worst_case_texts
from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings

cleaner = Cleaner(CleaningSettings())
NOISE = random.Random(0).randbytes(600)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (" \n\t", "empty"),
        ("-----\n???", "no words"),
        (NOISE.decode("utf-8", "replace"), "binary"),
        (encodebytes(NOISE).decode(), "encoded data"),
        ("a" * 500, "one repeated character"),
        *((text, None) for text in ("ok", "404", "👍", "打不开", "เปิดไม่ได้", "می\u200cشود", "ACGGTCA" * 100)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_drop_reason_is_set_for_junk_only(text, reason):
    cleaned = cleaner.clean_text(text)
    assert cleaned.drop_reason == reason
    assert reason or cleaned.text == text


def test_text_is_unchanged_if_all_steps_are_disabled():
    disabled = Cleaner(CleaningSettings(html=False, mail=False, redact=False, drop_junk=False))
    for text in ("<p>ann@example.com</p>\n-- \nAnn", "???"):
        assert disabled.clean_text(text) == (text, [], None)
    assert disabled.placeholders == []


@pytest.mark.parametrize("redact", [False, {"patterns": {"SERIAL": r"\d{3}-\d{8}"}, "keep": ["IP"]}])
def test_cleaner_survives_save_and_pickle(tmp_path, redact):
    class ExtendedSettings(CleaningSettings):
        files: str = "private.csv"

    original = Cleaner(ExtendedSettings(redact=redact, mail=False))
    original.save(tmp_path)
    assert "private" not in (tmp_path / "cleaning.json").read_text()
    text = "123-12345678 at 192.168.0.1\n-- \nAnn"
    for copy in (Cleaner.load(tmp_path), pickle.loads(pickle.dumps(original))):
        assert copy.clean_text(text) == original.clean_text(text) != cleaner.clean_text(text)


@pytest.mark.parametrize("content", ['{"format": 3, "settings": {}}', "{", "[]"])
def test_load_rejects_invalid_file(tmp_path, content):
    (tmp_path / "cleaning.json").write_text(content)
    with pytest.raises(UserError, match=r"cleaning\.json"):
        Cleaner.load(tmp_path)


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*WORST_CASE_UNITS, "\ud800", "\x00", "\r", "wrote:\n", "</p>"]) | st.text(max_size=3)))
def test_output_is_valid_unicode_and_redacted_for_any_input(parts):
    text = cleaner.clean_text("".join(parts) + " zq7@example.org").text
    assert b"zq7@example" not in text.encode()


@pytest.mark.slow
@pytest.mark.parametrize("unit", WORST_CASE_UNITS)
def test_cleaning_terminates_on_worst_case_input(unit):
    """Quadratic work on these would take minutes."""
    for text in build_worst_case_texts(unit, 400_000):
        assert "4111111111111111" not in cleaner.clean_text(text).text


def test_cleaner_imports_no_training_library():
    code = "import sys, stillroom.data.cleaning.cleaner; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("name", ["VIP", "V" * 40])
def test_task_pattern_does_not_replace_corpus_pattern_of_same_name(tmp_path, name):
    corpus_settings = CleaningSettings(redact={"patterns": {name: "(?i)bluebird"}})
    task_settings = CleaningSettings(redact={"patterns": {name: "Redstart"}})
    Cleaner(task_settings.with_patterns_from(corpus_settings)).save(tmp_path)
    assert Cleaner.load(tmp_path).clean_text("Redstart, Bluebird").text == f"[{name}], [{name[:36]}_2]"
    assert corpus_settings.with_patterns_from(corpus_settings) == corpus_settings
