"""Helpers for the tests of rendered cluster files."""

import yaml

REQUIRED_ASSIGNMENTS = {
    "aws": ["bucket=text", "ssh_from=203.0.113.7"],
    "gcp": ["bucket=text", "ssh_from=203.0.113.7", "project=team"],
    "onprem": ["hosts=192.0.2.1,192.0.2.2", "user=me", "key=private"],
    "kuberay": ["image=registry.invalid/stillroom:1"],
    "docker": [],
}


def load_yaml(path):
    return yaml.safe_load(path.read_text())


def write_stub_programs(directory, scripts):
    """Write an executable shell script into `directory` for each name and body in `scripts`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)


def generate_misspellings(tree):
    """Yield a copy of `tree` for each key in it, with that key misspelled."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield {(name + "x" if name == key else name): tree[name] for name in tree}
            yield from (tree | {key: misspelled} for misspelled in generate_misspellings(value))
    elif isinstance(tree, list):
        for index, value in enumerate(tree):
            yield from ([*tree[:index], misspelled, *tree[index + 1 :]] for misspelled in generate_misspellings(value))


def assert_valid_and_strict(find_errors, tree):
    """Assert that `find_errors` accepts `tree`, and rejects it with any one key misspelled."""
    assert not find_errors(tree)
    assert all(find_errors(misspelled) for misspelled in generate_misspellings(tree))
