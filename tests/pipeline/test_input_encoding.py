"""The early check of a corpus's encoding."""

import pytest

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.pipeline.inputs import Inputs
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.stage_directory import StageDirectory


def test_encoding_is_checked_only_until_corpus_is_finished(tmp_path):
    (tmp_path / "a.csv").write_text("text\ncafé\n", encoding="utf-16")
    recipe = load_recipe(
        {
            "output": str(tmp_path / "run"),
            "model": {"architecture": "bert"},
            "corpus": {"files": str(tmp_path / "a.csv")},
            "pretrain": {},
        }
    )
    with pytest.raises(UserError, match="`encoding`"):
        Inputs.from_recipe(recipe)
    stage_directory = StageDirectory(StoragePath.parse(tmp_path / "run/corpus"), {}, "corpus")
    stage_directory.begin({})
    stage_directory.finish()
    assert list(Inputs.from_recipe(recipe).files) == ["a.csv"]
