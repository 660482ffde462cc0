"""The shape of the package."""

import ast
import sys

from harness import ROOT

import adjourn

SOURCE = ROOT / "src" / "adjourn"
LAYERS = ["_cli", "_launch", "_group", "_control", "_torch", "_os", "_model"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    for index, layer in enumerate(LAYERS):
        for path in (SOURCE / layer).rglob("*.py"):
            used = {name.split(".")[1] for name in imports(path) if name.startswith("adjourn.")}
            allowed = LAYERS[index:] + (["_check"] if layer == "_cli" else [])
            assert used <= set(allowed), path
            if layer in ("_os", "_model"):
                assert not any(name.startswith("torch") for name in imports(path)), path


def test_the_public_names():
    assert sorted(adjourn.__all__) == [
        "AdjournError",
        "Cause",
        "Group",
        "PeerFailed",
        "attempts",
        "process_group",
        "spawn",
        "standby",
    ]
    assert {name for name in vars(adjourn) if name[0] not in "_@"} <= set(adjourn.__all__)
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


def test_the_wheel_runs_outside_the_checkout(run):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    run.start(*pip, "--target=site", ROOT).ends(0)
    assert (run.folder / "site" / "adjourn" / "py.typed").exists()
    name = run.write("with adjourn.process_group(): say(adjourn.__file__)")
    command = [run.folder / "site" / "bin" / "adjourn", "run", "--cold", name]
    run.start(*command, env={"PYTHONPATH": "site"}).ends(0).says(str(run.folder / "site"))
