"""Copies and installs the source, for tests of packaging and of job uploads."""

import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("stillroom", "pretrain", "distill", "cluster")


def copy_source_tree(destination):
    """Copy the packages and the build files to `destination` as a git checkout has them, with the symlinks."""
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(
            CHECKOUT / name, destination / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, destination)
    return destination


def install_distribution(requirement, target, *options):
    """Install `requirement` (a path or a git URL) into the directory `target`, offline and without dependencies."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--no-compile", "--no-cache-dir", "--target", target, *options, requirement], check=True)
    return target
