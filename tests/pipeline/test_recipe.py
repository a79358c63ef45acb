import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stillroom.common.errors import UserError
from stillroom.pipeline.recipe import load_recipe

RECIPE = {"output": "run", "model": "model", "task": {"kind": "classify", "train": "train.csv"}}
NUMBER_LIKE = st.from_regex(r"[-+]?[0-9][0-9_]{0,3}(\.[0-9]{1,3}|:[0-5][0-9]|x1F|e\+3|-01-02)?", fullmatch=True)


@given(st.lists(NUMBER_LIKE, min_size=1, max_size=3, unique=True))
def test_text_key_keeps_spelling_of_numbers_and_dates(names):
    recipe = load_recipe(RECIPE, [f"task.names=[{', '.join(names)}]"])
    assert recipe.task.names == names
    assert load_recipe(yaml.safe_load(recipe.to_yaml())) == recipe


def test_recipe_file_reads_leading_zeros_as_decimal(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "output: 2024-01-01\nmodel: m\nseed: 0x10\n"
        "task: {kind: classify, train: a.csv, names: [1.10, 010], steps: 0100, warmup_steps: 09, learning_rate: 1e-4}"
    )
    recipe = load_recipe(path)
    assert (recipe.output, recipe.seed, recipe.task.names) == ("2024-01-01", 16, ["1.10", "010"])
    assert (recipe.task.steps, recipe.task.warmup_steps, recipe.task.learning_rate) == (100, 9, 1e-4)
    assert type(recipe.task.steps) is int


@pytest.mark.parametrize(
    ("override", "message"), [("task.names=[no, yes]", "put the word in quotes"), ("task.steps=1:30", "integer")]
)
def test_ambiguous_scalar_is_rejected(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe(RECIPE, [override])
