"""What a node needs to run this copy of Stillroom, which is in no package index: its source and its dependencies."""

from importlib import metadata, resources
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

EDITABLE_INSTALL_HOOK = "editables"
"""hatchling adds this requirement to the metadata of an editable install. Nodes do not need it."""


def get_package_directory() -> Path:
    """Return the directory that `stillroom` is imported from, in a checkout or in site-packages."""
    return Path(str(resources.files("stillroom")))


def get_pinned_requirements() -> list[str]:
    """Return the dependencies, pinned to the versions installed here, so that every node gets the same versions."""
    pinned = []
    for requirement in map(Requirement, metadata.requires("stillroom") or []):
        is_optional = requirement.marker is not None and not requirement.marker.evaluate({"extra": ""})
        if is_optional or requirement.name == EDITABLE_INSTALL_HOOK:
            continue
        # `public` drops "+cpu": nodes install the index's build of torch, which has CUDA.
        requirement.specifier = SpecifierSet(f"=={Version(metadata.version(requirement.name)).public}")
        requirement.marker = None
        pinned.append(str(requirement))
    return pinned
