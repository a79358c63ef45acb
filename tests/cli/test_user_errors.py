"""An invalid recipe or input produces one message before anything is trained."""

import shutil
from pathlib import Path

import pytest

import stillroom
from stillroom.pipeline.recipe import load_recipe
from tests import distributed_helpers
from tests.command_helpers import call_main, write_project


@pytest.fixture(scope="module")
def project_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    write_project(directory)
    distributed_helpers.write_model(directory / "teacher", distributed_helpers.make_hf_model("roberta"))
    distributed_helpers.write_model(directory / "headless", distributed_helpers.make_hf_model("bert").base_model)
    distributed_helpers.write_model(directory / "shuffled", distributed_helpers.make_hf_model("bert", layers=1))
    distributed_helpers.write_tokenizer(directory / "shuffled", order=-1)
    (directory / "empty.txt").touch()
    (directory / "distill.yaml").write_text("{output: run, corpus: {files: tickets.csv, text: body}, distill: {}}")
    return directory


@pytest.fixture(autouse=True)
def project(project_template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project_template, tmp_path / "project"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["pretrain.learning_rat=1"], r"Unknown key pretrain.learning_rat. Did you mean learning_rate\?"),
        (["model.layer=1"], r"Did you mean layers\?"),
        (["distil={}"], r"Did you mean distill\?"),
        (["pretrain.steps=many"], "pretrain.steps: .*integer"),
        (["pretrain.epochs=2"], "not as steps and epochs"),
        (["pretrain.learning_rate=.nan"], "finite"),
        (["steps"], "write key=value"),
        (["compute.workers=[4, 2]"], r"\[minimum, maximum\]"),
        (["corpus.files=nope.csv"], "nope.csv does not exist"),
        (["corpus.text=bodyy"], r"no column 'bodyy'. Did you mean 'Body'\?"),
        (["corpus={files: empty.txt}"], "There is no text"),
        (["model=./no/such/directory"], "does not exist"),
        (["model.heads=5"], "5 heads do not divide"),
        (["model=teacher", "corpus.max_length=79"], "takes at most 78 tokens"),
        (["model=teacher", "vocabulary.size=999"], "is for a tokenizer trained on the corpus"),
        (["distill.student.layers=3"], "more than the teacher's 2"),
        (["distill.student={hidden: 30, heads: 2}"], "even head size"),
        (["model=teacher", "distill.student=shuffled"], "another vocabulary"),
        (["distill.losses={logits: 0, hidden: 0, mlm: 0, relations: 0}"], "nothing to learn"),
        (["corpus.files='**/*.csv'", "output=."], "share a directory"),
        (["corpus.files=.", "output=teacher"], "share a directory"),
        (["output=ftp://host/run"], "not ftp://"),
    ],
)
def test_invalid_recipe_is_rejected_before_anything_is_written(overrides, message):
    with pytest.raises(stillroom.UserError, match=message):
        stillroom.run("recipe.yaml", overrides)
    assert not Path("run").exists()


def test_logit_distillation_rejects_teacher_without_head():
    with pytest.raises(stillroom.UserError, match="no masked-language-model head"):
        stillroom.run("distill.yaml", ["model=headless"])


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "not valid YAML"), ("- a", "not a recipe"), ("seed: 1\nseed: 2", "given twice")]
)
def test_malformed_recipe_file_is_rejected(text, message):
    Path("recipe.yaml").write_text(text)
    with pytest.raises(stillroom.UserError, match=message):
        stillroom.run("recipe.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [("pretrain.step=1", "Did you mean steps?"), ("compute.workers=999", "asks for 999, but this machine has")],
)
def test_run_prints_one_line_and_exits_with_2(capsys, override, message):
    assert call_main("run", "recipe.yaml", override) == 2
    captured = capsys.readouterr()
    [line] = captured.err.splitlines()
    assert message in line and not captured.out and not Path("run/corpus").exists()


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("pretrain/thesis.tex", "x"),
        ("pretrain/.git/HEAD", "x"),
        ("corpus", "x"),
        ("corpus/fingerprint.json", "{}"),
        ("report.html", "<title>Quarterly report</title>"),
        ("report.json", "{}"),
        ("report.html/index.html", "x"),
    ],
)
def test_user_file_in_output_is_rejected_despite_overwrite(name, contents):
    path = Path("run", name)
    path.parent.mkdir(parents=True)
    path.write_text(contents)
    with pytest.raises(stillroom.UserError, match=r"Stillroom did not write|not written by Stillroom"):
        stillroom.run("recipe.yaml", overwrite=True)
    assert path.read_text() == contents
    assert {child.name for child in Path("run").iterdir()} <= {path.parts[1], ".lock"}


@pytest.mark.parametrize("pattern", ["pages", "pages/*.html", "pages/a.html"])
def test_inspect_rejects_output_that_is_in_its_corpus(capsys, pattern):
    Path("pages").mkdir()
    Path("pages/a.html").write_text("<p>w1</p>")
    assert call_main("inspect", "teacher", "--word", "w1", "--corpus", pattern, "-o", "pages/a.html") == 2
    assert "is an input" in capsys.readouterr().err and Path("pages/a.html").read_text() == "<p>w1</p>"


@pytest.mark.parametrize("is_enabled", [False, True])
def test_redaction_can_be_toggled(is_enabled):
    assert bool(load_recipe("recipe.yaml", [f"corpus.redact={is_enabled}"]).corpus.redact) == is_enabled
