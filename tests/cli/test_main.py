import subprocess
import sys

import pytest

from stillroom.cli.main import COMMANDS
from stillroom.common.version import VERSION
from tests.command_helpers import call_main


def test_version_option_prints_version(capsys):
    assert call_main("--version") == 0
    assert capsys.readouterr().out == f"stillroom {VERSION}\n"


@pytest.mark.parametrize("command", [command.__name__ for command in COMMANDS])
def test_command_prints_help(capsys, command):
    assert call_main(command, "--help") == 0
    assert f"stillroom {command}" in capsys.readouterr().out


def test_help_recipe_and_driver_defer_slow_imports():
    script = """
import sys
def assert_not_imported(*names):
    assert not sys.modules.keys() & names, sys.modules.keys() & names
import stillroom.cli.main
assert_not_imported("pydantic", "pyarrow", "yaml")
import stillroom.pipeline.recipe
assert_not_imported("torch", "ray", "transformers", "numpy")
import stillroom.pipeline.runner
assert_not_imported("torch", "ray", "transformers")
import stillroom.training.supervisor
assert_not_imported("deepspeed")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
