"""`stillroom publish` with the real Hub and W&B clients, against local stand-ins for their servers."""

import json
import shutil
import socket
import threading
from datetime import UTC, date, datetime

import pytest
from huggingface_hub import RepoCard, constants
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import stillroom
from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.publishing.card import render_published_card
from stillroom.publishing.provenance import Provenance
from stillroom.tasks.config import TaskConfig
from tests import synthetic_data
from tests.command_helpers import call_main, read_all_files
from tests.publishing.hub_server import TOKEN, HubServer, StoredRepository
from tests.source_tree import CHECKOUT

BUNDLE = CHECKOUT / "tests/formats/bundle-1"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in Hub. The client is logged in to it, and fails instead of looking up any other host."""
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        resolve_address = socket.getaddrinfo

        def resolve_only_server(host, port, *arguments, **options):
            assert (host, port) == server.server_address
            return resolve_address(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_server)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("publish")
    task = synthetic_data.make_task_section("one", directory, size=200) | {"steps": 2}
    pipeline = synthetic_data.make_pipeline(directory, task)
    synthetic_data.train_stage(pipeline, "finetune")
    synthetic_data.run_driver_stage(pipeline, "report")
    (directory / "run/.stillroom-output").touch()
    return directory / "run"


def test_model_is_private_and_loads_from_hub_with_same_predictions(hub, finished_run, tmp_path, capsys):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "finetune/model/customers.csv").write_text("private")
    files_before = read_all_files(run)
    assert call_main("publish", run / "finetune/model", "team/router", "--json", tmp_path / "out.json") == 0

    repository, publication = hub.repositories["team/router"], json.loads((tmp_path / "out.json").read_text())
    assert repository.is_private and publication["reference"] == f"team/router@{repository.commit}"
    assert publication["files"] == {name: len(data) for name, data in repository.files.items()}
    assert "customers.csv" not in repository.files and "not uploaded: customers.csv" in capsys.readouterr().out
    assert read_all_files(run) == files_before
    assert stillroom.load(publication["reference"])("w1 w20") == stillroom.load(run / "finetune/model")("w1 w20")

    card, report = repository.files["README.md"].decode(), json.loads((run / "report.json").read_text())
    accuracy, test_count = report["models"]["teacher"]["metrics"]["accuracy"], report["task"]["sizes"]["test"]
    [accuracy_row] = [line for line in card.splitlines() if line.startswith("| accuracy")]
    assert f"| {accuracy:.4f} (95% interval" in accuracy_row and accuracy_row.endswith(f"| {test_count} |")
    assert all(f"`{label}`" in card for label in synthetic_data.LABELS)
    assert f"Published: {datetime.now(UTC).date()}" in card and str(tmp_path.parent) not in card


def test_bundle_replaces_earlier_model_and_loads_from_hub(hub, finished_run):
    stillroom.publish(finished_run / "finetune/model", "hf://team/router", public=True)
    repository = hub.repositories["team/router"]
    repository.files["notes.md"] = b"kept"
    publication = stillroom.publish(BUNDLE, "team/router", public=True)
    assert not repository.is_private
    assert set(repository.files) == {*publication.files, "notes.md"} and "model.safetensors" not in repository.files
    assert "No test scores were recorded" in publication.card
    assert stillroom.load("team/router")("w1 w2") == stillroom.load(BUNDLE)("w1 w2")


@pytest.mark.parametrize(
    ("is_private", "files", "options", "message"),
    [
        (False, {}, {}, "is public, so nothing was uploaded"),
        (True, {}, {"public": True}, "would expose its earlier versions"),
        (True, {"config.json": b"{}"}, {}, "Stillroom did not publish. Add --overwrite"),
    ],
)
def test_existing_repository_is_not_exposed_or_replaced(hub, is_private, files, options, message):
    hub.repositories["team/router"] = StoredRepository(is_private, dict(files))
    with pytest.raises(UserError, match=message):
        stillroom.publish(BUNDLE, "team/router", **options)
    assert hub.repositories["team/router"] == StoredRepository(is_private, files) and not hub.lfs_objects
    stillroom.publish(BUNDLE, "team/router", public=not is_private, overwrite=True)
    assert "model.onnx" in hub.repositories["team/router"].files


@pytest.mark.parametrize(
    ("token", "destination", "message"),
    [("", "team/a", "hf auth login"), ("hf_expired", "team/a", "status 401"), (TOKEN, "others/a", "status 403")],
)
def test_authentication_error_names_remedy(hub, monkeypatch, token, destination, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message):
        stillroom.publish(BUNDLE, destination)


def test_invalid_input_and_dry_run_send_nothing(hub, finished_run, tmp_path):
    damaged, unfinished = shutil.copytree(BUNDLE, tmp_path / "a"), shutil.copytree(finished_run, tmp_path / "b")
    (damaged / "model.onnx").write_bytes(b"truncated")
    (unfinished / "finetune/manifest.json").unlink()
    for model, destination, message in [
        (damaged, "team/a", "is damaged"),
        (unfinished / "finetune/model", "team/a", "has not finished"),
        (finished_run, "team/a", "Name one of .*finetune/model"),
        (BUNDLE, "router", "is not a destination"),
        (BUNDLE, "wandb://project/name", "WANDB_MODE is offline"),
    ]:
        with pytest.raises(UserError, match=message):
            stillroom.publish(model, destination)
    assert stillroom.publish(BUNDLE, "team/a", dry_run=True).url is None
    assert hub.request_count == 0


def test_copied_model_is_scored_on_given_data(finished_run, tmp_path):
    model, data = shutil.copytree(finished_run / "finetune/model", tmp_path / "copy"), finished_run.parent / "one.csv"
    assert stillroom.publish(model, "team/a", dry_run=True).scores is None
    scores = stillroom.publish(model, "team/a", data=data, dry_run=True).scores
    assert scores.example_count == 200 and scores.metrics == stillroom.evaluate(model, data=data).metrics


def test_card_reports_training_texts_in_given_data(finished_run):
    data = finished_run.parent / "one.csv"
    publication = stillroom.publish(finished_run / "finetune/model", "team/a", data=data, dry_run=True)
    training_count = json.loads((finished_run / "report.json").read_text())["task"]["sizes"]["train"]
    assert f"{training_count} of the test texts also occur in the training data" in publication.card


def test_artifact_has_files_card_and_alias(wandb_server, finished_run):
    publication = stillroom.publish(finished_run / "finetune/model", "wandb://support/router:staging")
    [artifact] = wandb_server.artifacts.values()
    assert publication.reference == "me/support/router:v0" and artifact["state"] == "COMMITTED"
    assert {alias["alias"] for alias in artifact["aliases"]} == {"latest", "staging"}
    assert json.loads(artifact["metadata"])["scores"]["metrics"] == publication.scores.metrics
    assert wandb_server.uploads["/artifact-0/README.md"].decode() == publication.card
    weights = (finished_run / "finetune/model/model.safetensors").read_bytes()
    assert wandb_server.uploads["/artifact-0/model.safetensors"] == weights


def test_provenance_follows_fingerprints_and_ignores_outdated_report(finished_run, tmp_path):
    output = StoragePath.parse(shutil.copytree(finished_run, tmp_path / "run"))

    def finish_stage(name, given):
        directory = StageDirectory(output / name, given, name)
        directory.begin({})
        directory.finish()
        return directory.identity

    teacher = finish_stage("finetune", {"model": "org/base@abc"})
    student = finish_stage("distill", {"the teacher": teacher, "distill.student.start": "org/small@def"})
    finish_stage("export", {"the student": student})
    assert Provenance.from_model_directory(output / "export").base_models == ["org/small@def", "org/base@abc"]
    provenance = Provenance.from_model_directory(output / "finetune/model")
    assert provenance.base_models == ["org/base@abc"] and provenance.scores is None


@given(st.lists(st.text("`<>*_[]()!|#&\\\n -b", min_size=1).filter(str.strip), min_size=1, max_size=4))
def test_card_shows_labels_as_text_and_keeps_user_content_when_rendered_again(labels):
    arguments = (
        TaskConfig(kind="classify", max_length=16, labels=labels),
        Provenance(["org/base@abc"]),
        date.min,
        None,
    )
    card = render_published_card("---\nlicense: mit\n---\n# Mine\n\n## Notes\n\nKept.\n", *arguments)
    assert render_published_card(card, *arguments) == card
    parsed = RepoCard(card)
    assert parsed.data["license"] == "mit" and parsed.data["base_model"] == ["org/base"] and "Kept." in parsed.text
    spans = [child for token in MarkdownIt().parse(parsed.text) for child in token.children or []]
    assert {span.type for span in spans} == {"text", "code_inline"}
    expected = ["org/base@abc", *(" ".join(label.split()) for label in labels)]
    assert [span.content for span in spans if span.type == "code_inline"] == expected
