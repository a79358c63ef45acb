import pytest

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.inference.private_keys import redact_private_keys
from stillroom.tasks.examples import Example


@pytest.mark.parametrize("should_redact", [True, False])
@pytest.mark.parametrize("end_lines", [["-----END PRIVATE KEY-----"], []])
def test_key_across_lines_is_redacted_in_model_input(should_redact, end_lines):
    key_lines = ["-----BEGIN PRIVATE KEY-----", "Qx7b" * 16, "Zk2m" * 16, *end_lines]
    lines = ["it fails", *key_lines, "what now?"]
    items = [({"text": line}, Example(line)) for line in lines]
    results = list(redact_private_keys(items, Cleaner(CleaningSettings(redact=should_redact))))
    expected = ["it fails", *["[SECRET]"] * len(key_lines), "what now?"] if should_redact else lines
    assert [example.text for _, example in results] == expected
    assert [row["text"] for row, _ in results] == lines
