import graphlib

import pytest


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count, and so do those of a package's __init__.py."""
    graph = pytest.importorskip("grimp").build_graph("minidl", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that lists the circle
