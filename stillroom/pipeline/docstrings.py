"""English text that every machine with Python has: the docstrings of the standard library."""

import ast
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

SKIPPED_DIRECTORIES = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}


def iter_docstrings() -> Iterator[str]:
    """Yield the docstring of each module, class and function in the standard library, in a fixed order."""
    library_directory = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library_directory.rglob("*.py")):
        if SKIPPED_DIRECTORIES.isdisjoint(path.relative_to(library_directory).parts):
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                    yield text
