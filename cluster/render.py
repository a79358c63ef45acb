"""Renders the files of a cluster type from its templates."""

import platform
import shlex
import shutil
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError

from stillroom.cluster.code import get_package_directory, get_pinned_requirements
from stillroom.cluster.settings import CLUSTER_TYPES, DEFAULT_VENV, ClusterSettings, DockerSettings
from stillroom.common.errors import UserError
from stillroom.common.output_file import create_output_directory
from stillroom.training.ray_session import JOB_STOP_TIMEOUT_SECONDS


def write_cluster_files(
    cluster_type: str, assignments: Iterable[str] = (), output_directory: Path | None = None
) -> list[str]:
    """Write the files for `cluster_type`, and return the commands to run next.

    Args:
        cluster_type: A key of `CLUSTER_TYPES`.
        assignments: Its settings, as `key=value` strings.
        output_directory: A new or empty directory. Default: `stillroom-CLUSTER_TYPE`.
    """
    settings = _parse_settings(cluster_type, assignments)
    directory = output_directory or Path(f"stillroom-{cluster_type}")
    templates = Environment(
        loader=PackageLoader("stillroom.cluster"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    context = settings.model_dump(mode="json") | {
        "region": getattr(settings, "region", None),
        "requirements": get_pinned_requirements(),
        "python_version": platform.python_version(),
        "ray_version": metadata.version("ray"),
        "default_venv": DEFAULT_VENV,
        "job_stop_timeout_seconds": JOB_STOP_TIMEOUT_SECONDS,
    }
    # An existing directory is never replaced, because `ray down` needs the file that started a cluster.
    with create_output_directory(directory) as draft:
        for file_name in settings.TEMPLATES:
            (draft / file_name).write_text(templates.get_template(f"{cluster_type}/{file_name}.j2").render(context))
        if isinstance(settings, DockerSettings):
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(get_package_directory(), draft / "code/stillroom", ignore=ignored)
    return [command.format(directory=shlex.quote(str(directory)), **context) for command in settings.NEXT_COMMANDS]


def _parse_settings(cluster_type: str, assignments: Iterable[str]) -> ClusterSettings:
    if cluster_type not in CLUSTER_TYPES:
        raise UserError(f"Unknown cluster type `{cluster_type}`. Choose from {', '.join(CLUSTER_TYPES)}")
    values = {key: value for key, _, value in (assignment.partition("=") for assignment in assignments)}
    try:
        return CLUSTER_TYPES[cluster_type].model_validate(values)
    except ValidationError as error:
        lines = []
        for detail in error.errors():
            key = detail["loc"][0] if detail["loc"] else cluster_type
            lines.append(f"{key}: {detail['msg'].removeprefix('Value error, ')}")
        lines += ["", f"`{cluster_type}` accepts these keys, as key=value:", *_describe_keys(cluster_type)]
        raise UserError("\n".join(lines)) from None


def _describe_keys(cluster_type: str) -> list[str]:
    """Return one line for each key of `cluster_type`, required keys first."""
    required, optional = [], []
    for key, field in CLUSTER_TYPES[cluster_type].model_fields.items():
        line = f"  {key:<10} {field.description}"
        if field.is_required():
            required.append(f"{line} Required.")
        else:
            optional.append(line if field.default is None else f"{line} Default: {field.default}")
    return required + optional
