import signal
import sys

import pytest
from harness import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_the_demo(run):
    job = run.start(sys.executable, EXAMPLES / "demo.py").ends(0)
    job.says("killed by SIGKILL", "3 standbys are ready", "restarting (1 of 1)", "bit for bit")
    job.says("resuming at step 130 from memory; no step is lost")


@pytest.mark.slow
def test_a_bad_night(run):
    flags = "--max-restarts=3", "--progress-timeout=10", "--log-dir=logs"
    run.launch(*flags, EXAMPLES / "bad_night.py", ranks=3).ends(0, seconds=400)
    run.command("report", "logs").ends(0).says("4 attempts, 3 failures", "resuming at step 950")


def test_retry(run):
    job = run.launch(EXAMPLES / "retry.py", ranks=3).ends(0)
    job.says("a passing fault", "finished on attempt 1 with loss 0.0000").never_says("warning")


@pytest.mark.slow
def test_preemption(run):
    job = run.launch(EXAMPLES / "preemption.py", "saved.pt", 10**9).wait_for("training from step 0")
    step = int(job.send(signal.SIGTERM).ends(143).says("saved step").output.split()[-1])
    resumed = run.launch(EXAMPLES / "preemption.py", "saved.pt", step + 5).ends(0)
    resumed.says(f"training from step {step}", f"saved step {step + 5}")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "basic",
        pytest.param("checkpoints", marks=pytest.mark.extra),
        pytest.param("split_model", marks=pytest.mark.extra),
        "launched",
    ],
)
def test_the_ddp_walk_through(run, name):
    path = EXAMPLES / "ddp" / f"{name}.py"
    job = run.launch(path) if name == "launched" else run.start(sys.executable, path)
    assert job.ends(0).lines == ["the ranks agree: True"]
