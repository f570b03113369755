"""Imports run one way, and only as far as a job needs."""

import ast
import subprocess
import sys
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BELOW_DRIVER = {"core", "dialects", "frontends", "lowering", "passes", "runtime"}
BELOW_API = {"driver", "inspection", "llm", "training", *BELOW_DRIVER}
MAY_IMPORT = {
    "core": set(),
    "dialects": {"core"},
    "runtime": {"core"},
    "frontends": {"core", "dialects"},
    "lowering": {"core", "dialects"},
    "passes": {"core", "dialects"},
    "driver": BELOW_DRIVER,
    "inspection": {"driver", *BELOW_DRIVER},
    "llm": {"driver", "inspection", *BELOW_DRIVER},
    "training": {"driver", "inspection", *BELOW_DRIVER},
    "api": BELOW_API,
    "tools": {"api", *BELOW_API},
}


MOST_FILES = 22


@cache
def imports_of(file):
    """Each imported name as a path, also from inside functions and `if TYPE_CHECKING`."""
    found = []
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found += ((prefix + alias.name).split(".") for alias in node.names)
    return found


def imports(folder):
    return (path for file in (ROOT / folder).rglob("*.py") for path in imports_of(file))


def module_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ("meshloom", *(part for part in parts if part not in ("api", "__init__")))


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folders_import_only_what_is_below_them(folder):
    own = ([*path, ""][1] for path in imports(folder) if path[0] == "meshloom")
    assert {name if name in MAY_IMPORT else "api" for name in own} <= {folder, *MAY_IMPORT[folder]}


def test_no_files_import_each_other_in_a_circle():
    files = {module_of(f): f for folder in MAY_IMPORT for f in (ROOT / folder).rglob("*.py")}

    def defining(path):
        return tuple(path) if tuple(path) in files else tuple(path[:-1])

    graph = {name: set(map(defining, imports_of(file))) for name, file in files.items()}
    assert ("meshloom", "core", "errors") in graph["meshloom", "core", "mesh"]
    TopologicalSorter(graph).prepare()


def test_no_folder_holds_too_many_files():
    files = (file for folder in (*MAY_IMPORT, "tests") for file in (ROOT / folder).rglob("*.py"))
    counts = Counter(file.parent for file in files if file.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_core_is_plain_python():
    assert {path[0] for path in imports("core")} <= {"meshloom", *sys.stdlib_module_names}


OPT = "from meshloom.tools.opt import main; assert not main(['examples/mlp.mlir', '-t', 'triton'])"


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import meshloom; meshloom.Mesh(tp=2)", {"xdsl", "torch", "numpy"}),
        ("import meshloom.runtime.session.session, meshloom.runtime.workers.child", {"xdsl"}),
        (OPT, {"torch", "triton"}),
    ],
    ids=["package", "worker", "meshloom-opt"],
)
def test_imports_are_lazy(code, absent):
    command = [sys.executable, "-P", "-c", f"{code}; import sys; print(*sys.modules)"]
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert absent.isdisjoint(output.splitlines()[-1].split())
