"""No file outside stillroom/tasks/types compares task names or tests for a task class."""

import ast
import re
from pathlib import Path

import pytest

import stillroom
from stillroom.tasks.types import TASK_REGISTRY

PACKAGE_DIRECTORY = Path(stillroom.__file__).parent
TASK_NAMES = set(TASK_REGISTRY)
TASK_CLASS_NAMES = {task_class.__name__ for classes in TASK_REGISTRY.values() for task_class in classes.values()}
NAME_HOLDER = re.compile(r"kind|variant|task_type|task_name")
"""Matches the source of an expression that holds a task name."""


def list_source_files(pattern):
    """`rglob` would not follow the symbolic links to pretrain, distill and cluster."""
    directories = [path for path in PACKAGE_DIRECTORY.iterdir() if path.is_dir()]
    paths = [
        *PACKAGE_DIRECTORY.glob(pattern),
        *(path for directory in directories for path in directory.rglob(pattern)),
    ]
    return [path for path in paths if not path.is_relative_to(PACKAGE_DIRECTORY / "tasks/types")]


def is_task_name(node):
    if isinstance(node, ast.Attribute) and node.attr == "kind":
        return is_task_class(node.value)
    return isinstance(node, ast.Constant) and node.value in TASK_NAMES


def is_task_class(node):
    return getattr(node, "id", None) in TASK_CLASS_NAMES or getattr(node, "attr", None) in TASK_CLASS_NAMES


def contains(node, predicate):
    return any(map(predicate, ast.walk(node)))


def is_violation(node):
    """Words such as "answer" are also keys of records, so one name counts only beside something that holds a kind."""
    match node:
        case ast.Compare():
            operands = [node.left, *node.comparators]
            has_name = any(contains(operand, is_task_name) for operand in operands)
            return (has_name and bool(NAME_HOLDER.search(ast.unparse(node)))) or any(map(is_task_class, operands))
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            return contains(classes, is_task_class)
        case ast.Match():
            patterns = [case.pattern for case in node.cases]
            has_name = any(contains(pattern, is_task_name) for pattern in patterns)
            has_class = any(contains(pattern, is_task_class) for pattern in patterns)
            return has_class or (has_name and bool(NAME_HOLDER.search(ast.unparse(node.subject))))
        case ast.Dict(keys=elements) | ast.Tuple(elts=elements) | ast.List(elts=elements) | ast.Set(elts=elements):
            return sum(map(is_task_name, elements)) > 1
    return False


def test_no_module_outside_task_types_branches_on_task_type():
    paths = list_source_files("*.py")
    assert any("distill" in path.parts for path in paths)
    violations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{node.lineno}: {ast.unparse(node)[:100]}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if is_violation(node)
    ]
    assert not violations, "Move these onto the task type:\n" + "\n".join(violations)


def test_no_page_branches_on_task_name():
    pattern = re.compile(r"\.kind\s*(?:[=!]=|\])|\.kind (?:not )?in\b")
    assert [path.name for path in list_source_files("*.html") if pattern.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('config.kind == "embed"', True),
        ('view["kind"] not in ("tag",)', True),
        ("model.kind == EmbeddingTask.kind", True),
        ("isinstance(task, int | fill_mask.FillMaskTask)", True),
        ("type(task) is RegressionTask", True),
        ('{"classify": 1, "tag": 2}', True),
        ('match task.kind:\n case "answer": pass', True),
        ("match task:\n case EmbeddingTask(): pass", True),
        ('"answer" in record', False),
        ("isinstance(task, TrainableTask)", False),
        ('task.output_level == "token"', False),
    ],
)
def test_scan_detects_each_form_of_branching(source, expected):
    assert contains(ast.parse(source), is_violation) == expected
