"""Every way to install Stillroom gives the complete `stillroom` package, and no other top-level name."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import editables
import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.cluster.tiny_job import write_tiny_job
from tests.source_tree import CHECKOUT, copy_source_tree, install_distribution

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def list_package_files(directory):
    files = set()
    for parent, _, names in os.walk(directory / "stillroom", followlinks=True):
        files |= {Path(parent, name).relative_to(directory) for name in names if "__pycache__" not in parent}
    return files


def build_distribution(builder_class, source, version="standard"):
    [path] = builder_class(str(source)).build(directory=str(source.parent / "dist"), versions=[version])
    return path


def create_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+{source.as_uri()}"


def copy_serving_image_context(source):
    """Return a directory with only what the build stage of serving/Dockerfile copies."""
    context = source.parent / "image"
    context.mkdir()
    for line in re.findall(r"^COPY (?!--from)(.*)", (CHECKOUT / "serving/Dockerfile").read_text(), re.MULTILINE):
        *names, destination = line.split()
        for name in names:
            if (CHECKOUT / name).is_dir():
                shutil.copytree(source / name, context / destination, symlinks=True)
            else:
                shutil.copy(CHECKOUT / name, context / destination)
    return context


REQUIREMENT_BUILDERS = {
    "wheel": lambda source: build_distribution(WheelBuilder, source),
    "sdist": lambda source: build_distribution(SdistBuilder, source),
    "git": create_git_url,
    "serving image": copy_serving_image_context,
}


@pytest.fixture
def source(tmp_path):
    return copy_source_tree(tmp_path / "source")


@pytest.mark.parametrize("method", REQUIREMENT_BUILDERS)
def test_install_contains_every_package_file_and_no_other_top_level_name(source, tmp_path, method):
    site_packages = install_distribution(REQUIREMENT_BUILDERS[method](source), tmp_path / "site-packages")
    assert {path.name for path in site_packages.iterdir() if path.suffix != ".dist-info"} == {"bin", "stillroom"}
    assert list_package_files(site_packages) == list_package_files(source)
    assert {Path("stillroom/py.typed"), Path("stillroom/distill/losses.py")} <= list_package_files(site_packages)


def test_editable_install_exposes_only_stillroom(source, tmp_path):
    site_packages = tmp_path / "site-packages"
    with zipfile.ZipFile(build_distribution(WheelBuilder, source, "editable")) as wheel:
        wheel.extractall(site_packages)
    (site_packages / "editables").symlink_to(Path(editables.__file__).parent)
    script = (
        f"import site; site.addsitedir({str(site_packages)!r}); from importlib.util import find_spec; "
        "print(find_spec('stillroom.distill.losses').origin, *map(find_spec, ['pretrain', 'distill', 'cluster']))"
    )
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", script], text=True)
    assert output.split() == [str(source / "stillroom/distill/losses.py"), "None", "None", "None"]


@pytest.mark.slow
def test_run_succeeds_from_sdist_install_beside_scripts_with_generic_names(source, tmp_path):
    site_packages = install_distribution(build_distribution(SdistBuilder, source), tmp_path / "site-packages")
    shutil.rmtree(source)
    write_tiny_job(tmp_path)
    (tmp_path / "distill.py").write_text("raise AssertionError('imported distill.py')")
    (tmp_path / "pretrain.py").write_text(
        "import stillroom\n"
        f"assert stillroom.__file__.startswith({str(site_packages)!r})\n"
        "stillroom.run('recipe.yaml', ['distill.steps=2', 'distill.student.layers=1', 'export.precision=fp32'])\n"
    )
    environment = os.environ | {"PYTHONPATH": str(site_packages)}
    subprocess.run([sys.executable, "pretrain.py"], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "runs/tiny/export/model.onnx").exists() and (tmp_path / "runs/tiny/report.html").exists()


def test_python_version_is_the_same_in_every_file():
    version = (CHECKOUT / ".python-version").read_text().strip()
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}" for minor in range(30))) == [version]
    assert set(re.findall(r"^FROM python:([\d.]+)", (CHECKOUT / "serving/Dockerfile").read_text(), re.M)) == {version}


def test_constraints_pin_every_requirement_within_its_range():
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)$", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE))
    lines = PROJECT["dependencies"] + [line for extra in PROJECT["optional-dependencies"].values() for line in extra]
    lines += re.findall(r"^\w\S*", (CHECKOUT / "serving/requirements.txt").read_text(), re.MULTILINE)
    for requirement in map(Requirement, lines):
        assert requirement.specifier.contains(pins[canonicalize_name(requirement.name)]), requirement


def test_create_venv_names_python_to_install_when_uv_cannot_provide_it(tmp_path):
    (tmp_path / "uv").write_text("#!/bin/sh\nexit 2\n")
    (tmp_path / "uv").chmod(0o755)
    command = [CHECKOUT / "scripts/create-venv", ".venv", "3.14"]
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "pyenv install 3.14" in result.stderr


def test_create_venv_names_uv_to_install_when_python3_is_missing(tmp_path):
    command = [CHECKOUT / "scripts/create-venv", ".venv", "3.14"]
    result = subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1 and "Install uv" in result.stderr
