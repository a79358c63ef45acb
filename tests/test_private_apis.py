"""Private Ray, DeepSpeed, torch, W&B and uvicorn APIs are confined to one module per version-bounded library."""

import ast
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.source_tree import CHECKOUT, SOURCE_DIRECTORIES

# The module that may use each distribution's private APIs, and the file with its contract tests.
PRIVATE_API_MODULES = {
    "ray": ("stillroom/common/ray_internals.py", "tests/common/test_ray_internals.py"),
    "torch": ("stillroom/common/torch_internals.py", "tests/common/test_torch_internals.py"),
    "deepspeed": ("stillroom/training/deepspeed_backend.py", "tests/training/test_resume.py"),
    "wandb-workspaces": ("stillroom/training/tracking/wandb_internals.py", "tests/training/tracking/test_workspace.py"),
    "uvicorn": ("stillroom/serving/http_protocol.py", "tests/serving/test_limits.py"),
}
PRIVATE_PATH_PATTERN = re.compile(r"(ray|torch|deepspeed|wandb\w*)(\.\w+)*\._(?!_version__)\w|torch\.ops\b")
MOCK_PATTERN = re.compile(r"(unittest\.)?mock\b")
# Underscored names that are public in the standard library, or documented by transformers.
PUBLIC_ATTRIBUTES = {"_asdict", "_replace", "_fields", "_make", "_exit", "_attn_implementation"}


def list_referenced_paths(node):
    """Return the dotted paths that the AST `node` imports, accesses or spells out as a string."""
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names):
            return [f"{module}.{alias.name}" for alias in names]
        case ast.Attribute():
            return [ast.unparse(node)]
        case ast.Constant(str(text)) if re.fullmatch(r"\w+(\.\w+)+", text):
            return [text]
    return []


def list_defined_names(tree):
    """Return the functions, variables and `self` attributes that `tree` defines."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                names.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
    return names


def find_private_uses(tree, project_names):
    """Return each private library path in `tree`, and each private attribute that is not in `project_names`."""
    uses = set()
    for node in ast.walk(tree):
        uses.update(path for path in list_referenced_paths(node) if PRIVATE_PATH_PATTERN.match(path))
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr) and node.attr not in project_names:
            uses.add(ast.unparse(node))
    return uses


@pytest.fixture(scope="module")
def source_trees():
    paths = [path for name in SOURCE_DIRECTORIES for path in (CHECKOUT / name).rglob("*.py")]
    return {str(path.resolve().relative_to(CHECKOUT.resolve())): ast.parse(path.read_text()) for path in paths}


def test_private_apis_are_used_only_in_their_modules(source_trees):
    project_names = PUBLIC_ATTRIBUTES.union(*map(list_defined_names, source_trees.values()))
    uses = {path: found for path, tree in source_trees.items() if (found := find_private_uses(tree, project_names))}
    for library, (module, _) in PRIVATE_API_MODULES.items():
        library_paths = [path for path in uses.pop(module, ()) if PRIVATE_PATH_PATTERN.match(path)]
        assert all(path.startswith(library.replace("-", "_")) for path in library_paths), module
    assert uses == {}


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private import services",
        "from wandb_workspaces.workspaces import _api",
        "import torch._dynamo",
        "torch.ops.aten.add(a, b)",
        "deepspeed.ops.__compatible_ops__ = {}",
        "import_module('ray.data._internal')",
        "engine.optimizer._relink()",
    ],
)
def test_checker_detects_each_form_of_private_use(source):
    assert find_private_uses(ast.parse(source), PUBLIC_ATTRIBUTES)


def test_source_does_not_import_mock(source_trees):
    for path, tree in source_trees.items():
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert not [name for node in imports for name in list_referenced_paths(node) if MOCK_PATTERN.match(name)], path


@pytest.mark.parametrize("library", PRIVATE_API_MODULES)
def test_library_has_upper_bound_and_contract_tests(library):
    dependencies = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    [requirement] = [item for item in map(Requirement, dependencies) if item.name == library]
    assert any(specifier.operator in ("<", "==") for specifier in requirement.specifier)
    _, contract_tests = PRIVATE_API_MODULES[library]
    assert (CHECKOUT / contract_tests).exists()
