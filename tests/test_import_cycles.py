"""No module may import itself through other modules, not even inside a function or under `TYPE_CHECKING`."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def find_import_cycle(package_name):
    """Return the modules of one import cycle in the package, or an empty list."""
    graph = grimp.build_graph(package_name, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_source_has_no_import_cycle():
    assert " -> ".join(find_import_cycle("stillroom")) == ""


@pytest.mark.parametrize("guard", ["def load():", "if TYPE_CHECKING:"])
def test_find_import_cycle_detects_deferred_import(tmp_path, monkeypatch, guard):
    package = tmp_path / "cyclic_package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("import cyclic_package.second\n")
    (package / "second.py").write_text(f"{guard}\n    import cyclic_package.first\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_import_cycle("cyclic_package")) == {"cyclic_package.first", "cyclic_package.second"}
