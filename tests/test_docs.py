import re
from pathlib import Path

import pytest
import yaml

from stillroom.cli import api_reference, command_reference, recipe_reference
from stillroom.pipeline.recipe import load_recipe

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("path", sorted(REPOSITORY_ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_shipped_recipe_round_trips_through_yaml(path):
    recipe = load_recipe(path)
    assert load_recipe(yaml.safe_load(recipe.to_yaml())) == recipe


@pytest.mark.parametrize(
    ("name", "module"), [("recipe", recipe_reference), ("cli", command_reference), ("api", api_reference)]
)
def test_generated_reference_is_up_to_date_and_complete(name, module):
    text = module.render_reference()
    assert (REPOSITORY_ROOT / f"docs/{name}.md").read_text() == text, "run `make docs`"
    assert re.findall(r"^.*\| (?:None)? ?\|$", text, re.M) == [], "every row needs a description"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page_has_valid_recipes_and_links(page):
    text = page.read_text()
    for block in re.findall(r"```yaml\n(.*?)```", text, re.S):
        load_recipe({"output": "a", "model": "b", "corpus": {"files": "c"}} | yaml.safe_load(block))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]
