"""Prints docs/api.md, which is generated from the signatures and docstrings of the package's public names."""

import ast
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import stillroom

INTRODUCTION = """\
# Python API reference

<!-- Generated from the source by `make docs`. -->

```python
import stillroom

result = stillroom.run("recipe.yaml", ["task.epochs=3"])
classify = stillroom.load(result.models["distill"])
classify("My card has not arrived")
```

A function raises `UserError` where its [command](cli.md) exits with status 2, and `RunError` where it exits with 1.
Progress messages are records of the `stillroom` logger.

"""
PUBLIC_METHODS = {"predict", "stream", "render_html", "save"}
"""The other methods of the result classes are internal."""
INTERNAL_FIELD_CLASSES = {"Predictor"}
PACKAGE_DIRECTORY = Path(stillroom.__file__).parent


def render_reference() -> str:
    """Return the contents of docs/api.md: the exported functions, and then the classes that they return or raise."""
    module = ast.parse((PACKAGE_DIRECTORY / "__init__.py").read_text())
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in stillroom.__all__]
    sections = ["## Functions", *map(_render_function, functions), "## Results and errors"]
    sections += ["\n".join(_render_class(node)) for node in _iter_imported_classes(module)]
    return INTRODUCTION + "\n\n".join(sections) + "\n"


def _iter_imported_classes(module: ast.Module) -> Iterator[ast.ClassDef]:
    """The source is parsed, not imported, because attribute docstrings do not exist at run time."""
    statements = [child for node in module.body for child in (node.body if isinstance(node, ast.If) else [node])]
    for node in statements:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("stillroom."):
            path = PACKAGE_DIRECTORY.joinpath(*str(node.module).split(".")[1:]).with_suffix(".py")
            names = {alias.name for alias in node.names}
            for definition in ast.parse(path.read_text()).body:
                if isinstance(definition, ast.ClassDef) and definition.name in names:
                    yield definition


def _render_function(function: ast.FunctionDef) -> str:
    description, _, arguments = (ast.get_docstring(function) or "").partition("\n\nArgs:\n")
    return_type = ast.unparse(function.returns).strip("'") if function.returns else "None"
    signature = f"stillroom.{function.name}({_format_parameters(function)}) -> {return_type}"
    signature = textwrap.fill(signature, width=100, subsequent_indent="    ")
    lines = [f"### {function.name}\n\n```python\n{signature}\n```\n\n{description}"]
    if arguments:
        lines.append("\n| Parameter | Meaning |\n|---|---|")
        entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)
        lines += [f"| `{name}` | {_format_cell(meaning)} |" for name, meaning in entries]
    return "\n".join(lines)


def _render_class(definition: ast.ClassDef) -> Iterator[str]:
    yield f"### {definition.name}\n\n{_get_summary(definition)}"
    rows = []
    for node, next_node in pairwise([*definition.body, None]):
        if isinstance(node, ast.AnnAssign) and definition.name not in INTERNAL_FIELD_CLASSES:
            docstring = ast.literal_eval(next_node.value) if isinstance(next_node, ast.Expr) else ""
            rows.append((f"{ast.unparse(node.target)}: {ast.unparse(node.annotation)}", docstring))
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            if node.name in PUBLIC_METHODS:
                rows.append((f"{node.name}({_format_parameters(node)})", _get_summary(node)))
            elif any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
                rows.append((node.name, _get_summary(node)))
    if rows:
        yield "\n| Member | Meaning |\n|---|---|"
    for member, meaning in rows:
        yield f"| `{_format_cell(member)}` | {_format_cell(meaning)} |"


def _format_parameters(function: ast.FunctionDef) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args))


def _get_summary(node: ast.FunctionDef | ast.ClassDef) -> str:
    return (ast.get_docstring(node) or "").partition("\n\n")[0]


def _format_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


if __name__ == "__main__":
    print(render_reference(), end="")
