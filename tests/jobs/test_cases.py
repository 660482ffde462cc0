"""Faults that users of PyTorch have reported, and correct jobs that must be left alone."""

import shutil
import signal
import sys
import time

import pytest
import tomli
from harness import TESTS, free_port

CASES = tomli.loads((TESTS / "cases" / "expected.toml").read_text())


def variants(name, case):
    """A case that is not about how ranks start runs on the fork server, and otherwise as an extra."""
    if case["group"] in ("fresh", "restart") or case.get("fresh"):
        return [pytest.param(name, "spawn", marks=pytest.mark.slow)]
    is_slow = case.get("slow") or case["group"] in ("correct", "healthy")
    return [
        pytest.param(name, "forkserver", marks=[pytest.mark.slow] if is_slow else []),
        pytest.param(name, "spawn", marks=pytest.mark.extra),
    ]


VARIANTS = [each for name, case in CASES.items() for each in variants(name, case)]


@pytest.mark.parametrize(("name", "start_method"), VARIANTS)
def test_case(run, name, start_method):
    case, run.start_method = CASES[name], start_method
    script = shutil.copy(TESTS / "cases" / f"{name}.py", run.folder)
    command = [*case.get("flags", []), script, *case.get("args", [])]
    env = {"SPARE_PORT": str(free_port()), "PYTHONPATH": str(TESTS / "cases" / "site-packages")}
    env |= case.get("env", {})
    if case.get("launcher") == "python":
        job = run.start(sys.executable, *command, env=env)
    else:
        job = run.launch(*command, ranks=case.get("ranks", 2), env=env)
    for index, signal_name in enumerate(case.get("send", [])):
        job.wait_for("READY")
        time.sleep(1.0 if index else 0.3)  # the case prescribes these moments
        job.send(signal.Signals[signal_name])
    job.ends(case["exit"]).says(*case.get("says", [])).never_says(*case.get("never", []))
    for file, text in case.get("file_holds", {}).items():
        assert text in (run.folder / file).read_text()
    if "blames" in case:
        assert job.cause["ranks"] == case["blames"], job.output
    if "cause_says" in case:
        assert case["cause_says"] in job.cause["message"], job.output
    if case["exit"] == 0 and "blames" not in case:
        assert job.report == {
            "format": 1,
            "outcome": "ok",
            "exit_code": 0,
            "attempts": [{"cause": None}],
        }
    assert case.get("prints_tracebacks") or job.output.count("Traceback") <= 1, job.output


@pytest.mark.slow
def test_on_the_fork_server_a_script_can_tell_that_torch_was_imported_before_it(run):
    run.start_method = "forkserver"
    script = shutil.copy(TESTS / "cases" / "setup_before_import.py", run.folder)
    run.launch(script, ranks=1).ends(0).says("False")
