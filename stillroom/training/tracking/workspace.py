"""Creates a Weights & Biases workspace with panels for the runs that Stillroom logs."""

import wandb
import wandb_workspaces.reports.v2 as reports
import wandb_workspaces.workspaces as workspaces
from wandb_workspaces.expr import Tags

from stillroom.common.errors import RunError, UserError
from stillroom.training.tracking.wandb_internals import get_app_url, set_view_name
from stillroom.training.tracking.wandb_run import SUPERSEDED_TAG

VIEW_NAME = "stillroom"
"""The view's name in its URL. It is fixed so that a later call can find the view."""

PANELS = {
    "Loss": {
        "Training loss": ["train/loss"],
        "Held-out loss": ["eval/loss"],
        "Held-out accuracy": ["eval/accuracy"],
        "The task's validation score": ["eval/score"],
        "Gradient norm": ["train/grad_norm"],
        "Learning rate": ["train/learning_rate"],
        "Tokens seen": ["train/tokens"],
    },
    "Speed": {
        "Tokens per second": ["speed/tokens_per_second"],
        "Utilisation": ["speed/utilization"],
        "Seconds per step, and waiting for input": ["speed/step_seconds", "speed/input_seconds"],
    },
    "Cluster": {
        "Peak memory (GB)": ["memory/peak_gb"],
        "Workers": ["compute/workers"],
        "Restarts": ["faults/restarts"],
    },
    "Teacher against student": {
        "Held-out loss": ["eval/teacher_loss", "eval/loss"],
        "Held-out accuracy": ["eval/teacher_accuracy", "eval/accuracy"],
        "Agreement with the teacher": ["eval/agreement"],
    },
}


def save_workspace(project: str, entity: str | None = None) -> str:
    """Create the workspace in `project` of `entity`, or reset its panels if it exists, and return its URL."""
    try:
        api = wandb.Api()
        entity = entity or api.default_entity
        if not entity:
            raise UserError("Your W&B account has no default entity: name a user or team")
        workspace = _get_or_create_workspace(api, entity, project)
        workspace.settings.x_axis = "step"
        workspace.sections = [_build_section(name, panels) for name, panels in PANELS.items()]
        return str(workspace.save().url)
    except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
        raise UserError(f"W&B authentication failed. Run `wandb login` or set WANDB_API_KEY. ({error})") from None
    except wandb.errors.Error as error:
        raise RunError(f"W&B did not save the workspace: {error}") from None


def _get_or_create_workspace(api: wandb.Api, entity: str, project: str) -> workspaces.Workspace:
    try:
        return workspaces.Workspace.from_url(f"{get_app_url()}/{entity}/{project}?nw={VIEW_NAME}")
    except ValueError as error:
        if str(error).startswith("Project `"):  # the project does not exist yet
            api.create_project(project, entity)
        elif "not found in project" not in str(error):
            raise UserError(str(error)) from None
    runset_settings = workspaces.RunsetSettings(filters=[Tags().notin([SUPERSEDED_TAG])])
    workspace = workspaces.Workspace(entity=entity, project=project, name="Stillroom", runset_settings=runset_settings)
    set_view_name(workspace, VIEW_NAME)
    return workspace


def _build_section(name: str, panels: dict[str, list[str]]) -> workspaces.Section:
    plots = [reports.LinePlot(title=title, x="step", y=list(keys)) for title, keys in panels.items()]
    return workspaces.Section(name=name, panels=list(plots), is_open=True)
