"""Faults that users of PyTorch have reported, and correct jobs that must be left alone."""

import signal
import time

import pytest
import tomli
from harness import TESTS, free_port

CASES = tomli.loads((TESTS / "cases" / "expected.toml").read_text())


@pytest.mark.parametrize("name", CASES)
def test_case(run, name):
    case = CASES[name]
    job = run.launch(
        *case.get("flags", []),
        TESTS / "cases" / f"{name}.py",
        ranks=case.get("ranks", 2),
        env={"SPARE_PORT": str(free_port())},
    )
    for index, signal_name in enumerate(case.get("send", [])):
        job.wait_for("READY")
        time.sleep(1.0 if index else 0.3)  # the case prescribes these moments
        job.send(signal.Signals[signal_name])
    job.ends(case["exit"]).says(*case.get("says", []))
    if "blames" in case:
        assert job.cause["ranks"] == case["blames"], job.output
    if case["exit"] == 0 and "blames" not in case:
        assert job.report == {
            "format": 1,
            "outcome": "ok",
            "exit_code": 0,
            "attempts": [{"cause": None}],
        }
    assert job.output.count("Traceback") <= 1, job.output
