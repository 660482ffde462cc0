"""Real training code gets over faults, and ends with the weights of an undisturbed run."""

import importlib.util
import sys

import pytest
import torch
from harness import ROOT, TESTS
from machine import require


@pytest.mark.parametrize("framework", ["fsdp2", "lightning", "accelerate", "ddp"])
@pytest.mark.ci_runs(1)
def test_an_exception_and_a_kill_by_restart_and_by_retry(run, framework):
    is_package, ranks = framework in ("lightning", "accelerate"), 4 if framework == "fsdp2" else 2
    if is_package and not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    require(ranks, separate=is_package)
    for form in "calm", "restart", "retry":
        command = "--max-restarts=2", TESTS / "frameworks" / "on_gpus.py", framework, form
        job = run.launch(*command, ranks=ranks).ends(0).never_says("in time", "had to be killed")
        causes = [each["cause"] for each in job.report["attempts"][:-1]]
        expected = [] if form == "calm" else [("exception", [ranks - 1]), ("signal", [ranks - 1])]
        assert [(cause["kind"], cause["ranks"]) for cause in causes] == expected, job.output
        assert ("retrying in the same processes" in job.output) == (form == "retry"), job.output
        calm = torch.load(run.folder / "calm.weights-0")
        for rank in range(ranks):
            weights = torch.load(run.folder / f"{form}.weights-{rank}")
            assert len(calm) == 4 and all(torch.equal(calm[name], weights[name]) for name in calm)


def test_the_retry_example_resumes_from_a_step_that_was_completed(run):
    require(2, separate=True)
    example = ROOT / "examples" / "retry.py"
    calm = run.write(example.read_text().replace("- 1, 25)", "- 1, -1)"), prelude="")
    ends = [run.launch(script).ends(0).says("with loss") for script in (calm, example)]
    assert (
        ends[1].says("going on from step 25 ").lines[-1].split()[-1]
        == ends[0].lines[-1].split()[-1]
    )


def test_a_short_storm(run):
    require(3, separate=True)
    command = ROOT / "chaos" / "storm", "plain", "--backend=nccl", "--faults=12"
    run.start(sys.executable, *command).ends(0, seconds=600).says("12 faults: no hang")
