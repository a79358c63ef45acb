"""The `cluster` command."""

from pathlib import Path
from typing import Annotated

import typer


def cluster(
    kind: Annotated[str, typer.Argument(help="aws, gcp, onprem, kuberay or docker.")],
    values: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as bucket=NAME.")] = None,
    into: Annotated[Path | None, typer.Option(metavar="DIR", help="The directory to write.")] = None,
) -> None:
    """Write the files that start a cluster."""
    from stillroom.cluster.render import write_cluster_files

    print("\n".join(write_cluster_files(kind, values or [], into)))
