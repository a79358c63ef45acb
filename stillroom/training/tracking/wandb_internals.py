"""The only module that uses private W&B APIs. Each has a contract test, and pyproject.toml bounds the versions."""

from wandb_workspaces.workspaces import Workspace, _api


def get_app_url() -> str:
    """Return the base URL of the W&B web application for the current credentials, without a trailing slash."""
    return str(_api.app_url()).rstrip("/")


def set_view_name(workspace: Workspace, view_name: str) -> None:
    """Fix the `nw` parameter in the URL of the unsaved `workspace` to `view_name`. By default it is random."""
    workspace._internal_name = f"nw-{view_name}-v"
