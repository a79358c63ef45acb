"""The services that a model can be published to."""

import logging
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stillroom.common.errors import RunError, UserError
from stillroom.models.source import is_model_file
from stillroom.publishing.card import CARD_TAG
from stillroom.training.tracking.wandb_run import MODEL_UPLOAD_TIMEOUT_SECONDS, build_private_wandb_settings

logger = logging.getLogger(__name__)

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
HUB_PATTERN = re.compile(rf"(?:hf://)?(?P<repository>{NAME}/{NAME})")
WANDB_PATTERN = re.compile(
    rf"wandb://(?:(?P<entity>{NAME})/)?(?P<project>{NAME})/(?P<name>{NAME})(?::(?P<alias>{NAME}))?"
)


class Upload(NamedTuple):
    """Where an upload went. `reference` names exactly that version."""

    url: str
    reference: str


@dataclass(frozen=True)
class HubDestination:
    """The model `repository` on the Hub, which is private unless `is_public`.

    `overwrite` permits replacing a model that Stillroom did not publish.
    """

    repository: str
    is_public: bool
    overwrite: bool

    def upload_files(self, files: dict[str, Path], metadata: dict[str, Any]) -> Upload:
        """Commit `files` by name, and delete any other model's files in the same commit. `metadata` is not used."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
        from huggingface_hub.errors import HfHubHTTPError, HTTPError  # type: ignore[attr-defined]

        if not get_token():
            raise UserError(
                "Publishing to the Hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN"
            )
        api = HfApi()
        try:
            url = api.create_repo(self.repository, private=not self.is_public, exist_ok=True)
            info = api.model_info(self.repository)
            existing_names = [sibling.rfilename for sibling in info.siblings or [] if is_model_file(sibling.rfilename)]
            self._check_repository(bool(info.private), bool(existing_names) and CARD_TAG not in (info.tags or []))
            commit = api.create_commit(
                self.repository,
                [
                    *(CommitOperationAdd(name, path) for name, path in files.items()),
                    *(CommitOperationDelete(name) for name in existing_names if name not in files),
                ],
                commit_message="Publish with Stillroom",
                parent_commit=info.sha,
            )
        except HfHubHTTPError as error:
            status_code = error.response.status_code
            message = f"The Hub rejected {self.repository} with status {status_code}: {error.server_message or error}"
            if status_code in (401, 403, 404):
                raise UserError(f"{message}\nCheck the owner's name, and that the token may write there.") from None
            raise RunError(message) from None
        except ValueError as error:  # an invalid name or invalid card metadata
            raise UserError(f"The Hub rejected {self.repository}: {error}") from None
        except (HTTPError, OSError) as error:
            raise RunError(f"Cannot reach the Hub: {error}") from None
        return Upload(str(url), f"{self.repository}@{commit.oid}")

    def _check_repository(self, is_private: bool, has_foreign_model: bool) -> None:
        """`create_repo` leaves an existing repository's visibility unchanged, whatever it is asked for."""
        if not is_private and not self.is_public:
            raise UserError(f"{self.repository} is public, so nothing was uploaded. Add --public, or use another name")
        if is_private and self.is_public:
            raise UserError(
                f"{self.repository} is private, and making it public would expose its earlier versions too. "
                "Change that in its settings on the Hub, or use another name"
            )
        if has_foreign_model and not self.overwrite:
            raise UserError(
                f"{self.repository} holds a model that Stillroom did not publish. Add --overwrite, or use another name"
            )


@dataclass(frozen=True)
class WandbDestination:
    """The model artifact `name` in `project`. `entity` defaults to the account's, and `alias` is added to `latest`."""

    entity: str | None
    project: str
    name: str
    alias: str | None

    def upload_files(self, files: dict[str, Path], metadata: dict[str, Any]) -> Upload:
        """Log `files` by name as a new version with `metadata`, and wait until the server has committed it."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if (mode := os.environ.get("WANDB_MODE", "online")) != "online":
            raise UserError(f"WANDB_MODE is {mode}, so nothing can be published to W&B. Unset it")
        try:
            if not wandb.login(prompt=False, verify=False):
                raise UserError("Publishing to W&B needs an API key. Run `wandb login`, or set WANDB_API_KEY")
            artifact = wandb.Artifact(self.name, "model", files["README.md"].read_text(), metadata)
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as run_directory,
                wandb.init(
                    self.entity,
                    self.project,
                    dir=run_directory,
                    name=f"{self.name}-publish",
                    job_type="publish",
                    reinit="create_new",
                    settings=build_private_wandb_settings(MODEL_UPLOAD_TIMEOUT_SECONDS),
                ) as run,
            ):
                for file_name, path in files.items():
                    artifact.add_file(str(path), file_name, skip_cache=True, policy="immutable")
                run.log_artifact(artifact, aliases=[self.alias] if self.alias else None)
                logger.info("Waiting for W&B to receive the files")
                artifact.wait(MODEL_UPLOAD_TIMEOUT_SECONDS)
                url = f"{run.project_url}/artifacts/model/{self.name}/{artifact.version}"
                return Upload(url, f"{run.entity}/{self.project}/{self.name}:{artifact.version}")
        except wandb.errors.AuthenticationError as error:
            raise UserError(f"W&B rejected the API key: {error}") from None
        except (wandb.Error, ValueError) as error:
            raise RunError(f"W&B did not accept {self.name}: {error}") from None


def parse_destination(text: str, is_public: bool, overwrite: bool) -> HubDestination | WandbDestination:
    """Return the destination that `text` names. `is_public` and `overwrite` apply only to the Hub."""
    if match := HUB_PATTERN.fullmatch(text):
        return HubDestination(match["repository"], is_public, overwrite)
    if match := WANDB_PATTERN.fullmatch(text):
        if is_public:
            raise UserError("--public applies only to the Hub. A W&B artifact has the visibility of its project")
        return WandbDestination(**match.groupdict())
    raise UserError(
        f"`{text}` is not a destination. Give OWNER/NAME for the Hugging Face Hub, "
        "or wandb://[ENTITY/]PROJECT/NAME[:ALIAS] for a W&B artifact"
    )
