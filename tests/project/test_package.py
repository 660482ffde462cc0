"""The shape of the package."""

import ast
import collections
import graphlib
import re
import sys

import pytest
from harness import ROOT

import adjourn

SOURCE = ROOT / "src" / "adjourn"
# Imports point down each list.
LAYERS = {
    "adjourn": [
        "_cli",
        "_check",
        "_drill",
        "_report",
        "_launch",
        "_probe",
        "lightning",
        "transformers",
        "_keep",
        "_group",
        "_control",
        "_torch",
        "_os",
        "_model",
    ],
    "adjourn._launch": [
        "entry",
        "spawn",
        "agent",
        "nodes",
        "reporting",
        "start",
        "script",
        "standby",
        "event_queue",
        "registry",
        "config",
    ],
    "adjourn._check": ["engine", "output", "fixes", "rules", "analysis", "inputs", "findings"],
}
TREES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}


def imports(module):
    """Wherever they stand: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, module
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_import_circle():
    graphlib.TopologicalSorter({module: set(imports(module)) for module in TREES}).prepare()


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down(package):
    def layer(module):
        return module.removeprefix(f"{package}.").partition(".")[0]

    order = LAYERS[package]
    inside = {m for m in TREES if m.startswith(f"{package}.") and layer(m) != "__main__"}
    for module in inside:
        used = {layer(name) for name in imports(module) if name in inside}
        assert used <= set(order[order.index(layer(module)) :]), module


@pytest.mark.parametrize(
    ("importers", "banned"),
    [
        (("adjourn._os", "adjourn._model", "adjourn._control"), ("torch",)),
        (("adjourn._check",), ("torch", *(f"adjourn.{n}" for n in LAYERS["adjourn"][2:]))),
        (("adjourn._launch.agent", "adjourn._launch.nodes"), ("adjourn._group",)),
    ],
)
def test_what_is_never_imported(importers, banned):
    for module in (module for module in TREES if module.startswith(importers)):
        assert not [name for name in imports(module) if name.startswith(banned)], module


def test_private_names_of_the_standard_library_are_used_in_one_file():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__") and name != "_exit"

    for module in TREES.keys() - {"adjourn._os.internals"}:
        standard = {name for name in imports(module) if name in sys.stdlib_module_names}
        assert not any(map(is_private, standard)), module
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in standard:
                assert not is_private(node.attr), (module, node.attr)


def test_no_two_classes_have_one_name():
    nodes = (node for tree in TREES.values() for node in tree.body)
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_each_module_and_each_public_class_says_what_it_is():
    for module, tree in TREES.items():
        classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name[0] != "_"]
        assert module == "adjourn.__main__" or ast.get_docstring(tree), module
        assert [node.name for node in classes if not ast.get_docstring(node)] == [], module


def test_the_launcher_and_the_guard_wait_on_one_clock():
    """A wait on any other would time out while the job is suspended."""
    waiting = "_launch.agent", "_launch.nodes", "_launch.start", "_group", "_control", "_os"
    for module in TREES:
        if module.removeprefix("adjourn.").startswith(waiting):
            names = {getattr(node, "attr", "") for node in ast.walk(TREES[module])}
            assert "monotonic" not in names, module


def test_each_suppress_is_narrow_and_says_why():
    for path in SOURCE.rglob("*.py"):
        lines = path.read_text().splitlines()
        for index, line in enumerate(lines):
            if "with contextlib.suppress(" in line or "    contextlib.suppress(" in line:
                assert not re.search(r"\b(Base)?Exception\b", line), (path, line)
                assert any("# " in each for each in lines[index - 2 : index + 1]), (path, line)


def test_the_public_names():
    assert sorted(adjourn.__all__) == [
        "AdjournError",
        "Cause",
        "Group",
        "PeerFailed",
        "State",
        "attempts",
        "keep",
        "process_group",
        "spawn",
        "standby",
    ]
    public = {name for name in vars(adjourn) if name[0] not in "_@"}
    assert public - {"lightning", "transformers"} <= set(adjourn.__all__)
    assert issubclass(adjourn.PeerFailed, adjourn.AdjournError)


def test_importing_changes_nothing(run):
    source = """
        import os, signal, sys, threading
        state = lambda: (dict(os.environ), sys.excepthook, list(sys.meta_path), os.listdir("/proc/self/task"),
                         [signal.getsignal(number) for number in range(1, 32)])
        before = state()
        from adjourn import *
        assert state() == before and "torch" not in sys.modules
    """
    run.start(sys.executable, run.write(source, prelude="")).ends(0)


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(run):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    run.start(*pip, "--target=site", ROOT).ends(0)
    assert (run.folder / "site" / "adjourn" / "py.typed").exists()
    assert (run.folder / "site" / "_adjourn_on_torch_import.py").exists()
    name = run.write("with adjourn.process_group(): say(adjourn.__file__)")
    command = [run.folder / "site" / "bin" / "adjourn", "run", "--cold", name]
    run.start(*command, env={"PYTHONPATH": "site"}).ends(0).says(str(run.folder / "site"))
