"""The workspace against a stand-in server. These are also the contract tests of `wandb_internals.py`."""

import json

import pytest

from stillroom.common.errors import UserError
from stillroom.training.tracking.wandb_run import SUPERSEDED_TAG
from stillroom.training.tracking.workspace import PANELS, save_workspace


def list_plotted_metrics(view):
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    panels = [panel["config"] for section in sections for panel in section["panels"]]
    assert {panel["xAxis"] for panel in panels} == {"step"}
    return [key for panel in panels for key in panel["metrics"]]


def test_saving_again_updates_existing_workspace(wandb_server, monkeypatch):
    url = save_workspace("support")
    assert url == f"{wandb_server.url}/me/support?nw=stillroom"
    [first_view] = wandb_server.views_by_project["me", "support"].values()
    assert {"train/loss", "faults/restarts", "eval/teacher_loss"} <= set(list_plotted_metrics(first_view))

    monkeypatch.setitem(PANELS, "More", {"New": ["train/new"]})
    assert save_workspace("support") == url
    [second_view] = wandb_server.views_by_project["me", "support"].values()
    assert list_plotted_metrics(second_view) == [*list_plotted_metrics(first_view), "train/new"]
    [run_set] = json.loads(second_view["spec"])["section"]["runSets"]
    assert [(item["op"], item["value"]) for item in run_set["filters"]["filters"]] == [("NIN", [SUPERSEDED_TAG])]


def test_saving_leaves_other_views_unchanged(wandb_server):
    other_view = {"id": "other", "name": "nw-abc-v", "displayName": "Stillroom", "spec": "{}"}
    views = wandb_server.views_by_project["team", "support"] = {"other": dict(other_view)}
    save_workspace("support", "team")
    assert len(views) == 2 and views["other"] == other_view


def test_missing_api_key_gives_login_instructions(wandb_server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(UserError, match="wandb login"):
        save_workspace("support")


def test_rejected_api_key_gives_login_instructions(wandb_server):
    wandb_server.status_code = 401
    with pytest.raises(UserError, match="wandb login"):
        save_workspace("support")
