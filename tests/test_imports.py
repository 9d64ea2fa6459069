import ast
import graphlib
import importlib
import pkgutil
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import minidl as md
from minidl.snapshots import description

ROOT = Path(__file__).parents[1]


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count, and so do those of a package's __init__.py."""
    graph = pytest.importorskip("grimp").build_graph("minidl", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that lists the circle


def printed(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=ROOT, text=True).split()


def test_the_extras_load_when_first_used():
    script = "import sys, minidl; print(*sys.modules); minidl.pack; print('USED', *sys.modules)"
    words = printed(script)
    before = words[: words.index("USED")]
    late = ["files", "interop.caffe", "models", "testing", "datasets", "sklearn", "cli", "backends.gpu.kernels"]
    assert not {f"minidl.{name}" for name in late} & set(before)
    assert not {"numba", "pandas", "psutil", "scipy", "typer", "filelock"} & set(before)
    assert "minidl.files" in words


def test_each_name_that_type_checkers_see_is_there():
    declared, starred = {}, {}
    branch = next(node for node in ast.parse(Path(md.__file__).read_text()).body if isinstance(node, ast.If))
    exec(compile(ast.Module(branch.body, []), "__init__.py", "exec"), declared)
    exec("from minidl import *", starred)
    assert declared.items() <= starred.items()
    assert starred.keys() - {"__builtins__"} <= set(dir(md))


def test_a_new_process_finds_each_class_that_a_model_file_can_name():
    for module in pkgutil.walk_packages(md.__path__, "minidl."):
        if re.match(r"minidl\.(?!__main__|backends|sklearn|cli)", module.name):
            with suppress(ModuleNotFoundError):  # it needs an extra
                importlib.import_module(module.name)
    bases = md.Layer, md.Neuron, md.initializers.Initializer, md.Method, md.schedules.Schedule
    kinds = {kind for base in bases for kind in description._family(base) if kind.__module__.startswith("minidl.")}
    kinds = sorted(
        (kind for kind in kinds if kind.__module__ != "minidl.sklearn"), key=repr
    )  # it saves none of its own
    script = """if True:
        import sys, minidl as md
        bases = md.Layer, md.Neuron, md.initializers.Initializer, md.Method, md.schedules.Schedule
        print(*(md.snapshots.description._find(name, "minidl", bases).__module__ for name in sys.argv[1:]))
    """
    assert printed(script, *(kind.__name__ for kind in kinds)) == [kind.__module__ for kind in kinds]
